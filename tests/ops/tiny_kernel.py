"""A kernel for the tests of launching."""

from hybridattn.backends.cpu import team
from hybridattn.backends.cpu.language import Record, record
from hybridattn.backends.cpu.tensors import Tensor, set_float


@record
class Job(Record):
    out: Tensor
    value: float
    records: int


@team.kernel
def store_value(job: Job, worker: team.Worker) -> None:
    for _ in range(job.records):
        Job(team.new_record(worker)).records = -1
    if team.has_memory(worker):
        set_float(job.out, 0, 0, 0, job.value)
