"""The exact top k of one query's ranks, in ascending order of units and with ties going to the lower unit.

The ranks are read twice, whatever their values. The first pass folds them into columns and takes each
column's maximum. The k-th largest maximum is a floor that at least k units reach, and usually few more. The
second pass lists those candidates in order, and the k-th largest of them is the threshold. No step depends on
timing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_COLUMNS = tl.constexpr(4096)


class Ranks(NamedTuple):
    """One query's row of the scratch, of which only the pieces from `first` to before `end` were written."""

    pointer: Any
    first: Any
    end: Any


@triton.jit
def write_all_units(chosen: tl.tensor, first: tl.tensor, units: tl.tensor, topk: tl.tensor) -> None:
    for start in range(0, topk, _COLUMNS):
        place = start + tl.arange(0, _COLUMNS)
        tl.store(chosen + place, tl.where(place < units, first + place, -1).to(tl.int32), place < topk)


@triton.jit
def select_units(
    pointer: tl.tensor,
    candidates: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    chosen: tl.tensor,
    topk: tl.tensor,
    block_size: tl.constexpr,
    piece: tl.constexpr,
    local_units: tl.constexpr,
) -> None:
    """Selects among the tokens in `low:high`. `candidates` is scratch, with room for every unit."""
    ranks = Ranks(pointer, low // piece, tl.cdiv(high, piece))
    pieces: tl.constexpr = block_size // piece
    first_unit, end_unit = low // block_size, tl.cdiv(high, block_size)
    if local_units > 0:  # Local units are not ranked. They are appended at the end.
        end_unit, topk = end_unit - local_units, topk - local_units
    column = tl.arange(0, _COLUMNS)

    maxima = tl.zeros((_COLUMNS,), tl.uint32)
    for start in tl.range(first_unit, end_unit, _COLUMNS, num_stages=3):
        maxima = tl.maximum(maxima, _rank_units(ranks, start + column, start + column < end_unit, pieces))
    floor = tl.maximum(_kth_largest(maxima, ranks, candidates, 0, topk, pieces), 1)

    count = topk * 0
    for start in tl.range(first_unit, end_unit, _COLUMNS, num_stages=3):
        unit = start + column
        count = _append(candidates, count, unit, _rank_units(ranks, unit, unit < end_unit, pieces) >= floor)
    tl.debug_barrier()  # Threads read candidates that other threads wrote.

    _, leading = _load_candidates(ranks, candidates, 0, count, pieces)
    threshold = tl.maximum(_kth_largest(leading, ranks, candidates, count, topk, pieces), 1)
    ties_left = topk - _count_reaching(leading, ranks, candidates, count, threshold + 1, pieces)
    written = topk * 0
    for start in range(0, count, _COLUMNS):
        unit, rank = _load_candidates(ranks, candidates, start, count, pieces)
        tied = (rank == threshold).to(tl.int32)
        written = _append(
            chosen, written, unit, (rank > threshold) | ((tied > 0) & (tl.cumsum(tied) <= ties_left))
        )
        ties_left -= tl.sum(tied)
    write_all_units(chosen + written, end_unit, local_units, topk + local_units - written)


@triton.jit
def _rank_units(ranks: Ranks, unit: tl.tensor, live: tl.tensor, pieces: tl.constexpr) -> tl.tensor:
    best = tl.zeros(unit.shape, tl.uint32)
    for within in range(pieces):
        piece = unit * pieces + within
        rank = tl.load(ranks.pointer + piece, live & (piece >= ranks.first) & (piece < ranks.end), 0)
        best = tl.maximum(best, rank.to(tl.uint32, bitcast=True))
    return best


@triton.jit
def _load_candidates(
    ranks: Ranks, candidates: tl.tensor, start: tl.tensor, count: tl.tensor, pieces: tl.constexpr
) -> tl.tuple:
    place = start + tl.arange(0, _COLUMNS)
    unit = tl.load(candidates + place, place < count, 0)
    return unit, _rank_units(ranks, unit, place < count, pieces)


@triton.jit
def _count_reaching(
    leading: tl.tensor,
    ranks: Ranks,
    candidates: tl.tensor,
    count: tl.tensor,
    bar: tl.tensor,
    pieces: tl.constexpr,
) -> tl.tensor:
    """Counts in `leading`, which is in registers, and in the candidates behind it, which are rare."""
    reached = (leading >= bar).to(tl.int32)
    for start in range(_COLUMNS, count, _COLUMNS):
        _, rank = _load_candidates(ranks, candidates, start, count, pieces)
        reached += (rank >= bar).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def _kth_largest(
    leading: tl.tensor,
    ranks: Ranks,
    candidates: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    pieces: tl.constexpr,
) -> tl.tensor:
    """Found bit by bit. It is 0 where fewer than `k` ranks are above 0."""
    found, bit = tl.full((), 0, tl.uint32), tl.full((), 0x80000000, tl.uint32)
    for _ in range(32):
        reached = _count_reaching(leading, ranks, candidates, count, found | bit, pieces)
        found = tl.where(reached >= k, found | bit, found)
        bit = bit >> 1
    return found


@triton.jit
def _append(target: tl.tensor, length: tl.tensor, unit: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Writes the kept units, in order, behind the `length` that `target` holds. Returns the new length."""
    tl.store(target + length + tl.cumsum(kept.to(tl.int32)) - 1, unit, kept)
    return length + tl.sum(kept.to(tl.int32))
