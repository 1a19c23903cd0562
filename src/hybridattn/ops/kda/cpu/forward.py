"""The delta rule on the CPU. A work item is one head of one sequence, or some columns of its state."""

from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.matmul import ADD
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_bytes, start_prefetch, touch_pages
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix, new_record
from hybridattn.backends.cpu.tensors import FLOAT32, Tensor, is_dense, locate, row_of, write_row
from hybridattn.backends.cpu.vectors import ceil_div, corner, fill, floats_at, matrix, row_stride
from hybridattn.ops.common.cpu_tokens import longest_sequence, pool_slots, save_slot, sequence_count, span_of
from hybridattn.ops.gate.cpu_steps import read_head_parameters
from hybridattn.ops.kda.cpu.chunk import (
    CHUNK,
    Chunk,
    Inputs,
    Place,
    advance_state,
    lies_transposed,
    multiply_lower,
    new_chunk,
    prepare_chunk,
    queue_tokens,
    queue_values,
    read_state,
    read_through,
    select_head,
    solve_updates,
    transposed_part,
    write_state,
)
from hybridattn.ops.kda.cpu.recurrent import ROWS_AT_ONCE, advance_token, read_in_order, rewrite_state

_LONGEST_RUN = 16  # neighbouring items of a decode step that a worker claims at once


@record
class Job(Inputs):
    out: Tensor
    final_state: Tensor
    slots: Tensor
    fresh: Tensor
    save_slots: Tensor


@record
class Item(Place):
    first: int  # token
    end: int
    start: int  # the slot that the state comes from, or -1 for zeros
    slot: int  # the slot that it goes to, or -1 for padding
    state: int  # the address to prefetch


@inline
def _write_output(job: Job, chunk: Chunk, token: int, output: Floats) -> None:
    if job.q.present:
        write_row(row_of(job.out, chunk.row, token, chunk.head, chunk.first_column), output, chunk.columns)


@step
def _save_if_asked(job: Job, chunk: Chunk, state: Matrix, token: int) -> None:
    slot = save_slot(job.save_slots, chunk.row, token)
    if slot >= 0:
        write_state(chunk, state, job.final_state, slot)


@step
def _chunk_end(job: Job, item: Item, first: int) -> int:
    """A token whose state is to be saved ends its chunk."""
    end = first + 1
    while end < min(first + CHUNK, item.end) and save_slot(job.save_slots, item.row, end - 1) < 0:
        end += 1
    return end


@inline
def _read_blank_state(chunk: Chunk, item: Item, first: int) -> bool:
    """Whether the state is all zeros before this chunk. If so, sets `reads` to zeros without a product."""
    blank = item.start < 0 and first == item.first
    fill(chunk.reads[0], 0.0, 2 * chunk.tokens * row_stride(chunk.reads) if blank else 0)
    return blank


@step
def _queue_chunk(job: Job, worker: Worker, item: Item, first: int) -> None:
    queue_tokens(job, worker, item, first, min(first + CHUNK, item.end))
    if job.q.present:
        queue_values(worker, item, job.out, first, min(first + CHUNK, item.end))


@step
def _solve_chunk(job: Job, worker: Worker, chunk: Chunk, first: int) -> None:
    """Finds the updates and outputs of a chunk that has read the state."""
    tokens = chunk.tokens
    solve_updates(job, worker, chunk, first)
    if job.q.present:
        outputs = corner(chunk.reads, tokens)
        multiply_lower(worker, outputs, chunk.mixing, chunk.updates, tokens, chunk.columns, ADD)
        for i in range(tokens):
            _write_output(job, chunk, first + i, outputs[i])


@step
def _prefill(job: Job, worker: Worker, chunk: Chunk, state: Matrix, item: Item, upcoming: Item) -> None:
    first = item.first
    fill(chunk.decay_error, 0.0, chunk.key_dim)
    while first < item.end:
        end = _chunk_end(job, item, first)
        if end < item.end:
            _queue_chunk(job, worker, item, end)
        else:
            _queue_chunk(job, worker, upcoming, upcoming.first)
            queue_bytes(worker, upcoming.state, 4 * chunk.key_dim * chunk.columns)
        start_prefetch(worker, 3 * (end - first) * chunk.key_dim * chunk.columns)
        prepare_chunk(job, chunk, first, end - first)
        if not _read_blank_state(chunk, item, first):
            read_through(worker, chunk, state, 2 * chunk.tokens if job.q.present else chunk.tokens)
        _solve_chunk(job, worker, chunk, first)
        advance_state(worker, chunk, state, 0, chunk.key_dim)
        _save_if_asked(job, chunk, state, end - 1)
        first = end


