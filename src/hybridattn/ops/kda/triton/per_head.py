"""Prepares chunks whose heads have one gate, as in Gated DeltaNet. The names are those of `chunks`.

The products between a chunk's q and k are found once for each key head. Each of its value heads then weights
them by its own decays and betas.

The scan's copy of q and k is exact. Each row is only scaled by a power of two, so that its product with any
state stays in range until the row's factor is applied.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import Batch
from hybridattn.backends.triton.launch import kernel, program_index
from hybridattn.backends.triton.operands import operand, transposed, unbiased_product
from hybridattn.backends.triton.views import View, at
from hybridattn.ops.kda.triton.chunks import (
    DECAY,
    FACTOR_ROWS,
    QUERY_FACTORS,
    READ_FACTORS,
    WRITE_FACTORS,
    find_chunk,
)
from hybridattn.ops.kda.triton.cuts import base_two
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas, log_decays
from hybridattn.ops.kda.triton.inverse import BLOCK, store_solvers, zero_triangle
from hybridattn.ops.kda.triton.slabs import block_rows, measure_rows, shuffled, slab_channels, store_slab
from hybridattn.ops.kda.triton.tokens import decay_of, load_rows

# Further rows of a chunk's factors, through which they reach the threads that hold its triangles.
_STRENGTHS, _COARSE_SUMS, _FINE_SUMS = (
    tl.constexpr(row) for row in range(DECAY.value + 1, FACTOR_ROWS.value)
)
_COARSE_STEPS = tl.constexpr(1024.0)  # A chunk's gates sum to less than 2^13, which leaves float32 these.


@triton.jit
def _balance(
    tensor: View, place: tl.tuple, head: tl.tensor, l2norm: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """For each block: powers of two that bring its rows below 1/2, and the factors that remain."""
    powers: tl.tuple = ()
    factors: tl.tuple = ()
    blocks: tl.constexpr = tiling.chunk // BLOCK
    for block in tl.static_range(blocks):
        norms, largest = measure_rows(tensor, block_rows(place, block, head), l2norm, tiling)
        exponent = tl.minimum((largest.to(tl.int32, bitcast=True) >> 23) + 2, 253)
        powers += (((254 - exponent) << 23).to(tl.float32, bitcast=True),)
        factors += (norms * (exponent << 23).to(tl.float32, bitcast=True),)
    return powers, factors


@triton.jit
def _copy_slabs(
    target: tl.tensor,
    tensor: View,
    powers: tl.tuple,
    place: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """Copies a slab of each block to the readers, and returns them as operands."""
    channel = first + slab_channels(tiling.key_slab)
    slabs: tl.tuple = ()
    for block in tl.static_range(len(powers)):
        stored = shuffled(load_rows(tensor, block_rows(place, block, head), channel, tiling.key_dim, False))
        scaled = stored.to(tl.float32) * powers[block][:, None]
        planes = operand(scaled, tiling.planes)
        if len(planes) > tiling.reader_planes:  # Bfloat16 inputs leave no remainder.
            planes = (planes[0],)
        cells = (tl.arange(0, BLOCK) + block * BLOCK)[:, None] * tiling.key_tile + channel[None, :]
        store_slab(target + cells, 2 * tiling.chunk * tiling.key_tile, planes)
        slabs += (planes,)
    return slabs


@triton.jit
def _add_products(triangle: tl.tuple, readers: tl.tuple, keys: tl.tuple) -> tl.tuple:
    early = transposed(keys[0])
    result: tl.tuple = (unbiased_product(readers[0], early, triangle[0]),)
    if len(keys) > 1:
        result += (
            unbiased_product(readers[1], transposed(keys[1]), triangle[1]),
            unbiased_product(readers[1], early, triangle[2]),
        )
    return result


@triton.jit
def _joined(blocks: tl.tuple) -> tl.tensor:
    """One number for each token of the chunk, from those of its blocks."""
    return blocks[0] if len(blocks) == 1 else tl.reshape(tl.trans(tl.join(blocks[0], blocks[1])), [2 * BLOCK])


@triton.jit
def _store_factors(
    factors: tl.tensor, gates: tl.tensor, betas: tl.tensor, key_factors: tl.tensor, query_factors: tl.tensor
) -> None:
    """Stores a value head's rows of factors, given the log-decays, betas and factors of its tokens."""
    chunk: tl.constexpr = gates.shape[0]
    tl.store(factors + DECAY * chunk, decay_of(tl.sum(gates, 0)))
    # Coarse parts add up exactly, so a difference of running sums keeps the weak gates after a strong one.
    exponents = base_two(gates)
    coarse = tl.floor(exponents * _COARSE_STEPS + 0.5) / _COARSE_STEPS
    fine = exponents - coarse
    coarse_sums, fine_sums = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
    from_start = tl.exp2(coarse_sums + fine_sums)
    to_end = tl.exp2((tl.sum(coarse, 0) - coarse_sums) + (tl.sum(fine, 0) - fine_sums))
    factors += tl.arange(0, chunk)
    tl.store(factors + READ_FACTORS * chunk, key_factors * from_start)
    tl.store(factors + QUERY_FACTORS * chunk, query_factors * from_start)
    tl.store(factors + WRITE_FACTORS * chunk, key_factors * betas * to_end)
    tl.store(factors + _STRENGTHS * chunk, key_factors * betas)
    tl.store(factors + _COARSE_SUMS * chunk, coarse_sums)
    tl.store(factors + _FINE_SUMS * chunk, fine_sums)


