"""Tensor-core products of float32 tiles that keep more bits than bfloat16 or TF32 would.

An operand is a tuple of planes whose sum is the tile. Two bfloat16 planes hold 16 significant bits over
float32's whole range and multiply in three passes; three hold 24. One float32 plane takes three TF32 passes.
"""

import triton
import triton.language as tl

# The interpreter runs no assembly, and multiplies the bit patterns of bfloat16 numbers.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Left to the compiler, numbers are rounded one at a time, which is several times slower.
_SPLIT_PAIR = tl.constexpr("""{
    .reg .b32 even, odd;
    cvt.rn.bf16x2.f32 $0, $3, $2;
    shl.b32 even, $0, 16;
    and.b32 odd, $0, 0xffff0000;
    sub.f32 even, $2, even;
    sub.f32 odd, $3, odd;
    cvt.rn.bf16x2.f32 $1, odd, even;
}""")
_ROUNDED = tl.constexpr("=&r,=&r,=&r,r,r")  # a pair, then its numbers in float32, from two inputs
_ROUND_BFLOAT16 = tl.constexpr(
    "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;"
)
_ROUND_FLOAT16 = tl.constexpr("""{
    .reg .b16 even, odd;
    cvt.rn.f16x2.f32 $0, $4, $3;
    mov.b32 {even, odd}, $0;
    cvt.f32.f16 $1, even;
    cvt.f32.f16 $2, odd;
}""")


@triton.jit
def round_and_widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """A product's float32 result in a 16-bit `dtype`, and those rounded numbers in float32 again."""
    if _INTERPRETED:
        result = tile.to(dtype), tile.to(dtype).to(tl.float32)
    elif dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(
            _ROUND_BFLOAT16, _ROUNDED, [tile], (tl.bfloat16, tl.float32), True, 2
        )
    else:
        result = tl.inline_asm_elementwise(
            _ROUND_FLOAT16, _ROUNDED, [tile], (tl.float16, tl.float32), True, 2
        )
    return result


@triton.jit
def _rounded(tile: tl.tensor) -> tl.tensor:
    """The nearest bfloat16 numbers, where the interpreter's own conversion would cut."""
    return ((tile.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def operand(tile: tl.tensor, planes: tl.constexpr) -> tl.tuple:
    if planes == 1:
        result: tl.tuple = (tile.to(tl.float32),)
    elif tile.dtype == tl.bfloat16:
        result = (tile,)
    elif tile.dtype == tl.int1:
        result = (tl.where(tile, 1.0, 0.0).to(tl.bfloat16),)
    elif planes == 3:
        high = operand(tile, 2)[0]
        rest = operand(tile - high.to(tl.float32), 2)
        result = (high, rest[0], rest[1])
    elif _INTERPRETED:
        high = _rounded(tile.to(tl.float32))
        result = (high.to(tl.bfloat16), _rounded(tile.to(tl.float32) - high).to(tl.bfloat16))
    else:
        wide = tile.to(tl.float32)
        result = tl.inline_asm_elementwise(
            _SPLIT_PAIR, "=&r,=r,r,r", [wide], (tl.bfloat16, tl.bfloat16), False, 2
        )
    return result


@triton.jit
def transposed(tile: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for plane in tl.static_range(len(tile)):
        result += (tl.trans(tile[plane]) if len(tile[plane].shape) == 2 else tl.trans(tile[plane], 0, 2, 1),)
    return result


@triton.jit
def reshaped(tile: tl.tuple, shape: tl.constexpr) -> tl.tuple:
    result: tl.tuple = ()
    for plane in tl.static_range(len(tile)):
        result += (tl.reshape(tile[plane], shape),)
    return result


@triton.jit
def product(left: tl.tuple, right: tl.tuple, total: tl.tensor | None = None) -> tl.tensor:
    """`total + left @ right`, where `left` has at least as many planes as `right`."""
    tl.static_assert(len(left) >= len(right))
    return _multiply(left, right, total, len(left))


@triton.jit
def exact_product(left: tl.tuple, right: tl.tuple, total: tl.tensor | None = None) -> tl.tensor:
    """`product` for a `left` that may need fewer planes, such as a mask or bfloat16 numbers.

    Triton 3.6 tells calls apart by their flattened arguments, so it would take (1, 2) planes for (2, 1).
    """
    tl.static_assert(len(left) <= len(right))
    return _multiply(left, right, total, len(left))


@triton.jit
def unbiased_product(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`product` for vectors that may be nearly equal, where it would always come out a little small.

    It drops the product of the low planes, then a sum of squares, and tensor cores round `total` toward zero.
    """
    if len(right) == 1:
        result = product(left, right, total)
    else:
        low = product((left[1],), (right[0],), product((left[1],), (right[1],)))
        result = total + product((left[0],), (right[0],), product((left[0],), (right[1],), low))
    return result


@triton.jit
def _multiply(left: tl.tuple, right: tl.tuple, total: tl.tensor | None, planes: tl.constexpr) -> tl.tensor:
    if left[0].dtype == tl.float32:
        # Tensor cores round their sums toward zero, which would wear down a long-lived `total`.
        result = tl.dot(left[0], right[0], input_precision="tf32x3")
        if total is not None:
            result += total
    else:
        result = total
        for i in tl.static_range(planes):
            for j in tl.static_range(len(right)):
                if i + j < max(len(left), len(right)):
                    if _INTERPRETED:
                        result = tl.dot(left[i].to(tl.float32), right[j].to(tl.float32), result)
                    else:
                        result = tl.dot(left[i], right[j], result)
    return result


@triton.jit
def load_operand(pointers: tl.tensor, plane_stride: tl.constexpr, mask: tl.tensor | None = None) -> tl.tuple:
    result: tl.tuple = ()
    for plane in tl.static_range(32 // pointers.dtype.element_ty.primitive_bitwidth):
        if mask is None:
            result += (tl.load(pointers + plane * plane_stride),)
        else:
            result += (tl.load(pointers + plane * plane_stride, mask, 0.0),)
    return result


@triton.jit
def store_operand(
    pointers: tl.tensor, plane_stride: tl.constexpr, tile: tl.tensor, mask: tl.tensor | None = None
) -> None:
    """Stores a float32 tile in four bytes a number, as planes of the pointers' type."""
    planes = operand(tile, 32 // pointers.dtype.element_ty.primitive_bitwidth)
    for plane in tl.static_range(len(planes)):
        tl.store(pointers + plane * plane_stride, planes[plane], mask)
