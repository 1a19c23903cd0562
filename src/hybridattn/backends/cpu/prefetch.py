"""Overlaps memory reads with arithmetic: a kernel queues what it reads next, and its matmuls prefetch it."""

from hybridattn.backends.cpu.language import Ints, inline, step
from hybridattn.backends.cpu.pages import PAGE
from hybridattn.backends.cpu.target import PANEL
from hybridattn.backends.cpu.team import QUEUE_CAPACITY, Worker
from hybridattn.backends.cpu.tensors import Row, item_bytes
from hybridattn.backends.cpu.vectors import STEPS_AT_ONCE, ceil_div, prefetch, store_steps

ENTRY_BYTES = 128  # Each entry of the queue stands for two cache lines.
STEPS_PER_FETCH = 4  # of a register tile
FRACTION_BITS = 16  # of the cursor, which may advance by less than an entry


@inline
def touch_pages(address: int, count: int) -> None:
    """Prefetches a line of each page, so that their TLB misses overlap instead of stalling one by one."""
    for at in range(0, count, PAGE):
        prefetch(address + at)


@inline
def _add_entries(queue: Ints, queued: int, address: int, count: int) -> int:
    """Returns the queue's new length. Loops keep that in a register, and store it at their end."""
    first = address & -64
    entries = (address + count - first + ENTRY_BYTES - 1) // ENTRY_BYTES
    entries = min(entries, QUEUE_CAPACITY - STEPS_AT_ONCE - queued)
    store_steps(queue + queued, first, ENTRY_BYTES, entries)
    return queued + entries


@inline
def queue_bytes(worker: Worker, address: int, count: int) -> None:
    worker.queued = _add_entries(worker.queue, worker.queued, address, count)


@step
def queue_listed(worker: Worker, addresses: Ints, rows: int, shift: int, size: int) -> None:
    """Queues `size` bytes from `shift` past each address. Rows that touch make one run."""
    queue, queued, start = worker.queue, worker.queued, addresses[0]
    entries, is_whole = size // ENTRY_BYTES, size % ENTRY_BYTES == 0 and (start + shift) & 63 == 0
    if is_whole and queued + rows * entries <= QUEUE_CAPACITY - STEPS_AT_ONCE:
        for at in range(rows):  # Rows of whole entries gain nothing from being joined.
            store_steps(queue + (queued + at * entries), addresses[at] + shift, ENTRY_BYTES, entries)
        worker.queued = queued + rows * entries
        return
    for at in range(1, rows + 1):
        end = addresses[at - 1] + size
        if at == rows or addresses[at] != end:
            queued, start = (
                _add_entries(queue, queued, start + shift, end - start),
                addresses[min(at, rows - 1)],
            )
    worker.queued = queued


@step
def queue_rows(worker: Worker, first: Row, stride: int, rows: int, count: int) -> None:
    """Queues `count` numbers of each of `rows` rows, which lie `stride` bytes apart."""
    if first.step != item_bytes(first.dtype):
        return
    misalignment = first.address & 63 if stride & 63 == 0 else 63
    entries, queued = ceil_div(misalignment + count * first.step, ENTRY_BYTES), worker.queued
    for row in range(min(rows, (QUEUE_CAPACITY - STEPS_AT_ONCE - queued) // max(entries, 1))):
        address = (first.address + row * stride) & -64
        prefetch(address)  # One head's rows lie on pages of their own: see `touch_pages`.
        store_steps(worker.queue + queued, address, ENTRY_BYTES, entries)
        queued += entries
    worker.queued = queued


@inline
def queue_row(worker: Worker, row: Row, count: int) -> None:
    queue_rows(worker, row, 0, 1, count)


@inline
def finish_prefetch(worker: Worker) -> None:
    """Prefetches the rest of the queue, which the matmuls did not reach."""
    for entry in range(worker.cursor >> FRACTION_BITS, (worker.last >> FRACTION_BITS) + 1):
        prefetch(worker.queue[entry])
        prefetch(worker.queue[entry] + 64)


@inline
def start_prefetch(worker: Worker, multiply_adds: int) -> None:
    """Spreads what was queued over that much matmul work, and starts a new queue."""
    spread_prefetch(worker, multiply_adds // (6 * PANEL * STEPS_PER_FETCH) + 1)


@inline
def spread_prefetch(worker: Worker, fetches: int) -> None:
    """Spreads what was queued over that many fetches, and starts a new queue."""
    worker.pace = min((worker.queued << FRACTION_BITS) // max(fetches, 1) + 1, 1 << FRACTION_BITS)
    worker.cursor, worker.last = 0, max(worker.queued - 1, 0) << FRACTION_BITS
    worker.queued = 0
