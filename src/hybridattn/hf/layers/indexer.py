"""Indexers on `index_topk`. They fill the stock cache and, like stock, select its rows."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hybridattn.cache import LayerSpec, PagedRows
from hybridattn.cache.states import CachedGroups, CachedPart
from hybridattn.hf import allowed
from hybridattn.hf.batch.step import step_of
from hybridattn.hf.layers.scorers import SCORERS, Scorer, Sizes, Tokens
from hybridattn.hf.patches import Patch, is_bypassable
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import family_of, modeling_of
from hybridattn.hf.states import IndexKeys, StoredGroups
from hybridattn.ops.indexer.api import index_topk

# Queries are projected this many at a time, because they are far wider than the hidden states.
_QUERY_TILE = 2048


class Indexer(Patch):
    tells = True

    @staticmethod
    def kind_of(module: Any) -> str | None:
        weighted = hasattr(module, "wq_b") and hasattr(module, "weights_proj")
        return "indexer" if weighted or hasattr(module, "index_qk_proj") else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return (
            None if family_of(type(module).forward) in SCORERS else "it is an unknown variant of the indexer"
        )

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.scorer = SCORERS[family_of(self.stock_forward) or ""]
        self.functions = allowed.StockFunctions(self.stock_forward)

    def obstacle(self, module: Any) -> str | None:
        return self.functions.obstacle()

    def dense_below(self, module: Any) -> int:
        """Queries before this position select everything that they see."""
        if not is_bypassable(module) or self.why_stock(module):  # A hook may change the selection.
            return 0
        budget, group, keeps_tail = self.scorer.sizes(module)
        return budget * group if keeps_tail else 0

    @torch.no_grad()
    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        reason: str | None = "it was called with other arguments than its layer gives it"
        if not args and "past_key_values" not in kwargs:
            reason = allowed.tensor_obstacle(kwargs["hidden_states"])
        if reason is not None:
            self.tell(reason)
            return self.stock(module, *args, **kwargs)
        scorer, cache = self.scorer, kwargs.get("cache")
        if type(cache) is ServedCache:
            return _select_served(module, scorer, scorer.tokens(module, kwargs), cache)
        step, counts = step_of(kwargs, *kwargs["hidden_states"].shape[:2]), kwargs["attention_mask"]
        if step.bounds is not None and cache is None:
            return _select_packed(module, scorer, scorer.tokens(module, kwargs), step.spans())
        if counts.ndim == 1:
            return self.stock(module, **kwargs)
        unpadded = step.keys is not None and step.real is None
        state = IndexKeys(cache, module.layer_idx, counts)
        return _select(module, scorer, scorer.tokens(module, kwargs), state, unpadded=unpadded)


def _select_served(indexer: Any, scorer: Scorer, tokens: Tokens, cache: ServedCache) -> Tensor:
    """Selects for a step of a `HybridCache`, in which rows are numbered within each sequence."""
    sizes, rows = scorer.sizes(indexer), scorer.rows(indexer, tokens)
    if not scorer.pooled:
        part = CachedPart(cache.layer(indexer, lambda: LayerSpec(keys=PagedRows(rows.shape[2:]))), "keys")
        scored = part.max_seq_len is None or part.max_seq_len > sizes.budget
        return _top_units(indexer, scorer, tokens, part.append_rows(rows), scored=scored, **part.layout)
    widths, group = (rows.shape[2], scorer.key_width(indexer)), sizes.group
    state = CachedGroups(cache.layer(indexer, lambda: CachedGroups.spec(*widths, every=group, span=group)))
    keys, units = state.append(rows, partial(scorer.pool, indexer)), state.seen // group
    scored = (state.earlier + rows.shape[1]) // group > sizes.budget
    layout = {**state.layout, "positions": (units - 1).clamp(min=0)}
    chosen = _top_units(indexer, scorer, tokens, keys, scored=scored, **layout)
    return _tokens_of_groups(sizes, chosen.masked_fill_(units[..., None] == 0, -1), state.seen[..., None])


def _select_packed(indexer: Any, scorer: Scorer, tokens: Tokens, spans: list[tuple[int, int, int]]) -> Tensor:
    selections = []
    for row, start, end in spans:
        counts = torch.arange(end - start + 1, device=tokens.hidden.device)[None]
        chosen = _select(
            indexer, scorer, tokens.cut(slice(start, end), row), IndexKeys(None, 0, counts), unpadded=True
        )
        selections.append(torch.where(chosen < 0, chosen, chosen + start))
    return torch.cat(selections, 1).view(*tokens.hidden.shape[:2], -1)


def _select(indexer: Any, scorer: Scorer, tokens: Tokens, state: IndexKeys, *, unpadded: bool) -> Tensor:
    """`state.counts` [B,S+1] is transformers' running count of real tokens."""
    length, counts, sizes = tokens.hidden.shape[1], state.counts, scorer.sizes(indexer)
    keys = _stored_keys(indexer, scorer, tokens, state, unpadded)
    budget, group, cached = sizes.budget, sizes.group, counts.shape[1] - 1 - length
    if unpadded and group == 1 and length == 1:
        return _top_units(indexer, scorer, tokens, keys, scored=cached >= budget)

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
        chosen = _top_units(indexer, scorer, tokens.cut(span), keys, scored=end > unscored, **layout)
        if group > 1 or not unpadded:
            chosen = chosen.masked_fill_(units[:, span, None] == 0, -1)
        if group > 1:
            chosen = _tokens_of_groups(sizes, chosen, seen[:, span, None].int())
        if rows is not None:
            chosen = rows.gather(1, chosen.flatten(1).long() + 1).view(chosen.shape)
        selections.append(chosen)
    return selections[0] if len(selections) == 1 else torch.cat(selections, 1)


def _stored_keys(indexer: Any, scorer: Scorer, tokens: Tokens, state: IndexKeys, unpadded: bool) -> Tensor:
    rows, length = scorer.rows(indexer, tokens), tokens.hidden.shape[1]
    if scorer.pooled:
        groups = StoredGroups(indexer, state, length, scorer.sizes(indexer).group)
        return groups.append(rows, partial(scorer.pool, indexer))
    return state.append(
        rows if unpadded else modeling_of(indexer).prepare_indexer_keys(rows, state.counts), length
    )


def _top_units(
    indexer: Any, scorer: Scorer, tokens: Tokens, keys: Tensor, *, scored: bool, **layout: Any
) -> Tensor:
    budget = scorer.sizes(indexer).budget
    if not scored:
        # Every visible key is chosen whatever the queries are, so they are not even projected.
        blank = keys.new_zeros(*tokens.hidden.shape[:2], 1, keys.shape[2])
        return index_topk(blank, keys, blank[..., 0], budget, **layout)
    q, weights = scorer.queries(indexer, tokens)
    return index_topk(q.to(keys.dtype), keys, weights, budget, **layout)


def _tokens_of_groups(sizes: Sizes, groups: Tensor, seen: Tensor) -> Tensor:
    """The members of the chosen groups, then the tokens of the group that is not yet complete."""
    size = sizes.group
    member = torch.arange(size, dtype=torch.int32, device=groups.device)
    chosen = (groups[..., None] * size + member).flatten(2).clamp_(min=-1)
    if not sizes.keeps_tail:
        return chosen
    tail = seen - seen % size + member[:-1]
    return torch.cat([chosen, tail.masked_fill_(tail >= seen, -1)], 2)
