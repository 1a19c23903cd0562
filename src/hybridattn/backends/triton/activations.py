"""Smooth functions that stay accurate far into both tails."""

import triton
import triton.language as tl

# `exp2` is one instruction. `exp` adds more to handle results below 1e-38.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid_and_slope(x: tl.tensor) -> tl.tuple:
    small = tl.exp2(-tl.abs(x) * LOG2_E)
    root = tl.rsqrt(1 + small)  # A division would add range checks that are not needed here.
    larger = root * root
    return tl.where(x >= 0, larger, small * larger), small * larger * larger


@triton.jit
def silu_and_slope(x: tl.tensor) -> tl.tuple:
    sigmoid, slope = sigmoid_and_slope(x)
    return x * sigmoid, sigmoid + x * slope


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) would lose a small e. It equals 2 atanh(e / (2 + e)), whose series is short for e <= 1.
    small = tl.exp2(-tl.abs(x) * LOG2_E)
    ratio = small / (2 + small)
    series = 1 / 13
    for power in tl.static_range(11, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return tl.where(x > 0, x, 0.0) + 2 * ratio * series
