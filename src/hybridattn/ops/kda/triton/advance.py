"""One chunk of a scan, forward and in reverse. The formulas and their names are in `chunks`.

A state's columns evolve independently, so a program owns a few and holds them transposed, as [value, key].
Every left operand is then a result that is already in registers, and every right operand streams from memory.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.blocks import Blocks, load_block
from hybridattn.backends.triton.operands import exact_product, operand, product, transposed
from hybridattn.backends.triton.views import only_if
from hybridattn.ops.kda.triton.chunks import (
    DECAY,
    FACTOR_ROWS,
    QUERY_FACTORS,
    READ_FACTORS,
    WRITE_FACTORS,
    Chunks,
)


@triton.jit
def load_factors(chunks: Chunks, place: tl.tuple, inside: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """The decay of the chunk at `place`, which is (chunk number, head), or else its rows of factors."""
    number = place[0] * tiling.heads + place[1]
    if tiling.per_head:
        own, token = chunks.factors + number * (FACTOR_ROWS * tiling.chunk), tl.arange(0, tiling.chunk)
        result: tl.tuple = ()
        for row in tl.static_range(DECAY):
            result += (tl.load(own + row * tiling.chunk + token, only_if(inside, token >= 0), 0.0),)
        result += (tl.load(own + DECAY * tiling.chunk, inside, 0.0),)
    else:
        key = tl.arange(0, tiling.key_tile)
        result = (tl.load(chunks.factors + number * tiling.key_tile + key, only_if(inside, key >= 0), 0.0),)
    return result


@triton.jit
def _scaled(tile: tl.tensor, factors: tl.tuple, row: tl.constexpr) -> tl.tensor:
    """Applies each token's factor, unless the chunk's operands already hold them."""
    if len(factors) > 1:
        tile *= factors[row][None, :]
    return tile


@triton.jit
def _add_scaled(total: tl.tensor, tile: tl.tensor, factors: tl.tuple, row: tl.constexpr) -> tl.tensor:
    return tl.fma(tile, factors[row][None, :], total) if len(factors) > 1 else total + tile


@triton.jit
def _decayed(state: tl.tensor, factors: tl.tuple) -> tl.tensor:
    return state * (factors[DECAY] if len(factors) > 1 else factors[0][None, :])


@triton.jit
def _load_planes(
    blocks: Blocks,
    number: tl.tensor,
    planes: tl.constexpr,
    height: tl.constexpr,
    first: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
) -> tl.tuple:
    """Some rows, from the `first` on, of an operand whose planes have `height` rows."""
    result: tl.tuple = ()
    for plane in tl.static_range(planes):
        result += (load_block(blocks, (number * planes + plane) * height + first, rows, width),)
    return result


@triton.jit
def _load_readers(
    blocks: Blocks, place: tl.tuple, half: tl.constexpr, halves: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """The reads (`half` 0), the queries (1), or both `halves`."""
    chunk: tl.constexpr = tiling.chunk
    number = place[0] * tiling.reader_heads + place[1] // (tiling.heads // tiling.reader_heads)
    return _load_planes(
        blocks, number, tiling.reader_planes, 2 * chunk, half * chunk, halves * chunk, tiling.key_tile
    )


@triton.jit
def _load_solvers(
    blocks: Blocks, place: tl.tuple, half: tl.constexpr, halves: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """The inverse (`half` 0), the answers (1), or both `halves`."""
    chunk: tl.constexpr = tiling.chunk
    number = place[0] * tiling.heads + place[1]
    return _load_planes(blocks, number, tiling.planes, 2 * chunk, half * chunk, halves * chunk, chunk)


@triton.jit
def _load_writes(blocks: Blocks, place: tl.tuple, tiling: tl.constexpr) -> tl.tuple:
    if tiling.per_head:
        result = _load_readers(blocks, place, 0, 1, tiling)
    else:
        number = place[0] * tiling.heads + place[1]
        result = _load_planes(blocks, number, tiling.planes, tiling.chunk, 0, tiling.chunk, tiling.key_tile)
    return result


@triton.jit
def _times(left: tl.tuple, right: tl.tuple, stacked: tl.constexpr) -> tl.tuple:
    """`left @ right^T`. If two matrices are `stacked` in `right`, the second result is the lower one's."""
    first = product(left, transposed(right))
    second = first
    if stacked:
        halves = tl.reshape(first, (first.shape[0], 2, first.shape[1] // 2))
        first, second = tl.split(tl.permute(halves, 0, 2, 1))
    return first, second


@triton.jit
def forward_step(
    state: tl.tensor,
    values: tl.tensor,
    factors: tl.tuple,
    chunks: Chunks,
    place: tl.tuple,
    with_queries: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tuple:
    """The next state, the updates Z and the output."""
    planes: tl.constexpr = tiling.planes
    stacked: tl.constexpr = tiling.stacked and with_queries
    readers = _load_readers(chunks.readers, place, 0, 2 if stacked else 1, tiling)
    if stacked:  # Copies that start together share one barrier. Elsewhere, early loads would take registers.
        solvers = _load_solvers(chunks.solvers, place, 0, 2, tiling)
        writes = _load_writes(chunks.writes, place, tiling)
    before = operand(state, planes)
    recalled, out = _times(before, readers, stacked)
    misses = operand(_add_scaled(values.to(tl.float32), -recalled, factors, READ_FACTORS), planes)
    if with_queries and not stacked:
        out = product(before, transposed(_load_readers(chunks.readers, place, 1, 1, tiling)))
    if not stacked:
        solvers = _load_solvers(chunks.solvers, place, 0, 1, tiling)
    updates, answered = _times(misses, solvers, stacked)
    if not stacked:
        writes = _load_writes(chunks.writes, place, tiling)
    written = operand(_scaled(updates, factors, WRITE_FACTORS), planes)
    # The last product decides whether warps divide the state's columns or, for wide keys, its channels.
    if tiling.key_tile <= 128:
        state = product(written, writes, _decayed(state, factors))
    if stacked:
        out = _add_scaled(answered, out, factors, QUERY_FACTORS)
    elif with_queries:
        out = _scaled(out, factors, QUERY_FACTORS)
        out = product(misses, transposed(_load_solvers(chunks.solvers, place, 1, 1, tiling)), out)
    if tiling.key_tile > 128:
        state = product(written, writes, _decayed(state, factors))
    return state, updates, out


@triton.jit
def reverse_step(
    grad_state: tl.tensor,
    grad_out: tl.tensor,
    factors: tl.tuple,
    chunks: Chunks,
    place: tl.tuple,
    with_queries: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tuple:
    """The gradients of the state before the chunk, and of v."""
    planes: tl.constexpr = tiling.planes
    writes = _load_writes(chunks.writes, place, tiling)
    inverse = _load_solvers(chunks.solvers, place, 0, 1, tiling)
    reads = _load_readers(chunks.readers, place, 0, 1, tiling)
    grad_updates = _scaled(product(operand(grad_state, planes), transposed(writes)), factors, WRITE_FACTORS)
    grad_v = product(operand(grad_updates, planes), inverse)
    grad_state = _decayed(grad_state, factors)
    if with_queries:
        seed = operand(grad_out, planes)
        queries = _load_readers(chunks.readers, place, 1, 1, tiling)
        grad_v = exact_product(seed, _load_solvers(chunks.solvers, place, 1, 1, tiling), grad_v)
        if tiling.per_head:
            seed = operand(_scaled(grad_out.to(tl.float32), factors, QUERY_FACTORS), planes)
            grad_state = product(seed, queries, grad_state)
        else:
            grad_state = exact_product(seed, queries, grad_state)
    return product(operand(_scaled(-grad_v, factors, READ_FACTORS), planes), reads, grad_state), grad_v
