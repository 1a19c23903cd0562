"""The delta rule's gradient on the CPU, in the terms of `cpu_chunk.py`.

A forward pass keeps each chunk's state and updates, for a window of chunks at a time, and a reverse pass
differentiates them. Decay is differentiated one multiplication at a time. The usual difference of two
cumulative sums would cancel to noise under strong gates.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import ADD, RESCALE, STORE, matmul, matmul_t
from hybridattn.backends.cpu.prefetch import queue_bytes, queue_row, start_prefetch
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix, new_record
from hybridattn.backends.cpu.tensors import Tensor, read_row, row_of, set_float, write_row
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    address_of,
    ceil_div,
    corner,
    dot,
    fill,
    fma,
    lane_sum,
    load,
    row_stride,
    row_sums,
    scale_row,
    splat,
    store,
    stream,
    transpose,
    whole_vectors,
)
from hybridattn.ops.cpu_tokens import longest_sequence, sequence_count, span_of
from hybridattn.ops.kda.cpu_chunk import (
    CHUNK,
    Chunk,
    Inputs,
    advance_state,
    carried_to,
    new_chunk,
    prepare_chunk,
    queue_tokens,
    read_state,
    select_head,
    solve_updates,
    write_state,
)

_LONGEST_WINDOW = 256  # chunks
_CHECKPOINT_BYTES = 1 << 28  # for the windows of all workers


@record
class Job(Inputs):
    grad_q: Tensor
    grad_k: Tensor
    grad_v: Tensor
    grad_g: Tensor
    grad_beta: Tensor
    grad_initial_state: Tensor
    grad_out: Tensor
    grad_final_state: Tensor


@record
class Gradients(Record):
    """Gradients of what `Chunk` has by the same name. `chunk.reads` holds those of V - (k r) S and O."""

    state: Matrix
    updates: Matrix
    pairs: Matrix  # of -A for each token, and then of P
    readers: Matrix
    carried: Matrix
    q: Floats
    k: Floats
    g: Floats
    later: Floats  # the part of g's gradient that passes through the r of this token and later ones
    # Products over the state's columns need tokens on the lanes.
    reads_by_column: Matrix
    updates_by_column: Matrix
    by_channel: Matrix


@step
def _new_gradients(job: Job, worker: Worker) -> Gradients:
    grad, key_dim, value_dim = Gradients(new_record(worker)), job.k.width, job.v.width
    grad.state, grad.updates = new_matrix(worker, key_dim, value_dim), new_matrix(worker, CHUNK, value_dim)
    grad.readers, grad.carried = new_matrix(worker, 2 * CHUNK, key_dim), new_matrix(worker, CHUNK, key_dim)
    grad.pairs, channels = new_matrix(worker, 2 * CHUNK, CHUNK), new_matrix(worker, 4, key_dim)
    grad.q, grad.k, grad.g, grad.later = channels[0], channels[1], channels[2], channels[3]
    grad.reads_by_column = new_matrix(worker, whole_vectors(value_dim), 2 * CHUNK)
    grad.updates_by_column = new_matrix(worker, whole_vectors(value_dim), CHUNK)
    grad.by_channel = new_matrix(worker, whole_vectors(key_dim), 2 * CHUNK)
    return grad


@step
def _copy_state(chunk: Chunk, out: Matrix, source: Matrix) -> None:
    for c in range(chunk.key_dim):
        scale_row(out[c], source[c], 1.0, chunk.columns)


@inline
def _checkpoint(chunk: Chunk, checkpoints: Matrix, index: int) -> Matrix:
    """The state before a chunk, followed by the chunk's updates."""
    return corner(checkpoints, index * (chunk.key_dim + CHUNK))


@inline
def _queue_checkpoint(worker: Worker, chunk: Chunk, checkpoint: Matrix) -> None:
    queue_bytes(worker, address_of(checkpoint[0]), 4 * (chunk.key_dim + CHUNK) * row_stride(checkpoint))


