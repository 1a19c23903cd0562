"""Softmax attention as its definition: every score in memory, in float64."""

import torch
from torch import Tensor

from hybridattn.ops.attention.records import Attention, over_recent
from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import sequence_places
from hybridattn.ops.rows.softmax import softmax_with_sink
from hybridattn.ops.rows.visibility import visible_keys


def attend(call: Attention) -> tuple[Tensor, Tensor]:
    (q, q_rope), key_heads = call.queries, call.keys.main.shape[2]
    sources = [call] if call.recent is None else [call, over_recent(call, call.recent)]
    queries = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    zero = zero_from(queries, call.sinks, *(x for source in sources for x in source.keys))
    out, lse = queries.new_zeros(*q.shape[:3], call.value_dim) + zero, queries.new_zeros(q.shape[:3]) + zero
    for n, span in enumerate(sequence_spans(q, call.layout.cu_seqlens)):
        keys, values, counts = map(torch.cat, zip(*(_rows_of(source, n, span) for source in sources)))
        groups = queries[span].unflatten(1, (key_heads, q.shape[2] // key_heads))
        scores = call.scale * torch.einsum("tghk,sgk->tghs", groups, keys)
        counts = counts.permute(2, 1, 0)[:, :, None]
        logits = torch.where(counts > 0, scores + counts.double().log(), -torch.inf)
        weights, lse[span] = softmax_with_sink(logits.flatten(1, 2), call.sinks)
        weights = weights.unflatten(1, groups.shape[1:3])
        out[span] = torch.einsum("tghs,sgv->tghv", weights, values).flatten(1, 2)
    return out.to(torch.float32 if call.float32_out else q.dtype), lse.to(accumulator_dtype(q))


def _rows_of(call: Attention, n: int, span: tuple[int, slice]) -> tuple[Tensor, Tensor, Tensor]:
    """Sequence `n`'s keys [S,G,K] and values [S,G,V], and how often each query counts them, [S,G,T]."""
    (k, k_rope, v), (pages, rows) = call.keys, sequence_places(call, n)
    counts = _counts(call, n, span, rows).expand(-1, k.shape[2], -1).permute(2, 1, 0)
    # Rows that no query counts may hold NaN, so they are left out, or made zero for one key head.
    used = counts.flatten(1).any(1)
    at, counts = (pages[used], rows[used]), counts[used]
    keys = (decode_rows(k[at], call.queries.main.shape[3]) if k.dtype is torch.uint8 else k[at]).double()
    values = keys[..., : call.value_dim] if v is None else v[at].double()
    if k_rope is not None:
        keys = torch.cat([keys, k_rope[at][:, None].expand(-1, k.shape[2], -1).double()], -1)
    counted = counts.any(2, keepdim=True)
    return keys.where(counted, 0), values.where(counted, 0), counts


def _counts(call: Attention, n: int, span: tuple[int, slice], rows: Tensor) -> Tensor:
    """How often each query counts each key, as [T,G,S] or [T,1,S]."""
    selection, seen = call.selection, visible_keys(call.visibility, n, span, rows)[:, None]
    if selection.mask is not None:
        return (seen & selection.mask[span][:, None, : len(rows)]).long()
    if selection.indices is None or not len(rows):
        return seen.long()
    units, key = selection.indices[span].long(), torch.arange(len(rows), device=rows.device)
    units = units if units.ndim == 3 else units[:, None]
    start = 0 if selection.unit_starts is None else int(selection.unit_starts[n])
    if selection.unfinished:
        end = ((key + 1) * seen).amax(2, keepdim=True)
        units = torch.cat([units, ((end - start) // selection.block_size).expand(-1, units.shape[1], 1)], 2)
    unit_count = -(-len(rows) // selection.block_size)
    units = torch.where((units >= 0) & (units < unit_count), units, unit_count)
    times = units.new_zeros(*units.shape[:2], unit_count + 1).scatter_add_(2, units, torch.ones_like(units))
    return times[..., (key - start).clamp(min=0) // selection.block_size] * (seen & (key >= start))
