"""Widening FP8 rows on GPUs.

Shifted into the places of a 16-bit float, the bits of an e4m3 code make its number times a power of two,
subnormals included. One packed multiplication then undoes that factor and applies the row's scale.

A NaN, or a scale that the multiplier cannot hold, sends a tile through float32 instead. Both ways give the
same bits.
"""

import triton
import triton.language as tl

# `prmt` extends two codes' signs to 16 bits each, and the mask clears all but the first copy of each sign.
# sm_80 has no packed bfloat16 multiplication, so this adds -0.
_WIDEN_WORD = """{{
    .reg .b32 low, high, factors, zeros;
    mov.b32 factors, {{$5, $5}};
    mov.b32 zeros, 0x80008000;
    prmt.b32 low, $4, 0, 0x9180;
    prmt.b32 high, $4, 0, 0xb3a2;
    shl.b32 low, low, {shift};
    shl.b32 high, high, {shift};
    and.b32 low, low, {mask};
    and.b32 high, high, {mask};
    fma.rn.{kind}x2 low, low, factors, zeros;
    fma.rn.{kind}x2 high, high, factors, zeros;
    mov.b32 {{$0, $1}}, low;
    mov.b32 {{$2, $3}}, high;
}}"""
_OPERANDS = tl.constexpr("=h,=h,=h,=h,r,h")
_TO_BFLOAT16 = tl.constexpr(_WIDEN_WORD.format(kind="bf16", shift=4, mask="0x87f087f0"))
_TO_FLOAT16 = tl.constexpr(_WIDEN_WORD.format(kind="f16", shift=7, mask="0xbf80bf80"))


@triton.jit
def from_e4m3(codes: tl.tensor, converts: tl.constexpr) -> tl.tensor:
    """Any codes as float32. `converts` says whether the GPU has instructions for e4m3."""
    if converts:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # In a float16's places, the same bits make a number 256 times smaller.
        magnitude = codes.to(tl.uint16) & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7FFF, (magnitude << 7) | ((codes.to(tl.uint16) & 0x80) << 8))
        numbers = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return numbers


@triton.jit
def fraction_bits(scales: tl.tensor) -> tl.tensor:
    """Zero for a power of two. Under any other scale, FP8 numbers do not fit in 16 bits."""
    return scales.to(tl.int32, bitcast=True) & 0x7FFFFF


@triton.jit
def multipliers_of(scales: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """What `widen_words` multiplies by, and numbers that are not zero where it cannot apply a scale."""
    exact = scales * (2.0**120 if dtype == tl.bfloat16 else 2.0**8)  # The exponents' biases differ so.
    multipliers = exact.to(dtype)
    return multipliers, fraction_bits(scales) | (exact - multipliers.to(tl.float32) != 0).to(tl.int32)


@triton.jit
def _either(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left | right


@triton.jit
def carries_of(words: tl.tensor) -> tl.tensor:
    """Adds 1 to each of a word's four codes, and returns the bits that change. Only a NaN's sign does."""
    return (words + 0x01010101) ^ words


@triton.jit
def needs_float32(carries: tl.tensor, unfit: tl.tensor) -> tl.tensor:
    """Whether a tile holds a NaN, or a scale that `multipliers_of` found unfit."""
    nans = tl.reduce(carries, 1, _either) & -0x7F7F7F80  # the signs
    return tl.reduce(nans | tl.reduce(unfit, 1, _either), 0, _either) != 0


@triton.jit
def widen_words(words: tl.tensor, multipliers: tl.tensor) -> tl.tensor:
    """int32 [rows, n], with four finite codes in each -> their scaled numbers [rows, 4n]."""
    if multipliers.dtype == tl.bfloat16:
        first, second, third, fourth = tl.inline_asm_elementwise(
            _TO_BFLOAT16,
            _OPERANDS,
            [words, multipliers],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
    else:
        first, second, third, fourth = tl.inline_asm_elementwise(
            _TO_FLOAT16,
            _OPERANDS,
            [words, multipliers],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            True,
            1,
        )
    return _interleave(first, second, third, fourth)


@triton.jit
def widen_in_float32(words: tl.tensor, scales: tl.tensor, converts: tl.constexpr) -> tl.tensor:
    """`widen_words` for any codes and scales."""
    first, second = from_e4m3(words.to(tl.uint8), converts), from_e4m3((words >> 8).to(tl.uint8), converts)
    third, fourth = (
        from_e4m3((words >> 16).to(tl.uint8), converts),
        from_e4m3((words >> 24).to(tl.uint8), converts),
    )
    return _interleave(first * scales, second * scales, third * scales, fourth * scales)


@triton.jit
def _interleave(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(joined, (first.shape[0], 4 * first.shape[1]))
