"""Exponentials and the functions built on them, to within a few float32 roundings.

Kernels evaluate one of these per loop over a row: a CPU cannot overlap the iterations of a longer chain of
dependent instructions.
"""

import math

from llvmlite import ir

from hybridattn.backends.cpu.language import VECTOR, Floats, Vec, inline, primitive, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.vectors import (
    WORDS,
    at_least,
    at_most,
    constant,
    fma,
    if_less,
    load,
    magnitude,
    splat,
    store,
)

LOG2_E = math.log2(math.e)
_LOG2_E_REST = 1.9259630e-8  # LOG2_E minus its rounding to float32
LN_2 = math.log(2)

# Adding this rounds to an integer, which is left in the low bits with float32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127


@primitive
def _power_of_two(builder: ir.IRBuilder, rounded: Vec) -> Vec:
    return builder.bitcast(builder.shl(builder.bitcast(rounded, WORDS), constant(WORDS, 23)), VECTOR)


@inline
def _small_exp2(r: Vec) -> Vec:
    """2**r for |r| <= 1/2."""
    series = fma(splat(1.3264727e-3), r, splat(9.6715129e-3))
    series = fma(series, r, splat(5.5507336e-2))
    series = fma(series, r, splat(2.4022242e-1))
    series = fma(series, r, splat(6.9314698e-1))
    return fma(series, r, splat(1.0))


@inline
def exp2(x: Vec) -> Vec:
    """2**x for x <= 0. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = at_least(x, splat(-127.0))
    rounded = x + _ROUNDER
    return _small_exp2(x - (rounded - _ROUNDER)) * _power_of_two(rounded)


@inline
def quick_sigmoid(x: Vec) -> Vec:
    """sigmoid(x) to within 2e-6. exp is a ratio of two quadratics here, so one division serves both."""
    x = at_most(at_least(x, splat(-89.0)), splat(88.0))
    rounded = fma(x, splat(-LOG2_E), splat(_ROUNDER))
    r = fma(x, splat(-LOG2_E), _ROUNDER - rounded)
    even = fma(r, r, splat(25.039107))
    below, above = fma(r, splat(-8.677839), even), fma(r, splat(8.677839), even)
    return below / fma(above, _power_of_two(rounded), below)


@inline
def quick_silu_slope(x: Vec) -> Vec:
    opening = quick_sigmoid(x)
    return fma(x * opening, 1.0 - opening, opening)


@inline
def small_of(x: Vec) -> Vec:
    """exp(-|x|). The functions below take it as `small`."""
    x = at_most(magnitude(x), splat(88.0))
    rounded = fma(x, splat(-LOG2_E), splat(_ROUNDER))
    r = fma(x, splat(-_LOG2_E_REST), fma(x, splat(-LOG2_E), _ROUNDER - rounded))
    return _small_exp2(r) * _power_of_two(rounded)


@inline
def _small_expm1(r: Vec) -> Vec:
    """exp(r) - 1 for |r| <= ln(2) / 2."""
    square = r * r
    high = fma(splat(1.3933641e-3), square, fma(splat(8.3691485e-3), r, splat(4.1666465e-2)))
    return fma(fma(high, square, fma(splat(1.6666505e-1), r, splat(0.5))), square, r)


@inline
def _reduce(x: Vec) -> tuple[Vec, Vec]:
    """(p, e) with exp(x) = p * (1 + e), where p is a power of two, or 0 from -88 down."""
    x = at_least(x, splat(-88.0))
    rounded = fma(x, splat(LOG2_E), splat(_ROUNDER))
    n = rounded - _ROUNDER
    r = fma(n, splat(2.12194440e-4), fma(n, splat(-0.693359375), x))
    return _power_of_two(rounded), _small_expm1(r)


@inline
def exp(x: Vec) -> Vec:
    """exp(x) for x <= 88."""
    power, excess = _reduce(x)
    return fma(excess, power, power)


@inline
def exp_with_error(x: Vec) -> tuple[Vec, Vec]:
    """exp(x) and its rounding error. A decay near 1 drifts if it is applied often without the error."""
    power, excess = _reduce(x)
    rounded = excess + 1.0
    return rounded * power, (excess - (rounded - 1.0)) * power


@step
def fill_smalls(smalls: Floats, row: Floats, count: int) -> None:
    for c in range(0, count, LANES):
        store(smalls + c, small_of(load(row + c)))


@inline
def sigmoid(x: Vec, small: Vec) -> Vec:
    return if_less(x, splat(0.0), small, splat(1.0)) / (small + 1.0)


@inline
def sigmoid_slope(small: Vec) -> Vec:
    return small / ((small + 1.0) * (small + 1.0))


@inline
def silu_slope(x: Vec, small: Vec) -> Vec:
    return fma(x, sigmoid_slope(small), sigmoid(x, small))


@inline
def softplus(x: Vec, small: Vec) -> Vec:
    # log(1 + e) = 2 atanh(s) with s = e / (2 + e), which is at most 1/3.
    s = small / (small + 2.0)
    square = s * s
    high, low = (
        fma(splat(0.28011981), square, splat(0.28001806)),
        fma(splat(0.40021527), square, splat(0.66666416)),
    )
    return fma(fma(high, square * square, low), square * s, fma(s, splat(2.0), at_least(x, splat(0.0))))
