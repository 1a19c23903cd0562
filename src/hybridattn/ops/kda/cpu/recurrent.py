"""The delta rule for decoding. One pass reads the state and one rewrites it, both in memory order.

Rounding a decay near 1 would make the state drift. In prefill, a chunk hands the rounding error on to the
next chunk. A decode step has no next chunk, so it multiplies the state by both the rounded decay and its
error.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Vec, inline, specialised, step
from hybridattn.backends.cpu.maths import exp_with_error
from hybridattn.backends.cpu.target import FUSED_MULTIPLY_ADD, LANES
from hybridattn.backends.cpu.vectors import (
    add_four_products,
    ceil_div,
    corner,
    dot,
    fill,
    fma,
    if_less,
    load,
    prefetch,
    row_stride,
    scale_row,
    splat,
    store,
)
from hybridattn.ops.kda.cpu.chunk import (
    Chunk,
    Inputs,
    column_of_four,
    read_gate,
    read_token_numbers,
    read_value,
    view_direction,
    weighted_rows,
)
from hybridattn.ops.kda.cpu.transposed import read_transposed, rewrite_transposed

ROWS_AT_ONCE = 4
_TOKENS_AT_ONCE = 4
_SLOW_DECAY = 1 - 1 / 32


@inline
def _four(numbers: Floats) -> tuple[Vec, Vec, Vec, Vec]:
    return splat(numbers[0]), splat(numbers[1]), splat(numbers[2]), splat(numbers[3])


@step
def read_in_order(chunk: Chunk, state: Matrix, tokens: int, ahead: int) -> None:
    """Sets `reads = readers @ state`, and prefetches the first half of the next state, at `ahead`."""
    columns, pace = chunk.columns, ceil_div(8 * LANES, tokens)
    fill(chunk.reads[0], 0.0, 2 * tokens * row_stride(chunk.reads))
    if chunk.transposed:
        read_transposed(chunk, state, tokens, ahead)
        return
    for c in range(0, chunk.key_dim, ROWS_AT_ONCE):
        for i in range(tokens):
            k, q = _four(chunk.readers[i] + c), _four(chunk.readers[tokens + i] + c)
            k_read, q_read = chunk.reads[i], chunk.reads[tokens + i]
            for j in range(0, columns, LANES):
                rows = (
                    load(state[c] + j),
                    load(state[c + 1] + j),
                    load(state[c + 2] + j),
                    load(state[c + 3] + j),
                )
                store(k_read + j, add_four_products(load(k_read + j), k, rows))
                store(q_read + j, add_four_products(load(q_read + j), q, rows))
                for line in range(0, 8 * LANES, 64):
                    prefetch(ahead + line)
                ahead += pace


@specialised(1, 2, 3, 4)
def _rewrite(
    terms: int, chunk: Chunk, before: Matrix, after: Matrix, first: int, ahead: int, pace: int
) -> None:
    """Decays the state, and adds the updates of `terms` tokens from `first` on."""
    keys, updates = corner(chunk.carried, first), corner(chunk.updates, first)
    # Backwards, because the rows that were read last are still in the L1 cache.
    for c in range((chunk.key_dim - 1) & -2, -1, -2):
        decay0, error0 = splat(chunk.state_decay[c]), splat(chunk.decay_error[c])
        decay1, error1 = splat(chunk.state_decay[c + 1]), splat(chunk.decay_error[c + 1])
        keys0, keys1 = column_of_four(keys, c, terms), column_of_four(keys, c + 1, terms)
        for j in range(0, chunk.columns, LANES):
            old0, old1 = load(before[c] + j), load(before[c + 1] + j)
            new0, new1 = weighted_rows(terms, keys0, updates, j), weighted_rows(terms, keys1, updates, j)
            store(after[c] + j, fma(old0, decay0, fma(old0, error0, new0)))
            store(after[c + 1] + j, fma(old1, decay1, fma(old1, error1, new1)))
            prefetch(ahead)
            ahead += pace


@inline
def _split_slow_decays(chunk: Chunk) -> None:
    """Writes a decay near 1 as 1 plus a small term, which keeps its error without a fused multiply-add."""
    for c in range(0, chunk.key_dim, LANES):
        decay = load(chunk.state_decay + c)
        leading = if_less(decay, splat(_SLOW_DECAY), decay, splat(1.0))
        store(chunk.state_decay + c, leading)
        store(chunk.decay_error + c, (decay - leading) + load(chunk.decay_error + c))


@step
def rewrite_state(chunk: Chunk, before: Matrix, after: Matrix, tokens: int, next_state: int) -> None:
    """Applies the tokens' updates to the state, and prefetches the second half of the one at `next_state`."""
    passes, half = ceil_div(tokens, _TOKENS_AT_ONCE), 2 * chunk.key_dim * chunk.columns
    if not FUSED_MULTIPLY_ADD:
        _split_slow_decays(chunk)
    for turn in range(passes):
        first, ahead = turn * _TOKENS_AT_ONCE, next_state + half + half * turn // passes
        if turn == 1:
            before = after
            fill(chunk.state_decay, 1.0, chunk.key_dim)
            fill(chunk.decay_error, 0.0, chunk.key_dim)
        terms, pace = min(tokens - first, _TOKENS_AT_ONCE), ceil_div(4 * LANES, passes)
        if chunk.transposed:
            rewrite_transposed(terms, chunk, after, first, ahead, pace)
        else:
            _rewrite(terms, chunk, before, after, first, ahead, pace)


@step
def advance_token(
    job: Inputs, chunk: Chunk, token: int, before: Matrix, after: Matrix, next_state: int
) -> Floats:
    """Returns the token's output. States have a multiple of ROWS_AT_ONCE rows, and may be the same matrix.

    Each pass prefetches half of the dense state at the address `next_state`.
    """
    key_dim, q, k = chunk.key_dim, chunk.q[0], chunk.carried[0]
    read_token_numbers(job, chunk, token, 1)
    k_source, k_factor = view_direction(job, chunk, k, job.k, token, 1.0)
    q_source, q_factor = view_direction(job, chunk, q, job.q if job.q.present else job.k, token, job.scale)
    scale_row(k, k_source, k_factor, key_dim)
    scale_row(q, q_source, q_factor, key_dim)
    g = read_gate(job, chunk, 0, token)
    for c in range(0, key_dim, LANES):
        decay, error = exp_with_error(load(g + c))
        store(chunk.state_decay + c, decay)
        store(chunk.decay_error + c, error)
        store(chunk.readers[0] + c, load(k + c) * decay)
        store(chunk.readers[1] + c, load(q + c) * decay)
    read_in_order(chunk, before, 1, next_state)
    v, out = read_value(job.v, chunk, token), chunk.reads[1]
    beta, overlap = chunk.beta[0], splat(dot(q, k, key_dim))
    for j in range(0, chunk.columns, LANES):
        update = (load(v + j) - load(chunk.reads[0] + j)) * beta
        store(chunk.updates[0] + j, update)
        store(out + j, fma(update, overlap, load(out + j)))
    rewrite_state(chunk, before, after, 1, next_state)
    return out
