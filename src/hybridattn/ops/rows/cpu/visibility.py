"""Which keys a query sees, and which queries can therefore walk their keys together.

A query walks a list of *entries*: every key of its sequence, or the keys of its selection in the order given.
Blocks of entries start at fixed multiples, so a query's sums never depend on the queries beside it.
"""

from hybridattn.backends.cpu.language import Floats, Record, inline, record, step
from hybridattn.backends.cpu.target import LANES, SMALL_L2
from hybridattn.backends.cpu.team import Worker, new_floats, new_record
from hybridattn.backends.cpu.tensors import get_int32, get_int64, integer_at, item_bytes, locate, put_int32
from hybridattn.backends.cpu.vectors import address_of, whole_vectors
from hybridattn.ops.common.cpu_tokens import span_of
from hybridattn.ops.rows.cpu.job import KeyedJob, group_size, key_head_count

KEY_BLOCK = 96  # the most entries in a block: a multiple of every register tile's height and of every vector
STRIP = 64  # query rows that are scored at once
# Rows wider than 320 take blocks of 42 keys, so that a small L2 cache holds two blocks and the queries.
_WIDE_ROW, _WIDE_BLOCK = 320, 42

# A sequence with at most this many query rows for each key head is memory-bound, or *streamed*.
STREAMED_ROWS = 8
# With wide vectors that holds for more rows too, if each key head alone would be read in scattered pieces.
_STREAMED_ROWS_OF_SEVERAL = STRIP // 2 if LANES == 16 else STREAMED_ROWS
# The most bytes in a streamed block: of one token's key heads, and of all its tokens.
_STREAMED_TOKEN_BYTES, _STREAMED_BLOCK_BYTES = (8 << 10, 128 << 10) if SMALL_L2 else (16 << 10, 256 << 10)


@record
class Sequence(Record):
    may_stream: bool  # whether the kernel has a path for streamed sequences
    n: int
    row: int  # of the batch
    first_token: int
    tokens: int
    start: int  # the first key that is not padding
    length: int
    unit: int  # keys in a unit: the run of keys that one of the selection's indices stands for
    unit_start: int  # the first key of unit 0
    first_entry: int  # No query of the sequence sees an entry outside of these.
    end_entry: int
    # These three fix the order of sums, so they follow from the sequence's own sizes alone.
    streamed: bool  # memory-bound, as in decoding with few query heads for each key head
    block: int  # entries in a block
    key_heads: int  # whose rows are read in one walk
    # The page last looked up holds keys `page_first` to `page_end`, the first of them in row `page_row`.
    page: int
    page_first: int
    page_end: int
    page_row: int


@record
class Cohort(Record):
    """Queries that walk the same entries. Its *rows* are ordered by key head, then token, then query head."""

    first_token: int
    tokens: int
    first_key_head: int
    key_heads: int
    first_head: int
    heads: int  # for each key head. With several key heads, that is the whole group.
    rows: int
    first_key: int  # that any row sees
    end_key: int
    first_entry: int
    end_entry: int
    units: int  # the address of its selection
    unfinished_unit: int  # the query's own, incomplete unit. With `job.unfinished` it is walked first.
    firsts: Floats  # Each row sees the keys from here...
    ends: Floats  # ...to here. Both hold int32.


@step
def new_sequence(worker: Worker, may_stream: bool) -> Sequence:
    sequence = Sequence(new_record(worker))
    sequence.may_stream = may_stream
    return sequence


@step
def new_cohort(worker: Worker, rows: int) -> Cohort:
    cohort = Cohort(new_record(worker))
    cohort.firsts, cohort.ends = new_floats(worker, rows), new_floats(worker, rows)
    return cohort


@inline
def visible_range(job: KeyedJob, sequence: Sequence, token: int) -> tuple[int, int]:
    """The range [first, end) of keys that a token sees."""
    if job.positions.present:
        position = integer_at(job.positions, sequence.row, token)
        if job.every > 1:
            position = (position + 1) // job.every - 1
    else:
        position = sequence.length - sequence.tokens + token - sequence.first_token
    first = max(sequence.start, position - job.window + 1) if job.window else sequence.start
    return first, min(position + 1, sequence.length) if job.causal else sequence.length


