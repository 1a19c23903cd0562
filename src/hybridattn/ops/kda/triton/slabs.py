"""Slabs: a block of tokens by a few key channels, which one warp loads straight into tensor-core operands.

A thread loads neighbouring channels, whereas an operand wants them dealt out in pairs. So a slab's channels
are shuffled, which moves no number between threads, and changes no sum over channels.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.views import View
from hybridattn.ops.kda.triton.inverse import BLOCK
from hybridattn.ops.kda.triton.tokens import NORM_EPSILON, load_rows


@triton.jit
def block_rows(place: tl.tuple, block: tl.constexpr, head: tl.tensor) -> tl.tuple:
    """The `rows` of `load_rows`, for one block of the chunk that `find_chunk` has put at `place`."""
    row, first, count, _number = place
    token = tl.arange(0, BLOCK) + block * BLOCK
    return row, first + token, head, token < count


@triton.jit
def slab_channels(width: tl.constexpr) -> tl.tensor:
    """Written as a quotient and a remainder, they make Triton give a row to four threads."""
    column = tl.arange(0, width)
    return column // (width // 4) * (width // 4) + column % (width // 4)


@triton.jit
def shuffled(slab: tl.tensor) -> tl.tensor:
    parts = tl.reshape(slab, (slab.shape[0], 4, slab.shape[1] // 8, 2))
    return tl.reshape(tl.permute(parts, 0, 2, 1, 3), slab.shape)


@triton.jit
def unshuffled(slab: tl.tensor) -> tl.tensor:
    parts = tl.reshape(slab, (slab.shape[0], slab.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(parts, 0, 2, 1, 3), slab.shape)


@triton.jit
def store_slab(pointers: tl.tensor, plane_stride: tl.constexpr, planes: tl.tuple) -> None:
    for plane in tl.static_range(len(planes)):
        tl.store(pointers + plane * plane_stride, unshuffled(planes[plane]))


@triton.jit
def measure_rows(tensor: View, rows: tl.tuple, l2norm: tl.constexpr, tiling: tl.constexpr) -> tl.tuple:
    """For each token of a block, the factor that normalises it (or 1), and its largest magnitude."""
    channels: tl.constexpr = tiling.key_tile
    width: tl.constexpr = min(channels, 32)
    squares = tl.full([BLOCK, width], 0, tl.float32)
    largest = squares
    for first in tl.static_range(0, channels, width):
        slab = shuffled(load_rows(tensor, rows, first + slab_channels(width), tiling.key_dim))
        squares, largest = tl.fma(slab, slab, squares), tl.maximum(largest, tl.abs(slab))
    factors = tl.rsqrt(tl.sum(squares, 1) + NORM_EPSILON) if l2norm else tl.full([BLOCK], 1, tl.float32)
    return factors, tl.max(largest, 1)
