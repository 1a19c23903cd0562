"""Smooth functions that stay accurate far into both tails."""

import triton
import triton.language as tl

# `exp2` is one instruction. `exp` adds more to handle results below 1e-38.
LOG2_E = tl.constexpr(1.4426950408889634)
# log(1 + e) / e within 4e-8 for e up to 1, from the highest power down. The logarithm would lose a small e.
_LOG_QUOTIENT = tl.constexpr(
    (
        0.0053648106,
        -0.03006574,
        0.079204455,
        -0.13753796,
        0.19153652,
        -0.24857163,
        0.33321324,
        -0.49999648,
        1.0,
    )
)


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
    small = tl.exp2(-tl.abs(x) * LOG2_E)
    quotient = tl.fma(small, _LOG_QUOTIENT[0], _LOG_QUOTIENT[1])
    for term in tl.static_range(2, 9):
        quotient = tl.fma(quotient, small, _LOG_QUOTIENT[term])
    return tl.fma(quotient, small, tl.maximum(x, 0.0))
