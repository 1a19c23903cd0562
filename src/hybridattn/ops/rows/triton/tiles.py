"""Tiles of query and key rows for the Triton kernels: loading them, storing them, and their products.

A tile is some rows by one *slab* of their channels. Real models' rows are a single slab.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.views import View, at, constant, view
from hybridattn.ops.rows.fp8 import SCALE_GROUP, scale_count

_SCALE_GROUP = tl.constexpr(SCALE_GROUP)


class Place(NamedTuple):
    """Indices of a tile's rows in a [pages,rows,H,width] tensor, or in one without H, which heads share."""

    page: Any
    row: Any
    head: Any
    live: Any


class Slab(NamedTuple):
    """The first slab of some rows, in registers."""

    tile: Any
    place: Place


class Rows(NamedTuple):
    """`Channels` as a kernel takes them. Its constants stay constant only while it is never assigned."""

    view: View
    first: Any  # a constant, like all but the views
    width: Any
    tile: Any  # the channels in a slab
    scales: Any  # a view where the numbers are e4m3 codes, and else None
    converts: Any  # whether the GPU has instructions for e4m3
    copyable: Any  # whether its rows are whole, aligned pieces of 16 bytes


class Channels(NamedTuple):
    """`tensor[..., first : first + width]`, which costs no time to make. `first` is a multiple of 16."""

    tensor: Tensor
    first: int
    width: int
    scales: Tensor | None = None  # of e4m3 codes

    def cut(self, main: int) -> tuple["Channels", "Channels"]:
        return self._replace(width=main), self._replace(first=self.first + main, width=self.width - main)


def channels_of(tensor: Tensor) -> Channels:
    return Channels(tensor, 0, int(tensor.shape[-1]))


def fp8_halves(cache: Tensor, latent_dim: int) -> tuple[Channels, Channels | None]:
    """The codes and the rope half of FP8 rows."""
    rope_start = latent_dim + 4 * scale_count(latent_dim)
    codes = Channels(cache, 0, latent_dim, cache[..., latent_dim:rope_start].view(torch.float32))
    if rope_start == cache.shape[-1]:
        return codes, None
    return codes, channels_of(cache[..., rope_start:].view(torch.bfloat16))


def rows_of(channels: Channels | Tensor | None, tile: int) -> Rows | None:
    if channels is None:
        return None
    tensor, first, width, scales = channels if isinstance(channels, Channels) else channels_of(channels)
    converts = (
        scales is not None and tensor.device.type != "cpu" and describe(tensor.device).architecture >= 89
    )
    rows = view(tensor)
    alignment = rows.alignment.value
    copyable = alignment * tensor.dtype.itemsize == 16 and tensor.data_ptr() % 16 == 0
    sizes = constant(first), constant(width), constant(tile)
    return Rows(rows, *sizes, view(scales), constant(converts), constant(copyable and width % alignment == 0))


@triton.jit
def pointers_to(tensor: View, place: Place, channel: tl.tensor) -> tl.tensor:
    """[rows, channels] pointers."""
    if len(tensor.strides) == 3:
        starts = at(tensor, (place.page, place.row))
    else:
        starts = at(tensor, (place.page, place.row, place.head))
    return at(View(starts[:, None], (tensor.strides[-1],), tensor.alignment), (channel[None, :],))


@triton.jit
def cells_of(rows: Rows, place: Place, channel: tl.tensor) -> tl.tuple:
    """[rows, channels] pointers, and their mask."""
    mask = place.live[:, None] & (channel < rows.width)[None, :]
    return pointers_to(rows.view, place, channel + rows.first), mask


@triton.jit
def tile_of(rows: Rows, place: Place, slab: tl.tensor) -> tl.tuple:
    return cells_of(rows, place, tl.arange(0, rows.tile) + slab * rows.tile)


