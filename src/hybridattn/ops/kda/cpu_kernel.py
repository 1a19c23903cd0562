"""The delta rule on the CPU. A work item is one head of one sequence, or some columns of its state."""

from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.matmul import ADD
from hybridattn.backends.cpu.prefetch import queue_bytes, start_prefetch
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import FLOAT32, Tensor, is_dense, locate, row_of, write_row
from hybridattn.backends.cpu.vectors import ceil_div, corner, fill, floats_at, matrix
from hybridattn.ops.cpu_tokens import Span, longest_sequence, pool_slots, save_slot, sequence_count, span_of
from hybridattn.ops.kda.cpu_chunk import (
    CHUNK,
    Chunk,
    Inputs,
    advance_state,
    multiply_lower,
    new_chunk,
    prepare_chunk,
    queue_tokens,
    queue_values,
    read_state,
    select_head,
    solve_updates,
    write_state,
)
from hybridattn.ops.kda.cpu_recurrent import ROWS_AT_ONCE, advance_token

# Sequences of up to this many new tokens take the recurrence.
_RECURRENT_TOKENS = 4


@record
class Job(Inputs):
    out: Tensor
    final_state: Tensor
    slots: Tensor
    fresh: Tensor
    save_slots: Tensor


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
def _run_chunks(job: Job, worker: Worker, chunk: Chunk, state: Matrix, span: Span, upcoming: int) -> None:
    first = span.first
    while first < span.end:
        # A token whose state is to be saved ends its chunk.
        end = first + 1
        while end < min(first + CHUNK, span.end) and save_slot(job.save_slots, span.row, end - 1) < 0:
            end += 1
        tokens = end - first
        queue_tokens(job, worker, chunk, end, min(end + CHUNK, span.end))
        if job.q.present:
            queue_values(worker, chunk, job.out, end, min(end + CHUNK, span.end))
        if end == span.end:
            queue_bytes(worker, upcoming, 4 * chunk.key_dim * chunk.columns)
        start_prefetch(worker, 3 * tokens * chunk.key_dim * chunk.columns)
        prepare_chunk(job, chunk, first, tokens)
        solve_updates(job, worker, chunk, state, first, job.q.present)
        if job.q.present:
            outputs = corner(chunk.reads, tokens)
            multiply_lower(worker, outputs, chunk.mixing, chunk.updates, tokens, chunk.columns, ADD)
            for i in range(tokens):
                _write_output(job, chunk, first + i, outputs[i])
        advance_state(worker, chunk, state, 0, chunk.key_dim)
        _save_if_asked(job, chunk, state, end - 1)
        first = end


@inline
def _fits_in_place(states: Tensor) -> bool:
    return is_dense(states, FLOAT32) and states.width % LANES == 0 and states.size2 % ROWS_AT_ONCE == 0


@inline
def _in_place(chunk: Chunk, states: Tensor, slot: int) -> Matrix:
    return matrix(floats_at(locate(states, slot, chunk.head)) + chunk.first_column, states.stride2 // 4)


@step
def _run_sequence(
    job: Job, worker: Worker, chunk: Chunk, scratch: Matrix, span: Span, start: int, slot: int, upcoming: int
) -> None:
    """`upcoming` is the address of the state that this worker expects next."""
    tokens = span.end - span.first
    # The rows of a pool share too few cache sets, so a copy pays for itself after one chunk.
    in_place = tokens <= CHUNK and _fits_in_place(job.final_state)
    state = before = _in_place(chunk, job.final_state, slot) if in_place else scratch
    recurrent = 0 < tokens <= _RECURRENT_TOKENS
    if start >= 0 and _fits_in_place(job.initial_state) and (recurrent or (in_place and job.slots.present)):
        before = _in_place(chunk, job.initial_state, start)
    else:
        read_state(chunk, state, job.initial_state, start)
        for padding in range(chunk.key_dim, ceil_div(chunk.key_dim, ROWS_AT_ONCE) * ROWS_AT_ONCE):
            fill(state[padding], 0.0, chunk.columns)
    if recurrent:
        for token in range(span.first, span.end):
            _write_output(job, chunk, token, advance_token(job, chunk, token, before, state, upcoming))
            _save_if_asked(job, chunk, state, token)
            before = state
    else:
        _run_chunks(job, worker, chunk, state, span, upcoming)
    if not in_place:
        write_state(chunk, state, job.final_state, slot)


@step
def _upcoming_state(job: Job, item: int, slices: int) -> int:
    n, head = divmod(item // slices, job.v.size2)
    n = min(n, sequence_count(job.v, job.cu_seqlens) - 1)
    slot = max(pool_slots(job.initial_state, job.slots, job.fresh, n)[1], 0)
    return locate(job.initial_state if job.initial_state.present else job.final_state, slot, head)


@step
def columns_per_item(job: Inputs, worker: Worker) -> int:
    """Cuts states by columns where one head of the longest sequence is more than a worker's share."""
    longest, work = longest_sequence(job.v, job.cu_seqlens), max(job.v.size0 * job.v.size1 * job.v.size2, 1)
    return ceil_div(job.v.width, PANEL * ceil_div(longest * worker.size, work)) * PANEL


@kernel
def forward(job: Job, worker: Worker) -> None:
    chunk, state = new_chunk(job, worker), new_matrix(worker, job.k.width + ROWS_AT_ONCE, job.v.width)
    if not has_memory(worker):
        return
    sequences, heads = sequence_count(job.v, job.cu_seqlens), job.v.size2
    columns = columns_per_item(job, worker)
    slices = ceil_div(job.v.width, columns)
    for item in claim(worker, sequences * heads * slices):
        n, head, first_column = item // (heads * slices), item // slices % heads, item % slices * columns
        span = span_of(job.v, job.cu_seqlens, n)
        start, slot = pool_slots(job.initial_state, job.slots, job.fresh, n)
        select_head(job, chunk, span.row, head, first_column, min(columns, job.v.width - first_column))
        if slot < 0:
            fill(chunk.spare, 0.0, chunk.columns)
            for token in range(span.first, span.end):
                _write_output(job, chunk, token, chunk.spare)
        else:
            _run_sequence(
                job, worker, chunk, state, span, start, slot, _upcoming_state(job, item + worker.size, slices)
            )
