"""The delta rule a token at a time, for decoding: one pass reads the state, and one rewrites it."""

from hybridattn.backends.cpu.language import Floats, Matrix, Vec, inline, step
from hybridattn.backends.cpu.maths import exp_with_error
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.tensors import float_at
from hybridattn.backends.cpu.vectors import dot, fill, fma, load, prefetch, scale_row, splat, store
from hybridattn.ops.kda.cpu_chunk import Chunk, Inputs, read_gate, read_value, view_direction

ROWS_AT_ONCE = 4


@inline
def _four(numbers: Floats) -> tuple[Vec, Vec, Vec, Vec]:
    return splat(numbers[0]), splat(numbers[1]), splat(numbers[2]), splat(numbers[3])


@inline
def _add_four(out: Floats, a: tuple[Vec, Vec, Vec, Vec], b: tuple[Vec, Vec, Vec, Vec]) -> None:
    store(out, fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], load(out))))))


@step
def _read_through(chunk: Chunk, state: Matrix, ahead: int) -> None:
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
def _rewrite(chunk: Chunk, before: Matrix, after: Matrix, ahead: int) -> None:
    update = chunk.updates[0]
    # Backwards, because the rows that were read last are still in the L1 cache.
    for c in range((chunk.key_dim - 1) & -2, -1, -2):
        decay0, error0, k0 = splat(chunk.state_decay[c]), splat(chunk.decay_error[c]), splat(chunk.k[0][c])
        decay1, error1 = splat(chunk.state_decay[c + 1]), splat(chunk.decay_error[c + 1])
        k1 = splat(chunk.k[0][c + 1])
        for j in range(0, chunk.columns, LANES):
            u, old0, old1 = load(update + j), load(before[c] + j), load(before[c + 1] + j)
            store(after[c] + j, fma(old0, decay0, fma(old0, error0, k0 * u)))
            store(after[c + 1] + j, fma(old1, decay1, fma(old1, error1, k1 * u)))
            prefetch(ahead)
            ahead += LANES * 4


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
    _read_through(chunk, before, next_state)
    v, out = read_value(job.v, chunk, token), chunk.reads[1]
    beta, overlap = float_at(job.beta, chunk.row, token, chunk.head), splat(dot(q, k, key_dim))
    for j in range(0, chunk.columns, LANES):
        update = (load(v + j) - load(chunk.reads[0] + j)) * beta
        store(chunk.updates[0] + j, update)
        store(out + j, fma(update, overlap, load(out + j)))
    _rewrite(chunk, before, after, next_state + 2 * key_dim * chunk.columns)
    return out
