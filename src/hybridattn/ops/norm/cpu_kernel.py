"""The gated RMS norm and its gradient on the CPU."""

import math

from hybridattn.backends.cpu.language import Floats, Record, inline, record, step
from hybridattn.backends.cpu.maths import fill_smalls, quick_sigmoid, sigmoid, sigmoid_slope, silu_slope
from hybridattn.backends.cpu.passes import (
    bytes_of,
    close_row,
    is_streamed,
    open_row,
    prefetch_two,
    read_with_squares,
    store_result,
    whole_row,
)
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, claim_runs, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    Tensor,
    for_each_dtype,
    load_as,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    add_scaled,
    dot,
    fill,
    fma,
    load,
    store,
    whole_pairs,
)

_ITEM_NUMBERS = 1 << 14


@record
class Inputs(Record):
    x: Tensor
    gate: Tensor
    weight: Tensor
    eps: float
    silu: bool


@record
class Job(Inputs):
    out: Tensor


@record
class BackwardJob(Inputs):
    grad_out: Tensor
    grad_x: Tensor
    grad_gate: Tensor
    grad_weight: Tensor  # [stripes,V]


@step
def _read_weight(out: Floats, job: Inputs) -> None:
    if job.weight.present:
        read_row(out, row_of(job.weight), job.x.width)
    else:
        fill(out, 1.0, job.x.width)


@inline
def _inverse_rms(job: Inputs, squares: float) -> float:
    return 1.0 / math.sqrt(squares / job.x.width + job.eps)


@for_each_dtype
def _open_gates(dtype: int, job: Job, out: Floats, gate: int) -> None:
    for c in range(0, job.x.width, PAIR):
        prefetch_two(dtype, gate + FETCH_DISTANCE, c)
        first, second = load_as(dtype, gate, c), load_as(dtype, gate, c + LANES)
        opened = quick_sigmoid(first), quick_sigmoid(second)
        if job.silu:
            opened = opened[0] * first, opened[1] * second
        store(out + c, opened[0])
        store(out + c + LANES, opened[1])


@for_each_dtype
def _scale(
    dtype: int, job: Job, out: int, rows: tuple[Floats, Floats, Floats], factor: float, streamed: bool
) -> None:
    x, weight, gates = rows
    for c in range(0, job.x.width, PAIR):
        d = c + LANES
        first = load(x + c) * factor * (load(weight + c) * load(gates + c))
        second = load(x + d) * factor * (load(weight + d) * load(gates + d))
        store_result(dtype, out, c, first, second, FETCH_DISTANCE, streamed)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, heads, width = job.x.size0 * job.x.size1, job.x.size2, job.x.width
    spare = new_matrix(worker, 4, whole_pairs(width) + LANES)
    if not has_memory(worker):
        return
    x, gates, weight, y = spare[0], spare[1], spare[2], spare[3]
    _read_weight(weight, job)
    run, streamed = _ITEM_NUMBERS // max(heads * width, 1) + 1, is_streamed(job.out, bytes_of(job.out))
    for token in claim_runs(worker, tokens, run):
        b, t = token // job.x.size1, token % job.x.size1
        for head in range(heads):
            inverse_rms = _inverse_rms(job, read_with_squares(x, row_of(job.x, b, t, head), width))
            gate = whole_row(gates, row_of(job.gate, b, t, head), width)
            _open_gates(gate.dtype, job, gates, gate.address)
            out = open_row(y, row_of(job.out, b, t, head), width)
            _scale(out.dtype, job, out.address, (x, weight, gates), inverse_rms, streamed)
            close_row(row_of(job.out, b, t, head), out, width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    tokens, heads, width = job.x.size0 * job.x.size1, job.x.size2, job.x.width
    spare = new_matrix(worker, 7, width)
    if not has_memory(worker):
        return
    weight, grad_x, grad_gate, grad_weight = spare[3], spare[4], spare[5], spare[6]
    _read_weight(weight, job)
    stripes = job.grad_weight.size0
    for stripe in claim(worker, stripes):
        fill(grad_weight, 0.0, width)
        for token in range(stripe * tokens // stripes, (stripe + 1) * tokens // stripes):
            b, t = token // job.x.size1, token % job.x.size1
            for head in range(heads):
                x = view_row(spare[0], row_of(job.x, b, t, head), width)
                gate = view_row(spare[1], row_of(job.gate, b, t, head), width)
                grad = view_row(spare[2], row_of(job.grad_out, b, t, head), width)
                inverse_rms = _inverse_rms(job, dot(x, x, width))
                fill_smalls(grad_x, gate, width)
                for c in range(0, width, LANES):
                    z, small, scaled = load(gate + c), load(grad_x + c), load(grad + c) * inverse_rms
                    opened = sigmoid(z, small) * z if job.silu else sigmoid(z, small)
                    slope = silu_slope(z, small) if job.silu else sigmoid_slope(small)
                    store(grad_x + c, scaled * opened * load(weight + c))
                    store(grad_gate + c, scaled * slope * load(weight + c) * load(x + c))
                    store(grad_weight + c, fma(scaled * opened, load(x + c), load(grad_weight + c)))
                add_scaled(grad_x, x, -dot(grad_x, x, width) * inverse_rms * inverse_rms / width, width)
                write_row(row_of(job.grad_x, b, t, head), grad_x, width)
                write_row(row_of(job.grad_gate, b, t, head), grad_gate, width)
        write_row(row_of(job.grad_weight, stripe), grad_weight, width)
