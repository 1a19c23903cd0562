"""Softmax attention as its definition: every score in memory, in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.merge.reference import softmax_with_sink
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import sequence_keys, visible_keys


def attend(
    q: Tensor,
    q_rope: Tensor | None,
    k: Tensor,
    k_rope: Tensor | None,
    v: Tensor | None,
    indices: Tensor | None,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    positions: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    value_dim: int,
    block_size: int,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    queries = (q if q_rope is None else torch.cat([q, q_rope], -1)).double()
    zero = zero_from(queries, k, k_rope, v, sinks)
    out, lse = queries.new_zeros(*q.shape[:3], value_dim) + zero, queries.new_zeros(q.shape[:3]) + zero
    for n, span in enumerate(sequence_spans(q, cu_seqlens)):
        pages, rows = sequence_keys(n, k, page_table, seq_lens, cu_seqlens_k)
        counts = visible_keys(n, span, rows, seq_starts, positions, window, causal).long()
        if indices is not None:
            own = indices[span]
            counts = counts * (
                _times_selected(own, len(rows), block_size) if v is None else own[:, : len(rows)]
            )
        # Rows that no query counts may hold NaN, so they are not even read.
        used = counts.any(0)
        at, counts = (pages[used], rows[used]), counts[:, used]
        keys = decode_rows(k[at], q.shape[3]) if k.dtype is torch.uint8 else k[at]
        keys = (keys if k.ndim == 4 else keys[:, None]).double()  # [S, H or 1, K]
        values = keys[..., :value_dim] if v is None else v[at].double()
        if k_rope is not None:
            keys = torch.cat([keys, k_rope[at][:, None].expand(-1, keys.shape[1], -1).double()], -1)
        scores = scale * torch.einsum("thk,shk->ths", queries[span], keys)
        logits = torch.where(counts[:, None] > 0, scores + counts[:, None].double().log(), -torch.inf)
        weights, lse[span] = softmax_with_sink(logits, sinks)
        out[span] = torch.einsum("ths,shv->thv", weights, values)
    return out.to(q.dtype), lse.to(accumulator_dtype(q))


def _times_selected(units: Tensor, keys: int, block_size: int) -> Tensor:
    unit_count = -(-keys // block_size)
    units = torch.where((units >= 0) & (units < unit_count), units.long(), unit_count)
    times = units.new_zeros(len(units), unit_count + 1).scatter_add_(1, units, torch.ones_like(units))
    return times[:, torch.arange(keys, device=units.device) // block_size]
