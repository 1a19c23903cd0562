"""Indexer training as its definition: a query at a time, in float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.merge.reference import softmax_with_sink
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import sequence_keys, visible_keys


def index_scores(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, *layout: Any) -> Tensor:
    out = q.new_full(indices.shape, -torch.inf, dtype=torch.float64)
    out = out + zero_from(q, k, weights)
    for query, keys, members in _selected_keys(k, 0, indices, *layout):
        scores = weights[query].double() @ (q[query].double() @ k[keys].double().T).relu()
        out[query] = torch.where(members, scores, -torch.inf).max(1).values
    return out.to(accumulator_dtype(q))


def indexer_target(
    q: Tensor, kv: Tensor, q_rope: Tensor | None, kv_rope: Tensor | None, *rest: Any
) -> Tensor:
    sinks, scale, window, indices, *layout = rest
    out = q.new_zeros(indices.shape, dtype=torch.float64)
    queries = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    for query, keys, members in _selected_keys(kv, window, indices, *layout):
        rows = kv[keys] if kv_rope is None else torch.cat([kv[keys], kv_rope[keys]], -1)
        rows = decode_rows(rows, q.shape[3]) if kv.dtype is torch.uint8 else rows
        logits = torch.where(members, scale * (queries[query] @ rows.double().T)[:, None], -torch.inf)
        mass = softmax_with_sink(logits.flatten(1), sinks)[0].view_as(logits).sum((0, 2))
        out[query] = mass / mass.sum()
    return out.to(accumulator_dtype(q))


def _selected_keys(
    cache: Tensor, window: int, indices: Tensor, *layout: Any
) -> Iterator[tuple[tuple[int, int], tuple[Tensor, Tensor], Tensor]]:
    """For each query with a key: its index, those of its keys, and which [topk, keys] unit holds which."""
    page_table, seq_lens, seq_starts, cu_seqlens, positions, block_size, causal = layout
    for n, (row, span) in enumerate(sequence_spans(indices, cu_seqlens)):
        pages, rows = sequence_keys(n, cache, page_table, seq_lens, None)
        visible = visible_keys(n, (row, span), rows, seq_starts, positions, window, causal)
        unit_of_key = torch.arange(len(rows), device=rows.device) // block_size
        for token, seen in enumerate(visible, span.start):
            members = (indices[row, token, :, None] == unit_of_key) & seen
            used = members.any(0)
            if used.any():
                yield (row, token), (pages[used], rows[used]), members[:, used]
