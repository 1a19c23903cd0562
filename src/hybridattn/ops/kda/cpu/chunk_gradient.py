"""The gradient of one chunk of the delta rule on the CPU, in the terms of `chunk.py`.

Decay is differentiated one multiplication at a time. The usual difference of two cumulative sums would cancel
to noise under strong gates.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import ADD, RESCALE, STORE, matmul, matmul_t
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    new_floats,
    new_matrix,
    new_record,
)
from hybridattn.backends.cpu.tensors import Tensor, read_row, row_of, set_float, write_row
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    corner,
    dot,
    fill,
    fma,
    lane_sum,
    load,
    row_sums,
    scale_row,
    splat,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.kda.cpu.chunk import (
    CHUNK,
    Chunk,
    Inputs,
)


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
    finds_state: bool
    threads: int


@record
class Gradients(Record):
    """Gradients of what `Chunk` has by the same name. `chunk.reads` holds those of V - (k r) S and O."""

    state: Matrix
    updates: Matrix
    triangles: Matrix  # of -A, and below it of P
    readers: Matrix
    carried: Matrix
    state_decay: Floats  # a vector for each channel, still to be summed
    beta: Floats  # a vector for each token, still to be summed
    history: Floats  # for one vector of channels: each token's r_i, and then its c_ij
    # Products over the state's columns need tokens on the lanes.
    reads_by_column: Matrix
    updates_by_column: Matrix
    by_channel: Matrix
    # Products with zeros are skipped, which for a short sequence is most of the work. Each is a token, or -1.
    blank_start: int  # where the state is zero
    blank_end: int  # where its gradient is zero


@step
def new_gradients(job: Job, worker: Worker) -> Gradients:
    grad, key_dim, value_dim = Gradients(new_record(worker)), job.k.width, job.v.width
    grad.state, grad.updates = new_matrix(worker, key_dim, value_dim), new_matrix(worker, CHUNK, value_dim)
    grad.readers, grad.carried = new_matrix(worker, 2 * CHUNK, key_dim), new_matrix(worker, CHUNK, key_dim)
    grad.triangles = new_matrix(worker, 2 * CHUNK, CHUNK)
    grad.state_decay = new_floats(worker, whole_vectors(key_dim) * LANES)
    grad.beta, grad.history = new_floats(worker, CHUNK * LANES), new_floats(worker, CHUNK * CHUNK * LANES)
    grad.reads_by_column = new_matrix(worker, whole_vectors(value_dim), 3 * CHUNK)
    grad.updates_by_column = corner(grad.reads_by_column, 0, 2 * CHUNK)
    grad.by_channel = new_matrix(worker, whole_vectors(key_dim), 2 * CHUNK)
    return grad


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
def _through_state(worker: Worker, chunk: Chunk, grad: Gradients, state: Matrix, first: int) -> None:
    """Takes the gradients of the readers, the carried keys and the state's decay."""
    key_dim, tokens, columns, unused = chunk.key_dim, chunk.tokens, chunk.columns, chunk.spare
    # A product of depth 0 gives zeros.
    state_depth = 0 if first == grad.blank_start else columns
    grad_depth = 0 if first + tokens == grad.blank_end else columns
    shape = (key_dim, 2 * tokens, state_depth)
    matmul(worker, grad.by_channel, state, grad.reads_by_column, shape, STORE, unused)
    transpose(grad.readers, grad.by_channel, key_dim, 2 * tokens)
    shape = (key_dim, tokens, grad_depth)
    matmul(worker, grad.by_channel, grad.state, grad.updates_by_column, shape, STORE, unused)
    transpose(grad.carried, grad.by_channel, key_dim, tokens)
    for c in range(key_dim):
        total = splat(0.0)
        for j in range(0, min(state_depth, grad_depth), LANES):
            total = fma(load(state[c] + j), load(grad.state[c] + j), total)
        store(grad.state_decay + c * LANES, total)


@step
def through_updates(job: Job, worker: Worker, chunk: Chunk, grad: Gradients, first: int) -> None:
    """Takes the gradients of the updates and the reads, which do not depend on the state."""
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
    depth = 0 if first + tokens == grad.blank_end else key_dim
    matmul(worker, grad.updates, chunk.carried, grad.state, (tokens, columns, depth), STORE, unused)
    _multiply_lower_t(worker, chunk, grad.updates, chunk.mixing, corner(reads, tokens), ADD)
    _multiply_lower_t(worker, chunk, reads, chunk.inverse, grad.updates, STORE)


@step
def _through_products(
    job: Job, worker: Worker, chunk: Chunk, grad: Gradients, state: Matrix, first: int
) -> None:
    """Takes the gradients of the output and the next state back through the chunk's matrix products."""
    tokens, columns, reads, unused = chunk.tokens, chunk.columns, chunk.reads, chunk.spare
    through_updates(job, worker, chunk, grad, first)
    for i in range(tokens):
        write_row(row_of(job.grad_v, chunk.row, first + i, chunk.head), reads[i], columns)
    transpose(grad.reads_by_column, reads, 2 * tokens, columns)
    transpose(grad.updates_by_column, chunk.updates, tokens, columns)
    for half in (0, tokens):
        for row in range(0, tokens, LANES):
            rows, left = min(LANES, tokens - row), corner(reads, half + row)
            shape = (rows, row + rows, columns)
            matmul(
                worker, corner(grad.triangles, half + row), left, grad.updates_by_column, shape, STORE, unused
            )
    _through_state(worker, chunk, grad, state, first)


