"""What the forward kernels share: each program's work, a step of the online softmax, and the last one.

A sequence's own sizes decide how it is served, so its bits are the same in any batch. One with few queries
has its keys cut into `splits`. Any other is prefilled in large tiles of queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.operands import round_and_widen
from hybridattn.backends.triton.views import at, only_if
from hybridattn.ops.attention.triton.scores import find_query_tile, queries_at
from hybridattn.ops.attention.triton.splits import FEW_QUERIES, Wave, cut_keys, is_short_prefill, open_in_wave
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.merge.triton import normalise
from hybridattn.ops.rows.triton.source import Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Place
from hybridattn.ops.rows.triton.visibility import QueryTile, Sight, Walk, walk_of

_NO_END = tl.constexpr(2**31 - 1)


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    closing: None = None


class Work(NamedTuple):
    """A tile of queries, and the splits of its entries that one program takes."""

    wanted: Any  # false for a program that has nothing to do
    sequence: Any
    token: Any
    head_block: Any
    slab: Any
    first: Any  # entry
    size: Any  # the entries in a split
    in_wave: Any  # the sequence's row of the partial results
    split: Any  # The program takes those from this one to before `end_split`.
    end_split: Any
    splits: Any  # of the whole sequence
    merges: Any  # whether the program merges its splits
    half: Any  # Where two programs share a split, which one this is. Otherwise -1.


class Softmax(NamedTuple):
    """The online softmax of a tile's rows. Weights are relative to the largest score so far."""

    peak: Any
    mass: Any  # the weights' sum, for the LSE
    rounded_mass: Any  # their sum as they multiply the values, so that equal values come out unchanged


@triton.jit
def find_work(source: Source, sight: Sight, tiling: Tiling, tasks: tl.tensor, wave: Wave) -> Work:
    """In prefill the `tasks` are the batch's tiles of queries. In split-KV they are one sequence's tiles
    times its programs for each.
    """
    if tiling.splits_keys:
        slab, program = tl.program_id(0) % tiling.slabs, tl.program_id(0) // tiling.slabs
        head_block, program = program % tiling.head_blocks, program // tiling.head_blocks
        task, in_wave = program % tasks.to(tl.int32), program // tasks.to(tl.int32)
        sequence, wanted = open_in_wave(source, sight, wave, in_wave)
        first, size, splits, query_tiles, share, is_halved = cut_keys(sight, sequence, wave, tiling)
        half, task = tl.where(is_halved, task % 2, -1), tl.where(is_halved, task // 2, task)
        token, split = task % query_tiles * tiling.tokens, task // query_tiles * share
        wanted &= (token < sequence.queries) & (split < splits)
        first, end_split = first + split * size, tl.minimum(split + share, splits)
        merges = (share > 1) & (splits > 1)
    else:
        number, token, head_block, slab = find_query_tile(source, tasks, tiling)
        sequence, first = open_sequence(source, number), token * 0
        wanted = (sequence.queries > FEW_QUERIES) & (token < sequence.queries)
        wanted &= ~is_short_prefill(sight, sequence)
        size, in_wave, split, end_split, splits = first + _NO_END, first, first, first + 1, first + 1
        merges, half = first > 0, first - 1
    return Work(
        wanted,
        sequence,
        token,
        head_block,
        slab,
        first,
        size,
        in_wave,
        split,
        end_split,
        splits,
        merges,
        half,
    )


@triton.jit
def queries_of(sight: Sight, work: Work, row: tl.tensor, tiling: Tiling) -> QueryTile:
    return queries_at(sight, work.sequence, work.token, work.head_block, row, tiling)


@triton.jit
def walk_of_splits(
    sight: Sight, work: Work, queries: QueryTile, split: tl.tensor, end_split: tl.tensor
) -> Walk:
    """The entries that a tile of queries walks in some of its program's splits."""
    walk, first = walk_of(sight, queries, work.token), work.first + (split - work.split) * work.size
    end = tl.minimum(first + work.size.to(tl.int64) * (end_split - split), walk.end).to(tl.int32)
    return Walk(walk.token, tl.maximum(walk.first, first), end, walk.low, walk.high)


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
def finish_rows(
    results: Results, place: Place, slab: tl.tensor, softmax: Softmax, scale: tl.tensor
) -> tl.tensor:
    """Stores the rows' LSE, and returns the factors that turn their weighted sums into outputs."""
    factor, lse = normalise(softmax.peak, scale, softmax.mass, results.sinks, place.head, place.live)
    tl.store(at(results.lse, (place.page, place.row, place.head)), lse, only_if(slab == 0, place.live))
    return factor * softmax.mass * inverse(softmax.rounded_mass)


@triton.jit
def inverse(mass: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(mass == 0, 1.0, mass)
