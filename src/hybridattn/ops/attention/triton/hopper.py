"""Latent attention on Hopper, in Gluon: the loop of `triton`, with its steps shared among groups of warps.

64 rows of sums over 512 channels fill the registers of two groups, and a warp that waits for memory cannot
feed the tensor cores. So there are three groups. The loader copies tiles of keys into two buffers in turn.
The scorer finds each tile's weights and sums the low half of the channels. The helper sums the high half.
"""

import functools
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from hybridattn.backends.triton.launch import kernel
from hybridattn.ops.attention.triton.scores import (
    LOG2_E,
    Keys,
    Operands,
    Queries,
    counts,
    keys_at,
    queries_at,
)
from hybridattn.ops.attention.triton.tiles import Form
from hybridattn.ops.attention.triton.work import (
    Results,
    Work,
    entries_of,
    find_work,
    finish_rows,
    place_of_part,
    weigh,
)
from hybridattn.ops.rows.fp8 import SCALE_GROUP
from hybridattn.ops.rows.triton.tiles import Layout, Place, Rows, cells_of, from_e4m3, pointers_to

_ROWS = tl.constexpr(64)  # of queries, and of keys
_WIDTH, _HALF, _ROPE = tl.constexpr(512), tl.constexpr(256), tl.constexpr(64)
_PIECE = tl.constexpr(SCALE_GROUP)  # channels that are moved at once
_GROUP = tl.constexpr(128)  # threads

_SWIZZLED = tl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_MOVED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCORES = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _ROWS.value, 16]))
_SUMS = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF.value, 16]))

# Triton 3.6 has only the second name.
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Buffers(NamedTuple):
    """Shared memory. Those with a leading axis of 2 hold every other tile."""

    q: Any  # and at the end the results, on their way out
    q_rope: Any
    k: Any
    k_rope: Any
    keys: Any  # -1 where not live
    weights: Any
    kept: Any  # and at the end the rows' factors
    loaded: Any  # barriers, like the next two
    weighed: Any
    summed: Any


@functools.partial(kernel, jit=gluon.jit)
def attend_in_groups(
    x: Operands,
    layout: Layout,
    results: Results,
    partial: Results,
    scale: tl.float32,
    form: Form,
    tiles: tl.int64,
    wave: tl.int64,
) -> None:
    work = find_work(layout, x.listed, form, tiles, wave)
    if work.wanted:
        span = entries_of(x, work, _queries(layout, work, _SCORES, form), form)
        buffers = _allocate(x.q.view.pointer.dtype.element_ty)
        gl.warp_specialize(
            [
                (_score, (x, scale, buffers, layout, work, span, results, partial, form)),
                (_help, (buffers, layout, work, span, results, partial, form)),
                (_load, (x, buffers, layout, work, span, form)),
            ],
            [4, 4],
            [160, 112 if x.k.scales is None else 144],
        )