@step
def _restore_keys(chunk: Chunk) -> None:
    """The readers and the carried keys, which cost less to make again than to keep."""
    tokens = chunk.tokens
    for c in range(0, chunk.key_dim, LANES):
        r = later = splat(1.0)
        for i in range(tokens):
            r *= load(chunk.decay[i] + c)
            store(chunk.readers[i] + c, 0.0 - load(chunk.k[i] + c) * r)
            store(chunk.readers[tokens + i] + c, load(chunk.q[i] + c) * r)
            j = tokens - 1 - i
            store(chunk.carried[j] + c, load(chunk.k[j] + c) * chunk.beta[j] * later)
            later *= load(chunk.decay[j] + c)


@inline
def _history_of(grad: Gradients, i: int) -> Floats:
    return grad.history + i * (i + 1) // 2 * LANES


@step
def _through_decay(chunk: Chunk, grad: Gradients, c: int) -> None:
    """Carries one vector of the keys' channels through the chunk, and their gradients back.

    The gradients of k and q replace those of the readers, and g's replaces that of the carried keys.
    """
    tokens = chunk.tokens
    store(grad.history, load(chunk.decay[0] + c))
    for i in range(1, tokens):
        before, now, decay = _history_of(grad, i - 1), _history_of(grad, i), load(chunk.decay[i] + c)
        for j in range(0, i * LANES, LANES):
            store(now + j, load(before + j) * decay)
        store(now + i * LANES, load(chunk.k[i - 1] + c) * chunk.beta[i - 1] * decay)
    # The part of g's gradient that passes through the r of this token and later ones.
    later = row_sums(grad.state_decay + c * LANES) * load(chunk.state_decay + c)
    for i in range(tokens - 1, -1, -1):
        q, k, decay = load(chunk.q[i] + c), load(chunk.k[i] + c), load(chunk.decay[i] + c)
        grad_overlaps, grad_mixing, history = (
            grad.triangles[i],
            grad.triangles[tokens + i],
            _history_of(grad, i),
        )
        # The readers hold -k r, and the triangles the gradient of -A, so k's is summed with its sign flipped.
        r, minus_k = load(history), 0.0 - k
        grad_q, minus_grad_k = load(grad.readers[tokens + i] + c) * r, load(grad.readers[i] + c) * r
        later = fma(grad_q, q, fma(minus_grad_k, minus_k, later))
        grad_g = later
        for j in range(i):
            key = load(history + (j + 1) * LANES)
            through_p, through_a = splat(grad_mixing[j]), splat(grad_overlaps[j])
            grad_key = fma(through_p, q, fma(through_a, minus_k, load(grad.carried[j] + c)))
            grad_q, minus_grad_k = fma(through_p, key, grad_q), fma(through_a, key, minus_grad_k)
            grad_g = fma(grad_key, key, grad_g)
            store(grad.carried[j] + c, grad_key * decay)
        beta, grad_key = splat(chunk.beta[i]), fma(splat(grad_mixing[i]), q, load(grad.carried[i] + c))
        store(grad.beta + i * LANES, fma(grad_key, k, load(grad.beta + i * LANES)))
        store(grad.readers[tokens + i] + c, fma(splat(grad_mixing[i]), k * beta, grad_q))
        store(grad.readers[i] + c, grad_key * beta - minus_grad_k)
        store(grad.carried[i] + c, grad_g)


@step
def _through_norm(job: Job, grad: Floats, scaled: Floats, factor: float, scale: float) -> None:
    if job.qk_l2norm and scale != 0:
        add_scaled(grad, scaled, -dot(grad, scaled, job.k.width) / scale / scale, job.k.width)
    if factor != 1:
        scale_row(grad, grad, factor, job.k.width)


@step
def _write_token(job: Job, chunk: Chunk, grad: Gradients, i: int, token: int) -> None:
    row, head, key_dim = chunk.row, chunk.head, chunk.key_dim
    grad_k, grad_q, grad_g = grad.readers[i], grad.readers[chunk.tokens + i], grad.carried[i]
    set_float(job.grad_beta, row, token, head, lane_sum(load(grad.beta + i * LANES)))
    _through_norm(job, grad_k, chunk.k[i], chunk.k_factor[i], 1.0)
    write_row(row_of(job.grad_k, row, token, head), grad_k, key_dim)
    if job.q.present:
        _through_norm(job, grad_q, chunk.q[i], chunk.q_factor[i], job.scale)
        write_row(row_of(job.grad_q, row, token, head), grad_q, key_dim)
    if job.g.axes == 4:
        write_row(row_of(job.grad_g, row, token, head), grad_g, key_dim)
    else:
        fill(chunk.spare, 1.0, key_dim)
        set_float(job.grad_g, row, token, head, dot(grad_g, chunk.spare, key_dim))


@step
def differentiate_chunk(
    job: Job, worker: Worker, chunk: Chunk, grad: Gradients, state: Matrix, token: int
) -> None:
    """Writes the gradients of the chunk that starts at `token`, from the `state` before it."""
    _restore_keys(chunk)
    _through_products(job, worker, chunk, grad, state, token)
    fill(grad.beta, 0.0, chunk.tokens * LANES)
    for c in range(0, chunk.key_dim, LANES):
        _through_decay(chunk, grad, c)
    for i in range(chunk.tokens):
        _write_token(job, chunk, grad, i, token + i)


@inline
def retreat_state(worker: Worker, chunk: Chunk, grad: Gradients) -> None:
    """Takes the state's gradient from the end of the chunk to its start, after `through_updates`."""
    shape = (chunk.key_dim, chunk.columns, 2 * chunk.tokens)
    matmul_t(worker, grad.state, chunk.readers, chunk.reads, shape, RESCALE, chunk.state_decay)
