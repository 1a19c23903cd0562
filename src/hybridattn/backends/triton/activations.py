"""Smooth functions that stay accurate far into both tails."""

import triton
import triton.language as tl


@triton.jit
def sigmoid_and_slope(x: tl.tensor) -> tl.tuple:
    small = tl.exp(-tl.abs(x))
    larger = 1 / (1 + small)
    return tl.where(x >= 0, larger, small * larger), small * larger * larger


@triton.jit
def silu_and_slope(x: tl.tensor) -> tl.tuple:
    sigmoid, slope = sigmoid_and_slope(x)
    return x * sigmoid, sigmoid + x * slope


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) would lose a small e. It equals 2 atanh(e / (2 + e)), whose series is short for e <= 1.
    small = tl.exp(-tl.abs(x))
    ratio = small / (2 + small)
    series = 1 / 13
    for power in tl.static_range(11, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return tl.where(x > 0, x, 0.0) + 2 * ratio * series
