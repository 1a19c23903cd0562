"""The two passes of a decode step over a state that is stored as [V,K], as vLLM and fla store it.

Each sum has the order that it has in `recurrent.py`, so the layout of a pool changes no bit of a result.
"""

from hybridattn.backends.cpu.language import Matrix, specialised, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.vectors import (
    add_square_products,
    corner,
    fma,
    load,
    load_transposed,
    prefetch,
    store,
)
from hybridattn.ops.kda.cpu.chunk import Chunk, column_of_four, weighted_rows

# The rows that are summed together. Each sum is one dependent chain, so fewer could not hide its latency.
_BAND = 4 * LANES


@step
def read_transposed(chunk: Chunk, state: Matrix, tokens: int, ahead: int) -> None:
    """Adds `readers @ state.T` to `reads`, transposing a square at a time in registers."""
    for band in range(0, chunk.columns, _BAND):
        for c in range(0, chunk.key_dim, LANES):
            for j in range(band, min(band + _BAND, chunk.columns), LANES):
                square = load_transposed(corner(state, j, c))
                for i in range(tokens):
                    k_read, q_read = chunk.reads[i] + j, chunk.reads[tokens + i] + j
                    store(k_read, add_square_products(load(k_read), chunk.readers[i] + c, square))
                    store(q_read, add_square_products(load(q_read), chunk.readers[tokens + i] + c, square))
                for line in range(0, 2 * LANES * LANES, 64):
                    prefetch(ahead + line)
                ahead += 2 * LANES * LANES


@specialised(1, 2, 3, 4)
def rewrite_transposed(terms: int, chunk: Chunk, state: Matrix, first: int, ahead: int, pace: int) -> None:
    """Decays the state in place, and adds the updates of `terms` tokens from `first` on."""
    keys, updates = corner(chunk.carried, first), corner(chunk.updates, first)
    for j in range(chunk.columns - 2, -1, -2):
        updates0, updates1 = column_of_four(updates, j, terms), column_of_four(updates, j + 1, terms)
        for c in range(0, chunk.key_dim, LANES):
            decay, error = load(chunk.state_decay + c), load(chunk.decay_error + c)
            old0, old1 = load(state[j] + c), load(state[j + 1] + c)
            new0, new1 = weighted_rows(terms, updates0, keys, c), weighted_rows(terms, updates1, keys, c)
            store(state[j] + c, fma(old0, decay, fma(old0, error, new0)))
            store(state[j + 1] + c, fma(old1, decay, fma(old1, error, new1)))
            prefetch(ahead)
            ahead += pace
