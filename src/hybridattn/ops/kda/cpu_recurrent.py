"""The delta rule for decoding. One pass reads the state and one rewrites it, both in memory order.

No later chunk of the call makes up for a rounded decay, so its error is applied along with it.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Vec, inline, step
from hybridattn.backends.cpu.maths import exp_with_error
from hybridattn.backends.cpu.matmul import STORE, matmul_t
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker
from hybridattn.backends.cpu.tensors import float_at
from hybridattn.backends.cpu.vectors import (
    corner,
    dot,
    fill,
    fma,
    load,
    matrix,
    prefetch,
    scale_row,
    splat,
    store,
)
from hybridattn.ops.kda.cpu_chunk import Chunk, Inputs, read_gate, read_value, view_direction

ROWS_AT_ONCE = 4
_STRIP = 12  # rows


@inline
def _four(numbers: Floats) -> tuple[Vec, Vec, Vec, Vec]:
    return splat(numbers[0]), splat(numbers[1]), splat(numbers[2]), splat(numbers[3])


@inline
def _add_four(out: Floats, a: tuple[Vec, Vec, Vec, Vec], b: tuple[Vec, Vec, Vec, Vec]) -> None:
    store(out, fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], load(out))))))


@step
def _read_token_through(chunk: Chunk, state: Matrix, ahead: int) -> None:
    """Multiplies the first two readers with the state, whose rows it walks in memory order."""
    columns, k_read, q_read = chunk.columns, chunk.reads[0], chunk.reads[1]
    fill(k_read, 0.0, columns)
    fill(q_read, 0.0, columns)
    for c in range(0, chunk.key_dim, ROWS_AT_ONCE):
        k, q = _four(chunk.readers[0] + c), _four(chunk.readers[1] + c)
        for j in range(0, columns, LANES):
            rows = load(state[c] + j), load(state[c + 1] + j), load(state[c + 2] + j), load(state[c + 3] + j)
            _add_four(k_read + j, k, rows)
            _add_four(q_read + j, q, rows)
            for line in range(0, 2 * LANES * 4, 64):
                prefetch(ahead + line)
            ahead += 2 * LANES * 4


@step
def _rewrite(
    chunk: Chunk,
    before: Matrix,
    after: Matrix,
    rows: tuple[int, int],
    factors: Floats,
    added: Matrix,
    ahead: int,
) -> None:
    """Decays a range of rows, and adds to each a row of `added` times its factor."""
    first, end = rows
    for c in range(first, end, 2):
        decay0, error0 = splat(chunk.state_decay[c]), splat(chunk.decay_error[c])
        decay1, error1 = splat(chunk.state_decay[c + 1]), splat(chunk.decay_error[c + 1])
        at = c - first
        factor0, factor1 = splat(factors[at]), splat(factors[at + 1])
        for j in range(0, chunk.columns, LANES):
            old0, old1 = load(before[c] + j), load(before[c + 1] + j)
            new0, new1 = factor0 * load(added[at] + j), factor1 * load(added[at + 1] + j)
            store(after[c] + j, fma(old0, decay0, fma(old0, error0, new0)))
            store(after[c + 1] + j, fma(old1, decay1, fma(old1, error1, new1)))
            prefetch(ahead)
            ahead += LANES * 4


@step
def rewrite_state(worker: Worker, chunk: Chunk, before: Matrix, after: Matrix, next_state: int) -> None:
    """Advances the state by a solved chunk, and prefetches the second half of that at `next_state`."""
    ones, written = chunk.lane_sums, chunk.reads
    fill(ones, 1.0, _STRIP)
    fill(written[chunk.key_dim % _STRIP], 0.0, chunk.columns)  # for the row that pads an odd number of them
    for first in range(0, chunk.key_dim, _STRIP):
        rows = min(_STRIP, chunk.key_dim - first)
        keys, shape = corner(chunk.carried, 0, first), (rows, chunk.columns, chunk.tokens)
        matmul_t(worker, written, keys, chunk.updates, shape, STORE, ones)
        ahead = next_state + 2 * chunk.columns * (chunk.key_dim + first)
        _rewrite(chunk, before, after, (first, first + rows), ones, written, ahead)


@step
def advance_token(
    job: Inputs, chunk: Chunk, token: int, before: Matrix, after: Matrix, next_state: int
) -> Floats:
    """Returns the token's output. States have a multiple of ROWS_AT_ONCE rows, and may be the same matrix.

    Each pass prefetches half of the dense state at the address `next_state`.
    """
    key_dim, q, k = chunk.key_dim, chunk.q[0], chunk.k[0]
    k_source, k_factor = view_direction(job, chunk, k, job.k, token, 1.0)
    q_source, q_factor = view_direction(job, chunk, q, job.q if job.q.present else job.k, token, job.scale)
    scale_row(k, k_source, k_factor, key_dim)
    scale_row(q, q_source, q_factor, key_dim)
    g = read_gate(job, chunk, token)
    for c in range(0, key_dim, LANES):
        decay, error = exp_with_error(load(g + c))
        store(chunk.state_decay + c, decay)
        store(chunk.decay_error + c, error)
        store(chunk.readers[0] + c, load(k + c) * decay)
        store(chunk.readers[1] + c, load(q + c) * decay)
    _read_token_through(chunk, before, next_state)
    v, out = read_value(job.v, chunk, token), chunk.reads[1]
    beta, overlap = float_at(job.beta, chunk.row, token, chunk.head), splat(dot(q, k, key_dim))
    for j in range(0, chunk.columns, LANES):
        update = (load(v + j) - load(chunk.reads[0] + j)) * beta
        store(chunk.updates[0] + j, update)
        store(out + j, fma(update, overlap, load(out + j)))
    update_for_all = matrix(chunk.updates[0], 0)
    _rewrite(chunk, before, after, (0, key_dim), k, update_for_all, next_state + 2 * key_dim * chunk.columns)
    return out
