"""The inverse of a chunk's triangular system, and matrices as blocks that each lie within one warp."""

import triton
import triton.language as tl

from hybridattn.backends.triton.operands import operand, product
from hybridattn.ops.kda.triton.cuts import cut_masks

BLOCK_LEVELS = tl.constexpr(4)
BLOCK = tl.constexpr(16)  # tokens: the rows of a tensor-core instruction


@triton.jit
def _same_block(count: tl.constexpr) -> tl.tensor:
    return tl.arange(0, count)[:, None, None, None] == tl.arange(0, count)[None, None, :, None]


@triton.jit
def on_diagonal(blocks: tl.tensor) -> tl.tensor:
    """The square matrix with [n,BLOCK,BLOCK] `blocks` along its diagonal."""
    size: tl.constexpr = blocks.shape[0] * BLOCK
    return tl.reshape(tl.where(_same_block(blocks.shape[0]), blocks[:, :, None, :], 0.0), (size, size))


@triton.jit
def _diagonal_blocks(square: tl.tensor) -> tl.tensor:
    count: tl.constexpr = square.shape[0] // BLOCK
    return tl.sum(tl.where(_same_block(count), tl.reshape(square, (count, BLOCK, count, BLOCK)), 0.0), 2)


@triton.jit
def _double(inverse: tl.tensor, lower: tl.tensor, level: tl.constexpr, planes: tl.constexpr) -> tl.tensor:
    parted, _spans = cut_masks(level, lower.shape[-1])
    known = operand(inverse, planes)
    coupled = product(known, operand(tl.where(parted, lower, 0.0), planes))
    return inverse - product(operand(coupled, planes), known)


@triton.jit
def invert(lower: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """`(I + lower)^-1` by block substitution, doubling the blocks. It forms no powers that must cancel."""
    planes: tl.constexpr = 1 if tiling.planes == 1 else 3  # Each level magnifies the errors of the last.
    levels: tl.constexpr = tiling.levels
    index, blocks = tl.arange(0, BLOCK), _diagonal_blocks(lower)
    parted, _spans = cut_masks(0, BLOCK)
    inverse = tl.where(index[:, None] == index[None, :], 1.0, tl.where(parted, -blocks, 0.0))
    for level in tl.static_range(1, BLOCK_LEVELS):
        inverse = _double(inverse, blocks, level, planes)
    inverse = on_diagonal(inverse)
    for level in tl.static_range(BLOCK_LEVELS, levels):
        inverse = _double(inverse, lower, level, planes)
    return inverse
