"""The delta rule's gradient on the CPU.

A forward pass leaves a checkpoint of each chunk, for a *window* of chunks at a time, and a reverse pass
differentiates them. That needs the state at the window's start, and the state's gradient at its end.

A work item is one head of one sequence. Where those are too few for the team, each is cut into *segments* of
windows. Two cheap *sweeps*, which need nothing of each other, first carry the state forward and its gradient
back. The first segment then takes its windows from last to first, and the others from first to last. So each
sweep may stop a segment short of its end.
"""

from typing import NamedTuple

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.prefetch import queue_bytes, start_prefetch, touch_pages
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    has_memory,
    kernel,
    new_floats,
    new_matrix,
    new_record,
    next_phase,
    shared_bytes,
    spread_stride,
)
from hybridattn.backends.cpu.vectors import (
    LINE,
    address_of,
    ceil_div,
    corner,
    fill,
    floats_at,
    load,
    matrix,
    row_stride,
    scale_row,
    stream,
    whole_vectors,
)
from hybridattn.ops.common.cpu_tokens import Span, longest_sequence, sequence_count, span_of
from hybridattn.ops.kda.cpu.chunk import (
    CHUNK,
    Chunk,
    advance_state,
    new_chunk,
    prepare_chunk,
    queue_keylike,
    queue_tokens,
    queue_values,
    read_state,
    read_through,
    select_head,
    solve_updates,
    write_state,
)
from hybridattn.ops.kda.cpu.chunk_gradient import (
    Gradients,
    Job,
    differentiate_chunk,
    new_gradients,
    retreat_state,
    through_updates,
)

_LONGEST_WINDOW = 256  # chunks
_CHECKPOINT_BYTES = 1 << 28  # for the windows of all workers
_CACHED_BYTES = 2 << 20  # A window's checkpoints that are any larger go past the caches.
_SHORTEST_SEGMENT = 4  # chunks
_SWEEP_COST, _WINDOW_COST = 2, 7  # of a chunk, by their multiply-adds and the traffic of checkpoints


@record
class Work(Record):
    chunk: Chunk
    grad: Gradients
    checkpoints: Floats
    segments: int
    window: int  # chunks
    end_token: int  # of the sequence in hand. Nothing reads the state there.
    most_windows: int  # of a sequence
    # A [K,V] matrix for each window. With several segments these are shared, and hold every head's.
    starts: Matrix  # of the state
    ends: Matrix  # of its gradient


class Head(NamedTuple):
    n: int
    span: Span
    windows: int
    per_segment: int
    starts: Matrix
    ends: Matrix


@step
def _copy_state(chunk: Chunk, out: Matrix, source: Matrix) -> None:
    for c in range(chunk.key_dim):
        scale_row(out[c], source[c], 1.0, chunk.columns)


@inline
def _checkpoint_floats(chunk: Chunk, state_rows: int) -> int:
    """The state, updates, q, k, decay, the state's decay, inverse, mixing and three rows of numbers."""
    state, updates = state_rows * ceil_div(chunk.columns, LINE) * LINE, CHUNK * spread_stride(chunk.columns)
    return state + updates + (3 * CHUNK + 1) * spread_stride(chunk.key_dim) + (2 * CHUNK + 3) * CHUNK


@step
def _open_checkpoint(chunk: Chunk, checkpoints: Floats, index: int) -> Matrix:
    """Points what the reverse pass needs of the chunk into a checkpoint. Returns the state before it."""
    first = checkpoints + index * _checkpoint_floats(chunk, chunk.key_dim)
    state = matrix(first, ceil_div(chunk.columns, LINE) * LINE)
    chunk.updates = matrix(state[chunk.key_dim], spread_stride(chunk.columns))
    chunk.q = matrix(chunk.updates[CHUNK], spread_stride(chunk.key_dim))
    chunk.k, chunk.decay = corner(chunk.q, CHUNK), corner(chunk.q, 2 * CHUNK)
    chunk.state_decay, chunk.inverse = chunk.decay[CHUNK], matrix(chunk.decay[CHUNK + 1], CHUNK)
    chunk.mixing, numbers = corner(chunk.inverse, CHUNK), corner(chunk.inverse, 2 * CHUNK)
    chunk.beta, chunk.q_factor, chunk.k_factor = numbers[0], numbers[1], numbers[2]
    return state


