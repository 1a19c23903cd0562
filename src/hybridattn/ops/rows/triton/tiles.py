"""Tiles of query and key rows for the Triton kernels: loading them, storing them, and their products.

A tile is some rows by one *slab* of their channels. Real models' rows are a single slab.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.views import View, at, constant, view
from hybridattn.ops.rows.fp8 import SCALE_GROUP, scale_count
from hybridattn.ops.rows.triton.fp8 import (
    carries_of,
    fraction_bits,
    from_e4m3,
    multipliers_of,
    needs_float32,
    widen_in_float32,
    widen_words,
)

_SCALE_GROUP = tl.constexpr(SCALE_GROUP)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no assembly.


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
    first: Any  # a constant, like all but the view
    width: Any
    tile: Any  # the channels in a slab
    scales: Any
    in_bytes: Any
    converts: Any  # whether the GPU has instructions for e4m3
    copyable: Any  # whether its rows are whole, aligned pieces of 16 bytes


class Channels(NamedTuple):
    """`width` numbers from `tensor[..., first]` on. Unlike a slice, it costs no time to make."""

    tensor: Tensor
    first: int
    width: int
    scales: int | None = None  # Where the numbers are e4m3 codes, the byte at which their scales start.
    in_bytes: bool = False  # whether the numbers are bfloat16, inside FP8 rows

    def cut(self, main: int) -> tuple["Channels", "Channels"]:
        return self._replace(width=main), self._replace(first=self.first + main, width=self.width - main)


def channels_of(tensor: Tensor) -> Channels:
    return Channels(tensor, 0, int(tensor.shape[-1]))


def fp8_halves(cache: Tensor, latent_dim: int) -> tuple[Channels, Channels | None]:
    """The codes and the rope half of FP8 rows."""
    rope_start = latent_dim + 4 * scale_count(latent_dim)
    codes, rope_dim = Channels(cache, 0, latent_dim, latent_dim), (int(cache.shape[-1]) - rope_start) // 2
    return codes, Channels(cache, rope_start, rope_dim, in_bytes=True) if rope_dim else None


def rows_of(channels: Channels | Tensor | None, tile: int) -> Rows | None:
    if channels is None:
        return None
    tensor, first, width, scales, in_bytes = (
        channels if isinstance(channels, Channels) else channels_of(channels)
    )
    converts = (
        scales is not None and tensor.device.type != "cpu" and describe(tensor.device).architecture >= 89
    )
    rows = view(tensor)
    alignment = rows.alignment.value
    is_aligned = alignment * tensor.dtype.itemsize == 16 and tensor.data_ptr() % 16 == 0
    copyable = is_aligned and first % alignment == 0 and width * (1 + in_bytes) % alignment == 0
    sizes = constant(first), constant(width), constant(tile), None if scales is None else constant(scales)
    return Rows(rows, *sizes, constant(in_bytes), constant(converts), constant(copyable))


@triton.jit
def _starts_of(tensor: View, place: Place) -> tl.tensor:
    """[rows, 1] pointers."""
    if len(tensor.strides) == 3:
        starts = at(tensor, (place.page, place.row))
    else:
        starts = at(tensor, (place.page, place.row, place.head))
    return starts[:, None]


@triton.jit
def pointers_to(tensor: View, place: Place, channel: tl.tensor) -> tl.tensor:
    """[rows, channels] pointers."""
    return at(View(_starts_of(tensor, place), (tensor.strides[-1],), tensor.alignment), (channel[None, :],))


@triton.jit
def field_of(rows: Rows, place: Place, byte: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[rows, 1] pointers to the numbers that start at `byte` of FP8 rows."""
    return (_starts_of(rows.view, place) + byte).to(tl.pointer_type(dtype))


@triton.jit
def cells_of(rows: Rows, place: Place, channel: tl.tensor) -> tl.tuple:
    """[rows, channels] pointers, and their mask."""
    if rows.in_bytes:
        pointers = field_of(rows, place, rows.first, tl.bfloat16) + channel[None, :]
    else:
        pointers = pointers_to(rows.view, place, channel + rows.first)
    return pointers, place.live[:, None] & (channel < rows.width)[None, :]


@triton.jit
def tile_of(rows: Rows, place: Place, slab: tl.tensor) -> tl.tuple:
    return cells_of(rows, place, tl.arange(0, rows.tile) + slab * rows.tile)


@triton.jit
def load_tile(rows: Rows, place: Place, slab: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rows that are not live are never read, and count as zeros."""
    if rows.scales is None:
        pointers, mask = tile_of(rows, place, slab)
        tile = tl.load(pointers, mask, 0.0).to(dtype)
    else:
        groups: tl.constexpr = (rows.tile + _SCALE_GROUP - 1) // _SCALE_GROUP
        scales = load_scales(rows, place, tl.arange(0, groups) + slab * rows.tile // _SCALE_GROUP)
        words = load_words(rows, place, tl.arange(0, rows.tile // 4) + slab * (rows.tile // 4))
        if dtype == tl.float32 or _INTERPRETED:
            tile = widen_in_float32(words, _spread(scales, rows.tile // 4), rows.converts).to(dtype)
        else:
            multipliers, unfit = multipliers_of(scales, dtype)
            if needs_float32(carries_of(words), unfit):
                tile = widen_in_float32(words, _spread(scales, rows.tile // 4), rows.converts).to(dtype)
            else:
                tile = widen_words(words, _spread(multipliers, rows.tile // 4))
    return tile


@triton.jit
def _spread(numbers: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """[rows, groups] -> [rows, width], with each number repeated."""
    rows: tl.constexpr = numbers.shape[0]
    groups: tl.constexpr = numbers.shape[1]
    return tl.reshape(tl.broadcast_to(numbers[:, :, None], (rows, groups, width // groups)), (rows, width))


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
    return tl.load(field_of(rows, place, rows.scales, tl.float32) + group[None, :], stored, 0.0)


@triton.jit
def load_words(rows: Rows, place: Place, word: tl.tensor) -> tl.tensor:
    """[rows, words] int32, each with four codes of an FP8 row."""
    stored = place.live[:, None] & (word < rows.width // 4)[None, :]
    return tl.load(field_of(rows, place, 0, tl.int32) + word[None, :], stored, 0)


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
