"""The mixer of compressed attention: a window of rows, and entries that each pool a group, in one softmax."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.mixers.state import Pool, PooledState, RowState
from hybridattn.ops.attention.api import RecentRows, mla, sparse_mla
from hybridattn.ops.indexer.api import index_topk

# Queries and outputs are many times wider than the hidden states, so only this many exist at once.
_QUERY_TILE = 1024


class Stream(NamedTuple):
    """New tokens on their way to becoming pooled rows."""

    members: Tensor  # [B,T,D]
    pool: Pool
    state: PooledState


class EntryIndexer(NamedTuple):
    """Selects among the entries."""

    keys: Stream
    queries: Callable[[slice], tuple[Tensor, Tensor]]  # of some tokens: [B,n,H,K] and the weights [B,n,H]
    topk: int


def compressed_mixer(
    queries: Callable[[slice], Tensor],
    rows: Tensor,
    state: RowState,
    *,
    tokens: int,
    scale: float,
    window: int,
    sinks: Tensor | None = None,
    entries: Stream | None = None,
    indexer: EntryIndexer | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Appends to all the states, then yields each tile of the `tokens` with its output [B,n,H,D].

    Args:
        queries: returns those [B,n,H,D] of some of the tokens, already normed and rotated.
        rows: what `state` takes. A row is key and value at once, and the queries are the last tokens.
        entries: without them there is only the window.
        indexer: without one, a query attends to every finished entry.
    """
    rows = state.append_rows(rows)
    options: dict[str, Any] = {"scale": scale, "sinks": sinks, "value_dim": rows.shape[2]}
    if entries is not None:
        pooled = entries.state.append(entries.members, entries.pool).to(rows.dtype)
        positions = (entries.state.seen - 1).clamp(min=0)
    if indexer is not None:
        keys = indexer.keys.state.append(indexer.keys.members, indexer.keys.pool)
    for span in _tiles(tokens):
        q, recent = queries(span).to(rows.dtype), _layout_up_to(span, tokens, rows, state.layout)
        if entries is None:
            yield span, mla(q, rows, window=window, **recent, **options)
            continue
        place: dict[str, Any] = {"every": entries.state.every, "positions": positions[:, span]}
        if "cu_seqlens" in recent:
            place["cu_seqlens"] = recent.pop("cu_seqlens")
        both = {**entries.state.layout, **place, "recent": RecentRows(rows, window, **recent), **options}
        if indexer is None or _keeps_all(indexer, span):
            yield span, mla(q, pooled, **both)
            continue
        with torch.no_grad():
            index_q, weights = indexer.queries(span)
            layout = indexer.keys.state.layout | place
            indices = index_topk(index_q.to(keys.dtype), keys, weights, indexer.topk, **layout)
        yield span, sparse_mla(q, pooled, indices, **both)


def _tiles(tokens: int) -> list[slice]:
    if torch.compiler.is_compiling():  # Cutting by size would compile anew for each length.
        return [slice(0, tokens)]
    return [slice(start, min(start + _QUERY_TILE, tokens)) for start in range(0, tokens, _QUERY_TILE)]


def _keeps_all(indexer: EntryIndexer, span: slice) -> bool:
    state = indexer.keys.state
    return not torch.compiler.is_compiling() and (state.earlier + span.stop) // state.every <= indexer.topk


def _layout_up_to(span: slice, tokens: int, rows: Tensor, layout: dict[str, Any]) -> dict[str, Any]:
    """The layout in which the queries of `span` are the last tokens."""
    if span.stop - span.start == tokens:
        return dict(layout)
    if (bounds := layout.get("cu_seqlens")) is None:
        length = rows.shape[1] - tokens + span.stop
        return layout | {"seq_lens": torch.full(rows.shape[:1], length, device=rows.device)}
    later = (bounds - span.stop).clamp(min=0).diff()
    within = bounds.clamp(span.start, span.stop) - span.start
    return layout | {"seq_lens": layout["seq_lens"] - later, "cu_seqlens": within}
