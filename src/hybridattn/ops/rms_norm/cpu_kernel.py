"""The RMS norm on the CPU. Kernels that normalise their inputs on the way use its steps too."""

import math

from hybridattn.backends.cpu.language import Floats, Record, inline, record, step
from hybridattn.backends.cpu.passes import (
    bytes_of,
    close_row,
    is_streamed,
    open_row,
    read_with_squares,
    store_result,
    write_result,
)
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    has_memory,
    kernel,
    new_matrix,
    next_phase,
    shared_bytes,
    spread_stride,
)
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    Tensor,
    count_rows,
    for_each_dtype,
    nth_row,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    add_scaled,
    address_of,
    ceil_div,
    dot,
    fill,
    floats_at,
    fma,
    lane_sum,
    load,
    matrix,
    splat,
    store,
    whole_pairs,
)

_ITEM_NUMBERS = 1 << 14
_STRIPES_PER_WORKER = 2


@record
class Normed(Record):
    """The part of a job that a `Norm` fills."""

    norm_weight: Tensor
    norm_offset: float
    norm_eps: float


@record
class Job(Normed):
    x: Tensor
    out: Tensor


@record
class BackwardJob(Normed):
    x: Tensor
    grad_out: Tensor
    trains_weight: bool
    grad_x: Tensor
    grad_weight: Tensor
    threads: int


@step
def read_scales(job: Normed, scales: Floats, group: int = 0) -> None:
    read_row(scales, row_of(job.norm_weight, group), job.norm_weight.width)
    for at in range(0, job.norm_weight.width, LANES):
        store(scales + at, load(scales + at) + job.norm_offset)


@inline
def _count_groups(job: Normed) -> int:
    return job.norm_weight.size0 if job.norm_weight.axes == 2 else 1


@inline
def _group_of(row: int, groups: int) -> int:
    return row % groups if groups > 1 else 0  # Narrow rows would feel a division.


@inline
def _inverse_rms(job: Normed, squares: float) -> float:
    return 1.0 / math.sqrt(squares / job.norm_weight.width + job.norm_eps)


@step
def normalise(job: Normed, row: Floats, scales: Floats) -> None:
    factor = _inverse_rms(job, dot(row, row, job.norm_weight.width))
    for at in range(0, job.norm_weight.width, LANES):
        store(row + at, load(row + at) * factor * load(scales + at))


@for_each_dtype
def _normalise_into(dtype: int, job: Job, out: int, row: Floats, scales: Floats, factor: float) -> None:
    streamed = is_streamed(job.out, bytes_of(job.out)) and out != address_of(row)
    for at in range(0, job.x.width, PAIR):
        first = load(row + at) * factor * load(scales + at)
        second = load(row + at + LANES) * factor * load(scales + at + LANES)
        store_result(dtype, out, at, first, second, FETCH_DISTANCE, streamed)


@kernel
def forward(job: Job, worker: Worker) -> None:
    rows, width, groups = count_rows(job.x), job.x.width, _count_groups(job)
    held = new_matrix(worker, 2, whole_pairs(width) + LANES)
    scales = new_matrix(worker, groups, whole_pairs(width))
    if not has_memory(worker):
        return
    for group in range(groups):
        read_scales(job, scales[group], group)
    run, factor = _ITEM_NUMBERS // max(width, 1) + 1, 0.0
    for item in claim(worker, ceil_div(rows, run)):
        first, end = item * run, min(item * run + run, rows)
        # A row is written while the next one's square root is on its way.
        for index in range(first, end + 1):
            earlier = factor
            if index < end:
                factor = _inverse_rms(job, read_with_squares(held[index & 1], nth_row(job.x, index), width))
            if index > first:
                row, out = held[~index & 1], nth_row(job.out, index - 1)
                opened, own = open_row(row, out, width), scales[_group_of(index - 1, groups)]
                _normalise_into(opened.dtype, job, opened.address, row, own, earlier)
                close_row(out, opened, width)


@step
def _differentiate(
    job: BackwardJob, grad: Floats, row: Floats, factor: float, scales: Floats, weight_sums: Floats
) -> None:
    """Turns the gradient of a row's result into that of the row, and adds its term to the weight's."""
    width, overlap = job.x.width, splat(0.0)
    for at in range(0, width, LANES):
        unit, incoming = load(row + at) * factor, load(grad + at)
        if job.trains_weight:
            store(weight_sums + at, fma(incoming, unit, load(weight_sums + at)))
        scaled = incoming * load(scales + at)
        overlap = fma(scaled, unit, overlap)
        store(row + at, unit)
        store(grad + at, scaled)
    along = splat(-lane_sum(overlap) / width)
    for at in range(0, width, LANES):
        store(grad + at, fma(load(row + at), along, load(grad + at)) * factor)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    """A work item is a stripe of rows with its own sums for the weight, which are added in a fixed order."""
    rows, width, stripes = count_rows(job.x), job.x.width, _STRIPES_PER_WORKER * job.threads
    groups, stride = _count_groups(job), spread_stride(width)
    held, scales = new_matrix(worker, 2, whole_pairs(width) + LANES), new_matrix(worker, groups, width)
    row, grad, streamed = held[0], held[1], is_streamed(job.grad_x, rows * width * job.grad_x.step)
    sums = matrix(floats_at(shared_bytes(worker, 4 * stripes * groups * stride)), groups * stride)
    if not has_memory(worker):
        return
    for group in range(groups):
        read_scales(job, scales[group], group)
    for stripe in claim(worker, stripes):
        fill(sums[stripe], 0.0, groups * stride)
        for index in range(stripe * rows // stripes, (stripe + 1) * rows // stripes):
            factor = _inverse_rms(job, read_with_squares(row, nth_row(job.x, index), width))
            read_with_squares(grad, nth_row(job.grad_out, index), width)
            group = _group_of(index, groups)
            _differentiate(job, grad, row, factor, scales[group], sums[stripe] + group * stride)
            write_result(nth_row(job.grad_x, index), grad, width, FETCH_DISTANCE, streamed)
    if job.trains_weight:
        next_phase(worker)
        if worker.rank == 0:
            for stripe in range(1, stripes):
                add_scaled(sums[0], sums[stripe], 1.0, groups * stride)
            for group in range(groups):
                write_row(row_of(job.grad_weight, group), sums[0] + group * stride, width)
