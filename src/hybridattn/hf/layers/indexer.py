"""DSA indexers on `index_topk`. They fill the stock cache and, like stock, select its rows."""

import sys
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.cache import LayerSpec, PagedRows
from hybridattn.cache.states import finished_groups, only_slot
from hybridattn.hf import allowed
from hybridattn.hf.batch.step import step_of
from hybridattn.hf.patches import Patch, is_bypassable
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import family_of
from hybridattn.hf.states import IndexKeys
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.indexer.api import index_topk

# Queries are projected this many at a time, because they are far wider than the hidden states.
_QUERY_TILE = 2048


class _Variant(NamedTuple):
    interleaved: bool = False  # RoPE pairs neighbouring channels, not the two halves
    rope_last: bool = False  # RoPE turns the last channels, not the first
    pooled: bool = False  # runs of keys are pooled, and selected together; there is no RoPE


# Nothing in an indexer's structure shows these.
_VARIANTS = {
    "axk2": _Variant(),
    "deepseek_v32": _Variant(),
    "dots3_note": _Variant(interleaved=True),
    "glm5_next": _Variant(pooled=True),
    "glm_moe_dsa": _Variant(interleaved=True),
    "hy_v4": _Variant(interleaved=True, rope_last=True),
    "hy_v4_vl": _Variant(interleaved=True, rope_last=True),
    "mistral_large4": _Variant(interleaved=True),
}


class _Tokens(NamedTuple):
    """An indexer's inputs, each [B or 1,T,...] or None."""

    hidden: Tensor
    q_resid: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    position_ids: Tensor | None

    def cut(self, span: slice, row: int | None = None) -> "_Tokens":
        rows = slice(None) if row is None else slice(row, row + 1)
        return _Tokens._make(x if x is None else x[rows if len(x) > 1 else slice(None), span] for x in self)


class Indexer(Patch):
    tells = True

    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "indexer" if hasattr(module, "wq_b") and hasattr(module, "weights_proj") else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return (
            None
            if family_of(type(module).forward) in _VARIANTS
            else "it is an unknown variant of the indexer"
        )

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.variant = _VARIANTS[family_of(self.stock_forward) or ""]
        self.functions = allowed.StockFunctions(self.stock_forward)

    def obstacle(self, module: Any) -> str | None:
        return self.functions.obstacle()

    def dense_below(self, module: Any) -> int:
        """Queries before this position select everything that they see."""
        if not is_bypassable(module) or self.why_stock(module):  # A hook may change the selection.
            return 0
        if not self.variant.pooled:
            return module.index_topk
        whole = module.index_topk - module.index_topk % module.index_kpool
        return whole if module.index_kpool_always_select_tail else 0

    @torch.no_grad()
    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        reason: str | None = "it was called with other arguments than its layer gives it"
        if not args and "past_key_values" not in kwargs:
            reason = allowed.tensor_obstacle(kwargs["hidden_states"])
        if reason is not None:
            self.tell(reason)
            return self.stock(module, *args, **kwargs)
        hidden, cache = kwargs["hidden_states"], kwargs.get("cache")
        rotary = getattr(module, "use_rope", not self.variant.pooled)
        cos, sin = kwargs["position_embeddings"] if rotary else (None, None)
        tokens = _Tokens(hidden, kwargs.get("q_resid"), cos, sin, kwargs.get("position_ids"))
        if type(cache) is ServedCache:
            return _select_served(module, self.variant, tokens, cache)
        step, counts = step_of(kwargs, *hidden.shape[:2]), kwargs["attention_mask"]
        if step.bounds is not None and cache is None:
            return _select_packed(module, self.variant, tokens, step.spans())
        if counts.ndim == 1:
            return self.stock(module, **kwargs)
        unpadded = step.keys is not None and step.real is None
        return _select(
            module, self.variant, tokens, IndexKeys(cache, module.layer_idx, counts), unpadded=unpadded
        )


