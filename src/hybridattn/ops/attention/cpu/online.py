"""The online softmax of the CPU's attention. Scores are [keys, queries] and in base 2."""

import math
from typing import NamedTuple

from llvmlite import ir

from hybridattn.backends.cpu.formats import round_to_pairs
from hybridattn.backends.cpu.language import (
    I8,
    I32,
    POINTER,
    VECTOR,
    Floats,
    Matrix,
    Vec,
    inline,
    primitive,
    read,
    step,
)
from hybridattn.backends.cpu.maths import exp2
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import spread_stride
from hybridattn.backends.cpu.vectors import (
    WORDS,
    at_least,
    broadcast,
    constant,
    corner,
    fill,
    first_lane,
    floats_at,
    fma,
    load,
    matrix,
    splat,
    store,
)
from hybridattn.ops.rows.cpu.keys import Group, KeyBlock

_NO_SCORE = -3.0e38  # Unlike -inf, it can be subtracted from itself.


class Partial(NamedTuple):
    """Attention over some keys, not yet normalised. A row without keys has a total of 0."""

    maxima: Floats
    totals: Floats
    values: Matrix


@inline
def partial_bytes(rows: int, value_dim: int) -> int:
    return 4 * (2 * spread_stride(rows + LANES) + rows * spread_stride(value_dim))


@inline
def partial_at(address: int, rows: int, value_dim: int, first_row: int = 0) -> Partial:
    numbers, room = floats_at(address), spread_stride(rows + LANES)
    values = corner(matrix(numbers + 2 * room, spread_stride(value_dim)), first_row)
    return Partial(numbers + first_row, numbers + (room + first_row), values)


@inline
def clear(partial: Partial, rows: int) -> None:
    fill(partial.maxima, _NO_SCORE, rows)
    fill(partial.totals, 0.0, rows)


@step
def fold(whole: Partial, part: Partial, row: int, value_dim: int) -> None:
    """Adds a row of `part` to that of `whole`."""
    if part.totals[row] == 0:
        return
    highest = splat(max(whole.maxima[row], part.maxima[row]))
    old, new = exp2(whole.maxima[row] - highest), exp2(part.maxima[row] - highest)
    # The values of a row without keys were never written.
    into, added = whole.values[row], part.values[row]
    kept = added if whole.totals[row] == 0 else into
    for c in range(0, value_dim, LANES):
        store(into + c, fma(load(added + c), new, load(kept + c) * old))
    whole.totals[row] = first_lane(fma(splat(part.totals[row]), new, old * whole.totals[row]))
    whole.maxima[row] = first_lane(highest)


@primitive
def mask_unseen(builder: ir.IRBuilder, scores: Vec, key: int, firsts: Vec, ends: Vec) -> Vec:
    """-inf in the lanes whose int32 range does not hold `key`."""
    key = broadcast(builder, builder.trunc(key, I32))
    firsts, ends = builder.bitcast(firsts, WORDS), builder.bitcast(ends, WORDS)
    seen = builder.and_(builder.icmp_signed(">=", key, firsts), builder.icmp_signed("<", key, ends))
    return builder.select(seen, scores, constant(VECTOR, -math.inf))


@step
def scale_and_mask(
    scores: Matrix, group: Group, block: KeyBlock, keys: int, row: int, scale: float, masked: bool
) -> Vec:
    """Works on one vector of rows, from the group's `row`, and returns their maxima."""
    even = odd = splat(_NO_SCORE)
    firsts, ends = load(group.firsts + row), load(group.ends + row)
    for key in range(keys):
        score = load(scores[key]) * scale
        if masked:
            score = mask_unseen(score, block.positions[key], firsts, ends)
        store(scores[key], score)
        even, odd = odd, at_least(even, score)
    return at_least(even, odd)


@primitive
def _keep_flagged(builder: ir.IRBuilder, scores: Vec, address: int) -> Vec:
    flags = builder.zext(read(builder, builder.inttoptr(address, POINTER), ir.VectorType(I8, LANES)), WORDS)
    return builder.select(
        builder.icmp_signed(">", flags, constant(WORDS, 0)), scores, constant(VECTOR, -math.inf)
    )


@step
def mask_unchosen(scores: Matrix, block: KeyBlock, keys: int, flags: int, key_stride: int) -> Vec:
    """Masks one vector of rows by a byte for each row and key, and returns their maxima."""
    even = odd = splat(_NO_SCORE)
    for key in range(keys):
        score = _keep_flagged(load(scores[key]), flags + max(block.positions[key], 0) * key_stride)
        store(scores[key], score)
        even, odd = odd, at_least(even, score)
    return at_least(even, odd)


@step
def exponentiate(scores: Matrix, keys: int, maxima: Vec, paired: bool) -> Vec:
    """Turns one vector of rows into weights, in bfloat16 pairs if `paired`, and returns their sums."""
    if keys & 1:
        store(scores[keys], splat(-math.inf))
    total = splat(0.0)
    for pair in range((keys + 1) // 2):
        first, second = exp2(load(scores[2 * pair]) - maxima), exp2(load(scores[2 * pair + 1]) - maxima)
        total = total + first + second
        if paired:
            store(scores[pair], round_to_pairs(first, second))
        else:
            store(scores[2 * pair], first)
            store(scores[2 * pair + 1], second)
    return total
