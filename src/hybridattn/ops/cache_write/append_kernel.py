"""Writes new rows at the end of a tensor, on the CPU."""

from hybridattn.backends.cpu.language import Record, record
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import Tensor, row_of, view_row, write_row


@record
class Job(Record):
    rows: Tensor
    new: Tensor


@kernel
def append(job: Job, worker: Worker) -> None:
    width, first = job.new.width, job.rows.size2 - job.new.size2
    spare = new_floats(worker, width)
    if not has_memory(worker):
        return
    for item in claim(worker, job.new.size0 * job.new.size1):
        batch, head = divmod(item, job.new.size1)
        for token in range(job.new.size2):
            values = view_row(spare, row_of(job.new, batch, head, token), width)
            write_row(row_of(job.rows, batch, head, first + token), values, width)
