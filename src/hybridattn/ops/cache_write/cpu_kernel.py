"""Writes cache rows on the CPU."""

from hybridattn.backends.cpu.language import Record, inline, record
from hybridattn.backends.cpu.passes import is_streamed, write_result
from hybridattn.backends.cpu.team import Worker, claim_runs, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import UINT8, Row, Tensor, integer_at, prefetch_row, row_of, view_row
from hybridattn.backends.cpu.vectors import prefetch
from hybridattn.ops.rows.cpu.fp8 import quantise, rope_of

_ITEM_ROWS = 128
_TOUCHED_ROWS = 8
_LOOK_AHEAD = 4  # rows


@record
class Job(Record):
    cache: Tensor
    rows: Tensor
    rope: Tensor
    slots: Tensor


@inline
def _row_for(job: Job, token: int, column: int = 0) -> Row:
    page, row = divmod(integer_at(job.slots, min(token, job.slots.width - 1)), job.cache.size1)
    return row_of(job.cache, page, row, column=column)


@kernel
def write(job: Job, worker: Worker) -> None:
    tokens, width, rope_dim = job.rows.size0, job.rows.width, job.rope.width
    spare = new_floats(worker, max(width, rope_dim))
    if not has_memory(worker):
        return
    streamed = is_streamed(job.cache, tokens * job.cache.width * job.cache.step) and width & 31 == 0
    for token in claim_runs(worker, tokens, _ITEM_ROWS):
        # Touching several rows at once lets their TLB misses overlap.
        if token % _TOUCHED_ROWS == 0:
            for other in range(token + _LOOK_AHEAD, token + _LOOK_AHEAD + _TOUCHED_ROWS):
                prefetch(_row_for(job, other).address)
        if integer_at(job.slots, token) < 0:
            continue
        target, later = _row_for(job, token), _row_for(job, token + _LOOK_AHEAD).address
        ahead, row = later - target.address, view_row(spare, row_of(job.rows, token), width)
        if job.cache.dtype == UINT8:
            quantise(target.address, row, width, (later, row_of(job.rows, token + _LOOK_AHEAD).address))
            target = rope_of(target.address, width)
        else:
            prefetch_row(row_of(job.rows, token + _LOOK_AHEAD), width)
            write_result(target, row, width, ahead, streamed)
            target = _row_for(job, token, width)
        if job.rope.present:
            prefetch_row(row_of(job.rope, token + _LOOK_AHEAD), rope_dim)
            write_result(
                target, view_row(spare, row_of(job.rope, token), rope_dim), rope_dim, ahead, streamed
            )
