"""Prepares chunks whose key channels each have their own gate. The names are those of `chunks`.

Within a block, `D(j, i)` is `D(start, i) / D(start, j)`, so one product gives all of a slab's overlaps. Once
the block has decayed past the range of float32, its remaining tokens take the products of `cuts` instead.
A token's method thus depends on no later token.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.batches import Batch
from hybridattn.backends.triton.launch import kernel, program_index
from hybridattn.backends.triton.operands import exact_product, operand, product, transposed, unbiased_product
from hybridattn.backends.triton.views import View
from hybridattn.ops.kda.triton.chunks import find_chunk
from hybridattn.ops.kda.triton.cuts import cut_masks, gate_operand
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas, log_decays
from hybridattn.ops.kda.triton.inverse import BLOCK, BLOCK_LEVELS, store_solvers
from hybridattn.ops.kda.triton.slabs import (
    block_rows,
    measure_rows,
    shuffled,
    slab_channels,
    store_slab,
    unshuffled,
)
from hybridattn.ops.kda.triton.tokens import decay_of, load_rows

# The base-2 exponent down to which a decayed number of size 1 keeps 12 bits. Gates of -5 reach -116.
DEEPEST = tl.constexpr(-122.0)


class _Block(NamedTuple):
    """What holds for all slabs of a block."""

    rows: Any  # as `load_rows` takes them
    betas: Any
    key_factors: Any
    query_factors: Any
    deepest: Any  # `DEEPEST`, or more for a small query


class _Slab(NamedTuple):
    keys: Any
    queries: Any
    gates: Any  # an operand of base-2 log-decays


@triton.jit
def _measure_block(
    q: View | None,
    k: View,
    beta: Betas,
    rows: tl.tuple,
    scale: tl.tensor,
    l2norm: tl.constexpr,
    tiling: tl.constexpr,
) -> _Block:
    row, token, head, present = rows
    key_rows = (row, token, head // tiling.group, present)
    key_factors, _largest = measure_rows(k, key_rows, l2norm, tiling)
    query_factors, deepest = key_factors, tl.full([BLOCK], DEEPEST, tl.float32)
    if q is not None:
        query_factors, largest = measure_rows(q, key_rows, l2norm, tiling)
        query_factors *= scale
        size = largest * tl.abs(query_factors)
        deepest -= tl.log2(tl.where((size > 0) & (size < 1), size, 1.0))
    return _Block(rows, load_betas(beta, (row, token, head), present), key_factors, query_factors, deepest)


@triton.jit
def _load_slab(
    q: View | None, k: View, g: Gates, block: _Block, first: tl.tensor, tiling: tl.constexpr
) -> _Slab:
    """Keys stand in for missing queries."""
    row, token, head, present = block.rows
    key_rows, channel = (row, token, head // tiling.group, present), first + slab_channels(tiling.key_slab)
    keys = shuffled(load_rows(k, key_rows, channel, tiling.key_dim)) * block.key_factors[:, None]
    queries = keys
    if q is not None:
        queries = shuffled(load_rows(q, key_rows, channel, tiling.key_dim)) * block.query_factors[:, None]
    stored = load_rows(g.stored, block.rows, channel, tiling.key_dim)
    gates = log_decays(g, stored, head, channel[None, :], tiling.key_dim)
    gates = tl.where(present[:, None] & (channel < tiling.key_dim)[None, :], gates, 0.0)
    return _Slab(keys, queries, gate_operand(shuffled(gates), tiling.planes))


@triton.jit
def _sum_over(spans: tl.tensor, gates: tl.tuple, total: tl.tensor | None = None) -> tl.tensor:
    """`total` plus the base-2 log-decay over the tokens in each row of the mask `spans`."""
    return exact_product(operand(spans, len(gates)), gates, total)


@triton.jit
def _readers(slab: _Slab, depths: tl.tensor, with_queries: tl.constexpr) -> tl.tuple:
    """Operands of the keys, and perhaps of the queries, times 2 to the power of `depths`."""
    decays = tl.exp2(depths)
    result: tl.tuple = (operand(slab.keys * decays, len(slab.gates)),)
    if with_queries:
        result += (operand(slab.queries * decays, len(slab.gates)),)
    return result


@triton.jit
def _add_overlaps(sums: tl.tuple, readers: tl.tuple, keys: tl.tuple) -> tl.tuple:
    """Adds the products of `readers` with earlier `keys` to the sums for A and the scores."""
    overlaps, scores = sums
    right = transposed(keys)
    if len(readers) > 1:
        scores = product(readers[1], right, scores)
    return unbiased_product(readers[0], right, overlaps), scores


@triton.jit
def _add_within(sums: tl.tuple, slab: _Slab, readers: tl.tuple, depths: tl.tensor) -> tl.tuple:
    """`_add_overlaps` within a block. Float32 results would show the rounding of a deep exponent."""
    if len(slab.gates) > 1:
        sums = _add_overlaps(sums, readers, operand(slab.keys * tl.exp2(-depths), len(slab.gates)))
    return sums


@triton.jit
def _sum_by_cuts(q: View | None, k: View, g: Gates, block: _Block, tiling: tl.constexpr) -> tl.tuple:
    """The sums for A and the scores within a block, whatever its gates."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    overlaps = tl.full([BLOCK, BLOCK], 0, tl.float32)
    scores, own_scores = overlaps, tl.full([BLOCK, tiling.key_slab], 0, tl.float32)
    spans: tl.tuple = ()
    for level in tl.static_range(BLOCK_LEVELS):
        spans += operand(cut_masks(level, BLOCK)[1], tiling.planes)
    for first in tl.range(0, tiling.key_tile, tiling.key_slab, num_stages=tiling.prepare_stages):
        slab = _load_slab(q, k, g, block, first, tiling)
        own_scores = tl.fma(slab.queries, slab.keys, own_scores)
        for level in tl.static_range(BLOCK_LEVELS):
            readers = _readers(slab, exact_product((spans[level],), slab.gates), q is not None)
            added, parted = _add_overlaps((overlaps, scores), readers, readers[0]), cut_masks(level, BLOCK)[0]
            overlaps, scores = tl.where(parted, added[0], overlaps), tl.where(parted, added[1], scores)
    return overlaps, tl.where(i == j, tl.sum(own_scores, 1)[:, None], scores)


