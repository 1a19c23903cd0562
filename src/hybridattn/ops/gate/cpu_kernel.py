"""The decay gate and its gradient on the CPU.

A token is a row of K channels for each head. With one gate a head, it is a single row of all heads.
"""

from hybridattn.backends.cpu.language import Matrix, Record, inline, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, sigmoid_slope, softplus
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, float_at, read_row, row_of, view_row, write_row
from hybridattn.backends.cpu.vectors import ceil_div, fill, fma, load, store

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


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, rows, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    g = new_matrix(worker, 1, width)[0]
    if not has_memory(worker):
        return
    _read_parameters(job, rates, biases)
    run = _ITEM_NUMBERS // max(rows * width, 1) + 1
    for item in claim(worker, ceil_div(tokens, run)):
        for token in range(item * run, min(item * run + run, tokens)):
            b, t = token // job.raw.size1, token % job.raw.size1
            for row in range(rows):
                raw = view_row(g, row_of(job.raw, b, t, row), width)
                for c in range(0, width, LANES):
                    z, rate = load(raw + c) + load(biases[row] + c), load(rates[row] + c)
                    store(
                        g + c,
                        job.lower_bound * sigmoid(rate * z) if job.bounded else -1.0 * rate * softplus(z),
                    )
                write_row(row_of(job.out, b, t, row), g, width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    tokens, rows, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    a_log_sums, bias_sums = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    spare = new_matrix(worker, 2, width)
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
                raw = view_row(spare[0], row_of(job.raw, b, t, row), width)
                grad = view_row(spare[1], row_of(job.grad, b, t, row), width)
                for c in range(0, width, LANES):
                    z, rate = load(raw + c) + load(biases[row] + c), load(rates[row] + c)
                    if job.bounded:
                        grad_z = load(grad + c) * rate * job.lower_bound * sigmoid_slope(rate * z)
                        a_log_sum = fma(grad_z, z, load(a_log_sums[row] + c))
                    else:
                        scaled = load(grad + c) * rate * -1.0
                        grad_z = scaled * sigmoid(z)
                        a_log_sum = fma(scaled, softplus(z), load(a_log_sums[row] + c))
                    store(a_log_sums[row] + c, a_log_sum)
                    store(bias_sums[row] + c, load(bias_sums[row] + c) + grad_z)
                    store(spare[0] + c, grad_z)
                write_row(row_of(job.out, b, t, row), spare[0], width)
        for row in range(rows):
            write_row(row_of(job.a_log_terms, stripe, row), a_log_sums[row], width)
            write_row(row_of(job.bias_terms, stripe, row), bias_sums[row], width)
