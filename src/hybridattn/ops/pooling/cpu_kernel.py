"""Pooling and its gradient on the CPU. Members are read in place, four at a time, into an online softmax."""

import math

from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.passes import write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim_runs,
    has_memory,
    kernel,
    new_ints,
    new_matrix,
    new_record,
)
from hybridattn.backends.cpu.tensors import (
    FLOAT32,
    Row,
    Tensor,
    for_each_dtype,
    integer_at,
    is_dense,
    item_bytes,
    load_as,
    read_row,
    row_of,
)
from hybridattn.backends.cpu.vectors import (
    add_four_products,
    address_of,
    at_least,
    ceil_div,
    fill,
    floats_at,
    load,
    prefetch,
    splat,
    store,
)

_ITEM_NUMBERS = 1 << 16
_AT_ONCE = 4
_NO_LOGIT = -3.4028234e38  # Unlike -inf, it can be subtracted from itself.

Four = tuple[Vec, Vec, Vec, Vec]
Addresses = tuple[int, int, int, int]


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
    places: Tensor
    grad_out: Tensor
    grad_x: Tensor
    grad_logits: Tensor


@record
class Work(Record):
    width: int
    in_place: bool  # Otherwise members are converted into `staged`.
    dtype: int  # of the rows at `xs` and `logits`
    lead: int  # tokens between those being read and those being fetched
    # The addresses of the rows of the members in hand. The biases are float32.
    xs: Ints
    logits: Ints
    biases: Ints
    staged: Matrix
    bias: Matrix  # a row for each member
    zeros: Floats
    absent: Floats  # the bias of a member that only fills the four up
    # Of the row.
    peaks: Floats
    totals: Floats
    pooled: Floats
    grad: Floats


@step
def _new_work(job: Inputs, worker: Worker, width: int) -> Work:
    work, rows = Work(new_record(worker)), new_matrix(worker, 6, width)
    work.width, work.lead = width, _AT_ONCE * ceil_div(256, width)
    alike = not job.logits.present or is_dense(job.logits, job.x.dtype)
    work.in_place = alike and is_dense(job.x, job.x.dtype) and width % LANES == 0
    work.dtype = job.x.dtype if work.in_place else FLOAT32
    work.xs, work.logits = new_ints(worker, _AT_ONCE), new_ints(worker, _AT_ONCE)
    work.biases, work.staged = new_ints(worker, _AT_ONCE), new_matrix(worker, 2 * _AT_ONCE, width)
    work.bias = new_matrix(worker, job.members.width if job.bias.present else 0, width)
    work.zeros, work.absent, work.grad = rows[0], rows[1], rows[2]
    work.peaks, work.totals, work.pooled = rows[3], rows[4], rows[5]
    return work


@step
def _fill_constants(job: Inputs, work: Work) -> None:
    fill(work.zeros, 0.0, work.width)
    fill(work.absent, -math.inf, work.width)
    for member in range(job.members.width if job.bias.present else 0):
        half, place = divmod(member, job.every)
        read_row(work.bias[member], row_of(job.bias, place, 0, 0, half * work.width), work.width)


@inline
def _open_row(work: Work, row: Row, spare: Floats) -> int:
    if work.in_place:
        return row.address
    read_row(spare, row, work.width)
    return address_of(spare)


@step
def _open_member(job: Inputs, work: Work, row: int, member: int, at: int) -> bool:
    """Makes a member the `at`-th in hand. Returns False if there is no such member."""
    slot, column = integer_at(job.members, row, member), work.width if member >= job.every else 0
    if slot < 0:
        return False
    page, token = divmod(slot, job.x.size1) if slot >= job.x.size1 else (0, slot)
    work.xs[at] = _open_row(work, row_of(job.x, page, token, 0, column), work.staged[at])
    if job.logits.present:
        work.logits[at] = _open_row(
            work, row_of(job.logits, page, token, 0, column), work.staged[_AT_ONCE + at]
        )
        work.biases[at] = address_of(work.bias[member] if job.bias.present else work.zeros)
    return True


@inline
def _four_of(table: Ints) -> Addresses:
    return table[0], table[1], table[2], table[3]


@inline
def _load_four(dtype: int, rows: Addresses, c: int) -> Four:
    return (
        load_as(dtype, rows[0], c),
        load_as(dtype, rows[1], c),
        load_as(dtype, rows[2], c),
        load_as(dtype, rows[3], c),
    )


@inline
def _fetch_four(rows: Addresses, distance: int) -> None:
    prefetch(rows[0] + distance)
    prefetch(rows[1] + distance)
    prefetch(rows[2] + distance)
    prefetch(rows[3] + distance)


