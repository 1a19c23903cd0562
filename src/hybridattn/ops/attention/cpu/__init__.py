"""Launches the CPU's attention kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel, thread_count
from hybridattn.ops.attention.records import (
    Attended,
    Attention,
    AttentionBackward,
    AttentionGradients,
    over_recent,
)
from hybridattn.ops.rows.cpu import job_size, operand_fields
from hybridattn.ops.rows.records import Recent

_STRIPE_BYTES = 1 << 30


class _Striped(NamedTuple):
    """Where the kernel sums gradients, with None for those that are not wanted."""

    grad_q: Tensor
    grad_q_rope: Tensor
    grad_k: Tensor | None
    grad_k_rope: Tensor | None
    grad_v: Tensor | None
    grad_recent: Tensor | None
    grad_recent_rope: Tensor | None
    stripes: int


_FORWARD = Kernel(
    "hybridattn.ops.attention.cpu.forward:forward",
    Attention,
    Attended,
    absent=["nothing"],
    unused=["float32_out"],  # `out` says so itself.
    renamed=operand_fields(),
)
_BACKWARD = Kernel(
    "hybridattn.ops.attention.cpu.backward:backward",
    AttentionBackward,
    _Striped,
    absent=["nothing"],
    unused=["float32_out"],
    renamed=operand_fields("forward_")
    | {f"recent_{name}": f"forward_recent_{name}" for name in Recent._fields},
)


def attend(call: Attention, results: Attended) -> None:
    recent = call.recent
    if recent is None:
        _FORWARD(call, results, size=job_size(call))
        return
    # A tile's format follows from the first source, and may rely on channels that lie side by side.
    recent = recent._replace(main=_dense_rows(recent.main), rope=_dense_rows(recent.rope))
    _FORWARD(call._replace(recent=recent), results, size=job_size(call) + job_size(over_recent(call, recent)))


def _dense_rows(rows: Any) -> Any:
    return rows if rows is None or rows.stride(-1) == 1 else rows.contiguous()


def attend_backward(call: AttentionBackward, gradients: AttentionGradients) -> None:
    """Workers never add to the same row. Each takes a *stripe* of one key head's tiles, with its own sums."""
    q, key_heads = call.forward.queries.main, call.forward.keys.main.shape[2]
    totals = gradients[2:]
    affordable = _STRIPE_BYTES // (sum(total.nbytes for total in totals) + 1)
    stripes = max(1, min(-(-thread_count() // key_heads), affordable, q.shape[0] * q.shape[1]))

    def striped(total: Tensor, copies: int) -> Tensor | None:
        if not total.numel():
            return None
        return total if copies == 1 else total.new_zeros(copies * len(total), *total.shape[1:])

    # All key heads add to the same rope rows.
    parts = [striped(x, stripes * n) for x, n in zip(totals, (1, key_heads, 1, 1, 1))]
    _BACKWARD(call, _Striped._make((gradients.grad_q, gradients.grad_q_rope, *parts, stripes)))
    for total, part in zip(totals, parts):
        if part is not None and part is not total:
            torch.sum(part.view(-1, *total.shape), 0, out=total)
