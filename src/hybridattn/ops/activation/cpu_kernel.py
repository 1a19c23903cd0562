"""The gated activation and its gradient on the CPU. A work item is a run of rows."""

from hybridattn.backends.cpu.language import Floats, Matrix, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim_runs, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, count_rows, nth_row, prefetch_after, read_row, write_row
from hybridattn.backends.cpu.vectors import load, store
from hybridattn.ops.activation.cpu_steps import Activated, activate_row, gradients

_ITEM_NUMBERS = 1 << 14
_PART = 256  # numbers of a row at a time, so that fetching the next ones overlaps with the arithmetic


@record
class Job(Activated):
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
        activate_row(job, gates, ups, count)
        write_row(nth_row(job.out, index, column), ups, count)
        return
    _read_part(grads, job.grad_out, index, column, count)
    for at in range(0, count, LANES):
        grad_gate, grad_up = gradients(job, load(gates + at), load(ups + at), load(grads + at))
        store(gates + at, grad_gate)
        store(ups + at, grad_up)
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
