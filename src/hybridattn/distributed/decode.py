"""Decoding over a sharded cache: every rank has the same queries, and only partial results travel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridattn.distributed.exchange import Call, Group
from hybridattn.ops.attention.api import mla, sparse_mla
from hybridattn.ops.common.dispatch import Backend
from hybridattn.ops.indexer.api import index_topk
from hybridattn.ops.indexer_loss.api import index_scores
from hybridattn.ops.merge.api import merge_attention
from hybridattn.ops.rows.operands import Rows


def mla_decode(
    q: Rows,
    kv: Rows,
    *,
    scale: float,
    value_dim: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_starts: Tensor | None = None,
    newest_rank: int = -1,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> Any:
    """`hybridattn.mla` over all ranks' caches, merged by LSE. Every rank gets the whole result.

    Args:
        q, cu_seqlens, sinks: the same on every rank.
        kv, seq_lens, page_table, seq_starts: this rank's share of each sequence's rows, which may be any
            of them, or none.
        newest_rank: the rank whose share ends with the queries' own rows, and so needs the causal mask.
            By default the last. It does not matter with one query a sequence.
    """
    layout: dict[str, Any] = {"seq_lens": seq_lens, "page_table": page_table, "seq_starts": seq_starts}
    attend = partial(mla, q, kv, value_dim=value_dim, **layout)
    options = {"scale": scale, "cu_seqlens": cu_seqlens}
    return _merge(Call("mla_decode", group), attend, options, newest_rank, sinks, return_lse, backend)


def sparse_mla_decode(
    q: Rows,
    kv: Rows,
    indices: Tensor,
    *,
    scale: float,
    block_size: int = 1,
    value_dim: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_starts: Tensor | None = None,
    newest_rank: int = -1,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> Any:
    """`mla_decode` over a selection. `indices` number units within this rank's share of the sequence."""
    layout: dict[str, Any] = {"seq_lens": seq_lens, "page_table": page_table, "seq_starts": seq_starts}
    attend = partial(sparse_mla, q, kv, indices, value_dim=value_dim, **layout)
    options = {"scale": scale, "cu_seqlens": cu_seqlens, "block_size": block_size}
    return _merge(Call("sparse_mla_decode", group), attend, options, newest_rank, sinks, return_lse, backend)


@torch.no_grad()
def index_topk_decode(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    block_size: int = 1,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_starts: Tensor | None = None,
    newest_rank: int = -1,
    group: Group = None,
    backend: Backend | None = None,
) -> Tensor:
    """Selects the best `topk` units over all ranks' caches, which must hold whole units.

    Ties go to the lower rank, then the lower unit. The keywords are those of `mla_decode`.

    Returns:
        int32 [B,T,topk]: this rank's part of the selection, ascending, then -1, for `sparse_mla_decode`.
    """
    call = Call("index_topk_decode", group)
    with call.agreement():
        options: dict[str, Any] = {"block_size": block_size, "cu_seqlens": cu_seqlens}
        call.replicated(q=q, topk=topk, newest_rank=newest_rank, **options)
        options |= {"seq_lens": seq_lens, "page_table": page_table, "seq_starts": seq_starts}
        options |= {"causal": _is_newest(call, newest_rank), "backend": backend}
        units = index_topk(q, k, weights, topk, **options)
        scores = index_scores(q, k, weights, units, **options)
    # Any real unit goes before an empty place.
    lowest = torch.finfo(scores.dtype).min
    scores = scores.nan_to_num(lowest, torch.inf, lowest).masked_fill(units < 0, -torch.inf)
    candidates = call.gather(scores).movedim(0, 2).flatten(2)
    best = candidates.argsort(descending=True, stable=True)[..., :topk]
    chosen = torch.zeros_like(candidates, dtype=torch.bool).scatter_(2, best, True)
    dropped = ~chosen.narrow(2, call.rank * topk, topk)
    return units.masked_fill(dropped, -1).gather(2, dropped.argsort(stable=True))


def _is_newest(call: Call, newest_rank: int) -> bool:
    if not -call.ranks <= newest_rank < call.ranks:
        raise ValueError(f"newest_rank is {newest_rank}, but the group has {call.ranks} ranks")
    return call.rank == newest_rank % call.ranks


def _merge(
    call: Call,
    attend: Callable[..., Any],
    options: dict[str, Any],
    newest_rank: int,
    sinks: Tensor | None,
    return_lse: bool,
    backend: Backend | None,
) -> Any:
    with call.agreement():
        out, lse = attend(**options, causal=_is_newest(call, newest_rank), return_lse=True, backend=backend)
        call.replicated(output=out, newest_rank=newest_rank, sinks=sinks, **options)
    parts = call.gather(torch.cat([out.to(lse.dtype), lse[..., None]], -1))
    merged, lse = merge_attention(parts[..., :-1], parts[..., -1], sinks=sinks, backend=backend)
    return (merged.to(out.dtype), lse) if return_lse else merged.to(out.dtype)
