"""Kernels that only reach one limit of the CPU: arithmetic, reading, or rewriting memory in place."""

from llvmlite import ir
from numba.core import cgutils

from hybridattn.backends.cpu.language import VECTOR, Floats, Record, offset, primitive, read, record, write
from hybridattn.backends.cpu.matmul import multiply_add
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL_VECTORS
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import Tensor
from hybridattn.backends.cpu.vectors import fill, floats_at, load, prefetch, splat, store

CHAINS = 6 * PANEL_VECTORS
ITEMS = 16


@record
class Job(Record):
    data: Tensor
    steps: int
    special: bool  # bfloat16 pairs for arithmetic, rewriting for memory


def _chains(paired):
    @primitive
    def run(builder: ir.IRBuilder, numbers: Floats, steps: int) -> None:
        places = [offset(builder, numbers, LANES * i) for i in range(CHAINS + 2)]
        a, b, *starts = (read(builder, place, VECTOR) for place in places)
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, steps):
            for total in sums:
                builder.store(multiply_add(builder, a, b, builder.load(total), paired), total)
        for place, total in zip(places[2:], sums):
            write(builder, place, builder.load(total))

    return run


_float32_chains, _bfloat16_chains = _chains(False), _chains(BF16_DOT)


@kernel
def arithmetic(job: Job, worker: Worker) -> None:
    """Independent multiply-adds on registers alone, so no matmul can be faster."""
    numbers = new_floats(worker, (CHAINS + 2) * LANES)
    if not has_memory(worker):
        return
    for _ in claim(worker, ITEMS * worker.size):
        fill(numbers, 0.0, (CHAINS + 2) * LANES)
        for at in range((CHAINS + 2) * LANES):
            numbers[at] = floats_at(job.data.address)[at]
        if job.special:
            _bfloat16_chains(numbers, job.steps)
        else:
            _float32_chains(numbers, job.steps)


@kernel
def memory(job: Job, worker: Worker) -> None:
    out, share = new_floats(worker, LANES), job.data.width // (ITEMS * worker.size * 16) * 16
    if not has_memory(worker):
        return
    for item in claim(worker, ITEMS * worker.size):
        numbers, total = floats_at(job.data.address) + item * share, splat(0.0)
        for line in range(0, share, 16):
            prefetch(job.data.address + 4 * (item * share + line) + 4096)
            for at in range(line, line + 16, LANES):
                if job.special:
                    store(numbers + at, 0.0 - load(numbers + at))
                else:
                    total += load(numbers + at)
        store(out, total)
