"""The decay gate and its gradient on the CPU.

A token is a row of K channels for each head. With one gate a head, it is a single row of all heads.
"""

from hybridattn.backends.cpu.language import Matrix, inline, record, step
from hybridattn.backends.cpu.maths import sigmoid, sigmoid_slope, softplus
from hybridattn.backends.cpu.passes import bytes_of, close_row, is_streamed, open_row, store_result, whole_row
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, claim_runs, has_memory, kernel, new_floats, new_matrix
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    FLOAT32,
    Tensor,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import PAIR, fill, fma, load, store
from hybridattn.ops.gate.cpu_steps import (
    Gate,
    GateRows,
    log_decay_at,
    new_gate_rows,
    rate_of,
    read_arguments,
    read_head_parameters,
)

_ITEM_NUMBERS = 1 << 14


@record
class Job(Gate):
    g: Tensor


@record
class BackwardJob(Gate):
    grad_g: Tensor
    grad_raw: Tensor
    grad_a_log: Tensor  # [stripes, one token]: terms that the launcher sums
    grad_dt_bias: Tensor  # the same


@inline
def _rows_per_token(job: Gate) -> int:
    return job.raw.size2 if job.raw.axes == 4 else 1


@step
def _read_parameters(job: Gate, rows: GateRows, rates: Matrix, biases: Matrix) -> None:
    if job.raw.axes == 4:
        for head in range(job.raw.size2):
            rows.rates, rows.biases = rates[head], biases[head]
            read_head_parameters(job, rows, head)
        return
    read_row(rates[0], row_of(job.a_log), rows.count)
    for c in range(0, rows.count, LANES):
        store(rates[0] + c, rate_of(load(rates[0] + c)))
    if job.dt_bias.present:
        read_row(biases[0], row_of(job.dt_bias), rows.count)
    else:
        fill(biases[0], 0.0, rows.count)


@inline
def _read_row(job: Gate, rows: GateRows, b: int, t: int, row: int) -> None:
    raw = whole_row(rows.arguments, row_of(job.raw, b, t, row), rows.count)
    read_arguments(job, rows, raw, FETCH_DISTANCE)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, height, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, height, width), new_matrix(worker, height, width)
    rows = new_gate_rows(worker, width)
    if not has_memory(worker):
        return
    _read_parameters(job, rows, rates, biases)
    run, streamed = _ITEM_NUMBERS // max(height * width, 1) + 1, is_streamed(job.g, bytes_of(job.g))
    for token in claim_runs(worker, tokens, run):
        b, t = token // job.raw.size1, token % job.raw.size1
        for row in range(height):
            rows.rates, rows.biases = rates[row], biases[row]
            _read_row(job, rows, b, t, row)
            opened = open_row(rows.smalls, row_of(job.g, b, t, row), width)
            for c in range(0, width, PAIR):
                first, second = log_decay_at(job, rows, c), log_decay_at(job, rows, c + LANES)
                store_result(FLOAT32, opened.address, c, first, second, FETCH_DISTANCE, streamed)
            close_row(row_of(job.g, b, t, row), opened, width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    tokens, height, width = job.raw.size0 * job.raw.size1, _rows_per_token(job), job.raw.width
    rates, biases = new_matrix(worker, height, width), new_matrix(worker, height, width)
    a_log_sums, bias_sums = new_matrix(worker, height, width), new_matrix(worker, height, width)
    rows, spare = new_gate_rows(worker, width), new_floats(worker, width)
    if not has_memory(worker):
        return
    _read_parameters(job, rows, rates, biases)
    stripes = job.grad_dt_bias.size0
    for stripe in claim(worker, stripes):
        for row in range(height):
            fill(a_log_sums[row], 0.0, width)
            fill(bias_sums[row], 0.0, width)
        for token in range(stripe * tokens // stripes, (stripe + 1) * tokens // stripes):
            b, t = token // job.raw.size1, token % job.raw.size1
            for row in range(height):
                rows.rates, rows.biases = rates[row], biases[row]
                _read_row(job, rows, b, t, row)
                grad = view_row(spare, row_of(job.grad_g, b, t, row), width)
                for c in range(0, width, LANES):
                    z, small, rate = load(rows.arguments + c), load(rows.smalls + c), load(rows.rates + c)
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
                    store(rows.arguments + c, grad_z)
                write_row(row_of(job.grad_raw, b, t, row), rows.arguments, width)
        for row in range(height):
            write_row(row_of(job.grad_a_log, stripe, row), a_log_sums[row], width)
            write_row(row_of(job.grad_dt_bias, stripe, row), bias_sums[row], width)
