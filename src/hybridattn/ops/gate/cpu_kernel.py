"""The decay gate and its gradient on the CPU.

A token is a row of K channels for each head. With one gate a head, it is a single row of all heads.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, sigmoid_slope, small_of, softplus
from hybridattn.backends.cpu.passes import bytes_of, close_row, is_streamed, open_row, store_result, whole_row
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    FLOAT32,
    Row,
    Tensor,
    float_at,
    for_each_dtype,
    item_bytes,
    load_as,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import PAIR, ceil_div, fill, fma, load, prefetch, store, whole_pairs

_ITEM_NUMBERS = 1 << 14


@record
class Job(Record):
    raw: Tensor
    a_log: Tensor
    dt_bias: Tensor
    bounded: bool
    lower_bound: float
    out: Tensor  # g, or the gradient of raw


@record
class BackwardJob(Job):
    grad: Tensor
    a_log_terms: Tensor  # [stripes, one token]
    bias_terms: Tensor


@inline
def _rows_per_token(job: Job) -> int:
    return job.raw.size2 if job.raw.axes == 4 else 1


@step
def _read_parameters(job: Job, rates: Matrix, biases: Matrix) -> None:
    width = job.raw.width
    for row in range(_rows_per_token(job)):
        if job.raw.axes == 4:
            fill(rates[row], float_at(job.a_log, row), width)
        else:
            read_row(rates[row], row_of(job.a_log), width)
        for c in range(0, width, LANES):
            store(rates[row] + c, exp(load(rates[row] + c)))
        if job.dt_bias.present:
            read_row(biases[row], row_of(job.dt_bias, row), width)
        else:
            fill(biases[row], 0.0, width)


@for_each_dtype
def _add_biases(
    dtype: int, job: Job, out: Floats, smalls: Floats, raw: int, rates: Floats, biases: Floats
) -> None:
    for c in range(0, job.raw.width, LANES):
        prefetch(raw + c * item_bytes(dtype) + FETCH_DISTANCE)
        z = load_as(dtype, raw, c) + load(biases + c)
        z = z * load(rates + c) if job.bounded else z
        store(out + c, z)
        store(smalls + c, small_of(z))


@inline
def _read_arguments(
    job: Job, out: Floats, smalls: Floats, raw_row: Row, rates: Floats, biases: Floats
) -> None:
    """What the softplus or the sigmoid is taken of."""
    raw = whole_row(out, raw_row, job.raw.width)
    _add_biases(raw.dtype, job, out, smalls, raw.address, rates, biases)


@inline
def _gates(job: Job, arguments: Floats, smalls: Floats, rates: Floats) -> Vec:
    z, small = load(arguments), load(smalls)
    return job.lower_bound * sigmoid(z, small) if job.bounded else (0.0 - load(rates)) * softplus(z, small)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, rows, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    arguments, g = new_floats(worker, width), new_floats(worker, width)
    if not has_memory(worker):
        return
    _read_parameters(job, rates, biases)
    run, streamed = _ITEM_NUMBERS // max(rows * width, 1) + 1, is_streamed(job.out, bytes_of(job.out))
    for item in claim(worker, ceil_div(tokens, run)):
        for token in range(item * run, min(item * run + run, tokens)):
            b, t = token // job.raw.size1, token % job.raw.size1
            for row in range(rows):
                _read_arguments(job, arguments, g, row_of(job.raw, b, t, row), rates[row], biases[row])
                opened = open_row(g, row_of(job.out, b, t, row), width)
                for c in range(0, width, PAIR):
                    first = _gates(job, arguments + c, g + c, rates[row] + c)
                    second = _gates(job, arguments + c + LANES, g + c + LANES, rates[row] + c + LANES)
                    store_result(FLOAT32, opened.address, c, first, second, FETCH_DISTANCE, streamed)
                close_row(row_of(job.out, b, t, row), opened, width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    tokens, rows, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    a_log_sums, bias_sums = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    spare = new_matrix(worker, 3, whole_pairs(width))
    if not has_memory(worker):
        return
    _read_parameters(job, rates, biases)
    stripes = job.bias_terms.size0
    for stripe in claim(worker, stripes):
        for row in range(rows):
            fill(a_log_sums[row], 0.0, width)
            fill(bias_sums[row], 0.0, width)
        for token in range(stripe * tokens // stripes, (stripe + 1) * tokens // stripes):
            b, t = token // job.raw.size1, token % job.raw.size1
            for row in range(rows):
                _read_arguments(job, spare[0], spare[2], row_of(job.raw, b, t, row), rates[row], biases[row])
                grad = view_row(spare[1], row_of(job.grad, b, t, row), width)
                for c in range(0, width, LANES):
                    z, small, rate = load(spare[0] + c), load(spare[2] + c), load(rates[row] + c)
                    if job.bounded:
                        scaled = load(grad + c) * job.lower_bound * sigmoid_slope(small)
                        grad_z = scaled * rate
                        a_log_sum = fma(scaled, z, load(a_log_sums[row] + c))
                    else:
                        scaled = load(grad + c) * rate * -1.0
                        grad_z = scaled * sigmoid(z, small)
                        a_log_sum = fma(scaled, softplus(z, small), load(a_log_sums[row] + c))
                    store(a_log_sums[row] + c, a_log_sum)
                    store(bias_sums[row] + c, load(bias_sums[row] + c) + grad_z)
                    store(spare[0] + c, grad_z)
                write_row(row_of(job.out, b, t, row), spare[0], width)
        for row in range(rows):
            write_row(row_of(job.a_log_terms, stripe, row), a_log_sums[row], width)
            write_row(row_of(job.bias_terms, stripe, row), bias_sums[row], width)