@triton.jit
def _load_weights(
    factors: tl.tensor, later: tl.constexpr, earlier: tl.constexpr, chunk: tl.constexpr
) -> tl.tensor:
    """The decays from the `earlier` block's tokens to the `later` one's, times the former's strengths."""
    i = factors + tl.arange(0, BLOCK)[:, None] + later * BLOCK
    j = factors + tl.arange(0, BLOCK)[None, :] + earlier * BLOCK
    coarse = tl.load(i + _COARSE_SUMS * chunk) - tl.load(j + _COARSE_SUMS * chunk)
    fine = tl.load(i + _FINE_SUMS * chunk) - tl.load(j + _FINE_SUMS * chunk)
    return tl.exp2(coarse + fine) * tl.load(j + _STRENGTHS * chunk)


@triton.jit
def _weighted(triangle: tl.tuple, row_factors: tl.tuple, weights: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for part in tl.static_range(len(triangle)):
        result += (triangle[part] * row_factors[min(part, 1)][:, None] * weights[part],)
    return result


@kernel
def prepare_per_head(
    q: View | None,
    k: View,
    g: Gates,
    beta: Betas,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    readers: tl.tensor,
    writes: tl.tensor,
    solvers: tl.tensor,
    factors: tl.tensor,
    shortest: tl.int64,
    tiling: tl.constexpr,
) -> None:
    size: tl.constexpr = tiling.chunk * tiling.key_tile
    key_head = program_index() % tiling.reader_heads
    place = find_chunk(batch, program_index() // tiling.reader_heads, shortest, tiling)
    if place[2] == 0:
        return
    readers += (place[3] * tiling.reader_heads + key_head) * (tiling.reader_planes * 2 * size)
    key_powers, key_factors = _balance(k, place, key_head, l2norm, tiling)
    query_factors = key_factors
    if q is not None:
        query_powers, norms = _balance(q, place, key_head, l2norm, tiling)
        query_factors = (norms[0] * scale,) if len(norms) == 1 else (norms[0] * scale, norms[1] * scale)

    row, start, count, _number = place
    index = tl.arange(0, tiling.chunk)
    number = place[3] * tiling.heads + key_head * tiling.group
    factors += number * (FACTOR_ROWS * tiling.chunk)
    for member in range(tiling.group):
        head, present = key_head * tiling.group + member, index < count
        stored = tl.load(at(g.stored, (row, start + index, head)), present, 0.0)
        gates = tl.where(present, log_decays(g, stored, head, 0, 1), 0.0)
        betas = load_betas(beta, (row, start + index, head), present)
        own = factors + member * (FACTOR_ROWS * tiling.chunk)
        _store_factors(own, gates, betas, _joined(key_factors), _joined(query_factors))

    key_products, query_products = zero_triangle(tiling), zero_triangle(tiling)
    for first in range(0, tiling.key_tile, tiling.key_slab):
        keys = _copy_slabs(readers, k, key_powers, place, key_head, first, tiling)
        key_products = _add_products(key_products, keys, keys)
        if q is not None:
            queries = _copy_slabs(readers + size, q, query_powers, place, key_head, first, tiling)
            query_products = _add_products(query_products, queries, keys)

    tl.debug_barrier()  # Other threads have stored the factors.
    for member in range(tiling.group):
        own = factors + member * (FACTOR_ROWS * tiling.chunk)
        weights: tl.tuple = (_load_weights(own, 0, 0, tiling.chunk),)
        if tiling.chunk > BLOCK:
            weights += (_load_weights(own, 1, 1, tiling.chunk), _load_weights(own, 1, 0, tiling.chunk))
        overlaps = _weighted(key_products, key_factors, weights)
        scores = _weighted(query_products, query_factors, weights)
        store_solvers(solvers, number + member, overlaps, scores, q is not None, tiling)