@triton.jit
def _finish_block(
    sums: tl.tuple, lowest: tl.tensor, q: View | None, k: View, g: Gates, block: _Block, tiling: tl.constexpr
) -> tl.tuple:
    """A and the scores within a block. Rows whose `lowest` depths are out of range are summed again."""
    overlaps, scores = sums
    if tiling.planes == 1:
        overlaps, scores = _sum_by_cuts(q, k, g, block, tiling)
    else:
        depth = tl.min(lowest, 1)
        if tl.min(depth - block.deepest, 0) < 0:
            by_cuts = _sum_by_cuts(q, k, g, block, tiling)
            overlaps = tl.where((depth < DEEPEST)[:, None], by_cuts[0], overlaps)
            scores = tl.where((depth < block.deepest)[:, None], by_cuts[1], scores)
    return overlaps * block.betas[None, :], scores * block.betas[None, :]


@triton.jit
def _store_readers(pointers: tl.tensor, readers: tl.tuple, tiling: tl.constexpr) -> None:
    size: tl.constexpr = tiling.chunk * tiling.key_tile
    for half in tl.static_range(len(readers)):
        store_slab(pointers + half * size, 2 * size, readers[half])


@triton.jit
def _store_writes(
    pointers: tl.tensor, slab: _Slab, block: _Block, to_end: tl.tensor, tiling: tl.constexpr
) -> None:
    writes = operand(slab.keys * tl.exp2(to_end) * block.betas[:, None], tiling.planes)
    store_slab(pointers, tiling.chunk * tiling.key_tile, writes)


@kernel
def prepare_per_channel(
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
    paired: tl.constexpr = tiling.chunk > BLOCK
    with_queries: tl.constexpr = q is not None
    head = program_index() % tiling.heads
    place = find_chunk(batch, program_index() // tiling.heads, shortest, tiling)
    if place[2] == 0:
        return
    early_block = _measure_block(q, k, beta, block_rows(place, 0, head), scale, l2norm, tiling)
    if paired:
        late_block = _measure_block(q, k, beta, block_rows(place, 1, head), scale, l2norm, tiling)

    number = place[3] * tiling.heads + head
    readers += number * (tiling.planes * 2 * size)
    writes += number * (tiling.planes * size)
    factors += number * tiling.key_tile
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    zeros, everywhere = tl.full([BLOCK, BLOCK], 0, tl.float32), i + j >= 0
    early_sums, late_sums, across = (zeros, zeros), (zeros, zeros), (zeros, zeros)
    early_lowest = tl.full([BLOCK, tiling.key_slab], 0, tl.float32)
    late_lowest = early_lowest
    for first in tl.range(0, tiling.key_tile, tiling.key_slab, num_stages=tiling.prepare_stages):
        channel = first + slab_channels(tiling.key_slab)[None, :]
        cells = i * tiling.key_tile + channel
        early = _load_slab(q, k, g, early_block, first, tiling)
        from_start, to_end = _sum_over(j <= i, early.gates), _sum_over(j > i, early.gates)
        decayed = _readers(early, from_start, with_queries)
        _store_readers(readers + cells, decayed, tiling)
        early_sums = _add_within(early_sums, early, decayed, from_start)
        early_lowest = tl.minimum(early_lowest, from_start)
        if paired:
            late = _load_slab(q, k, g, late_block, first, tiling)
            depths = _sum_over(j <= i, late.gates)
            decayed = _readers(late, depths, with_queries)
            late_sums = _add_within(late_sums, late, decayed, depths)
            late_lowest = tl.minimum(late_lowest, depths)
            across = _add_overlaps(across, decayed, _readers(early, to_end, False)[0])
            from_start, to_end = (
                _sum_over(everywhere, early.gates, depths),
                _sum_over(everywhere, late.gates, to_end),
            )
            late_cells = BLOCK * tiling.key_tile + cells
            _store_readers(readers + late_cells, _readers(late, from_start, with_queries), tiling)
            _store_writes(writes + late_cells, late, late_block, _sum_over(j > i, late.gates), tiling)
        _store_writes(writes + cells, early, early_block, to_end, tiling)
        tl.store(factors + (channel + 0 * i), unshuffled(from_start), i == BLOCK - 1)

    # The chunk's log-decays lie with a few threads. Reloaded, they are spread over all.
    tl.debug_barrier()
    factors += tl.arange(0, tiling.key_tile)
    decay = decay_of(tl.load(factors) / LOG2_E)
    tl.debug_barrier()
    tl.store(factors, decay)

    early_sums = _finish_block(early_sums, early_lowest, q, k, g, early_block, tiling)
    overlaps: tl.tuple = (early_sums[0],)
    scores: tl.tuple = (early_sums[1],)
    if paired:
        late_sums = _finish_block(late_sums, late_lowest, q, k, g, late_block, tiling)
        overlaps += (late_sums[0], across[0] * early_block.betas[None, :])
        scores += (late_sums[1], across[1] * early_block.betas[None, :])
    store_solvers(solvers, number, overlaps, scores, with_queries, tiling)
