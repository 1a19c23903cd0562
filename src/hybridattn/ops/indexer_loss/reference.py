"""Indexer training as its definition: a query at a time, in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.indexer_loss.records import Scoring, Targeting, selected_units
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import Places, sequence_places
from hybridattn.ops.rows.softmax import softmax_with_sink
from hybridattn.ops.rows.visibility import visible_keys


def index_scores(call: Scoring) -> Tensor:
    q, k, weights = call.queries.main, call.keys.main[:, :, 0], call.weights
    out = q.new_full(selected_units(call).shape, -torch.inf, dtype=torch.float64)
    out = out + zero_from(q, k, weights)
    for query, keys, members in _selected_keys(call):
        scores = weights[query].double() @ (q[query].double() @ k[keys].double().T).relu()
        out[query] = torch.where(members, scores, -torch.inf).max(1).values
    return out.to(accumulator_dtype(q))


def indexer_target(call: Targeting) -> Tensor:
    (q, q_rope), kv, kv_rope = call.queries, call.keys.main[:, :, 0], call.keys.rope
    out = q.new_zeros(selected_units(call).shape, dtype=torch.float64)
    queries = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    for query, keys, members in _selected_keys(call):
        rows = kv[keys] if kv_rope is None else torch.cat([kv[keys], kv_rope[keys]], -1)
        rows = decode_rows(rows, q.shape[3]) if kv.dtype is torch.uint8 else rows
        logits = torch.where(members, call.scale * (queries[query] @ rows.double().T)[:, None], -torch.inf)
        mass = softmax_with_sink(logits.flatten(1), call.sinks)[0].view_as(logits).sum((0, 2))
        out[query] = mass / mass.sum()
    return out.to(accumulator_dtype(q))


def _selected_keys(call: Scoring | Targeting) -> Iterator[tuple[tuple[int, int], Places, Tensor]]:
    """For each query with a key: its index, its keys' places, and which [topk, keys] unit holds which."""
    indices = selected_units(call)
    for n, (row, span) in enumerate(sequence_spans(indices, call.layout.cu_seqlens)):
        pages, rows = sequence_places(call, n)
        unit_of_key = torch.arange(len(rows), device=rows.device) // call.selection.block_size
        for token, seen in enumerate(visible_keys(call.visibility, n, (row, span), rows), span.start):
            members = (indices[row, token, :, None] == unit_of_key) & seen
            used = members.any(0)
            if used.any():
                yield (row, token), Places(pages[used], rows[used]), members[:, used]
