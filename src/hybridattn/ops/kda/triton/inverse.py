"""Solves a chunk's triangular system, in blocks that fit one warp's tensor-core instructions.

A chunk has one block of tokens or two. A *triangle* is a tuple with the blocks of a lower triangular matrix:
one block alone, or the first diagonal block, the second, and the block across them.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.operands import operand, product, store_operand
from hybridattn.ops.kda.triton.cuts import cut_masks

BLOCK_LEVELS = tl.constexpr(4)
BLOCK = tl.constexpr(16)  # tokens: the rows of a tensor-core instruction


@triton.jit
def zero_triangle(tiling: tl.constexpr) -> tl.tuple:
    zeros = tl.full([BLOCK, BLOCK], 0, tl.float32)
    return (zeros,) if tiling.chunk == BLOCK else (zeros, zeros, zeros)


@triton.jit
def _invert(square: tl.tensor, planes: tl.constexpr) -> tl.tensor:
    """The inverse of I plus the part of `square` below its diagonal.

    Block substitution doubles the solved blocks at each level. It forms no powers that must cancel.
    """
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    lower = tl.where(j < i, -square, 0.0)
    inverse, couplings = (
        tl.where(i == j, 1.0, tl.where(cut_masks(0, BLOCK)[0], lower, 0.0)),
        operand(lower, planes),
    )
    for level in tl.static_range(1, BLOCK_LEVELS):
        known = operand(inverse, planes)
        coupled = tl.where(cut_masks(level, BLOCK)[0], product(known, couplings), 0.0)
        inverse = product(operand(coupled, planes), known, inverse)
    return inverse


@triton.jit
def _store_triangle(corner: tl.tensor, triangle: tl.tuple, tiling: tl.constexpr) -> None:
    plane: tl.constexpr = 2 * tiling.chunk * tiling.chunk
    cells = corner + tl.arange(0, BLOCK)[:, None] * tiling.chunk + tl.arange(0, BLOCK)[None, :]
    store_operand(cells, plane, triangle[0])
    if len(triangle) > 1:
        store_operand(cells + BLOCK, plane, tl.zeros_like(triangle[0]))
        store_operand(cells + BLOCK * tiling.chunk, plane, triangle[2])
        store_operand(cells + BLOCK * tiling.chunk + BLOCK, plane, triangle[1])


@triton.jit
def store_solvers(
    solvers: tl.tensor,
    number: tl.tensor,
    overlaps: tl.tuple,
    scores: tl.tuple,
    with_queries: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Stores the inverse and the answers, given the triangles of A and the scores, unmasked."""
    planes: tl.constexpr = tiling.planes
    fine_planes: tl.constexpr = 1 if planes == 1 else 3  # Each level magnifies the errors of the last.
    area: tl.constexpr = tiling.chunk * tiling.chunk
    solvers += number * (planes * 2 * area)
    inverse: tl.tuple = (_invert(overlaps[0], fine_planes),)
    if len(overlaps) > 1:
        second = _invert(overlaps[1], fine_planes)
        coupled = product(operand(second, fine_planes), operand(-overlaps[2], fine_planes))
        across = product(operand(coupled, fine_planes), operand(inverse[0], fine_planes))
        inverse += (second, across)
    _store_triangle(solvers, inverse, tiling)
    if with_queries:
        seen = tl.arange(0, BLOCK)[None, :] <= tl.arange(0, BLOCK)[:, None]
        first = operand(inverse[0], planes)
        answers: tl.tuple = (product(operand(tl.where(seen, scores[0], 0.0), planes), first),)
        if len(overlaps) > 1:
            later = operand(tl.where(seen, scores[1], 0.0), planes)
            across = product(later, operand(across, planes), product(operand(scores[2], planes), first))
            answers += (product(later, operand(second, planes)), across)
        _store_triangle(solvers + area, answers, tiling)