@inline
def _weight(logit: Vec, peak: Vec) -> Vec:
    return exp2((logit - peak) * LOG2_E)


@for_each_dtype
def _add_four(dtype: int, job: Inputs, work: Work, is_first: bool) -> None:
    xs, logits, biases = _four_of(work.xs), _four_of(work.logits), _four_of(work.biases)
    for c in range(0, work.width, LANES):
        _fetch_four(xs, work.lead * job.x.stride1 + c * item_bytes(dtype))
        x, pooled = _load_four(dtype, xs, c), splat(0.0) if is_first else load(work.pooled + c)
        if not job.logits.present:
            store(work.pooled + c, pooled + ((x[0] + x[1]) + (x[2] + x[3])))
            continue
        _fetch_four(logits, work.lead * job.logits.stride1 + c * item_bytes(dtype))
        raw, bias = _load_four(dtype, logits, c), _load_four(FLOAT32, biases, c)
        one, two, three, four = raw[0] + bias[0], raw[1] + bias[1], raw[2] + bias[2], raw[3] + bias[3]
        earlier, total = splat(_NO_LOGIT) if is_first else load(work.peaks + c), splat(0.0)
        peak = at_least(at_least(at_least(at_least(earlier, one), two), three), four)
        if not is_first:
            kept = _weight(earlier, peak)
            pooled, total = pooled * kept, load(work.totals + c) * kept
        weights = _weight(one, peak), _weight(two, peak), _weight(three, peak), _weight(four, peak)
        store(work.pooled + c, add_four_products(pooled, x, weights))
        store(work.totals + c, total + ((weights[0] + weights[1]) + (weights[2] + weights[3])))
        store(work.peaks + c, peak)


@step
def _pool_row(job: Inputs, work: Work, row: int) -> None:
    """Sets `pooled`, and the `peaks` and `totals` of its weights."""
    count = member = 0
    while member < job.members.width:
        held = 0
        while held < _AT_ONCE and member < job.members.width:
            held, member = held + _open_member(job, work, row, member, held), member + 1
        for at in range(held, _AT_ONCE):
            work.xs[at] = work.logits[at] = address_of(work.zeros)
            work.biases[at] = address_of(work.absent)
        _add_four(work.dtype, job, work, count == 0)
        count += held
    for c in range(0, work.width, LANES):
        # The largest weight is 1, so the floor only affects a row without members.
        total = at_least(load(work.totals + c) if job.logits.present else splat(float(count)), splat(1.0))
        store(work.totals + c, total)
        store(work.pooled + c, load(work.pooled + c) / total)


@inline
def _rows_in_item(job: Inputs, work: Work) -> int:
    return _ITEM_NUMBERS // (job.members.width * work.width) + 1


@kernel
def forward(job: Job, worker: Worker) -> None:
    work = _new_work(job, worker, job.out.width)
    if not has_memory(worker):
        return
    _fill_constants(job, work)
    for row in claim_runs(worker, job.members.size0, _rows_in_item(job, work)):
        _pool_row(job, work, row)
        write_result(row_of(job.out, row), work.pooled, work.width, job.out.stride0, False)


@for_each_dtype
def _differentiate_member(dtype: int, job: BackwardJob, work: Work, place: int) -> None:
    """For the first member in hand. `work.grad` is already divided by the totals."""
    grad_x, grad_logits, bias = work.grad, work.staged[2], floats_at(work.biases[0])
    if job.logits.present:
        grad_x = work.staged[1]
        for c in range(0, work.width, LANES):
            logit = load_as(dtype, work.logits[0], c) + load(bias + c)
            grad = load(work.grad + c) * _weight(logit, load(work.peaks + c))
            store(grad_x + c, grad)
            store(grad_logits + c, grad * (load_as(dtype, work.xs[0], c) - load(work.pooled + c)))
        write_result(
            row_of(job.grad_logits, place), grad_logits, work.width, _AT_ONCE * job.grad_logits.stride0, False
        )
    write_result(row_of(job.grad_x, place), grad_x, work.width, _AT_ONCE * job.grad_x.stride0, False)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    work = _new_work(job, worker, job.grad_out.width)
    if not has_memory(worker):
        return
    _fill_constants(job, work)
    for row in claim_runs(worker, job.members.size0, _rows_in_item(job, work)):
        _pool_row(job, work, row)
        read_row(work.grad, row_of(job.grad_out, row), work.width)
        for c in range(0, work.width, LANES):
            store(work.grad + c, load(work.grad + c) / load(work.totals + c))
        for member in range(job.members.width):
            if _open_member(job, work, row, member, 0):
                _differentiate_member(work.dtype, job, work, integer_at(job.places, row, member))