@inline
def _keep_row(out: Floats, row: Floats, count: int, streamed: bool) -> None:
    if streamed:
        for j in range(0, count, LANES):
            stream(out + j, load(row + j))
    else:
        scale_row(out, row, 1.0, count)


@step
def _replay(
    job: Job, worker: Worker, work: Work, state: Matrix, tokens: tuple[int, int], keeps: bool
) -> None:
    """Advances `state` over a range of tokens, and if it `keeps` them, leaves a checkpoint for each chunk."""
    (first, end), chunk = tokens, work.chunk
    size, written = 4 * _checkpoint_floats(chunk, chunk.key_dim), 4 * _checkpoint_floats(chunk, 0)
    streamed = ceil_div(end - first, CHUNK) * size > _CACHED_BYTES
    for token in range(first, end, CHUNK):
        kept = _open_checkpoint(chunk, work.checkpoints, (token - first) // CHUNK if keeps else 0)
        blank = token == work.grad.blank_start
        queue_tokens(job, worker, chunk, token + CHUNK, min(token + 2 * CHUNK, end))
        if keeps and streamed:
            touch_pages(address_of(kept[0]) + size, size)
            queue_bytes(worker, address_of(kept[chunk.key_dim]) + size, written)
        start_prefetch(worker, 2 * CHUNK * chunk.key_dim * chunk.columns)
        prepare_chunk(job, chunk, token, min(CHUNK, end - token))
        if blank:
            fill(chunk.reads[0], 0.0, chunk.tokens * row_stride(chunk.reads))
        else:
            read_through(worker, chunk, state, chunk.tokens)
        solve_updates(job, worker, chunk, token)
        # A few rows at a time, so that their stores drain to memory behind the arithmetic.
        for row in range(0, chunk.key_dim, 6):
            rows = min(6, chunk.key_dim - row)
            for c in range(row, row + rows if keeps and not blank else 0):
                _keep_row(kept[c], state[c], chunk.columns, streamed)
            if token + CHUNK < work.end_token:
                advance_state(worker, chunk, state, row, rows)


@step
def _queue_reverse(job: Job, worker: Worker, chunk: Chunk, first: int, token: int, end: int) -> None:
    """Queues the gradients that this chunk writes last, and the rows that the chunk before it starts with."""
    before = max(token - CHUNK, first)
    queue_keylike(worker, chunk, job.grad_k, chunk.head, token, end)
    queue_keylike(worker, chunk, job.grad_g, chunk.head, token, end)
    queue_keylike(worker, chunk, job.grad_beta, chunk.head, token, end)
    if job.q.present:
        queue_keylike(worker, chunk, job.grad_q, chunk.head, token, end)
        queue_values(worker, chunk, job.grad_out, before, token)
    queue_values(worker, chunk, job.grad_v, before, token)


@step
def _reverse(
    job: Job, worker: Worker, chunk: Chunk, grad: Gradients, checkpoints: Floats, first: int, end: int
) -> None:
    size = 4 * _checkpoint_floats(chunk, chunk.key_dim)
    for index in range(ceil_div(end - first, CHUNK) - 1, -1, -1):
        token, state = first + index * CHUNK, _open_checkpoint(chunk, checkpoints, index)
        tokens = chunk.tokens = min(CHUNK, end - token)
        _queue_reverse(job, worker, chunk, first, token, token + tokens)
        start_prefetch(worker, 4 * CHUNK * chunk.key_dim * chunk.columns)
        differentiate_chunk(job, worker, chunk, grad, state, token)
        # The L2 cache has room for the next checkpoint only once this one's state is no longer needed.
        if index > 0:
            touch_pages(address_of(state[0]) - size, size)
            queue_bytes(worker, address_of(state[0]) - size, size)
        start_prefetch(worker, chunk.key_dim * chunk.columns * 2 * tokens)
        if token != grad.blank_start:
            retreat_state(worker, chunk, grad)


@step
def _count_segments(heads: int, chunks: int, workers: int) -> int:
    """The number with the least estimated time, for that many heads in all sequences."""
    best, least = (
        1,
        ceil_div(heads, workers) * (_WINDOW_COST + _SWEEP_COST * (chunks > _LONGEST_WINDOW)) * chunks,
    )
    for segments in range(2, min(workers, chunks // _SHORTEST_SEGMENT) + 1 if heads < 2 * workers else 0):
        length = ceil_div(chunks, segments)
        sweeps = ceil_div(2 * heads, workers) * (chunks - length) * _SWEEP_COST
        time = sweeps + ceil_div(heads * segments, workers) * length * _WINDOW_COST
        if time < least:
            best, least = segments, time
    return best


@step
def _new_work(job: Job, worker: Worker, heads: int) -> Work:
    work, key_dim, stride = Work(new_record(worker)), job.k.width, spread_stride(job.v.width)
    work.chunk, work.grad = new_chunk(job, worker), new_gradients(job, worker)
    chunks, size = (
        ceil_div(longest_sequence(job.v, job.cu_seqlens), CHUNK),
        _checkpoint_floats(work.chunk, key_dim),
    )
    longest = min(max(_CHECKPOINT_BYTES // (4 * job.threads * size), 16), _LONGEST_WINDOW)
    work.segments = _count_segments(heads, chunks, job.threads)
    work.most_windows = ceil_div(chunks, work.segments * longest) * work.segments
    work.window = ceil_div(chunks, work.most_windows)
    work.checkpoints, rows = new_floats(worker, work.window * size), work.most_windows * key_dim
    if work.segments == 1:
        work.starts = work.ends = new_matrix(worker, rows, job.v.width)  # It has no use for `ends`.
    else:
        work.starts = matrix(floats_at(shared_bytes(worker, 8 * heads * rows * stride)), stride)
        work.ends = corner(work.starts, heads * rows)
    return work


@step
def _enter_head(job: Job, work: Work, index: int) -> Head:
    (n, head), chunk = divmod(index, job.v.size2), work.chunk
    span = span_of(job.v, job.cu_seqlens, n)
    select_head(job, chunk, span.row, head, 0, job.v.width)
    fill(chunk.decay_error, 0.0, chunk.key_dim)
    work.end_token, work.grad.blank_start = span.end, -1 if job.finds_state else span.first
    work.grad.blank_end = -1 if job.grad_final_state.axes == 4 else span.end
    windows = max(ceil_div(span.end - span.first, work.window * CHUNK), 1)
    row = index * work.most_windows * chunk.key_dim if work.segments > 1 else 0
    per_segment = ceil_div(windows, work.segments)
    return Head(n, span, windows, per_segment, corner(work.starts, row), corner(work.ends, row))


@inline
def _tokens_of(work: Work, head: Head, window: int) -> tuple[int, int]:
    first = head.span.first + window * work.window * CHUNK
    return first, min(first + work.window * CHUNK, head.span.end)


@step
def _sweep_states(job: Job, worker: Worker, work: Work, head: Head) -> None:
    """As far as the last window of the first segment, and the first window of the last."""
    chunk, last = work.chunk, (head.windows - 1) // head.per_segment * head.per_segment
    read_state(chunk, head.starts, job.initial_state, head.n if job.initial_state.present else -1)
    for window in range(max(last, head.per_segment - 1)):
        state = corner(head.starts, (window + 1) * chunk.key_dim)
        _copy_state(chunk, state, corner(head.starts, window * chunk.key_dim))
        _replay(job, worker, work, state, _tokens_of(work, head, window), False)


@step
def _sweep_gradients(job: Job, worker: Worker, work: Work, head: Head) -> None:
    """As far back as the end of the first segment."""
    chunk, grad = work.chunk, work.grad
    _open_checkpoint(chunk, work.checkpoints, 0)
    read_state(chunk, grad.state, job.grad_final_state, head.n if grad.blank_end < 0 else -1)
    for window in range(head.windows - 1, head.per_segment - 1, -1):
        _copy_state(chunk, corner(head.ends, window * chunk.key_dim), grad.state)
        first, end = _tokens_of(work, head, window)
        for token in range(first + (end - first - 1) // CHUNK * CHUNK, first - 1, -CHUNK):
            queue_tokens(job, worker, chunk, token - CHUNK, token)
            if job.q.present:
                queue_values(worker, chunk, job.grad_out, token - CHUNK, token)
            start_prefetch(worker, 3 * CHUNK * chunk.key_dim * chunk.columns)
            prepare_chunk(job, chunk, token, min(CHUNK, end - token))
            through_updates(job, worker, chunk, grad, token)
            retreat_state(worker, chunk, grad)
    _copy_state(chunk, corner(head.ends, (head.per_segment - 1) * chunk.key_dim), grad.state)


@step
def _differentiate_window(
    job: Job, worker: Worker, work: Work, state: Matrix, tokens: tuple[int, int]
) -> None:
    """Leaves `state` at the window's end, and its gradient at the window's start."""
    _replay(job, worker, work, state, tokens, True)
    _reverse(job, worker, work.chunk, work.grad, work.checkpoints, tokens[0], tokens[1])


@step
def _run_segment(job: Job, worker: Worker, work: Work, head: Head, segment: int) -> None:
    chunk, grad, key_dim, first = work.chunk, work.grad, job.k.width, segment * head.per_segment
    if segment > 0:
        for window in range(first, min(first + head.per_segment, head.windows)):
            _copy_state(chunk, grad.state, corner(head.ends, window * key_dim))
            state = corner(head.starts, first * key_dim)
            _differentiate_window(job, worker, work, state, _tokens_of(work, head, window))
        return
    if work.segments == 1:
        read_state(chunk, grad.state, job.grad_final_state, head.n if grad.blank_end < 0 else -1)
    else:
        _copy_state(chunk, grad.state, corner(head.ends, (head.per_segment - 1) * key_dim))
    for window in range(head.per_segment - 1, -1, -1):
        state = corner(head.starts, window * key_dim)
        _differentiate_window(job, worker, work, state, _tokens_of(work, head, window))
    if job.finds_state:
        write_state(chunk, grad.state, job.grad_initial_state, head.n)


@step
def _queue_first_chunk(job: Job, worker: Worker, work: Work, index: int) -> None:
    """Of a head that this worker expects to take. A short one has too little work to hide the wait itself."""
    span = _enter_head(job, work, index).span
    end = min(span.first + CHUNK, span.end)
    queue_tokens(job, worker, work.chunk, span.first, end)
    if job.q.present:
        queue_values(worker, work.chunk, job.grad_out, span.first, end)


@kernel
def backward(job: Job, worker: Worker) -> None:
    heads = sequence_count(job.v, job.cu_seqlens) * job.v.size2
    work = _new_work(job, worker, heads)
    if not has_memory(worker):
        return
    for padding in range(job.k.width, whole_vectors(job.k.width)):
        fill(work.grad.by_channel[padding], 0.0, 2 * CHUNK)
        fill(work.grad.state_decay + padding * LANES, 0.0, LANES)
    if work.segments > 1:
        for item in claim(worker, 2 * heads):
            if item < heads:
                _sweep_gradients(job, worker, work, _enter_head(job, work, item))
            else:
                _sweep_states(job, worker, work, _enter_head(job, work, item - heads))
        next_phase(worker)
    for item in claim(worker, heads * work.segments):
        _queue_first_chunk(job, worker, work, min((item + worker.size) // work.segments, heads - 1))
        head = _enter_head(job, work, item // work.segments)
        if work.segments == 1:
            _sweep_states(job, worker, work, head)
        _run_segment(job, worker, work, head, item % work.segments)