@inline
def _choose_blocks(job: KeyedJob, sequence: Sequence) -> None:
    rows = sequence.tokens * group_size(job)
    # A token's key heads are adjacent in memory, so one walk over several of them reads in order. That needs
    # all tokens in one cohort, which a window or a selection could prevent.
    is_one_cohort = job.indices.axes < 4 and (sequence.tokens == 1 or not (job.indices.present or job.window))
    joins_heads = is_one_cohort and key_head_count(job) > 1
    most_rows = _STREAMED_ROWS_OF_SEVERAL if joins_heads and sequence.length > KEY_BLOCK else STREAMED_ROWS
    sequence.streamed, sequence.key_heads = sequence.may_stream and 0 < rows <= most_rows, 1
    sequence.block = _WIDE_BLOCK if SMALL_L2 and job.q.width > _WIDE_ROW else KEY_BLOCK
    if sequence.streamed and job.v.present:
        head_bytes = (job.k.width + job.v.width) * item_bytes(job.k.dtype)
        if joins_heads:
            fitting = min(STRIP // rows, _STREAMED_TOKEN_BYTES // head_bytes)
            sequence.key_heads = max(min(key_head_count(job), fitting), 1)
        tokens = _STREAMED_BLOCK_BYTES // (sequence.key_heads * head_bytes)
        sequence.block = min(max(tokens & -16, 16), KEY_BLOCK)


@step
def select_sequence(job: KeyedJob, sequence: Sequence, n: int) -> None:
    span = span_of(job.q, job.cu_seqlens, n)
    sequence.n, sequence.row = n, span.row
    sequence.first_token, sequence.tokens = span.first, span.end - span.first
    keys = span_of(job.k, job.cu_seqlens_k, n)
    sequence.length = integer_at(job.seq_lens, n) if job.seq_lens.present else keys.end - keys.first
    sequence.start = min(integer_at(job.seq_starts, n), sequence.length) if job.seq_starts.present else 0
    sequence.unit = min(job.block_size, max(sequence.length, 1))
    sequence.unit_start = integer_at(job.unit_starts, n) if job.unit_starts.present else 0
    sequence.page, sequence.page_row, sequence.page_first = keys.row, keys.first, 0
    sequence.page_end = 0 if job.page_table.present else sequence.length
    sequence.first_entry, sequence.end_entry = sequence.start, sequence.length
    if job.indices.present:
        sequence.first_entry, sequence.end_entry = 0, (job.indices.width + job.unfinished) * sequence.unit
    elif not job.positions.present:
        sequence.first_entry = visible_range(job, sequence, span.first)[0]
    _choose_blocks(job, sequence)


@inline
def _units_of(job: KeyedJob, sequence: Sequence, key_head: int, token: int) -> int:
    """The address of a token's selection."""
    return locate(job.indices, sequence.row, token, key_head if job.indices.axes == 4 else 0)


@inline
def unit_at(job: KeyedJob, units: int, place: int) -> int:
    address = units + place * job.indices.step
    return get_int32(address) if item_bytes(job.indices.dtype) == 4 else get_int64(address)


@inline
def _unfinished_unit(job: KeyedJob, sequence: Sequence, token: int) -> int:
    return (visible_range(job, sequence, token)[1] - sequence.unit_start) // job.block_size


@step
def _walks_same_keys(job: KeyedJob, sequence: Sequence, key_head: int, token: int) -> bool:
    """Whether a token can join the previous token's cohort without reading keys that neither sees."""
    earlier_first, earlier_end = visible_range(job, sequence, token - 1)
    first, end = visible_range(job, sequence, token)
    if job.window and (first > earlier_end or earlier_first > end):
        return False
    if job.unfinished and _unfinished_unit(job, sequence, token) != _unfinished_unit(
        job, sequence, token - 1
    ):
        return False
    units, earlier = _units_of(job, sequence, key_head, token), _units_of(job, sequence, key_head, token - 1)
    for place in range(job.indices.width):
        if unit_at(job, units, place) != unit_at(job, earlier, place):
            return False
    return True


@step
def form_cohort(job: KeyedJob, sequence: Sequence, cohort: Cohort, first_token: int, end_token: int) -> None:
    """Takes as many tokens as can share their keys. The cohort's heads must be set."""
    tokens, key_head = 1, cohort.first_key_head
    while first_token + tokens < end_token and _walks_same_keys(
        job, sequence, key_head, first_token + tokens
    ):
        tokens += 1
    cohort.first_token, cohort.tokens = first_token, tokens
    cohort.rows = cohort.key_heads * tokens * cohort.heads
    find_ranges(job, sequence, cohort)


@step
def find_ranges(job: KeyedJob, sequence: Sequence, cohort: Cohort) -> None:
    """Sets the keys that each of the cohort's rows sees, and the entries that it walks."""
    first_token, tokens, key_head = cohort.first_token, cohort.tokens, cohort.first_key_head
    cohort.first_key, cohort.end_key, row = sequence.length, 0, 0
    for _ in range(cohort.key_heads):
        for token in range(first_token, first_token + tokens):
            first, end = visible_range(job, sequence, token)
            if first < end:
                cohort.first_key, cohort.end_key = min(cohort.first_key, first), max(cohort.end_key, end)
            # Lanes past the last row repeat it.
            end_row = row + cohort.heads if row + cohort.heads < cohort.rows else whole_vectors(cohort.rows)
            for lane in range(row, end_row):
                put_int32(address_of(cohort.firsts + lane), first)
                put_int32(address_of(cohort.ends + lane), end)
            row = end_row
    cohort.first_entry, cohort.end_entry = cohort.first_key, cohort.end_key
    if job.indices.present:
        cohort.units, units = _units_of(job, sequence, key_head, first_token), job.indices.width
        while units > 0 and unit_at(job, cohort.units, units - 1) < 0:
            units -= 1
        if job.unfinished:
            cohort.unfinished_unit, units = _unfinished_unit(job, sequence, first_token), units + 1
        cohort.first_entry, cohort.end_entry = 0, units * sequence.unit


@inline
def range_of_row(cohort: Cohort, row: int) -> tuple[int, int]:
    return get_int32(address_of(cohort.firsts + row)), get_int32(address_of(cohort.ends + row))


@inline
def place_of(sequence: Sequence, cohort: Cohort, row: int) -> tuple[int, int, int]:
    """The batch row, token and query head of one of the cohort's rows."""
    # The conditions spare most callers a division.
    key_head, row = divmod(row, cohort.tokens * cohort.heads) if cohort.key_heads > 1 else (0, row)
    token, head = divmod(row, cohort.heads) if cohort.heads > 1 else (row, 0)
    return sequence.row, cohort.first_token + token, cohort.first_head + key_head * cohort.heads + head
