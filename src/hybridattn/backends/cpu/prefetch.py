"""Prefetching behind arithmetic. A kernel queues what it reads next, which its matmuls then fetch."""

from llvmlite import ir

from hybridattn.backends.cpu.language import I64, Ints, inline, primitive, write
from hybridattn.backends.cpu.target import PANEL
from hybridattn.backends.cpu.team import QUEUE_CAPACITY, Worker
from hybridattn.backends.cpu.tensors import Row, item_bytes
from hybridattn.backends.cpu.vectors import broadcast, prefetch

ENTRY_BYTES = 128  # Each entry of the queue stands for two cache lines.
STEPS_PER_FETCH = 4  # of a register tile
FRACTION_BITS = 16  # of the cursor, which may advance by less than an entry
_AT_ONCE = 4


@primitive
def _store_entries(builder: ir.IRBuilder, entries: Ints, first: int) -> None:
    distances = ir.Constant(ir.VectorType(I64, _AT_ONCE), [ENTRY_BYTES * i for i in range(_AT_ONCE)])
    write(builder, entries, builder.add(broadcast(builder, first, _AT_ONCE), distances))


@inline
def queue_bytes(worker: Worker, address: int, count: int) -> None:
    first = address & -64
    entries = (address + count - first + ENTRY_BYTES - 1) // ENTRY_BYTES
    entries = min(entries, QUEUE_CAPACITY - _AT_ONCE - worker.queued)
    for entry in range(0, entries, _AT_ONCE):
        _store_entries(worker.queue + (worker.queued + entry), first + entry * ENTRY_BYTES)
    worker.queued += entries


@inline
def queue_row(worker: Worker, row: Row, count: int) -> None:
    if row.step == item_bytes(row.dtype):
        # One head's rows lie on pages of their own. Touched back to back, their address translations overlap.
        prefetch(row.address)
        queue_bytes(worker, row.address, count * row.step)


@inline
def finish_prefetch(worker: Worker) -> None:
    """Fetches what the matmuls were too short to reach."""
    for entry in range(worker.cursor >> FRACTION_BITS, (worker.last >> FRACTION_BITS) + 1):
        prefetch(worker.queue[entry])
        prefetch(worker.queue[entry] + 64)


@inline
def start_prefetch(worker: Worker, multiply_adds: int) -> None:
    """Spreads what was queued over that much matmul work, and starts a new queue."""
    fetches = multiply_adds // (6 * PANEL * STEPS_PER_FETCH) + 1
    worker.pace = min((worker.queued << FRACTION_BITS) // fetches + 1, 1 << FRACTION_BITS)
    worker.cursor, worker.last = 0, max(worker.queued - 1, 0) << FRACTION_BITS
    worker.queued = 0
