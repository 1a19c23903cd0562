"""Pooling and its gradient on the CPU. Each member is read once, into an online softmax for each channel."""

from hybridattn.backends.cpu.language import Floats, Record, inline, record, step
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.passes import prefetch_two, whole_row
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    for_each_dtype,
    integer_at,
    load_as,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    add_scaled,
    at_least,
    ceil_div,
    fill,
    fma,
    if_less,
    load,
    magnitude,
    splat,
    store,
)

_ITEM_NUMBERS = 1 << 16
_NO_LOGIT = -3.4028234e38  # Unlike -inf, it can be subtracted from itself.


@record
class Inputs(Record):
    x: Tensor
    logits: Tensor
    bias: Tensor
    every: int
    members: Tensor


@record
class Job(Inputs):
    out: Tensor


@record
class BackwardJob(Inputs):
    grad_out: Tensor
    grad_x: Tensor
    grad_logits: Tensor


@record
class Work(Record):
    width: int
    lead: int  # tokens between the one being read and the one being fetched
    # Of the member being read.
    x: Floats
    logits: Floats
    bias: Floats
    # Of the row.
    peaks: Floats
    totals: Floats
    pooled: Floats
    grad: Floats


@step
def _new_work(worker: Worker, width: int) -> Work:
    work = Work(new_record(worker))
    work.width, work.x, work.grad = width, new_floats(worker, width), new_floats(worker, width)
    work.logits, work.bias = new_floats(worker, width), new_floats(worker, width)
    work.peaks, work.totals = new_floats(worker, width), new_floats(worker, width)
    work.pooled, work.lead = new_floats(worker, width), ceil_div(1024, width)
    return work


@inline
def _row_of_member(job: Inputs, tensor: Tensor, work: Work, slot: int, member: int) -> Row:
    page, token = divmod(slot, job.x.size1) if slot >= job.x.size1 else (0, slot)
    return row_of(tensor, page, token, 0, work.width if member >= job.every else 0)


@for_each_dtype
def _read_ahead_as(dtype: int, out: Floats, address: int, count: int, upcoming: int) -> None:
    for c in range(0, count, PAIR):
        prefetch_two(dtype, upcoming, c)
        store(out + c, load_as(dtype, address, c))
        store(out + c + LANES, load_as(dtype, address, c + LANES))


@inline
def _read_ahead(out: Floats, row: Row, count: int, stride: int) -> None:
    """Reads a token's row, and meanwhile fetches that of a later token, `stride` bytes on."""
    source = whole_row(out, row, count)
    if source.address == row.address:
        _read_ahead_as(row.dtype, out, row.address, count, row.address + stride)


@step
def _read_member(job: Inputs, work: Work, row: int, member: int) -> bool:
    """Reads one member of a row into `work`. Returns False if there is no such member."""
    slot, width = integer_at(job.members, row, member), work.width
    if slot < 0:
        return False
    _read_ahead(work.x, _row_of_member(job, job.x, work, slot, member), width, work.lead * job.x.stride1)
    if job.logits.present:
        logits = _row_of_member(job, job.logits, work, slot, member)
        _read_ahead(work.logits, logits, width, work.lead * job.logits.stride1)
    if job.bias.present:
        half, place = divmod(member, job.every)
        read_row(work.bias, row_of(job.bias, place, 0, 0, half * width), width)
        add_scaled(work.logits, work.bias, 1.0, width)
    return True


@inline
def _add_weighted(work: Work) -> None:
    zero, one = splat(0.0), splat(1.0)
    for c in range(0, work.width, LANES):
        logit, earlier = load(work.logits + c), load(work.peaks + c)
        rise = logit - earlier
        # Either the new weight or the factor of the earlier ones is 1, so one exponential serves.
        smaller = exp2(magnitude(rise) * -LOG2_E)
        kept, weight = if_less(zero, rise, smaller, one), if_less(zero, rise, one, smaller)
        store(work.totals + c, fma(load(work.totals + c), kept, weight))
        store(work.pooled + c, fma(load(work.x + c), weight, load(work.pooled + c) * kept))
        store(work.peaks + c, at_least(earlier, logit))


@step
def _pool_row(job: Inputs, work: Work, row: int) -> None:
    """Sets `pooled`, and the `peaks` and `totals` of its weights."""
    width, count = work.width, 0
    fill(work.peaks, _NO_LOGIT, width)
    fill(work.totals, 0.0, width)
    fill(work.pooled, 0.0, width)
    for member in range(job.members.width):
        if _read_member(job, work, row, member):
            count += 1
            if job.logits.present:
                _add_weighted(work)
            else:
                add_scaled(work.pooled, work.x, 1.0, width)
    for c in range(0, width, LANES):
        # The largest weight is 1, so the floor only affects a row without members.
        total = at_least(load(work.totals + c) if job.logits.present else splat(float(count)), splat(1.0))
        store(work.totals + c, total)
        store(work.pooled + c, load(work.pooled + c) / total)


@inline
def _rows_in_item(job: Inputs, work: Work) -> int:
    return _ITEM_NUMBERS // (job.members.width * work.width) + 1


@kernel
def forward(job: Job, worker: Worker) -> None:
    work = _new_work(worker, job.out.width)
    if not has_memory(worker):
        return
    rows, run = job.members.size0, _rows_in_item(job, work)
    for item in claim(worker, ceil_div(rows, run)):
        for row in range(item * run, min(item * run + run, rows)):
            _pool_row(job, work, row)
            write_row(row_of(job.out, row), work.pooled, work.width)


@step
def _differentiate_member(job: BackwardJob, work: Work, row: int, member: int) -> None:
    for c in range(0, work.width, LANES):
        grad = load(work.grad + c) / load(work.totals + c)
        if job.logits.present:
            grad = grad * exp2((load(work.logits + c) - load(work.peaks + c)) * LOG2_E)
            store(work.logits + c, grad * (load(work.x + c) - load(work.pooled + c)))
        store(work.x + c, grad)
    write_row(row_of(job.grad_x, row, member), work.x, work.width)
    if job.logits.present:
        write_row(row_of(job.grad_logits, row, member), work.logits, work.width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    work = _new_work(worker, job.grad_out.width)
    if not has_memory(worker):
        return
    rows, run = job.members.size0, _rows_in_item(job, work)
    for item in claim(worker, ceil_div(rows, run)):
        for row in range(item * run, min(item * run + run, rows)):
            _pool_row(job, work, row)
            read_row(work.grad, row_of(job.grad_out, row), work.width)
            for member in range(job.members.width):
                if _read_member(job, work, row, member):
                    _differentiate_member(job, work, row, member)
