"""Softmax attention as its definition: every score in memory, in float64."""

import torch
from torch import Tensor

from hybridattn.ops.attention.records import Attention
from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import sequence_places
from hybridattn.ops.rows.softmax import softmax_with_sink
from hybridattn.ops.rows.visibility import visible_keys


def attend(call: Attention) -> tuple[Tensor, Tensor]:
    (q, q_rope), (k, k_rope, v), selection = call.queries, call.keys, call.selection
    queries = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    zero, key_heads = zero_from(queries, k, k_rope, v, call.sinks), k.shape[2]
    out, lse = queries.new_zeros(*q.shape[:3], call.value_dim) + zero, queries.new_zeros(q.shape[:3]) + zero
    for n, span in enumerate(sequence_spans(q, call.layout.cu_seqlens)):
        pages, rows = sequence_places(call, n)
        counts = visible_keys(call.visibility, n, span, rows).long()
        if selection.indices is not None:
            counts = counts * _times_selected(selection.indices[span], len(rows), selection.block_size)
        if selection.mask is not None:
            counts = counts * selection.mask[span][:, : len(rows)]
        # Rows that no query counts may hold NaN, so they are not even read.
        used = counts.any(0)
        at, counts = (pages[used], rows[used]), counts[:, used]
        keys = (decode_rows(k[at], q.shape[3]) if k.dtype is torch.uint8 else k[at]).double()  # [S,G,K]
        values = keys[..., : call.value_dim] if v is None else v[at].double()
        if k_rope is not None:
            keys = torch.cat([keys, k_rope[at][:, None].expand(-1, key_heads, -1).double()], -1)
        groups = queries[span].unflatten(1, (key_heads, q.shape[2] // key_heads))
        scores = call.scale * torch.einsum("tghk,sgk->tghs", groups, keys).flatten(1, 2)
        logits = torch.where(counts[:, None] > 0, scores + counts[:, None].double().log(), -torch.inf)
        weights, lse[span] = softmax_with_sink(logits, call.sinks)
        out[span] = torch.einsum("tghs,sgv->tghv", weights.unflatten(1, groups.shape[1:3]), values).flatten(
            1, 2
        )
    return out.to(torch.float32 if call.float32_out else q.dtype), lse.to(accumulator_dtype(q))


def _times_selected(units: Tensor, keys: int, block_size: int) -> Tensor:
    unit_count = -(-keys // block_size)
    units = torch.where((units >= 0) & (units < unit_count), units.long(), unit_count)
    times = units.new_zeros(len(units), unit_count + 1).scatter_add_(1, units, torch.ones_like(units))
    return times[:, torch.arange(keys, device=units.device) // block_size]
