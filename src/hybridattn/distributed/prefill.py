"""Causal MLA and sparse MLA over sharded tokens. Ranks exchange latent rows, never expanded keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.distributed.exchange import Call, Group, depend_on
from hybridattn.distributed.shards import Shard
from hybridattn.ops.attention import api as attention_ops
from hybridattn.ops.common.dispatch import Backend
from hybridattn.ops.indexer import api as indexer_ops
from hybridattn.ops.latent_attention import api as latent_ops
from hybridattn.ops.latent_attention.cost import Form
from hybridattn.ops.rows.operands import Rows, halves
from hybridattn.ops.rows.packed import packed_as_pages


def mla(
    q: Rows,
    kv: Rows,
    *,
    scale: float,
    value_dim: int | None = None,
    cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> Any:
    """`hybridattn.mla` for this rank's queries [B,T,H,D] and rows [B,T,D]. `cu_seqlens` spans all ranks."""
    options = {"scale": scale, "value_dim": value_dim, "window": window, "sinks": sinks}
    keys = _gather(Call("mla", group), {"q": q, "kv": kv}, "kv", cu_seqlens, options)
    return keys.attend(attention_ops.mla, q, **options, return_lse=return_lse, backend=backend)


def sparse_mla(
    q: Rows,
    kv: Rows,
    indices: Tensor,
    *,
    scale: float,
    block_size: int = 1,
    value_dim: int | None = None,
    cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> Any:
    """`hybridattn.sparse_mla` for this rank's tokens. Units are numbered within the whole sequence."""
    options = {
        "scale": scale,
        "block_size": block_size,
        "value_dim": value_dim,
        "window": window,
        "sinks": sinks,
    }
    keys = _gather(
        Call("sparse_mla", group), {"q": q, "kv": kv, "indices": indices}, "kv", cu_seqlens, options
    )
    return keys.attend(
        attention_ops.sparse_mla, q, indices, **options, return_lse=return_lse, backend=backend
    )


@torch.no_grad()
def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    block_size: int = 1,
    cu_seqlens: Tensor | None = None,
    group: Group = None,
    backend: Backend | None = None,
) -> Tensor:
    """`hybridattn.index_topk` for this rank's tokens. Units are numbered within the whole sequence."""
    options = {"topk": topk, "block_size": block_size}
    keys = _gather(Call("index_topk", group), {"q": q, "k": k, "weights": weights}, "k", cu_seqlens, options)
    return keys.attend(indexer_ops.index_topk, q, weights, **options, backend=backend)


def latent_attention(
    q_nope: Tensor,
    q_rope: Tensor | None,
    kv: Rows,
    key_up: Tensor,
    value_up: Tensor,
    *,
    scale: float,
    form: Form | None = None,
    cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    group: Group = None,
    backend: Backend | None = None,
) -> Tensor:
    """MLA from its up-projections. Each rank expands the latents itself, if that form costs it less.

    Args:
        q_nope: [B,T,H,Kn].
        q_rope: [B,T,H,P], already rotated, or None.
        kv: this rank's rows [B,T,R+P], or a (latent, rope) pair.
        key_up: [H,Kn,R].
        value_up: [H,V,R].
        form: "absorbed" or "expanded" overrides the choice.

    Returns:
        [B,T,H,V].
    """
    tokens = {"q": q_nope if q_rope is None else (q_nope, q_rope), "kv": kv}
    options: dict[str, Any] = {
        "key_up": key_up,
        "value_up": value_up,
        "scale": scale,
        "window": window,
        "sinks": sinks,
    }
    keys = _gather(Call("latent_attention", group), tokens, "kv", cu_seqlens, options)
    if keys.key_bounds is not None:
        options |= {"cu_seqlens": keys.query_bounds, "cu_seqlens_k": keys.key_bounds}
        options["max_seq_len"] = keys.longest()
    out = latent_ops.latent_attention(q_nope, q_rope, keys.rows, **options, form=form, backend=backend)
    return depend_on(out, keys.gathered)


def gather_keys(
    rows: Rows, *, cu_seqlens: Tensor | None = None, group: Group = None
) -> tuple[Rows, dict[str, Tensor]]:
    """The rows that this rank's tokens can see, and the layout keywords with which any op reads them.

    One exchange then serves several ops: `index_scores(q, keys, weights, indices, **layout)`. If `rows`
    has a gradient, every rank's loss must depend on the result.
    """
    return _gather(Call("gather_keys", group), {"rows": rows}, "rows", cu_seqlens, {}).as_cache()


class _Keys(NamedTuple):
    gathered: Tensor  # Every rank's rows.
    rows: Rows  # From the start of this rank's first sequence to its last token.
    query_bounds: Tensor | None
    key_bounds: Tensor | None

    def longest(self) -> int:
        assert self.key_bounds is not None
        return max([1, *self.key_bounds.diff().tolist()])

    def as_cache(self) -> tuple[Rows, dict[str, Tensor]]:
        if self.key_bounds is None or self.query_bounds is None:
            return self.rows, {}
        pages, layout = packed_as_pages(self.rows, self.key_bounds, self.longest())
        return pages, {"cu_seqlens": self.query_bounds, **layout}

    def attend(self, op: Callable[..., Any], q: Rows, *rest: Tensor, **options: Any) -> Any:
        cache, layout = self.as_cache()
        results = op(q, cache, *rest, **layout, **options)
        if isinstance(results, Tensor):
            return depend_on(results, self.gathered)
        return tuple(depend_on(result, self.gathered) for result in results)


def _gather(
    call: Call, tokens: dict[str, Any], name: str, cu_seqlens: Tensor | None, options: dict[str, Any]
) -> _Keys:
    """Exchanges `tokens[name]`. The other tokens and the options only take part in the ranks' agreement."""
    with call.agreement():
        call.sharded(**tokens)
        call.replicated(cu_seqlens=cu_seqlens, **options)
        rows = tokens[name]
        halves(name, rows)
        joined = rows if isinstance(rows, Tensor) else torch.cat(list(rows), -1)
    shard = Shard.of(call, joined, cu_seqlens)
    gathered = call.concatenate(joined, call.token_counts, 1)
    visible = gathered[:, shard.start - shard.earlier_tokens : shard.start + joined.shape[1]]
    key_bounds = None
    if shard.cu_seqlens is not None:
        key_bounds = shard.cu_seqlens + shard.earlier_tokens
        key_bounds[0] = 0
    if isinstance(rows, Tensor):
        return _Keys(gathered, visible, shard.cu_seqlens, key_bounds)
    latent, rope = visible.split([half.shape[-1] for half in rows], -1)
    return _Keys(gathered, (latent, rope), shard.cu_seqlens, key_bounds)
