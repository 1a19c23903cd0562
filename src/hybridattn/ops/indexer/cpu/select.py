"""Exact top-k selection on the CPU: find the k-th score by bisection, then collect in order of position."""

import math

from llvmlite import ir

from hybridattn.backends.cpu.language import F32, I32, I64, Floats, Vec, call, primitive, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.tensors import put_int32
from hybridattn.backends.cpu.vectors import at_least, fill, lane_max, lane_sum, load, splat

_INFINITY = 0x7F800000
_COUNT_RUN = 1 << 20  # A float32 counts this far exactly.


@primitive
def _ranked(builder: ir.IRBuilder, rank: int) -> float:
    """The `rank`-th float32 above zero, or below it for a negative `rank`."""
    size = call(builder, "llvm.abs.i32", I32, builder.trunc(rank, I32), ir.IntType(1)(0))
    value = builder.bitcast(size, F32)
    return builder.select(builder.icmp_signed("<", rank, I64(0)), builder.fneg(value), value)


@primitive
def _ones_where_at_least(builder: ir.IRBuilder, scores: Vec, threshold: Vec) -> Vec:
    return builder.uitofp(builder.fcmp_ordered(">=", scores, threshold), scores.type)


@step
def _count_at_least(scores: Floats, count: int, threshold: float) -> int:
    total, bar = 0, splat(threshold)
    for first in range(0, count, _COUNT_RUN):
        even = odd = splat(0.0)
        for at in range(first, min(first + _COUNT_RUN, count), 2 * LANES):
            even += _ones_where_at_least(load(scores + at), bar)
            odd += _ones_where_at_least(load(scores + (at + LANES)), bar)
        total += int(lane_sum(even + odd))
    return total


@step
def pool_units(scores: Floats, first: int, end: int, block_size: int) -> None:
    """Replaces the scores of tokens `first` to `end` with each unit's maximum, at the unit's number."""
    for unit in range(first // block_size, (end - 1) // block_size + 1):
        token, end_token, best = max(unit * block_size, first), min((unit + 1) * block_size, end), math.nan
        if end_token - token >= LANES:
            maxima = at_least(splat(-math.inf), load(scores + (end_token - LANES)))
            for at in range(token, end_token - LANES, LANES):
                maxima = at_least(maxima, load(scores + at))
            if lane_max(maxima) > -math.inf:  # Otherwise all may be NaN.
                token, best = end_token, lane_max(maxima)
        for at in range(token, end_token):
            best = scores[at] if scores[at] > best or math.isnan(best) else best
        scores[unit] = best


@step
def select_best(scores: Floats, count: int, first_unit: int, out: int, topk: int) -> int:
    """Writes the best `topk` of `count` units as int32, and returns how many there are. NaN is never chosen.

    There must be room for two more vectors behind the scores.
    """
    fill(scores + count, math.nan, 2 * LANES)
    # Invariant: at least `topk` scores (or all) are >= `low`. Fewer, `above` of them, are >= `high`.
    low, high, above = -_INFINITY, _INFINITY + 1, 0
    while high - low > 1:
        middle = (low + high) >> 1
        reaching = _count_at_least(scores, count, _ranked(middle))
        if reaching >= topk:
            low = middle
            if reaching == topk:
                above = 0
                break
        else:
            high, above = middle, reaching
    threshold, ties, chosen = _ranked(low), topk - above, 0
    for at in range(count):
        if scores[at] >= threshold and chosen < topk:
            tied = scores[at] == threshold
            if ties > 0 or not tied:
                put_int32(out + 4 * chosen, first_unit + at)
                chosen, ties = chosen + 1, ties - tied
    return chosen
