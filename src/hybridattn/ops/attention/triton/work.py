"""What the forward kernels share: each program's work, a step of the online softmax, and where results go.

A sequence's own sizes decide how it is served, so its bits are the same in any batch. One with few queries is
decoded by split-KV: its keys are cut into splits that run side by side and are merged in order. Any other is
prefilled in large tiles of queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.operands import round_and_widen
from hybridattn.backends.triton.views import at, only_if
from hybridattn.ops.attention.triton.scores import find_query_tile, queries_at
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.merge.triton import Parts, normalise
from hybridattn.ops.rows.triton.source import Sequence, Source, clamp, open_sequence
from hybridattn.ops.rows.triton.tiles import Place
from hybridattn.ops.rows.triton.visibility import QueryTile, Sight, Walk, entries_of_sequence, walk_of

FEW_QUERIES = tl.constexpr(16)  # A sequence with no more is decoded.
PARTS = tl.constexpr(128)  # the most partial results of one sequence: its queries times its splits


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    closing: None = None


class Work(NamedTuple):
    """A tile of queries, and one split of its entries."""

    wanted: Any  # false for a program that has nothing to do
    sequence: Any
    token: Any
    head_block: Any
    slab: Any
    first: Any
    end: Any
    in_wave: Any  # the sequence's row of the partial results
    split: Any
    splits: Any


class Softmax(NamedTuple):
    """The online softmax of a tile's rows. Weights are relative to the largest score so far."""

    peak: Any
    mass: Any  # the weights' sum, for the LSE
    rounded_mass: Any  # their sum as they multiply the values, so that equal values come out unchanged


@triton.jit
def find_work(source: Source, sight: Sight, tiling: Tiling, tasks: tl.tensor, wave: tl.tensor) -> Work:
    """In prefill the `tasks` are the batch's tiles of queries. In decoding they are one sequence's tiles
    times its splits, and `wave` is the launch's first sequence.
    """
    if tiling.decodes:
        slab, program = tl.program_id(0) % tiling.slabs, tl.program_id(0) // tiling.slabs
        head_block, program = program % tiling.head_blocks, program // tiling.head_blocks
        task, in_wave = program % tasks.to(tl.int32), program // tasks.to(tl.int32)
        sequence = open_sequence(source, wave + in_wave)
        first, size, splits = cut_keys(sight, sequence, tiling)
        query_tiles = tl.maximum((sequence.queries + tiling.tokens - 1) // tiling.tokens, 1)
        token, split = task % query_tiles * tiling.tokens, task // query_tiles
        wanted = (sequence.queries <= FEW_QUERIES) & (token < sequence.queries) & (split < splits)
        first += split * size
        end = first + tl.minimum(size, 2**31 - 1 - first)
        work = Work(wanted, sequence, token, head_block, slab, first, end, in_wave, split, splits)
    else:
        number, token, head_block, slab = find_query_tile(source, tasks, tiling)
        sequence, zero = open_sequence(source, number), token * 0
        wanted = (sequence.queries > FEW_QUERIES) & (token < sequence.queries)
        work = Work(wanted, sequence, token, head_block, slab, zero, zero + (2**31 - 1), zero, zero, zero + 1)
    return work


@triton.jit
def cut_keys(sight: Sight, sequence: Sequence, tiling: Tiling) -> tl.tuple:
    """A decoded sequence's first entry, the entries in a split, and its number of splits."""
    first, end = entries_of_sequence(sight, sequence)
    most = clamp(PARTS // tl.maximum(sequence.queries, 1), 1, tiling.most_splits)
    size = tl.maximum(tl.cdiv(end - first, most * tiling.keys) * tiling.keys, tiling.shortest_split)
    return first, size, tl.maximum((end - first - 1) // size + 1, 1)


@triton.jit
def queries_of(sight: Sight, work: Work, row: tl.tensor, tiling: Tiling) -> QueryTile:
    return queries_at(sight, work.sequence, work.token, work.head_block, row, tiling)


@triton.jit
def walk_of_split(sight: Sight, work: Work, queries: QueryTile) -> Walk:
    walk = walk_of(sight, queries, work.token)
    return Walk(
        walk.token, tl.maximum(walk.first, work.first), tl.minimum(walk.end, work.end), walk.low, walk.high
    )


@triton.jit
def weigh(scores: tl.tensor, softmax: Softmax, scale: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """A tile's weights in `dtype`, the share that earlier weights keep, and the softmax with this tile."""
    peak = tl.maximum(softmax.peak, tl.max(scores, 1))
    anchor, factor = tl.where(peak == -float("inf"), 0.0, peak), scale * LOG2_E
    weights, kept = tl.exp2((scores - anchor[:, None]) * factor), tl.exp2((softmax.peak - anchor) * factor)
    mass = softmax.mass * kept + tl.sum(weights, 1)
    rounded, rounded_mass = weights, mass
    if dtype != tl.float32:
        rounded, widened = round_and_widen(weights, dtype)
        rounded_mass = softmax.rounded_mass * kept + tl.sum(widened, 1)
    return rounded, kept, Softmax(peak, mass, rounded_mass)


@triton.jit
def place_of_part(work: Work, queries: QueryTile) -> Place:
    return Place(
        work.in_wave, queries.token * work.splits + work.split, queries.place.head, queries.place.live
    )


@triton.jit
def finish_rows(
    results: Results, place: Place, slab: tl.tensor, softmax: Softmax, scale: tl.tensor
) -> tl.tensor:
    """Stores the rows' LSE, and returns the factors that turn their weighted sums into outputs."""
    factor, lse = normalise(softmax.peak, scale, softmax.mass, results.sinks, place.head, place.live)
    tl.store(at(results.lse, (place.page, place.row, place.head)), lse, only_if(slab == 0, place.live))
    return factor * softmax.mass * _inverse(softmax.rounded_mass)


@triton.jit
def finish_part(parts: Parts, place: Place, slab: tl.tensor, softmax: Softmax) -> tl.tensor:
    """`finish_rows` for one of several splits."""
    index, stored = (place.page, place.row, place.head), only_if(slab == 0, place.live)
    tl.store(at(parts.peaks, index), softmax.peak, stored)
    tl.store(at(parts.masses, index), softmax.mass, stored)
    return _inverse(softmax.rounded_mass)


@triton.jit
def _inverse(mass: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(mass == 0, 1.0, mass)