def _select_served(indexer: Any, variant: _Variant, tokens: _Tokens, cache: ServedCache) -> Tensor:
    """Selects for a step of a `HybridCache`, in which rows are numbered within each sequence."""
    group = indexer.index_kpool if variant.pooled else 1
    rows = _new_rows(indexer, variant, tokens)[0]
    own = cache.layer(indexer, lambda: _spec(rows.shape[1], group, pooled=variant.pooled))
    batch, keys = own.batch, own.store.tensors["keys"]
    at, budget = batch.layout(every=group), indexer.index_topk // group
    layout = {"page_table": at.page_table, "seq_lens": at.seq_lens, "cu_seqlens": batch.cu_seqlens}
    scored = batch.host_lengths is None or max(batch.host_lengths[1]) // group > budget
    if not variant.pooled:
        if (slot := only_slot(batch, at.row_slots)) is None:
            write_cache(keys, rows, at.row_slots)
        else:
            keys[divmod(slot, keys.shape[1])] = rows
        return _top_units(indexer, variant, tokens, keys, budget, scored=scored, **layout)
    groups = finished_groups(own, "members", rows, every=group, span=group)
    if len(groups.slots):
        write_cache(keys, _pooled(indexer, groups.members), groups.slots)
    seen = batch.positions + 1
    units = seen // group
    layout["positions"] = (units - 1).clamp(min=0)
    chosen = _top_units(indexer, variant, tokens, keys, budget, scored=scored, **layout)
    return _tokens_of_groups(indexer, chosen.masked_fill_(units[..., None] == 0, -1), seen[..., None])


