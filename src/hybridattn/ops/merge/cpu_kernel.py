"""Merging by log-sum-exp, and its gradient, on the CPU."""

import math

from hybridattn.backends.cpu.language import Floats, Record, record, step
from hybridattn.backends.cpu.passes import prefetch_two, whole_row
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim_runs,
    flush_denormals,
    has_memory,
    kernel,
    new_floats,
)
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    Tensor,
    float_at,
    for_each_dtype,
    load_as,
    prefetch_after,
    row_of,
    set_float,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import PAIR, dot, fill, fma, load, scale_row, splat, store
from hybridattn.ops.rows.cpu.sinks import share_of_keys

_ITEM_ROWS = 32


@record
class Job(Record):
    outputs: Tensor
    lses: Tensor
    sinks: Tensor


@record
class ForwardJob(Job):
    out: Tensor
    lse: Tensor


@record
class BackwardJob(Job):
    grad_outputs: Tensor
    grad_lses: Tensor
    grad_sinks: Tensor
    grad_out: Tensor
    grad_lse: Tensor


@step
def _weigh_parts(job: Job, weights: Floats, row: int, head: int) -> tuple[float, float]:
    """Fills in the softmax of the parts' LSEs. Returns the merged LSE, and the share that the sink leaves."""
    parts, highest, total = job.lses.size0, -math.inf, 0.0
    for part in range(parts):
        weights[part] = float_at(job.lses, part, row, head)
        highest = highest if weights[part] <= highest else weights[part]
    if highest == -math.inf:
        fill(weights, 0.0, parts)
        return highest, 1.0
    for part in range(parts):
        weights[part] = math.exp(weights[part] - highest)
        total += weights[part]
    scale_row(weights, weights, 1 / total, parts)
    return highest + math.log(total), share_of_keys(job.sinks, head, highest, math.log(total))


@for_each_dtype
def _add_part(dtype: int, merged: Floats, output: int, weight: float, width: int) -> None:
    for c in range(0, width, PAIR):
        prefetch_two(dtype, output + FETCH_DISTANCE, c)
        store(merged + c, fma(load_as(dtype, output, c), splat(weight), load(merged + c)))
        d = c + LANES
        store(merged + d, fma(load_as(dtype, output, d), splat(weight), load(merged + d)))


@kernel
def forward(job: ForwardJob, worker: Worker) -> None:
    parts, heads, width = job.outputs.size0, job.outputs.size2, job.outputs.width
    weights, spare, merged = new_floats(worker, parts), new_floats(worker, width), new_floats(worker, width)
    if not has_memory(worker):
        return
    flush_denormals(False)  # as attention does, for very small values
    count = job.outputs.size1 * heads
    for index in claim_runs(worker, count, _ITEM_ROWS):
        row, head = index // heads, index % heads
        lse, share = _weigh_parts(job, weights, row, head)
        fill(merged, 0.0, width)
        for part in range(parts):
            if weights[part] != 0:
                output = whole_row(spare, row_of(job.outputs, part, row, head), width)
                _add_part(output.dtype, merged, output.address, weights[part] * share, width)
        prefetch_after(row_of(job.out, row, head), width)
        write_row(row_of(job.out, row, head), merged, width)
        set_float(job.lse, row, head, 0, lse)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    parts, heads, width = job.outputs.size0, job.outputs.size2, job.outputs.width
    weights, agreements = new_floats(worker, parts), new_floats(worker, parts)
    spare, spare_grad = new_floats(worker, width), new_floats(worker, width)
    if not has_memory(worker):
        return
    flush_denormals(False)  # as attention does, for very small values
    count = job.outputs.size1 * heads
    for index in claim_runs(worker, count, _ITEM_ROWS):
        row, head = index // heads, index % heads
        share = _weigh_parts(job, weights, row, head)[1]
        grad = view_row(spare_grad, row_of(job.grad_out, row, head), width)
        delta = 0.0  # grad . merged output
        for part in range(parts):
            agreements[part] = 0.0
            if weights[part] != 0:
                output = view_row(spare, row_of(job.outputs, part, row, head), width)
                agreements[part] = share * dot(grad, output, width)
            delta += weights[part] * agreements[part]
            scale_row(spare, grad, weights[part] * share, width)
            write_row(row_of(job.grad_outputs, part, row, head), spare, width)
        common = float_at(job.grad_lse, row, head) - share * delta
        for part in range(parts):
            grad_lse = weights[part] * (agreements[part] + common) if weights[part] != 0 else 0.0
            set_float(job.grad_lses, part, row, head, grad_lse)
        set_float(job.grad_sinks, row, head, 0, (share - 1) * delta)
