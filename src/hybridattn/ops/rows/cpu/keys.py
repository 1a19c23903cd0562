"""Finds key rows in a cache. Matmuls see only the resulting tables of addresses, whatever the layout."""

from hybridattn.backends.cpu.language import Ints, Record, inline, record, step
from hybridattn.backends.cpu.prefetch import queue_listed
from hybridattn.backends.cpu.team import Worker, new_ints, new_record
from hybridattn.backends.cpu.tensors import Tensor, integer_at, item_bytes, locate
from hybridattn.backends.cpu.vectors import ceil_div, prefetch, store_steps
from hybridattn.ops.rows.cpu.job import KeyedJob
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, Cohort, Sequence, range_of_row, unit_at

FILLER = -1  # in place of a key: an entry that no query sees


@record
class KeyBlock(Record):
    count: int
    lowest: int  # of its keys
    highest: int
    keys: Ints
    mains: Ints  # the addresses of rows, for the cohort's first key head
    ropes: Ints
    values: Ints


@step
def new_key_block(worker: Worker) -> KeyBlock:
    block = KeyBlock(new_record(worker))
    block.keys, block.mains = new_ints(worker, KEY_BLOCK), new_ints(worker, KEY_BLOCK)
    block.ropes, block.values = new_ints(worker, KEY_BLOCK), new_ints(worker, KEY_BLOCK)
    return block


@inline
def page_and_row(job: KeyedJob, sequence: Sequence, key: int) -> tuple[int, int]:
    if not sequence.page_first <= key < sequence.page_end:
        page_size = job.k.size1
        sequence.page = integer_at(job.page_table, sequence.n, key // page_size)
        sequence.page_first = key // page_size * page_size
        sequence.page_end = sequence.page_first + page_size
    return sequence.page, key - sequence.page_first + sequence.page_row


@inline
def _append(job: KeyedJob, sequence: Sequence, block: KeyBlock, key_head: int, first: int, end: int) -> None:
    """Lists the keys `first` to `end`, a page's worth at a time."""
    block.lowest, block.highest = min(block.lowest, first), max(block.highest, end - 1)
    at = block.count
    while first < end:
        page, row = page_and_row(job, sequence, first)
        main, rope = locate(job.k, page, row, key_head), locate(job.k_rope, page, row)
        value, count = locate(job.v, page, row, key_head), min(end, sequence.page_end) - first
        store_steps(block.keys + at, first, 1, count)
        store_steps(block.mains + at, main, job.k.stride1, count)
        store_steps(block.ropes + at, rope, job.k_rope.stride1, count)
        store_steps(block.values + at, value, job.v.stride1, count)
        at, first = at + count, first + count
    block.count = at


@step
def list_keys(
    job: KeyedJob, sequence: Sequence, cohort: Cohort, block: KeyBlock, index: int, in_pairs: bool
) -> None:
    """Lists the keys in block `index` of the entries that some row of the cohort sees."""
    block.count, block.lowest, block.highest = 0, sequence.length, 0
    entry, end_entry = index * sequence.block, min((index + 1) * sequence.block, cohort.end_entry)
    # Without a selection, all keys are one unit.
    unit_size = sequence.unit if job.indices.present else end_entry
    place, unit_count = entry // max(unit_size, 1), ceil_div(sequence.length, sequence.unit)
    # Places from `first_listed` on are read from the selection. Any before that hold `first_unit`.
    first_listed = int(job.unfinished) if job.indices.present else place + 1
    first_unit = cohort.unfinished_unit if job.unfinished else 0
    while entry < end_entry:
        unit = unit_at(job, cohort.units, place - first_listed) if place >= first_listed else first_unit
        unit_end = min((place + 1) * unit_size, end_entry)
        if 0 <= unit < unit_count:
            shift = (unit - place) * unit_size + sequence.unit_start  # from an entry to its key
            first, end = max(entry + shift, cohort.first_key), min(unit_end + shift, cohort.end_key)
            if in_pairs and first < end and (first - shift - block.count) & 1:
                # A bfloat16 dot product adds two keys at once. A filler keeps each key in the same half of
                # its pair whichever earlier keys the cohort skips, so that the result's bits do not depend on
                # them.
                _append(job, sequence, block, cohort.first_key_head, first, first + 1)
                block.keys[block.count - 1] = block.lowest = FILLER
            if first < end:
                _append(job, sequence, block, cohort.first_key_head, first, end)
        entry, place = unit_end, place + 1


@step
def seen_by_rows(cohort: Cohort, block: KeyBlock, first_row: int, rows: int) -> tuple[int, bool]:
    """How many of the block's leading keys those query rows need, and whether any needs masking."""
    first, end = range_of_row(cohort, first_row)
    latest_first, earliest_end = first, end
    for row in range(first_row + rows - 1, first_row, -cohort.heads):
        row_first, row_end = range_of_row(cohort, row)
        first, latest_first = min(first, row_first), max(latest_first, row_first)
        end, earliest_end = max(end, row_end), min(earliest_end, row_end)
    count = block.count
    while count > 0 and not first <= block.keys[count - 1] < end:
        count -= 1
    return count, block.lowest < latest_first or block.highest >= earliest_end


@step
def _queue_rows(worker: Worker, tensor: Tensor, addresses: Ints, count: int, key_heads: int) -> None:
    """Queues rows for prefetching, and merges those that are adjacent in memory into one run."""
    if count == 0 or not tensor.present or tensor.step != item_bytes(tensor.dtype):
        return
    size = tensor.width * tensor.step
    if tensor.stride2 == size:
        size, key_heads = size * key_heads, 1
    for key_head in range(key_heads):
        queue_listed(worker, addresses, count, key_head * tensor.stride2, size)


@step
def queue_keys(job: KeyedJob, worker: Worker, cohort: Cohort, block: KeyBlock) -> None:
    """Queues a block's rows for the matmuls to prefetch."""
    # Selected rows, and those of one key head, lie on memory pages of their own: see `touch_pages`.
    for at in range(block.count if job.indices.present or job.v.present else 0):
        prefetch(block.mains[at])
        prefetch(block.values[at] if job.v.present else block.mains[at] + job.k.width * job.k.step - 1)
    _queue_rows(worker, job.k, block.mains, block.count, cohort.key_heads)
    _queue_rows(worker, job.k_rope, block.ropes, block.count, 1)
    _queue_rows(worker, job.v, block.values, block.count, cohort.key_heads)
