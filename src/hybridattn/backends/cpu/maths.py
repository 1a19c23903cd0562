"""Exponentials and the functions built on them, to within a few float32 roundings."""

import math

from llvmlite import ir

from hybridattn.backends.cpu.language import VECTOR, Vec, inline, primitive
from hybridattn.backends.cpu.vectors import WORDS, at_least, constant, fma, if_less, magnitude, splat

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)

# Adding this rounds to an integer, which is left in the low bits with float32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127


@primitive
def _power_of_two(builder: ir.IRBuilder, rounded: Vec) -> Vec:
    return builder.bitcast(builder.shl(builder.bitcast(rounded, WORDS), constant(WORDS, 23)), VECTOR)


@inline
def exp2(x: Vec) -> Vec:
    """2**x for x <= 0. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = at_least(x, splat(-127.0))
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    series = fma(splat(1.3264727e-3), r, splat(9.6715129e-3))
    series = fma(series, r, splat(5.5507336e-2))
    series = fma(series, r, splat(2.4022242e-1))
    series = fma(series, r, splat(6.9314698e-1))
    return fma(series, r, splat(1.0)) * _power_of_two(rounded)


@inline
def _small_expm1(r: Vec) -> Vec:
    """exp(r) - 1 for |r| <= ln(2) / 2."""
    series = fma(splat(1.3933641e-3), r, splat(8.3691485e-3))
    series = fma(series, r, splat(4.1666465e-2))
    series = fma(series, r, splat(1.6666505e-1))
    series = fma(series, r, splat(0.5))
    return fma(series, r * r, r)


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
    return (excess + 1.0) * power


@inline
def exp_with_error(x: Vec) -> tuple[Vec, Vec]:
    """exp(x) rounded, and what the rounding lost. Without it, a repeated decay near 1 drifts."""
    power, excess = _reduce(x)
    rounded = excess + 1.0
    return rounded * power, (excess - (rounded - 1.0)) * power


@inline
def sigmoid(x: Vec) -> Vec:
    small = exp(0.0 - magnitude(x))
    return if_less(x, splat(0.0), small, splat(1.0)) / (small + 1.0)


@inline
def sigmoid_slope(x: Vec) -> Vec:
    small = exp(0.0 - magnitude(x))
    return small / ((small + 1.0) * (small + 1.0))


@inline
def silu_slope(x: Vec) -> Vec:
    return fma(x, sigmoid_slope(x), sigmoid(x))


@inline
def softplus(x: Vec) -> Vec:
    # log(1 + e) = 2 atanh(s) with s = e / (2 + e), which is at most 1/3.
    small = exp(0.0 - magnitude(x))
    s = small / (small + 2.0)
    square = s * s
    series = fma(splat(2 / 13), square, splat(2 / 11))
    series = fma(series, square, splat(2 / 9))
    series = fma(series, square, splat(2 / 7))
    series = fma(series, square, splat(2 / 5))
    series = fma(series, square, splat(2 / 3))
    return fma(fma(series, square, splat(2.0)), s, at_least(x, splat(0.0)))
