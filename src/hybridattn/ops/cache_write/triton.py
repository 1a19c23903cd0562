"""Cache writes on GPUs. FP8 rows are rounded with integer arithmetic, so every GPU writes the same bytes."""

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import View, at, view
from hybridattn.ops.cache_write.call import Call, Results
from hybridattn.ops.rows.fp8 import SCALE_GROUP
from hybridattn.ops.rows.triton.tiles import (
    Place,
    Rows,
    channels_of,
    field_of,
    fp8_halves,
    load_tile,
    rows_of,
    store_tile,
)

_TOKENS = tl.constexpr(8)


@planned
def write_cache(call: Call, _: Results) -> None:
    cache, rows, rope, slots = call.cache, call.rows, call.rope, call.slots
    width = int(rows.shape[1])
    if cache.dtype is torch.uint8:
        (latent_cache, rope_cache), tile = fp8_halves(cache, width), SCALE_GROUP
    else:
        latent_cache, tile = channels_of(cache[..., :width]), min(tile_width(width), 256)
        rope_cache = None if rope is None else channels_of(cache[..., width:])
    rope_tile = min(tile_width(0 if rope is None else rope.shape[1]), 256)
    launch(
        _write,
        cdiv(slots.shape[0], _TOKENS.value),
        cache.device,
        latent=rows_of(rows[None], tile),
        latent_cache=rows_of(latent_cache, tile),
        rope=None if rope is None else rows_of(rope[None], rope_tile),
        rope_cache=rows_of(rope_cache, rope_tile),
        slots=view(slots),
        tokens=slots.shape[0],
        pages=cache.shape[0],
        page_size=cache.shape[1],
        has_rope=rope is not None,
        num_warps=4,
    )


@kernel
def _write(
    latent: Rows,
    latent_cache: Rows,
    rope: Rows,
    rope_cache: Rows,
    slots: View,
    tokens: tl.int64,
    pages: tl.int64,
    page_size: tl.int64,
    has_rope: tl.constexpr,
) -> None:
    token = program_index() * _TOKENS + tl.arange(0, _TOKENS)
    slot = tl.load(at(slots, (token,)), token < tokens, -1).to(tl.int64)
    live = (slot >= 0) & (slot < pages * page_size)
    page = slot // tl.maximum(page_size, 1)
    source, target = Place(0, token, 0, live), Place(page, slot - page * page_size, 0, live)
    _copy(latent, source, latent_cache, target)
    if has_rope:
        _copy(rope, source, rope_cache, target)


@triton.jit
def _copy(rows: Rows, source: Place, cache: Rows, target: Place) -> None:
    dtype: tl.constexpr = tl.bfloat16 if cache.in_bytes else cache.view.pointer.dtype.element_ty
    for slab in tl.static_range((rows.width + rows.tile - 1) // rows.tile):
        tile = load_tile(rows, source, slab, rows.view.pointer.dtype.element_ty)
        if cache.scales is not None:
            tile, scale = _quantise(tile.to(tl.float32))
            tl.store(
                field_of(cache, target, cache.scales, tl.float32) + slab, scale[:, None], target.live[:, None]
            )
        elif tile.dtype != dtype:
            tile = tile.to(tl.float32)
            if dtype == tl.bfloat16:
                tile = _to_bfloat16(tile)
        store_tile(cache, target, slab, tile)


@triton.jit
def _round_off(bits: tl.tensor, places: tl.constexpr) -> tl.tensor:
    """Shifts right, rounding to nearest even."""
    return (bits + ((1 << (places - 1)) - 1) + ((bits >> places) & 1)) >> places


@triton.jit
def _to_bfloat16(numbers: tl.tensor) -> tl.tensor:
    """What a GPU's own conversion gives. Triton's interpreter would truncate."""
    bits = tl.where(numbers == numbers, _round_off(numbers.to(tl.uint32, bitcast=True), 16), 0x7FC0)
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _quantise(group: tl.tensor) -> tl.tuple:
    """e4m3 codes, and for each row the smallest power of two that brings it within 448 = 1.75 * 2**8.

    A row that is not finite gets a scale that is not, so that it cannot be read back as numbers.
    """
    bits = group.to(tl.int32, bitcast=True)
    largest = tl.max(bits & 0x7FFFFFFF, 1)
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 8, 1)  # The sum carries above a mantissa of 1.75.
    finite = largest < 0x7F800000
    inverse = tl.where(finite, (254 - exponent) << 23, 0).to(tl.float32, bitcast=True)
    size = tl.abs(group) * inverse[:, None]
    normal = _round_off(size.to(tl.int32, bitcast=True), 20) - (120 << 3)
    # Adding 2**14 leaves steps of 2**-9, which are e4m3's subnormals, in the last bits.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size < 0.015625, subnormal, tl.minimum(normal, 0x7F)) | ((bits >> 24) & 0x80)
    return codes.to(tl.uint8), tl.where(finite, exponent << 23, largest).to(tl.float32, bitcast=True)
