"""The online softmax of the CPU's attention. Scores are [keys, queries], and hold `q . k` without the scale.

The scale is applied only after a row's largest score has been subtracted. Scaling first would round large
scores, and lose the small differences between them that decide the weights.
"""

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
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.matmul import paired_fma
from hybridattn.backends.cpu.target import BF16_DOT, LANES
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
    scale_row,
    splat,
    store,
)
from hybridattn.ops.rows.cpu.keys import KeyBlock
from hybridattn.ops.rows.cpu.visibility import Cohort

NO_SCORE = -3.4028234e38  # Unlike -inf, it can be subtracted from itself.
_TINY_SCALE = 1e-30


class Partial(NamedTuple):
    """Attention over some keys, not yet normalised. A row without keys has a total of 0."""

    maxima: Floats
    totals: Floats  # of the weights, for the LSE
    divisors: Floats  # the totals after dot products have rounded the weights to bfloat16
    values: Matrix


@inline
def partial_bytes(rows: int, value_dim: int) -> int:
    return 4 * (3 * spread_stride(rows + LANES) + rows * spread_stride(value_dim))


@inline
def partial_at(address: int, rows: int, value_dim: int, first_row: int = 0) -> Partial:
    maxima, room = floats_at(address) + first_row, spread_stride(rows + LANES)
    values = corner(matrix(floats_at(address) + 3 * room, spread_stride(value_dim)), first_row)
    return Partial(maxima, maxima + room, maxima + 2 * room, values)


@inline
def clear(partial: Partial, rows: int) -> None:
    fill(partial.maxima, NO_SCORE, rows)
    fill(partial.totals, 0.0, rows)
    fill(partial.divisors, 0.0, rows)


@inline
def late_scale(scale: float) -> float:
    """The part of the scale applied after subtracting the maximum. It is positive, so -inf stays -inf."""
    return abs(scale) if abs(scale) > _TINY_SCALE else 1.0


@inline
def base_2_rate(scale: float) -> float:
    """A weight is `exp2((score - maximum) * rate)`."""
    return late_scale(scale) * LOG2_E


@step
def fold(whole: Partial, part: Partial, row: int, value_dim: int, rate: float) -> None:
    """Merges one row of `part` into that row of `whole`."""
    if part.totals[row] == 0:
        return
    highest = splat(max(whole.maxima[row], part.maxima[row]))
    old, new = exp2((whole.maxima[row] - highest) * rate), exp2((part.maxima[row] - highest) * rate)
    into, added = whole.values[row], part.values[row]
    if whole.totals[row] == 0:  # The values of a row without keys were never written.
        scale_row(into, added, 1.0, value_dim)
    else:
        for c in range(0, value_dim, LANES):
            store(into + c, fma(load(added + c), new, load(into + c) * old))
    whole.totals[row] = first_lane(fma(splat(part.totals[row]), new, old * whole.totals[row]))
    whole.divisors[row] = first_lane(fma(splat(part.divisors[row]), new, old * whole.divisors[row]))
    whole.maxima[row] = first_lane(highest)


@primitive
def _keep_in_range(builder: ir.IRBuilder, scores: Vec, key: int, firsts: Vec, ends: Vec) -> Vec:
    """-inf in the lanes whose int32 range does not hold `key`."""
    key = broadcast(builder, builder.trunc(key, I32))
    firsts, ends = builder.bitcast(firsts, WORDS), builder.bitcast(ends, WORDS)
    seen = builder.and_(builder.icmp_signed(">=", key, firsts), builder.icmp_signed("<", key, ends))
    return builder.select(seen, scores, constant(VECTOR, -math.inf))


@step
def mask_unseen(
    scores: Matrix, cohort: Cohort, block: KeyBlock, keys: int, row: int, scale: float, masked: bool
) -> None:
    """Sets the scores of unseen keys to -inf, for one vector of the cohort's rows from `row` on.

    It also applies the rest of the scale, which `late_scale` leaves out: its sign, or all of a tiny scale.
    """
    if masked or scale <= _TINY_SCALE:
        early_scale = scale / late_scale(scale)
        firsts, ends = load(cohort.firsts + row), load(cohort.ends + row)
        for at in range(keys):
            store(scores[at], _keep_in_range(load(scores[at]) * early_scale, block.keys[at], firsts, ends))


@primitive
def _keep_flagged(builder: ir.IRBuilder, scores: Vec, address: int) -> Vec:
    flags = builder.zext(read(builder, builder.inttoptr(address, POINTER), ir.VectorType(I8, LANES)), WORDS)
    return builder.select(
        builder.icmp_signed(">", flags, constant(WORDS, 0)), scores, constant(VECTOR, -math.inf)
    )


@step
def mask_unchosen(scores: Matrix, block: KeyBlock, keys: int, flags: int, key_stride: int) -> None:
    """Masks one vector of rows by a byte for each row and key."""
    for at in range(keys):
        store(scores[at], _keep_flagged(load(scores[at]), flags + max(block.keys[at], 0) * key_stride))


@step
def raise_maxima(scores: Matrix, keys: int, earlier: Vec) -> Vec:
    """The largest of `earlier` and the scores, for one vector of rows. NaN is passed over."""
    even = odd = earlier
    for at in range(0, keys - 1, 2):
        even, odd = at_least(even, load(scores[at])), at_least(odd, load(scores[at + 1]))
    return at_least(at_least(even, odd), load(scores[keys - 1]) if keys else earlier)


@primitive
def _pairs_of_ones(builder: ir.IRBuilder) -> Vec:
    return builder.bitcast(constant(WORDS, 0x3F803F80), VECTOR)


@step
def exponentiate(
    scores: Matrix, keys: int, maxima: Vec, rate: float, gain: float, in_pairs: bool
) -> tuple[Vec, Vec]:
    """Turns one vector of rows into weights, times 2**gain. Returns their sums before and after rounding."""
    if keys & 1:
        store(scores[keys], splat(-math.inf))
    total = divisor = splat(0.0)
    for pair in range((keys + 1) // 2):
        first = exp2(fma(load(scores[2 * pair]) - maxima, splat(rate), splat(gain)))
        second = exp2(fma(load(scores[2 * pair + 1]) - maxima, splat(rate), splat(gain)))
        total = total + first + second
        if BF16_DOT and in_pairs:
            rounded = round_to_pairs(first, second)
            store(scores[pair], rounded)
            divisor = paired_fma(rounded, _pairs_of_ones(), divisor)
        else:
            store(scores[2 * pair], first)
            store(scores[2 * pair + 1], second)
    return total, divisor if in_pairs else total