@triton.jit
def load_tile(rows: Rows, place: Place, slab: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rows that are not live are never read, and count as zeros."""
    pointers, mask = tile_of(rows, place, slab)
    tile = tl.load(pointers, mask, 0.0)
    if rows.scales is not None:
        groups: tl.constexpr = (rows.tile + _SCALE_GROUP - 1) // _SCALE_GROUP
        scales = load_scales(rows, place, tl.arange(0, groups) + slab * rows.tile // _SCALE_GROUP)
        grouped = tl.reshape(from_e4m3(tile, rows.converts), (tile.shape[0], groups, rows.tile // groups))
        tile = tl.reshape(grouped * scales[:, :, None], tile.shape)
    return tile.to(dtype)


@triton.jit
def load_unscaled(rows: Rows, place: Place, slab: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Like `load_tile`, but FP8 numbers are left for the caller to scale."""
    pointers, mask = tile_of(rows, place, slab)
    tile = tl.load(pointers, mask, 0.0)
    if rows.scales is not None:
        tile = from_e4m3(tile, rows.converts)
    return tile.to(dtype)


@triton.jit
def load_slab_scales(rows: Rows, place: Place, slab: tl.tensor) -> tl.tensor:
    """[rows, 1] scales of FP8 rows, for slabs that lie within one group of channels."""
    tl.static_assert(_SCALE_GROUP % rows.tile == 0)
    return load_scales(rows, place, tl.arange(0, 1) + slab * rows.tile // _SCALE_GROUP)


@triton.jit
def store_tile(rows: Rows, place: Place, slab: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = tile_of(rows, place, slab)
    tl.store(pointers, tile, mask)


@triton.jit
def load_scales(rows: Rows, place: Place, group: tl.tensor) -> tl.tensor:
    """[rows, groups] scales of FP8 rows."""
    stored = place.live[:, None] & (group * _SCALE_GROUP < rows.width)[None, :]
    return tl.load(pointers_to(rows.scales, place, group), stored, 0.0)


@triton.jit
def from_e4m3(codes: tl.tensor, converts: tl.constexpr) -> tl.tensor:
    if converts:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # In a float16's places, the same bits make a number 256 times smaller, subnormals included.
        magnitude = codes.to(tl.uint16) & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7FFF, (magnitude << 7) | ((codes.to(tl.uint16) & 0x80) << 8))
        numbers = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return numbers


@triton.jit
def fraction_bits(scales: tl.tensor) -> tl.tensor:
    """Zero for a power of two. Under any other scale, FP8 numbers do not fit in 16 bits."""
    return scales.to(tl.int32, bitcast=True) & 0x7FFFFF


@triton.jit
def load_remainders(
    rows: Rows, place: Place, channel: tl.tensor, group: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """What rounding to `dtype` takes from FP8 numbers, whose channels all have the scale of one `group`.

    It is zero under a power of two, so that a row's scores do not depend on the other rows of its tile.
    """
    pointers, mask = cells_of(rows, place, channel)
    scales = load_scales(rows, place, group)
    numbers = from_e4m3(tl.load(pointers, mask, 0.0), rows.converts) * scales
    return tl.where(fraction_bits(scales) == 0, 0.0, numbers - numbers.to(dtype).to(tl.float32)).to(dtype)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. Three TF32 products keep float32's precision on tensor cores."""
    if right.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    else:
        total = tl.dot(left.to(right.dtype), right, total)
    return total


@triton.jit
def add_row_products(
    total: tl.tensor, left: Slab, left_rows: Rows, right: Slab, right_rows: Rows
) -> tl.tensor:
    """Adds each left row's product with each right row. Slabs after the first are loaded here."""
    total = multiply(left.tile, tl.trans(right.tile), total)
    if left_rows.width > left_rows.tile:
        for slab in tl.range(1, (left_rows.width + left_rows.tile - 1) // left_rows.tile, num_stages=1):
            more_left = load_tile(left_rows, left.place, slab, left.tile.dtype)
            more_right = load_tile(right_rows, right.place, slab, left.tile.dtype)
            total = multiply(more_left, tl.trans(more_right), total)
    return total
