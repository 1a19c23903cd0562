"""The RMS norm on the CPU. Kernels that normalise their inputs on the way use its steps too."""

import math

from hybridattn.backends.cpu.language import Floats, Record, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import Tensor, count_rows, nth_row, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import ceil_div, dot, load, store

_ITEM_NUMBERS = 1 << 14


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


@step
def read_scales(job: Normed, scales: Floats) -> None:
    read_row(scales, row_of(job.norm_weight), job.norm_weight.width)
    for at in range(0, job.norm_weight.width, LANES):
        store(scales + at, load(scales + at) + job.norm_offset)


@step
def normalise(job: Normed, row: Floats, scales: Floats) -> None:
    width = job.norm_weight.width
    factor = 1.0 / math.sqrt(dot(row, row, width) / width + job.norm_eps)
    for at in range(0, width, LANES):
        store(row + at, load(row + at) * factor * load(scales + at))


@kernel
def forward(job: Job, worker: Worker) -> None:
    rows, width = count_rows(job.x), job.x.width
    row, scales = new_floats(worker, width), new_floats(worker, width)
    if not has_memory(worker):
        return
    read_scales(job, scales)
    run = _ITEM_NUMBERS // max(width, 1) + 1
    for item in claim(worker, ceil_div(rows, run)):
        for index in range(item * run, min(item * run + run, rows)):
            read_row(row, nth_row(job.x, index), width)
            normalise(job, row, scales)
            write_row(nth_row(job.out, index), row, width)
