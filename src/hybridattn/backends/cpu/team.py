"""The workers that run a kernel: how they share work, wait for each other and get scratch memory."""

from collections.abc import Callable
from typing import Any, get_type_hints

from llvmlite import ir
from numba.core import cgutils

from hybridattn.backends.cpu import target
from hybridattn.backends.cpu.language import (
    I32,
    I64,
    POINTER,
    RECORD_BYTES,
    Floats,
    Ints,
    Matrix,
    Record,
    call,
    inline,
    iterator,
    primitive,
    record,
    step,
)
from hybridattn.backends.cpu.scratch import CONTROL_BYTES, HEADER_BYTES
from hybridattn.backends.cpu.vectors import LINE, ceil_div, floats_at, ints_at, matrix

JOB_OFFSET = 128  # from the header to the job record
_WORKER_OFFSET = 128  # from a worker's counter, which others touch, to its record
QUEUE_CAPACITY = 4096
_QUEUE_OFFSET = CONTROL_BYTES - 8 * QUEUE_CAPACITY
_FLUSH_DENORMALS = 0x8040


@record
class Header(Record):
    """The start of the scratch buffer, as `scratch.py` writes it."""

    wanted_private: int  # -1 if the kernel ran out of records
    wanted_shared: int
    private_bytes: int
    shared_bytes: int
    regions: int
    none: int  # the addresses of Python's None and of the string "_cdata"
    cdata: int
    tensor_reader: int


@record
class Worker(Record):
    rank: int
    size: int
    header: int
    next_record: int
    private_used: int
    shared_used: int
    next_index: int  # what is left of the run that `claim_runs` took
    end_index: int
    # What matmuls prefetch as they run: see `prefetch.py`.
    queue: Ints
    queued: int
    cursor: int
    last: int
    pace: int


@primitive
def _rank(builder: ir.IRBuilder) -> int:
    return builder.sext(call(builder, "omp_get_thread_num", I32), I64)


@primitive
def _team_size(builder: ir.IRBuilder) -> int:
    return builder.sext(call(builder, "omp_get_num_threads", I32), I64)


@primitive
def _barrier(builder: ir.IRBuilder) -> None:
    call(builder, "GOMP_barrier", ir.VoidType())


@primitive
def _increment(builder: ir.IRBuilder, address: int) -> int:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")


@primitive
def _change_float_mode(builder: ir.IRBuilder, keep: int, add: int) -> int:
    """Sets x86's MXCSR to `old & keep | add`, and returns `old`. Other CPUs are not slowed by denormals."""
    if not target.X86:
        return add
    slot = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, POINTER))
    old = builder.zext(builder.load(slot), I64)
    builder.store(builder.trunc(builder.or_(builder.and_(old, keep), add), I32), slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, POINTER))
    return old


@inline
def flush_denormals(on: bool) -> None:
    """Whether numbers below 1e-38 count as zero, which is faster. Kernels start with it on."""
    _change_float_mode(~_FLUSH_DENORMALS, _FLUSH_DENORMALS if on else 0)


@inline
def region(header: int, rank: int) -> int:
    """The address of a worker's private bytes, the first of which are its counter of claimed items."""
    return header + HEADER_BYTES + rank * Header(header).private_bytes


@step
def _join(header: int) -> Worker:
    start = region(header, _rank())
    worker = Worker(start + _WORKER_OFFSET)
    worker.rank, worker.size, worker.header = _rank(), _team_size(), header
    worker.next_record, worker.private_used, worker.shared_used = start + RECORD_BYTES, CONTROL_BYTES, 0
    worker.queue = ints_at(start + _QUEUE_OFFSET)
    worker.queue[0] = start + _QUEUE_OFFSET
    worker.queued = worker.cursor = worker.last = worker.pace = worker.next_index = worker.end_index = 0
    return worker


def kernel(body: Callable[[Any, Worker], None]) -> Callable[[int], None]:
    """Makes `body(job, worker)` a kernel, which every worker of the team runs."""
    job_record, body = body.__annotations__["job"], step(body)

    @step
    def run(header: int) -> None:
        # Strong decay makes denormals, and on some CPUs each operation on one takes a hundred cycles.
        mode = _change_float_mode(-1, _FLUSH_DENORMALS)
        body(job_record(header + JOB_OFFSET), _join(header))
        _change_float_mode(0, mode)

    # The launcher's records are checked against these.
    run.fields = {name: kind.__name__ for name, kind in get_type_hints(job_record).items()}  # type: ignore[attr-defined]
    return run


@iterator
def claim(worker: Worker, count: int) -> int:
    """Work stealing over `count` items: a worker takes every size-th item, then what others have left.

    An item thus usually runs on the same core at every call, and finds its data in that core's cache.
    """
    for turn in range(worker.size):
        owner = (worker.rank + turn) % worker.size
        item = owner + worker.size * _increment(region(worker.header, owner))
        if item < count:
            return item
    return -1


@iterator
def claim_runs(worker: Worker, count: int, run: int) -> int:
    """The indices below `count`, which workers claim in runs of `run` neighbours."""
    if worker.next_index == worker.end_index:
        for item in claim(worker, ceil_div(count, run)):
            worker.next_index, worker.end_index = item * run + 1, min(item * run + run, count)
            return item * run
        return -1
    worker.next_index += 1
    return worker.next_index - 1


@step
def next_phase(worker: Worker) -> None:
    """Waits until the team has finished its items, after which `claim` starts again from 0."""
    _barrier()
    ints_at(region(worker.header, worker.rank))[0] = 0
    _barrier()


@inline
def new_record(worker: Worker) -> int:
    """The address of room for one record, which unlike other memory can be used before `has_memory`."""
    if worker.next_record + RECORD_BYTES > region(worker.header, worker.rank) + _QUEUE_OFFSET:
        Header(worker.header).wanted_private = -1
    else:
        worker.next_record += RECORD_BYTES
    return worker.next_record - RECORD_BYTES


@step
def private_bytes(worker: Worker, count: int) -> int:
    address = region(worker.header, worker.rank) + worker.private_used
    worker.private_used += (count + 127) & -64  # with a line to spare, for vectors that overhang
    return address


@step
def shared_bytes(worker: Worker, count: int) -> int:
    """Every worker must ask for the same sizes in the same order, and gets the same addresses."""
    address = region(worker.header, Header(worker.header).regions) + worker.shared_used
    worker.shared_used += (count + 127) & -64
    return address


@inline
def new_floats(worker: Worker, count: int) -> Floats:
    return floats_at(private_bytes(worker, 4 * count))


@inline
def new_ints(worker: Worker, count: int) -> Ints:
    return ints_at(private_bytes(worker, 8 * count))


@inline
def spread_stride(columns: int) -> int:
    """A row stride of an odd number of cache lines, which spreads a column over all of a cache's sets."""
    return (ceil_div(columns, LINE) | 1) * LINE


@step
def new_matrix(worker: Worker, rows: int, columns: int) -> Matrix:
    return matrix(new_floats(worker, rows * spread_stride(columns)), spread_stride(columns))


@step
def has_memory(worker: Worker) -> bool:
    """Whether the scratch holds all that was asked for. If not, the kernel must return, and is run again."""
    header = Header(worker.header)
    if header.wanted_private < 0:
        return False
    if worker.private_used <= header.private_bytes and worker.shared_used <= header.shared_bytes:
        return True
    header.wanted_private, header.wanted_shared = worker.private_used, worker.shared_used
    return False