def _spec(width: int, group: int, *, pooled: bool) -> LayerSpec:
    if not pooled:
        return LayerSpec(keys=PagedRows((width,)))
    return LayerSpec(members=PagedRows((width,), window=group), keys=PagedRows((width // 2,), every=group))


def _select_packed(
    indexer: Any, variant: _Variant, tokens: _Tokens, spans: list[tuple[int, int, int]]
) -> Tensor:
    selections = []
    for row, start, end in spans:
        counts = torch.arange(end - start + 1, device=tokens.hidden.device)[None]
        chosen = _select(
            indexer, variant, tokens.cut(slice(start, end), row), IndexKeys(None, 0, counts), unpadded=True
        )
        selections.append(torch.where(chosen < 0, chosen, chosen + start))
    return torch.cat(selections, 1).view(*tokens.hidden.shape[:2], -1)


def _select(indexer: Any, variant: _Variant, tokens: _Tokens, state: IndexKeys, *, unpadded: bool) -> Tensor:
    """`state.counts` [B,S+1] is transformers' running count of real tokens."""
    length, counts = tokens.hidden.shape[1], state.counts
    keys = _stored_keys(indexer, variant, tokens, state, unpadded)
    group = indexer.index_kpool if variant.pooled else 1
    budget, cached = indexer.index_topk // group, counts.shape[1] - 1 - length
    if unpadded and group == 1 and length == 1:
        return _top_units(indexer, variant, tokens, keys, budget, scored=cached >= budget)

    seen = counts[:, -length:]
    rows = None
    if not unpadded:
        seen = seen * (seen > counts[:, -length - 1 : -1])  # Padding sees nothing.
        ranks = torch.arange(-1, counts.shape[1], device=counts.device).repeat(len(counts), 1)
        rows = (torch.searchsorted(counts, ranks, right=True) - 1 + counts[:1, :1]).int()
    units, stored = seen // group, counts[:, -1] // group
    unscored = min(max(budget * group - cached, 0), length)  # These queries see no more than they may keep.
    if torch.compiler.is_compiling():  # Cutting by size would compile anew for each length.
        unscored, cuts = 0, [0, length]
    else:
        cuts = [*([0] if unscored else []), *range(unscored, length, _QUERY_TILE), length]
    selections = []
    for start, end in pairwise(cuts):
        span = slice(start, end)
        layout = {"seq_lens": stored, "positions": (units[:, span] - 1).clamp(min=0)}
        chosen = _top_units(indexer, variant, tokens.cut(span), keys, budget, scored=end > unscored, **layout)
        if group > 1 or not unpadded:
            chosen = chosen.masked_fill_(units[:, span, None] == 0, -1)
        if group > 1:
            chosen = _tokens_of_groups(indexer, chosen, seen[:, span, None].int())
        if rows is not None:
            chosen = rows.gather(1, chosen.flatten(1).long() + 1).view(chosen.shape)
        selections.append(chosen)
    return selections[0] if len(selections) == 1 else torch.cat(selections, 1)


def _stored_keys(
    indexer: Any, variant: _Variant, tokens: _Tokens, state: IndexKeys, unpadded: bool
) -> Tensor:
    hidden, modeling = tokens.hidden, sys.modules[type(indexer).forward.__module__]
    keys, pooling = _new_rows(indexer, variant, tokens), {}
    if variant.pooled:
        groups, tail = modeling.prepare_compression_groups(
            keys, state.counts, indexer.index_kpool, state.tail()
        )
        keys = _pooled(indexer, groups)
        pooling = {"group_size": indexer.index_kpool, "tail": tail, "groups": groups}
    elif not unpadded:
        keys = modeling.prepare_indexer_keys(keys, state.counts)
    return state.append(keys, hidden.shape[1], **pooling)


def _new_rows(indexer: Any, variant: _Variant, tokens: _Tokens) -> Tensor:
    """Each token's key [B,T,K], or where keys are pooled, its key and gate side by side."""
    keys = indexer.wk(tokens.hidden)
    keys = indexer.k_norm(keys.to(indexer.k_norm.weight.dtype)).to(keys.dtype)
    if variant.pooled:
        return torch.cat([keys, F.linear(tokens.hidden, indexer.index_kpool_compress_gate)], -1)
    return _rotated(indexer, variant, keys[:, :, None], tokens)[:, :, 0]


def _pooled(indexer: Any, groups: Tensor) -> Tensor:
    """[...,members,2K] keys and gates to one key [...,K]."""
    members, gates = groups.chunk(2, -1)
    shares = (gates.float() + indexer.index_kpool_compress_ape).softmax(-2)
    return (shares * members).sum(-2).to(members.dtype)


def _top_units(
    indexer: Any,
    variant: _Variant,
    tokens: _Tokens,
    keys: Tensor,
    budget: int,
    *,
    scored: bool,
    **layout: Any,
) -> Tensor:
    hidden = tokens.hidden
    if not scored:
        # Every visible key is chosen whatever the queries are, so they are not even projected.
        blank = keys.new_zeros(*hidden.shape[:2], 1, keys.shape[2])
        return index_topk(blank, keys, blank[..., 0], budget, **layout)
    source = indexer.q_input_norm(hidden) if hasattr(indexer, "q_input_norm") else tokens.q_resid
    q = indexer.wq_b(source).unflatten(2, (indexer.n_heads, -1))
    if hasattr(indexer, "softmax_scaling"):
        q = indexer.softmax_scaling(q, tokens.position_ids, head_dim_first=False)
    # Stock also scales every score by positive constants, which changes no ranking.
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    return index_topk(_rotated(indexer, variant, q, tokens).to(keys.dtype), keys, weights, budget, **layout)


def _rotated(indexer: Any, variant: _Variant, x: Tensor, tokens: _Tokens) -> Tensor:
    """RoPE on some channels of [B,T,H,K]. As in stock, a pair's members end up half the width apart."""
    if tokens.cos is None or tokens.sin is None:
        return x
    width = indexer.qk_rope_head_dim
    cos, sin = (angles[:, :, None, : width // 2] for angles in (tokens.cos, tokens.sin))
    if variant.rope_last:
        rest, rope = x.split_with_sizes([x.shape[3] - width, width], 3)
    else:
        rope, rest = x.split_with_sizes([width, x.shape[3] - width], 3)
    real, imaginary = rope.unflatten(3, (-1, 2)).unbind(4) if variant.interleaved else rope.chunk(2, 3)
    turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    return torch.cat([rest, *turned] if variant.rope_last else [*turned, rest], 3)


def _tokens_of_groups(indexer: Any, groups: Tensor, seen: Tensor) -> Tensor:
    """The members of the chosen groups, then the tokens of the group that is not yet complete."""
    size = indexer.index_kpool
    member = torch.arange(size, dtype=torch.int32, device=groups.device)
    chosen = (groups[..., None] * size + member).flatten(2).clamp_(min=-1)
    if not indexer.index_kpool_always_select_tail:
        return chosen
    tail = seen - seen % size + member[:-1]
    return torch.cat([chosen, tail.masked_fill_(tail >= seen, -1)], 2)
