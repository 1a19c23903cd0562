"""Launches the CPU's attention kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel, thread_count
from hybridattn.ops.attention.cpu.partition import Partition, choose_partition
from hybridattn.ops.attention.records import (
    Attended,
    Attention,
    AttentionBackward,
    AttentionGradients,
    over_recent,
)
from hybridattn.ops.rows.cpu import job_size, operand_fields
from hybridattn.ops.rows.records import Recent


class _Sums(NamedTuple):
    """Where the kernel sums gradients, with None for those that are not wanted."""

    grad_q: Tensor | None
    grad_q_rope: Tensor | None
    grad_k: Tensor | None
    grad_k_rope: Tensor | None
    grad_v: Tensor | None
    grad_recent: Tensor | None
    grad_recent_rope: Tensor | None


_FORWARD = Kernel(
    "hybridattn.ops.attention.cpu.forward:forward",
    Attention,
    Attended,
    absent=["nothing"],
    unused=["float32_out"],  # The kernel reads the dtype from `out`.
    renamed=operand_fields(),
    any_length=["k", "k_rope", "v", "page_table"],
)
_BACKWARD = Kernel(
    "hybridattn.ops.attention.cpu.backward:backward",
    AttentionBackward,
    _Sums,
    Partition,
    absent=["nothing"],
    unused=["float32_out", "written_once"],
    renamed=operand_fields("forward_")
    | {f"recent_{name}": f"forward_recent_{name}" for name in Recent._fields},
)


def attend(call: Attention, results: Attended) -> None:
    recent = call.recent
    if recent is None:
        _FORWARD(call, results, size=job_size(call))
        return
    # The kernel picks its matmuls from the first source of rows, and they may need a last stride of 1.
    recent = recent._replace(main=_dense_rows(recent.main), rope=_dense_rows(recent.rope))
    _FORWARD(call._replace(recent=recent), results, size=job_size(call) + job_size(over_recent(call, recent)))


def _dense_rows(rows: Any) -> Any:
    return rows if rows is None or rows.stride(-1) == 1 else rows.contiguous()


def attend_backward(call: AttentionBackward, gradients: AttentionGradients) -> None:
    forward, numbers = call.forward, [total.numel() for total in gradients]
    cut = choose_partition(forward, 4 * sum(numbers[:2]), 4 * sum(numbers[2:]), thread_count())
    # All key heads add to the same rope rows.
    copies = *[cut.shards] * 2, cut.stripes, cut.stripes * forward.keys.main.shape[2], *[cut.stripes] * 3
    sums = _Sums._make(map(_with_copies, gradients, copies))
    for part in () if cut.clears else sums[2:]:
        if part is not None:
            part.zero_()
    _BACKWARD(call, sums, cut)
    for total, part in zip(gradients, sums):
        if part is not None and part is not total:
            parts = part.view(-1, *total.shape)
            if total.dtype is part.dtype:
                torch.sum(parts, 0, out=total)
            else:
                total.copy_(parts.sum(0))


def _with_copies(total: Tensor, copies: int) -> Tensor | None:
    if not total.numel():
        return None
    if copies == 1:
        return total
    return total.new_empty(copies * total.shape[0], *total.shape[1:], dtype=torch.float32)