@gluon.jit
def _allocate(dtype: tl.constexpr) -> Buffers:
    buffers = Buffers(
        gl.allocate_shared_memory(dtype, [_ROWS, _WIDTH], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [_ROWS, _ROPE], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, _ROWS, _WIDTH], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, _ROWS, _ROPE], _SWIZZLED),
        gl.allocate_shared_memory(gl.int32, [2, _ROWS], _PLAIN),
        gl.allocate_shared_memory(dtype, [_ROWS, _ROWS], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [_ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
    )
    mbarrier.init(buffers.weighed, 1)
    for turn in gl.static_range(2):
        mbarrier.init(buffers.loaded.index(turn), _GROUP + 1)  # Each thread's copies, and the group's stores.
        mbarrier.init(buffers.summed.index(turn), 2)
    return buffers


@gluon.jit
def _rows_in(layout: tl.constexpr) -> tl.tensor:
    return gl.arange(0, _ROWS, gl.SliceLayout(1, layout))


@gluon.jit
def _channels(first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    return gl.arange(first, first + count, gl.SliceLayout(0, _MOVED))


@gluon.jit
def _queries(layout: Layout, work: Work, registers: tl.constexpr, form: Form) -> Queries:
    return queries_at(layout, work.sequence, work.token, work.head_block, _rows_in(registers), form)


@gluon.jit
def _count_tiles(span: tl.tuple) -> tl.tensor:
    return gl.cdiv(gl.maximum(span[1] - span[0], 0), _ROWS)


@gluon.jit
def _signal(barrier: gl.shared_memory_descriptor) -> None:
    """Arrives once, when the whole group is done with shared memory."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def _await_sums(buffers: Buffers, tile: tl.tensor) -> None:
    """Waits until both groups have added `tile`. Tiles -2 and -1 count as added."""
    mbarrier.wait(buffers.summed.index(tile & 1), (tile >> 1) & 1)


@gluon.jit
def _fetch(rows: Rows, place: Place, dtype: tl.constexpr) -> tl.tuple:
    """Starts to read the rows that cannot be copied as they are: for each piece, its numbers and scales."""
    numbers: tl.tuple = ()
    scales: tl.tuple = ()
    if not rows.copyable or rows.view.pointer.dtype.element_ty != dtype:
        size: tl.constexpr = _PIECE if rows.tile > _PIECE else rows.tile
        for first in gl.static_range(0, rows.tile, size):
            pointers, mask = cells_of(rows, place, _channels(first, size))
            numbers += (gl.load(pointers, mask, 0.0),)
            if rows.scales is not None:
                stored = place.live[:, None] & (first < rows.width)
                scales += (
                    gl.load(pointers_to(rows.scales, place, _channels(first // size, 1)), stored, 0.0),
                )
    return numbers, scales


@gluon.jit
def _deliver(target: gl.shared_memory_descriptor, rows: Rows, place: Place, fetched: tl.tuple) -> None:
    """Stores what was fetched, or else starts to copy. Rows that are not live become zeros."""
    pieces, scales = fetched
    if len(pieces) == 0:
        pointers, mask = cells_of(rows, place, _channels(0, rows.tile))
        _start_copy(target, pointers, mask)
    for piece in gl.static_range(len(pieces)):
        numbers = pieces[piece]
        if rows.scales is not None:
            numbers = from_e4m3(numbers, True) * scales[piece]
        target.slice(piece * _PIECE, numbers.shape[1], 1).store(numbers.to(target.dtype))
    if len(pieces) > 0:
        hopper.fence_async_shared()


@gluon.jit
def _keys(x: Operands, layout: Layout, work: Work, span: tl.tuple, tile: tl.tensor, form: Form) -> Keys:
    first, end, low, high = span
    entries = _rows_in(_MOVED) + (first + tile * _ROWS)
    return keys_at(x, layout, work.sequence, work.token, 0, entries, end, low, high, form)


@gluon.jit
def _load(x: Operands, buffers: Buffers, layout: Layout, work: Work, span: tl.tuple, form: Form) -> None:
    keys = _keys(x, layout, work, span, 0, form)
    for tile in range(_count_tiles(span)):
        turn, main = tile & 1, _fetch(x.k, keys.place, buffers.k.dtype)
        if x.has_rope:
            rope = _fetch(x.k_rope, keys.place, buffers.k.dtype)
        _await_sums(buffers, tile - 2)
        _deliver(buffers.k.index(turn), x.k, keys.place, main)
        if x.has_rope:
            _deliver(buffers.k_rope.index(turn), x.k_rope, keys.place, rope)
        async_copy.mbarrier_arrive(buffers.loaded.index(turn), increment_count=False)
        buffers.keys.index(turn).store(gl.where(keys.place.live, keys.key, -1))
        _signal(buffers.loaded.index(turn))
        keys = _keys(x, layout, work, span, tile + 1, form)
    async_copy.commit_group()
    async_copy.wait_group(0)  # A thread must outlive its copies.


@gluon.jit
def _score(
    x: Operands,
    scale: tl.tensor,
    buffers: Buffers,
    layout: Layout,
    work: Work,
    span: tl.tuple,
    results: Results,
    partial: Results,
    form: Form,
) -> None:
    dtype: tl.constexpr = buffers.q.dtype
    place = _queries(layout, work, _MOVED, form).place
    _deliver(buffers.q, x.q, place, _fetch(x.q, place, dtype))
    if x.has_rope:
        _deliver(buffers.q_rope, x.q_rope, place, _fetch(x.q_rope, place, dtype))
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    tl.debug_barrier()

    queries, tiles = _queries(layout, work, _SCORES, form), _count_tiles(span)
    peak = gl.full([_ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, _SCORES))
    mass, total = gl.zeros_like(peak), gl.zeros([_ROWS, _HALF], gl.float32, _SUMS)
    for tile in range(tiles):
        turn = tile & 1
        mbarrier.wait(buffers.loaded.index(turn), (tile >> 1) & 1)
        hopper.fence_async_shared()
        k, unused = buffers.k.index(turn), gl.zeros([_ROWS, _ROWS], gl.float32, _SCORES)
        products = hopper.warpgroup_mma(buffers.q, k.permute((1, 0)), unused, use_acc=False, is_async=True)
        if x.has_rope:
            k_rope = buffers.k_rope.index(turn).permute((1, 0))
            products = hopper.warpgroup_mma(buffers.q_rope, k_rope, products, is_async=True)
        key = buffers.keys.index(turn).load(gl.SliceLayout(0, _SCORES))
        counted = counts(queries, Keys(Place(0, 0, 0, key >= 0), key), 0, form)
        logits = hopper.warpgroup_mma_wait(0, (products,)) * (scale * LOG2_E)
        weights, kept, peak, mass = weigh(gl.where(counted, logits, -float("inf")), peak, mass)

        _await_sums(buffers, tile - 1)
        buffers.weights.store(weights.to(dtype))
        buffers.kept.store(kept)
        hopper.fence_async_shared()
        _signal(buffers.weighed)
        total = _add_tile(total, gl.convert_layout(kept, gl.SliceLayout(1, _SUMS)), buffers, turn, 0)

    if form.decodes and work.splits > 1:
        factors = finish_rows(partial, place_of_part(work, queries), 0, peak, mass)
    else:
        factors = finish_rows(results, queries.place, 0, peak, mass)
    _await_sums(buffers, tiles - 1)
    buffers.kept.store(factors)
    _signal(buffers.weighed)
    _store_half(total, buffers, layout, work, results, partial, 0, form)


@gluon.jit
def _help(
    buffers: Buffers,
    layout: Layout,
    work: Work,
    span: tl.tuple,
    results: Results,
    partial: Results,
    form: Form,
) -> None:
    total, tiles = gl.zeros([_ROWS, _HALF], gl.float32, _SUMS), _count_tiles(span)
    for tile in range(tiles):
        mbarrier.wait(buffers.weighed, tile & 1)
        total = _add_tile(total, buffers.kept.load(gl.SliceLayout(1, _SUMS)), buffers, tile & 1, _HALF)
    mbarrier.wait(buffers.weighed, tiles & 1)
    _store_half(total, buffers, layout, work, results, partial, _HALF, form)


@gluon.jit
def _add_tile(
    total: tl.tensor, kept: tl.tensor, buffers: Buffers, turn: tl.tensor, first: tl.constexpr
) -> tl.tensor:
    values = buffers.k.index(turn).slice(first, _HALF, 1)
    total = hopper.warpgroup_mma(buffers.weights, values, total * kept[:, None])
    _signal(buffers.summed.index(turn))
    return total


@gluon.jit
def _store_half(
    total: tl.tensor,
    buffers: Buffers,
    layout: Layout,
    work: Work,
    results: Results,
    partial: Results,
    first: tl.constexpr,
    form: Form,
) -> None:
    factors, staged = buffers.kept.load(gl.SliceLayout(1, _SUMS)), buffers.q.slice(first, _HALF, 1)
    staged.store((total * factors[:, None]).to(staged.dtype))
    tl.debug_barrier()
    queries, channel = _queries(layout, work, _MOVED, form), _channels(first, _HALF)
    if form.decodes and work.splits > 1:
        pointers, mask = cells_of(partial.out, place_of_part(work, queries), channel)
        gl.store(pointers, staged.load(_MOVED), mask)
    else:
        pointers, mask = cells_of(results.out, queries.place, channel)
        gl.store(pointers, staged.load(_MOVED), mask)
