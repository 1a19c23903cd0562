"""Copies, sums and products of rows on the CPU. Like PyTorch, it works in float32 and rounds once."""

from hybridattn.backends.cpu.language import Record, record
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, flush_denormals, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, count_rows, nth_row, read_row, write_row
from hybridattn.backends.cpu.vectors import load, store


@record
class Job(Record):
    out: Tensor  # With four axes, its third may be longer than the operands', which then fill its end.
    first: Tensor
    second: Tensor
    multiplies: bool


@kernel
def combine(job: Job, worker: Worker) -> None:
    width, rows = job.out.width, new_matrix(worker, 2, job.out.width)
    if not has_memory(worker):
        return
    flush_denormals(False)
    skipped = job.out.size2 - job.first.size2
    for index in claim(worker, count_rows(job.first)):
        read_row(rows[0], nth_row(job.first, index), width)
        if job.second.present:
            read_row(rows[1], nth_row(job.second, index), width)
            for at in range(0, width, LANES):
                first, second = load(rows[0] + at), load(rows[1] + at)
                store(rows[0] + at, first * second if job.multiplies else first + second)
        target = index + (index // job.first.size2 + 1) * skipped if skipped else index
        write_row(nth_row(job.out, target), rows[0], width)
