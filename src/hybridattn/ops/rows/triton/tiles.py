"""Tiles of query and key rows for the Triton kernels: where rows lie, loading them, and their products.

A kernel argument that holds other tuples ends with a constant, `closing` if it has no other. Triton 3.6
keeps the constants of the inner tuples only then.
"""

from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import Batch, batch_of, sequence_span
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.views import View, at, constant, seal, unseal, view
from hybridattn.ops.rows.fp8 import SCALE_GROUP, scale_count

# Positions within a sequence are 32-bit, which halves the cost of masks. Addresses are 64-bit.
MOST_KEYS = 2**31 - 2**24
_SCALE_GROUP = tl.constexpr(SCALE_GROUP)
_Fields = TypeVar("_Fields", bound=NamedTuple)


class Layout(NamedTuple):
    """Where each sequence's queries and keys lie. Nobody has checked the values, so readers clamp them."""

    queries: Batch
    keys: Batch  # rows `[sequence, 0:room]`, or packed; behind a page table, the logical rows
    page_table: Any
    pages: Any  # sealed
    seq_lens: Any
    seq_starts: Any
    positions: Any
    page_size: Any  # a constant with a page table


class Sequence(NamedTuple):
    number: Any
    query_page: Any  # its row of the batch
    query_row: Any  # its first token in that row
    queries: Any
    key_page: Any
    key_row: Any
    start: Any  # the first key behind the left padding
    length: Any


class Place(NamedTuple):
    """Indices of a tile's rows in a [pages,rows,H,width] or [pages,rows,width] tensor."""

    page: Any
    row: Any
    head: Any
    live: Any


class Rows(NamedTuple):
    """A tensor whose last axis is read a tile at a time."""

    view: View
    width: Any  # a constant, like all but the views
    tile: Any
    scales: Any  # a view where the numbers are e4m3 codes, and else None
    converts: Any  # whether the GPU has instructions for e4m3
    copyable: Any  # whether its rows are whole, aligned pieces of 16 bytes


def rows_of(tensor: Tensor | None, tile: int, scales: Tensor | None = None) -> Rows | None:
    if tensor is None:
        return None
    converts = (
        scales is not None and tensor.device.type != "cpu" and describe(tensor.device).architecture >= 89
    )
    rows = view(tensor)
    copyable = rows.alignment.value * tensor.element_size() == 16 and tensor.data_ptr() % 16 == 0
    sizes = constant(tensor.shape[-1]), constant(tile)
    return Rows(rows, *sizes, view(scales), constant(converts), constant(copyable))


@lru_cache(maxsize=None, typed=True)
def constants(fields: _Fields) -> _Fields:
    """The same named tuple, with each field compiled into the kernel that takes it."""
    return fields._make(map(constant, fields))


def layout_of(
    q: Tensor,
    k: Tensor,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    positions: Tensor | None,
) -> Layout:
    queries = batch_of(q, cu_seqlens)
    return Layout(
        queries,
        batch_of(k, cu_seqlens_k)._replace(
            sequences=queries.sequences, tokens=seal(room_for_keys(k, page_table))
        ),
        view(page_table),
        seal(k.shape[0]),
        view(seq_lens),
        view(seq_starts),
        view(positions),
        None if page_table is None else constant(k.shape[1]),
    )


def room_for_keys(k: Tensor, page_table: Tensor | None) -> int:
    """All that the host knows of a sequence's length: it is no more than this."""
    room = k.shape[1] * (1 if page_table is None else page_table.shape[1])
    if room > MOST_KEYS:
        raise ValueError(f"the cache has room for {room} keys a sequence; backend 'triton' takes {MOST_KEYS}")
    return room


