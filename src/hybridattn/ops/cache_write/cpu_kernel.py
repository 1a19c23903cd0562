"""Writes cache rows on the CPU."""

from hybridattn.backends.cpu.language import Record, record
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import (
    UINT8,
    Tensor,
    integer_at,
    prefetch_after,
    prefetch_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import ceil_div
from hybridattn.ops.cpu_fp8 import quantise, rope_of

_ITEM_ROWS = 32


@record
class Job(Record):
    cache: Tensor
    rows: Tensor
    rope: Tensor
    slots: Tensor


@kernel
def write(job: Job, worker: Worker) -> None:
    tokens, width, page_size = job.rows.size0, job.rows.width, job.cache.size1
    spare = new_floats(worker, max(width, job.rope.width))
    if not has_memory(worker):
        return
    for item in claim(worker, ceil_div(tokens, _ITEM_ROWS)):
        for token in range(item * _ITEM_ROWS, min(item * _ITEM_ROWS + _ITEM_ROWS, tokens)):
            slot, later = integer_at(job.slots, token), integer_at(job.slots, min(token + 2, tokens - 1))
            prefetch_row(row_of(job.cache, later // page_size, later % page_size), job.cache.width)
            prefetch_after(row_of(job.rows, token), width)
            if slot < 0:
                continue
            target = row_of(job.cache, slot // page_size, slot % page_size)
            row = view_row(spare, row_of(job.rows, token), width)
            if job.cache.dtype == UINT8:
                quantise(target.address, row, width)
                target = rope_of(target.address, width)
            else:
                write_row(target, row, width)
                target = row_of(job.cache, slot // page_size, slot % page_size, column=width)
            if job.rope.present:
                write_row(target, view_row(spare, row_of(job.rope, token), job.rope.width), job.rope.width)
