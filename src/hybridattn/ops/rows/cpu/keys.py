"""Which keys a group of queries sees and where their rows lie, for the CPU's attention and indexer.

Keys are walked in *slots*: positions for dense attention, places in the selection for sparse attention.
Blocks of slots start at fixed multiples, so a query's sums never depend on the queries beside it.
"""

from hybridattn.backends.cpu.language import Floats, Ints, Record, inline, record, step
from hybridattn.backends.cpu.prefetch import queue_bytes
from hybridattn.backends.cpu.target import SMALL_L2
from hybridattn.backends.cpu.team import Worker, new_floats, new_ints, new_record
from hybridattn.backends.cpu.tensors import Tensor, get_int32, integer_at, item_bytes, locate, put_int32
from hybridattn.backends.cpu.vectors import address_of, ceil_div, prefetch, whole_vectors
from hybridattn.ops.common.cpu_tokens import span_of

KEY_BLOCK = 96  # the most slots in a block: a multiple of every tile height and vector width
_WIDE_ROW, _WIDE_BLOCK = 320, 42  # Beside its queries, a small L2 cache holds two such blocks of wider rows.


@record
class KeyedJob(Record):
    q: Tensor
    q_rope: Tensor
    k: Tensor
    k_rope: Tensor
    v: Tensor
    indices: Tensor
    page_table: Tensor
    seq_lens: Tensor
    seq_starts: Tensor
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    positions: Tensor
    scale: float
    value_dim: int
    block_size: int
    window: int
    causal: bool


@record
class Sequence(Record):
    n: int
    row: int  # of the batch
    first_token: int
    tokens: int
    start: int  # the first key that is not padding
    length: int
    block: int  # slots in a block
    unit: int  # tokens in a unit of the selection
    first_slot: int  # No query of the sequence sees a slot outside of these.
    end_slot: int
    # The page last looked up holds keys `page_first` to `page_end`, the first of them in row `page_row`.
    page: int
    page_first: int
    page_end: int
    page_row: int


@record
class Group(Record):
    """Queries that walk the same keys. Row `r` is the group's head `r % heads` of its token `r // heads`."""

    first_token: int
    tokens: int
    first_head: int
    heads: int
    rows: int
    first_key: int  # that any row sees
    end_key: int
    first_slot: int
    end_slot: int
    firsts: Floats  # Each row sees the keys from here...
    ends: Floats  # ...to here. Both hold int32.


@record
class KeyBlock(Record):
    count: int
    lowest: int
    highest: int
    positions: Ints
    mains: Ints  # the addresses of rows
    ropes: Ints
    values: Ints


@step
def new_group(worker: Worker, rows: int) -> Group:
    group = Group(new_record(worker))
    group.firsts, group.ends = new_floats(worker, rows), new_floats(worker, rows)
    return group


@step
def new_key_block(worker: Worker) -> KeyBlock:
    block = KeyBlock(new_record(worker))
    block.positions, block.mains = new_ints(worker, KEY_BLOCK), new_ints(worker, KEY_BLOCK)
    block.ropes, block.values = new_ints(worker, KEY_BLOCK), new_ints(worker, KEY_BLOCK)
    return block


@step
def select_sequence(job: KeyedJob, sequence: Sequence, n: int) -> None:
    span = span_of(job.q, job.cu_seqlens, n)
    sequence.n, sequence.row = n, span.row
    sequence.first_token, sequence.tokens = span.first, span.end - span.first
    keys = span_of(job.k, job.cu_seqlens_k, n)
    sequence.length = integer_at(job.seq_lens, n) if job.seq_lens.present else keys.end - keys.first
    sequence.start = integer_at(job.seq_starts, n) if job.seq_starts.present else 0
    sequence.block = _WIDE_BLOCK if SMALL_L2 and job.q.width > _WIDE_ROW else KEY_BLOCK
    sequence.unit = min(job.block_size, max(sequence.length, 1))
    sequence.page, sequence.page_row, sequence.page_first = keys.row, keys.first, 0
    sequence.page_end = 0 if job.page_table.present else sequence.length
    sequence.first_slot, sequence.end_slot = sequence.start, sequence.length
    if job.indices.present:
        sequence.first_slot, sequence.end_slot = 0, job.indices.width * sequence.unit
    elif not job.positions.present:
        sequence.first_slot = visible_range(job, sequence, span.first)[0]


@inline
def visible_range(job: KeyedJob, sequence: Sequence, token: int) -> tuple[int, int]:
    if job.positions.present:
        position = integer_at(job.positions, sequence.row, token)
    else:
        position = sequence.length - sequence.tokens + token - sequence.first_token
    first = max(sequence.start, position - job.window + 1) if job.window else sequence.start
    return first, min(position + 1, sequence.length) if job.causal else sequence.length


@step
def _walks_same_keys(job: KeyedJob, sequence: Sequence, token: int) -> bool:
    """Whether a token can join the one before it, without reading a row that neither of them counts."""
    earlier_first, earlier_end = visible_range(job, sequence, token - 1)
    first, end = visible_range(job, sequence, token)
    if job.window and (first > earlier_end or earlier_first > end):
        return False
    for place in range(job.indices.width):
        unit = integer_at(job.indices, sequence.row, token, place)
        if unit != integer_at(job.indices, sequence.row, token - 1, place):
            return False
    return True