def fp8_fields(cache: Tensor, latent_dim: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views of the codes, the scales and the rope half of FP8 rows."""
    rope_start = latent_dim + 4 * scale_count(latent_dim)
    rope = cache[..., rope_start:].view(torch.bfloat16) if rope_start < cache.shape[-1] else None
    return cache[..., :latent_dim], cache[..., latent_dim:rope_start].view(torch.float32), rope


@triton.jit
def clamp(number: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(number, low), high).to(tl.int32)


@triton.jit
def open_sequence(layout: Layout, number: tl.tensor) -> Sequence:
    query_page, query_row, queries = sequence_span(layout.queries, number)
    key_page, key_row, length = sequence_span(layout.keys, number)
    length = length.to(tl.int32)
    if layout.seq_lens is not None:
        length = clamp(tl.load(at(layout.seq_lens, (number,))), 0, length)
    start = length * 0
    if layout.seq_starts is not None:
        start = clamp(tl.load(at(layout.seq_starts, (number,))), 0, length)
    return Sequence(number, query_page, query_row, queries.to(tl.int32), key_page, key_row, start, length)


@triton.jit
def visible_range(
    layout: Layout, sequence: Sequence, token: tl.tensor, causal: tl.constexpr, window: tl.constexpr
) -> tl.tuple:
    """The first key that each of a sequence's queries sees, and the key behind its last."""
    if layout.positions is None:
        position = sequence.length - sequence.queries + token
    else:
        pointers = at(layout.positions, (sequence.query_page, sequence.query_row + token))
        position = clamp(tl.load(pointers, token < sequence.queries, 0), -1, sequence.length)
    low, high = sequence.start + token * 0, sequence.length + token * 0
    if causal:
        high = tl.minimum(position + 1, high)
    if window > 0:
        low = tl.maximum(tl.maximum(position, 0) - (window - 1), low)
    return low, high


@triton.jit
def place_keys(layout: Layout, sequence: Sequence, key: tl.tensor, head: tl.tensor, live: tl.tensor) -> Place:
    if layout.page_table is None:
        page, row = sequence.key_page, sequence.key_row + key
    else:
        key = key.to(tl.uint32)  # which divides by shifting
        page = tl.load(at(layout.page_table, (sequence.number, key // layout.page_size)), live, -1)
        row = key % layout.page_size
        live = (page >= 0) & (page < unseal(layout.pages))
    return Place(page, row, head, live)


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
    return pointers_to(rows.view, place, channel), place.live[:, None] & (channel < rows.width)[None, :]


@triton.jit
def tile_of(rows: Rows, place: Place, chunk: tl.tensor) -> tl.tuple:
    return cells_of(rows, place, tl.arange(0, rows.tile) + chunk * rows.tile)


@triton.jit
def load_tile(rows: Rows, place: Place, chunk: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rows that are not live are never read, and count as zeros."""
    pointers, mask = tile_of(rows, place, chunk)
    tile = tl.load(pointers, mask, 0.0)
    if rows.scales is not None:
        groups: tl.constexpr = (rows.tile + _SCALE_GROUP - 1) // _SCALE_GROUP
        group = tl.arange(0, groups) + chunk * rows.tile // _SCALE_GROUP
        stored = place.live[:, None] & (group * _SCALE_GROUP < rows.width)[None, :]
        scales = tl.load(pointers_to(rows.scales, place, group), stored, 0.0)
        grouped = tl.reshape(from_e4m3(tile, rows.converts), (tile.shape[0], groups, rows.tile // groups))
        tile = tl.reshape(grouped * scales[:, :, None], tile.shape)
    return tile.to(dtype)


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
def store_tile(rows: Rows, place: Place, chunk: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = tile_of(rows, place, chunk)
    tl.store(pointers, tile, mask)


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
    total: tl.tensor,
    left: tl.tensor,
    left_rows: Rows,
    left_place: Place,
    right: tl.tensor,
    right_rows: Rows,
    right_place: Place,
) -> tl.tensor:
    """Adds each left row's product with each right row. `left` and `right` are their first tiles.

    Only rows too wide for one tile, which no known model has, are read any further.
    """
    total = multiply(left, tl.trans(right), total)
    if left_rows.width > left_rows.tile:
        for chunk in tl.range(1, (left_rows.width + left_rows.tile - 1) // left_rows.tile, num_stages=1):
            more_left = load_tile(left_rows, left_place, chunk, left.dtype)
            more_right = load_tile(right_rows, right_place, chunk, left.dtype)
            total = multiply(more_left, tl.trans(more_right), total)
    return total