@step
def _replay(
    job: Job,
    worker: Worker,
    chunk: Chunk,
    state: Matrix,
    checkpoints: Matrix,
    first: int,
    end: int,
    keeps: bool,
) -> None:
    """Advances `state` over those tokens, and if it `keeps` them, leaves a checkpoint for each chunk."""
    chunk.keeps_history = False
    for token in range(first, end, CHUNK):
        checkpoint = _checkpoint(chunk, checkpoints, (token - first) // CHUNK if keeps else 0)
        queue_tokens(job, worker, chunk, job.grad_out, token + CHUNK, min(token + 2 * CHUNK, end), False)
        start_prefetch(worker, 2 * CHUNK * chunk.key_dim * chunk.columns)
        chunk.updates = corner(checkpoint, chunk.key_dim)
        for c in range(chunk.key_dim if keeps else 0):
            for j in range(0, chunk.columns, LANES):
                stream(checkpoint[c] + j, load(state[c] + j))
        prepare_chunk(job, chunk, token, min(CHUNK, end - token), False)
        solve_updates(job, worker, chunk, state, token, False)
        advance_state(worker, chunk, state)


@step
def _times_state(
    worker: Worker, chunk: Chunk, grad: Gradients, out: Matrix, state: Matrix, by_column: Matrix, rows: int
) -> None:
    """out = rows @ state^T, given the rows transposed."""
    matmul(
        worker, grad.by_channel, state, by_column, (chunk.key_dim, rows, chunk.columns), STORE, chunk.spare
    )
    transpose(out, grad.by_channel, chunk.key_dim, rows)


@step
def _multiply_lower_t(
    worker: Worker, chunk: Chunk, out: Matrix, lower: Matrix, right: Matrix, mode: int
) -> None:
    """Multiplies by the transpose of a lower-triangular matrix, skipping most of its zeros."""
    for first in range(0, chunk.tokens, 6):
        shape = (min(6, chunk.tokens - first), chunk.columns, chunk.tokens - first)
        matmul_t(
            worker,
            corner(out, first),
            corner(lower, first, first),
            corner(right, first),
            shape,
            mode,
            chunk.spare,
        )


@step
def _through_state_decay(chunk: Chunk, grad: Gradients, state: Matrix) -> None:
    for first in range(0, chunk.key_dim, LANES):
        fill(chunk.lane_sums, 0.0, LANES * LANES)
        for c in range(first, min(first + LANES, chunk.key_dim)):
            total = splat(0.0)
            for j in range(0, chunk.columns, LANES):
                total = fma(load(state[c] + j), load(grad.state[c] + j), total)
            store(chunk.lane_sums + (c - first) * LANES, total)
        store(grad.later + first, row_sums(chunk.lane_sums) * load(chunk.state_decay + first))


@step
def _through_products(
    job: Job, worker: Worker, chunk: Chunk, grad: Gradients, state: Matrix, first: int
) -> None:
    """Takes the gradients of the output and the next state back through the chunk's matrix products."""
    tokens, key_dim, columns, reads, unused = (
        chunk.tokens,
        chunk.key_dim,
        chunk.columns,
        chunk.reads,
        chunk.spare,
    )
    for i in range(tokens):
        if job.q.present:
            read_row(reads[tokens + i], row_of(job.grad_out, chunk.row, first + i, chunk.head), columns)
        else:
            fill(reads[tokens + i], 0.0, columns)
    matmul(worker, grad.updates, chunk.carried, grad.state, (tokens, columns, key_dim), STORE, unused)
    _multiply_lower_t(worker, chunk, grad.updates, chunk.mixing, corner(reads, tokens), ADD)
    _multiply_lower_t(worker, chunk, reads, chunk.inverse, grad.updates, STORE)
    for i in range(tokens):
        write_row(row_of(job.grad_v, chunk.row, first + i, chunk.head), reads[i], columns)
    transpose(grad.reads_by_column, reads, 2 * tokens, columns)
    transpose(grad.updates_by_column, chunk.updates, tokens, columns)
    matmul(worker, grad.pairs, reads, grad.updates_by_column, (2 * tokens, tokens, columns), STORE, unused)
    _times_state(worker, chunk, grad, grad.readers, state, grad.reads_by_column, 2 * tokens)
    _times_state(worker, chunk, grad, grad.carried, grad.state, grad.updates_by_column, tokens)
    _through_state_decay(chunk, grad, state)
    shape = (key_dim, columns, 2 * tokens)
    matmul_t(worker, grad.state, chunk.readers, reads, shape, RESCALE, chunk.state_decay)


@step
def _through_decay(chunk: Chunk, grad: Gradients, i: int) -> float:
    """Takes `grad.carried` back past token `i`. Fills in its q, k and g gradients, and returns beta's."""
    carried, tokens, beta = carried_to(chunk, i), chunk.tokens, splat(chunk.beta[i])
    grad_overlaps, grad_mixing, grad_beta = grad.pairs[i], grad.pairs[tokens + i], splat(0.0)
    for c in range(0, chunk.key_dim, LANES):
        q, k, decay, r = (
            load(chunk.q[i] + c),
            load(chunk.k[i] + c),
            load(chunk.decay[i] + c),
            load(chunk.prefix[i + 1] + c),
        )
        # Like the readers and the pairs, k's gradient is negated until the end.
        grad_q, minus_grad_k = load(grad.readers[tokens + i] + c) * r, load(grad.readers[i] + c) * r
        minus_k = 0.0 - k
        grad_g = fma(grad_q, q, fma(minus_grad_k, minus_k, load(grad.later + c)))
        store(grad.later + c, grad_g)
        for j in range(i):
            key, through_p, through_a = load(carried[j] + c), splat(grad_mixing[j]), splat(grad_overlaps[j])
            grad_key = fma(through_p, q, fma(through_a, minus_k, load(grad.carried[j] + c)))
            grad_q, minus_grad_k = fma(through_p, key, grad_q), fma(through_a, key, minus_grad_k)
            grad_g = fma(grad_key, key, grad_g)
            store(grad.carried[j] + c, grad_key * decay)
        grad_key = fma(splat(grad_mixing[i]), q, load(grad.carried[i] + c))
        grad_beta = fma(grad_key, k, grad_beta)
        store(grad.q + c, fma(splat(grad_mixing[i]), k * beta, grad_q))
        store(grad.k + c, grad_key * beta - minus_grad_k)
        store(grad.g + c, grad_g)
    return lane_sum(grad_beta)


@step
def _through_norm(job: Job, grad: Floats, scaled: Floats, factor: float, scale: float) -> None:
    if job.qk_l2norm and scale != 0:
        add_scaled(grad, scaled, -dot(grad, scaled, job.k.width) / scale / scale, job.k.width)
    scale_row(grad, grad, factor, job.k.width)


@step
def _write_token(job: Job, chunk: Chunk, grad: Gradients, i: int, token: int) -> None:
    row, head, key_dim = chunk.row, chunk.head, chunk.key_dim
    set_float(job.grad_beta, row, token, head, _through_decay(chunk, grad, i))
    _through_norm(job, grad.k, chunk.k[i], chunk.k_factor[i], 1.0)
    write_row(row_of(job.grad_k, row, token, head), grad.k, key_dim)
    if job.q.present:
        _through_norm(job, grad.q, chunk.q[i], chunk.q_factor[i], job.scale)
        write_row(row_of(job.grad_q, row, token, head), grad.q, key_dim)
    if job.g.axes == 4:
        write_row(row_of(job.grad_g, row, token, head), grad.g, key_dim)
    else:
        set_float(job.grad_g, row, token, head, dot(grad.g, chunk.prefix[0], key_dim))


@step
def _reverse(
    job: Job, worker: Worker, chunk: Chunk, grad: Gradients, checkpoints: Matrix, first: int, end: int
) -> None:
    chunk.keeps_history = True
    for index in range(ceil_div(end - first, CHUNK) - 1, -1, -1):
        token, state = first + index * CHUNK, _checkpoint(chunk, checkpoints, index)
        tokens = min(CHUNK, end - token)
        for i in range(token, token + tokens):
            queue_row(
                worker, row_of(job.grad_q, chunk.row, i, chunk.head), chunk.key_dim if job.q.present else 0
            )
            queue_row(worker, row_of(job.grad_k, chunk.row, i, chunk.head), chunk.key_dim)
            queue_row(
                worker, row_of(job.grad_g, chunk.row, i, chunk.head), chunk.key_dim if job.g.axes == 4 else 1
            )
            queue_row(worker, row_of(job.grad_v, chunk.row, max(i - CHUNK, first), chunk.head), chunk.columns)
        if index > 0:
            queue_tokens(job, worker, chunk, job.grad_out, token - CHUNK, token, job.q.present)
            _queue_checkpoint(worker, chunk, _checkpoint(chunk, checkpoints, index - 1))
        start_prefetch(worker, 6 * CHUNK * chunk.key_dim * chunk.columns)
        chunk.updates = corner(state, chunk.key_dim)
        prepare_chunk(job, chunk, token, tokens, job.q.present)
        _through_products(job, worker, chunk, grad, state, token)
        for i in range(tokens - 1, -1, -1):
            _write_token(job, chunk, grad, i, token + i)


@kernel
def backward(job: Job, worker: Worker) -> None:
    key_dim, value_dim, heads = job.k.width, job.v.width, job.v.size2
    chunk, grad = new_chunk(job, worker, True), _new_gradients(job, worker)
    chunks = ceil_div(longest_sequence(job.v, job.cu_seqlens), CHUNK)
    affordable = _CHECKPOINT_BYTES // (4 * worker.size * (key_dim + CHUNK) * value_dim)
    window = min(min(max(affordable, 16), _LONGEST_WINDOW), chunks)
    checkpoints = new_matrix(worker, window * (key_dim + CHUNK), value_dim)
    window_starts = new_matrix(worker, ceil_div(chunks, window) * (key_dim + CHUNK), value_dim)
    if not has_memory(worker):
        return
    for padding in range(key_dim, whole_vectors(key_dim)):
        fill(grad.by_channel[padding], 0.0, 2 * CHUNK)
    for item in claim(worker, sequence_count(job.v, job.cu_seqlens) * heads):
        n, head = divmod(item, heads)
        span, reach = span_of(job.v, job.cu_seqlens, n), window * CHUNK
        windows = ceil_div(span.end - span.first, reach)
        select_head(job, chunk, span.row, head, 0, value_dim)
        read_state(chunk, window_starts, job.initial_state, n if job.initial_state.present else -1)
        for index in range(1, windows):
            start = _checkpoint(chunk, window_starts, index)
            _copy_state(chunk, start, _checkpoint(chunk, window_starts, index - 1))
            _replay(
                job,
                worker,
                chunk,
                start,
                checkpoints,
                span.first + (index - 1) * reach,
                span.first + index * reach,
                False,
            )
        read_state(chunk, grad.state, job.grad_final_state, n)
        for index in range(windows - 1, -1, -1):
            first, end = span.first + index * reach, min(span.first + (index + 1) * reach, span.end)
            _replay(
                job, worker, chunk, _checkpoint(chunk, window_starts, index), checkpoints, first, end, True
            )
            _reverse(job, worker, chunk, grad, checkpoints, first, end)
        write_state(chunk, grad.state, job.grad_initial_state, n)