@step
def select_group(job: KeyedJob, sequence: Sequence, group: Group, first_token: int, end_token: int) -> None:
    """Groups as many tokens as can share their keys. The group's heads must be set."""
    tokens = 1
    while first_token + tokens < end_token and _walks_same_keys(job, sequence, first_token + tokens):
        tokens += 1
    group.first_token, group.tokens, group.rows = first_token, tokens, tokens * group.heads
    group.first_key, group.end_key, row = sequence.length, 0, 0
    for token in range(first_token, first_token + tokens):
        first, end = visible_range(job, sequence, token)
        if first < end:
            group.first_key, group.end_key = min(group.first_key, first), max(group.end_key, end)
        # Lanes past the last row repeat it.
        end_row = row + group.heads if row + group.heads < group.rows else whole_vectors(group.rows)
        for lane in range(row, end_row):
            put_int32(address_of(group.firsts + lane), first)
            put_int32(address_of(group.ends + lane), end)
        row = end_row
    group.first_slot, group.end_slot = group.first_key, group.end_key
    if job.indices.present:
        units = job.indices.width
        while units > 0 and integer_at(job.indices, sequence.row, first_token, units - 1) < 0:
            units -= 1
        group.first_slot, group.end_slot = 0, units * sequence.unit


@inline
def place_of(sequence: Sequence, group: Group, row: int) -> tuple[int, int, int]:
    """The batch row, token and head of one of the group's rows."""
    token, head = divmod(row, group.heads)
    return sequence.row, group.first_token + token, group.first_head + head


@inline
def blocks_of(sequence: Sequence, group: Group) -> tuple[int, int]:
    return group.first_slot // sequence.block, ceil_div(group.end_slot, sequence.block)


@step
def seen_by_rows(group: Group, block: KeyBlock, first_row: int, rows: int) -> tuple[int, bool]:
    """How many leading keys of the block hold all that those rows see, and whether any must be masked."""
    first = latest_first = get_int32(address_of(group.firsts + first_row))
    end = earliest_end = get_int32(address_of(group.ends + first_row))
    for row in range(first_row + rows - 1, first_row, -group.heads):
        row_first, row_end = (
            get_int32(address_of(group.firsts + row)),
            get_int32(address_of(group.ends + row)),
        )
        first, latest_first = min(first, row_first), max(latest_first, row_first)
        end, earliest_end = max(end, row_end), min(earliest_end, row_end)
    count = block.count
    while count > 0 and not first <= block.positions[count - 1] < end:
        count -= 1
    return count, block.lowest < latest_first or block.highest >= earliest_end


@inline
def page_and_row(job: KeyedJob, sequence: Sequence, key: int) -> tuple[int, int]:
    if not sequence.page_first <= key < sequence.page_end:
        page_size = job.k.size1
        sequence.page = integer_at(job.page_table, sequence.n, key // page_size)
        sequence.page_first = key // page_size * page_size
        sequence.page_end = sequence.page_first + page_size
    return sequence.page, key - sequence.page_first + sequence.page_row


@inline
def _append(job: KeyedJob, sequence: Sequence, block: KeyBlock, head: int, first: int, end: int) -> None:
    """Lists the keys `first` to `end`, a page's worth at a time."""
    block.lowest, block.highest = min(block.lowest, first), max(block.highest, end - 1)
    at = block.count
    while first < end:
        page, row = page_and_row(job, sequence, first)
        main, rope = locate(job.k, page, row, head), locate(job.k_rope, page, row)
        value, count = locate(job.v, page, row, head), min(end, sequence.page_end) - first
        for i in range(count):
            block.positions[at + i], block.mains[at + i] = first + i, main + i * job.k.stride1
            block.ropes[at + i], block.values[at + i] = (
                rope + i * job.k_rope.stride1,
                value + i * job.v.stride1,
            )
        at, first = at + count, first + count
    block.count = at


@step
def list_keys(
    job: KeyedJob, sequence: Sequence, group: Group, block: KeyBlock, index: int, paired: bool
) -> None:
    """Lists the keys in block `index` of the slots that some row of the group sees."""
    block.count, block.lowest, block.highest = 0, sequence.length, 0
    slot, end_slot = index * sequence.block, min((index + 1) * sequence.block, group.end_slot)
    head = group.first_head if job.v.present else 0
    unit_size = sequence.unit if job.indices.present else end_slot
    place, unit_count = slot // max(unit_size, 1), ceil_div(sequence.length, sequence.unit)
    while slot < end_slot:
        unit = integer_at(job.indices, sequence.row, group.first_token, place) if job.indices.present else 0
        unit_end = min((place + 1) * unit_size, end_slot)
        if 0 <= unit < unit_count:
            shift = (unit - place) * unit_size  # from a slot to its key
            first, end = max(slot + shift, group.first_key), min(unit_end + shift, group.end_key)
            if paired and first < end and (first - shift - block.count) & 1:
                # Dot products add keys in pairs. A masked key keeps each one on its slot's side of its pair.
                _append(job, sequence, block, head, first, first + 1)
                block.positions[block.count - 1] = block.lowest = -1
            if first < end:
                _append(job, sequence, block, head, first, end)
        slot, place = unit_end, place + 1


@inline
def _queue_rows(worker: Worker, tensor: Tensor, addresses: Ints, count: int) -> None:
    if tensor.present and tensor.step == item_bytes(tensor.dtype):
        for at in range(count):
            queue_bytes(worker, addresses[at], tensor.width * tensor.step)


@step
def queue_keys(job: KeyedJob, worker: Worker, block: KeyBlock) -> None:
    # Selected rows, and those of one head, lie on pages of their own: see `touch_pages`.
    for at in range(block.count if job.indices.present or job.v.present else 0):
        prefetch(block.mains[at])
        prefetch(block.values[at] if job.v.present else block.mains[at] + job.k.width * job.k.step - 1)
    _queue_rows(worker, job.k, block.mains, block.count)
    _queue_rows(worker, job.k_rope, block.ropes, block.count)
    _queue_rows(worker, job.v, block.values, block.count)
