"""`silu(gate) * up` and its gradient on the CPU. A work item is a run of rows."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, record, step
from hybridattn.backends.cpu.maths import quick_sigmoid, quick_silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim_runs, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, count_rows, nth_row, prefetch_after, read_row, write_row
from hybridattn.backends.cpu.vectors import load, store

_ITEM_NUMBERS = 1 << 14
_PART = 256  # numbers of a row at a time, so that fetching the next ones overlaps with the arithmetic


@record
class Job(Record):
    gate: Tensor
    up: Tensor
    out: Tensor
    grad_out: Tensor
    grad_gate: Tensor
    grad_up: Tensor


@step
def _read_part(out: Floats, tensor: Tensor, index: int, column: int, count: int) -> None:
    row = nth_row(tensor, index, column)
    read_row(out, row, count)
    prefetch_after(row, count)


@step
def _activate_part(job: Job, parts: Matrix, index: int, column: int, count: int) -> None:
    gates, ups, grads = parts[0], parts[1], parts[2]
    _read_part(gates, job.gate, index, column, count)
    _read_part(ups, job.up, index, column, count)
    if job.out.present:
        for at in range(0, count, LANES):
            gate = load(gates + at)
            store(ups + at, gate * quick_sigmoid(gate) * load(ups + at))
        write_row(nth_row(job.out, index, column), ups, count)
        return
    _read_part(grads, job.grad_out, index, column, count)
    for at in range(0, count, LANES):
        gate, grad = load(gates + at), load(grads + at)
        opening = quick_sigmoid(gate)
        store(gates + at, grad * load(ups + at) * quick_silu_slope(gate, opening))
        store(ups + at, grad * (gate * opening))
    write_row(nth_row(job.grad_gate, index, column), gates, count)
    write_row(nth_row(job.grad_up, index, column), ups, count)


@kernel
def activate(job: Job, worker: Worker) -> None:
    rows, width, parts = count_rows(job.up), job.up.width, new_matrix(worker, 3, _PART)
    if not has_memory(worker):
        return
    run = _ITEM_NUMBERS // max(width, 1) + 1
    for index in claim_runs(worker, rows, run):
        for column in range(0, width, _PART):
            _activate_part(job, parts, index, column, min(_PART, width - column))