@step
def _decode(
    job: Job, worker: Worker, chunk: Chunk, before: Matrix, after: Matrix, item: Item, upcoming: Item
) -> None:
    first = item.first
    touch_pages(upcoming.state, 4 * chunk.key_dim * chunk.columns)
    while first < item.end:
        end = _chunk_end(job, item, first)
        _queue_chunk(job, worker, upcoming, upcoming.first)
        start_prefetch(worker, 0)
        finish_prefetch(worker)
        if end == first + 1:
            _write_output(job, chunk, first, advance_token(job, chunk, first, before, after, upcoming.state))
        else:
            fill(chunk.decay_error, 0.0, chunk.key_dim)
            prepare_chunk(job, chunk, first, end - first)
            if not _read_blank_state(chunk, item, first):
                read_in_order(chunk, before, chunk.tokens, upcoming.state)
            _solve_chunk(job, worker, chunk, first)
            rewrite_state(chunk, before, after, chunk.tokens, upcoming.state)
        _save_if_asked(job, chunk, after, end - 1)
        first, before = end, after


@inline
def _fits_in_place(states: Tensor) -> bool:
    return is_dense(states, FLOAT32) and states.width % LANES == 0 and states.size2 % ROWS_AT_ONCE == 0


@inline
def _in_place(chunk: Chunk, states: Tensor, slot: int) -> Matrix:
    return matrix(floats_at(locate(states, slot, chunk.head)) + chunk.first_column, states.stride2 // 4)


@step
def _run_item(job: Job, worker: Worker, chunk: Chunk, scratch: Matrix, item: Item, upcoming: Item) -> None:
    select_head(job, chunk, item.row, item.head, item.first_column, item.columns)
    if item.slot < 0:
        fill(chunk.spare, 0.0, chunk.columns)
        for token in range(item.first, item.end):
            _write_output(job, chunk, token, chunk.spare)
        return
    if job.raw.present:
        read_head_parameters(job, chunk.gate_rows, item.head)
    # Up to a chunk of tokens advances the state where it lies. More are faster on a copy in scratch memory.
    decodes = 0 < item.end - item.first <= CHUNK
    chunk.transposed = decodes and job.slots.present and item.start >= 0 and lies_transposed(job.final_state)
    if chunk.transposed:
        pooled = transposed_part(chunk, job.final_state, item.slot)
        _decode(job, worker, chunk, pooled, pooled, item, upcoming)
        return
    in_place = decodes and _fits_in_place(job.final_state)
    state = before = _in_place(chunk, job.final_state, item.slot) if in_place else scratch
    if decodes and item.start >= 0 and _fits_in_place(job.initial_state):
        before = _in_place(chunk, job.initial_state, item.start)
    else:
        read_state(chunk, state, job.initial_state, item.start)
        for padding in range(chunk.key_dim, ceil_div(chunk.key_dim, ROWS_AT_ONCE) * ROWS_AT_ONCE):
            fill(state[padding], 0.0, chunk.columns)
    if decodes:
        _decode(job, worker, chunk, before, state, item, upcoming)
    else:
        _prefill(job, worker, chunk, state, item, upcoming)
    if not in_place:
        write_state(chunk, state, job.final_state, item.slot)


@step
def _select_item(job: Job, item: Item, index: int, columns: int) -> None:
    sequence_head, column_slice = divmod(index, ceil_div(job.v.width, columns))
    n, head = divmod(sequence_head, job.v.size2)
    span, first_column = span_of(job.v, job.cu_seqlens, n), column_slice * columns
    select_head(job, item, span.row, head, first_column, min(columns, job.v.width - first_column))
    item.first, item.end = span.first, span.end
    item.start, item.slot = pool_slots(job.initial_state, job.slots, job.fresh, n)
    item.state = locate(job.initial_state if item.start >= 0 else job.final_state, max(item.slot, 0), head)


@step
def columns_per_item(v: Tensor, cu_seqlens: Tensor, worker: Worker) -> int:
    """A work item's state columns: all, unless a head of the longest sequence exceeds a worker's share."""
    longest, work = longest_sequence(v, cu_seqlens), max(v.size0 * v.size1 * v.size2, 1)
    return ceil_div(v.width, PANEL * ceil_div(longest * worker.size, work)) * PANEL


@kernel
def forward(job: Job, worker: Worker) -> None:
    chunk, state = new_chunk(job, worker), new_matrix(worker, job.k.width + ROWS_AT_ONCE, job.v.width)
    if not has_memory(worker):
        return
    item, upcoming = Item(new_record(worker)), Item(new_record(worker))
    columns = columns_per_item(job.v, job.cu_seqlens, worker)
    count = sequence_count(job.v, job.cu_seqlens) * job.v.size2 * ceil_div(job.v.width, columns)
    # Decoding claims runs of neighbouring items. A worker then gets the same states at every step, and finds
    # them in its core's cache.
    decodes = longest_sequence(job.v, job.cu_seqlens) <= CHUNK
    runs = ceil_div(count, _LONGEST_RUN * worker.size) * worker.size if decodes else count
    for run in claim(worker, runs):
        end, expected = (run + 1) * count // runs, (run + worker.size) * count // runs
        for index in range(run * count // runs, end):
            _select_item(job, item, index, columns)
            following = index + 1 if index + 1 < end else expected
            _select_item(job, upcoming, following if following < count else index, columns)
            _run_item(job, worker, chunk, state, item, upcoming)
