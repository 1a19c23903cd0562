"""Latent attention on Hopper, in Gluon: the loop of `forward`, with warp specialisation.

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
from hybridattn.ops.attention.triton.scores import Operands, key_head_of, with_sign
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.work import (
    Results,
    Softmax,
    Work,
    find_work,
    finish_part,
    finish_rows,
    place_of_part,
    queries_of,
    walk_of_split,
    weigh,
)
from hybridattn.ops.merge.triton import Parts
from hybridattn.ops.rows.fp8 import SCALE_GROUP
from hybridattn.ops.rows.triton.source import Source, place_keys
from hybridattn.ops.rows.triton.tiles import (
    Place,
    Rows,
    cells_of,
    fraction_bits,
    from_e4m3,
    load_remainders,
    load_scales,
)
from hybridattn.ops.rows.triton.visibility import KeyTile, QueryTile, Sight, Walk, keys_at, sees

_ROWS = tl.constexpr(64)  # of queries, and of keys
_WIDTH, _HALF, _ROPE = tl.constexpr(512), tl.constexpr(256), tl.constexpr(64)
_PIECE = tl.constexpr(SCALE_GROUP)  # channels that are moved at once
_GROUP = tl.constexpr(128)  # threads

_SWIZZLED = tl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_MOVED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCORES = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _ROWS.value, 16]))
_SUMS = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF.value, 16]))
_NARROW = tl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0]))
_LEFT = tl.constexpr(gl.DotOperandLayout(0, _SCORES.value, 2))  # a product's left operand in registers

# Triton 3.6 has only the second name.
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Buffers(NamedTuple):
    """Shared memory. Those with a leading axis of 2 hold every other tile."""

    q: Any  # and at the end the results, on their way out
    q_rope: Any
    k: Any
    k_rope: Any
    keys: Any  # -1 where not live
    fractions: Any  # for each key, not zero if one of its FP8 scales is no power of two
    weights: Any
    kept: Any  # and at the end the rows' factors
    loaded: Any  # barriers, like the next two
    weighed: Any
    summed: Any


@functools.partial(kernel, jit=gluon.jit)
def attend_on_hopper(
    x: Operands,
    source: Source,
    sight: Sight,
    results: Results,
    parts: Parts,
    tiling: Tiling,
    tasks: tl.int64,
    wave: tl.int64,
) -> None:
    work = find_work(source, sight, tiling, tasks, wave)
    if work.wanted:
        walk = walk_of_split(sight, work, _queries(sight, work, _SCORES, tiling))
        buffers = _allocate(x.q.view.pointer.dtype.element_ty)
        gl.warp_specialize(
            [
                (_score, (x, buffers, source, sight, work, walk, results, parts, tiling)),
                (_help, (buffers, sight, work, walk, results, parts, tiling)),
                (_load, (x, buffers, source, sight, work, walk, tiling)),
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
def _queries(sight: Sight, work: Work, registers: tl.constexpr, tiling: Tiling) -> QueryTile:
    return queries_of(sight, work, _rows_in(registers), tiling)


@gluon.jit
def _count_tiles(walk: Walk) -> tl.tensor:
    return gl.cdiv(gl.maximum(walk.end - walk.first, 0), _ROWS)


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
                scales += (load_scales(rows, place, _channels(first // size, 1)),)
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
def _keys(source: Source, sight: Sight, work: Work, walk: Walk, tile: tl.tensor, tiling: Tiling) -> KeyTile:
    entries = _rows_in(_MOVED) + (walk.first + tile * _ROWS)
    return keys_at(source, sight, work.sequence, walk, key_head_of(work.head_block, tiling), entries)


@gluon.jit
def _any_fraction_bits(scales: tl.tuple) -> tl.tensor:
    bits = fraction_bits(scales[0])
    for piece in gl.static_range(1, len(scales)):
        bits |= fraction_bits(scales[piece])
    return gl.reshape(bits, [_ROWS])


@gluon.jit
def _load(
    x: Operands, buffers: Buffers, source: Source, sight: Sight, work: Work, walk: Walk, tiling: Tiling
) -> None:
    keys = _keys(source, sight, work, walk, 0, tiling)
    for tile in range(_count_tiles(walk)):
        turn, main = tile & 1, _fetch(x.k, keys.place, buffers.k.dtype)
        if x.has_rope:
            rope = _fetch(x.k_rope, keys.place, buffers.k.dtype)
        _await_sums(buffers, tile - 2)
        _deliver(buffers.k.index(turn), x.k, keys.place, main)
        if x.has_rope:
            _deliver(buffers.k_rope.index(turn), x.k_rope, keys.place, rope)
        async_copy.mbarrier_arrive(buffers.loaded.index(turn), increment_count=False)
        buffers.keys.index(turn).store(gl.where(keys.place.live, keys.key, -1))
        if x.k.scales is not None:
            buffers.fractions.index(turn).store(_any_fraction_bits(main[1]))
        _signal(buffers.loaded.index(turn))
        keys = _keys(source, sight, work, walk, tile + 1, tiling)
    async_copy.commit_group()
    async_copy.wait_group(0)  # A thread must outlive its copies.


@gluon.jit
def _score(
    x: Operands,
    buffers: Buffers,
    source: Source,
    sight: Sight,
    work: Work,
    walk: Walk,
    results: Results,
    parts: Parts,
    tiling: Tiling,
) -> None:
    dtype: tl.constexpr = buffers.q.dtype
    place = _queries(sight, work, _MOVED, tiling).place
    _deliver(buffers.q, x.q, place, _fetch(x.q, place, dtype))
    if x.has_rope:
        _deliver(buffers.q_rope, x.q_rope, place, _fetch(x.q_rope, place, dtype))
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    tl.debug_barrier()

    queries, tiles = _queries(sight, work, _SCORES, tiling), _count_tiles(walk)
    zeros = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, _SCORES))
    softmax, total = Softmax(zeros - float("inf"), zeros, zeros), gl.zeros([_ROWS, _HALF], gl.float32, _SUMS)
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
        seen = sees(sight, queries, KeyTile(Place(0, 0, 0, key >= 0), key), 0)
        scores = hopper.warpgroup_mma_wait(0, (products,))
        if x.k.scales is not None:  # noqa: SIM102 (One condition is compiled in, and the other is not.)
            if gl.max(buffers.fractions.index(turn).load(gl.SliceLayout(0, _SCORES)), 0) != 0:
                _await_sums(buffers, tile - 1)
                scores = _add_remainders(scores, x, buffers, source, sight, work, turn, tiling)
        scores = gl.where(seen, with_sign(scores, x), -float("inf"))
        weights, kept, softmax = weigh(scores, softmax, x.scale, dtype)

        _await_sums(buffers, tile - 1)
        buffers.weights.store(weights)
        buffers.kept.store(kept)
        hopper.fence_async_shared()
        _signal(buffers.weighed)
        total = _add_tile(total, gl.convert_layout(kept, gl.SliceLayout(1, _SUMS)), buffers, turn, 0)

    if tiling.decodes and work.splits > 1:
        factors = finish_part(parts, place_of_part(work, queries), 0, softmax)
    else:
        factors = finish_rows(results, queries.place, 0, softmax, x.scale)
    _await_sums(buffers, tiles - 1)
    buffers.kept.store(factors)
    _signal(buffers.weighed)
    _store_half(total, buffers, sight, work, results, parts, 0, tiling)


@gluon.jit
def _add_remainders(
    scores: tl.tensor,
    x: Operands,
    buffers: Buffers,
    source: Source,
    sight: Sight,
    work: Work,
    turn: tl.tensor,
    tiling: Tiling,
) -> tl.tensor:
    """Adds the part of the scores that rounding FP8 rows to 16 bits lost, through the weights' buffer.

    The scorer has few registers to spare, so it takes 16 channels at a time.
    """
    for first in tl.range(0, x.k.width, 16, disable_licm=True):
        key = buffers.keys.index(turn).load(gl.SliceLayout(1, _NARROW))
        keys = place_keys(
            source, work.sequence, gl.maximum(key, 0), key_head_of(work.head_block, tiling), key >= 0
        )
        channel, group = (
            gl.arange(0, 16, gl.SliceLayout(0, _NARROW)),
            gl.arange(0, 1, gl.SliceLayout(0, _NARROW)),
        )
        staged = buffers.weights.slice(0, 16, 1)
        staged.store(load_remainders(x.k, keys, channel + first, group + first // _PIECE, staged.dtype))
        hopper.fence_async_shared()
        tl.debug_barrier()
        queries = _queries(sight, work, _LEFT, tiling).place
        pointers, mask = cells_of(x.q, queries, gl.arange(0, 16, gl.SliceLayout(0, _LEFT)) + first)
        scores = hopper.warpgroup_mma(gl.load(pointers, mask, 0.0), staged.permute((1, 0)), scores)
        tl.debug_barrier()  # Every warp has read the buffer before any writes it again.
    return scores


@gluon.jit
def _help(
    buffers: Buffers,
    sight: Sight,
    work: Work,
    walk: Walk,
    results: Results,
    parts: Parts,
    tiling: Tiling,
) -> None:
    total, tiles = gl.zeros([_ROWS, _HALF], gl.float32, _SUMS), _count_tiles(walk)
    for tile in range(tiles):
        mbarrier.wait(buffers.weighed, tile & 1)
        total = _add_tile(total, buffers.kept.load(gl.SliceLayout(1, _SUMS)), buffers, tile & 1, _HALF)
    mbarrier.wait(buffers.weighed, tiles & 1)
    _store_half(total, buffers, sight, work, results, parts, _HALF, tiling)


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
    sight: Sight,
    work: Work,
    results: Results,
    parts: Parts,
    first: tl.constexpr,
    tiling: Tiling,
) -> None:
    total *= buffers.kept.load(gl.SliceLayout(1, _SUMS))[:, None]
    if results.out.view.pointer.dtype.element_ty == gl.float32:
        registers: tl.constexpr = _SUMS
    else:  # Through shared memory, each thread gets 16 bytes of a row to store at once.
        registers: tl.constexpr = _MOVED  # type: ignore[no-redef]
        staged = buffers.q.slice(first, _HALF, 1)
        staged.store(total.to(staged.dtype))
        tl.debug_barrier()
        total = staged.load(_MOVED)
    queries = _queries(sight, work, registers, tiling)
    channel = gl.arange(first, first + _HALF, gl.SliceLayout(0, registers))
    if tiling.decodes and work.splits > 1:
        pointers, mask = cells_of(parts.out, place_of_part(work, queries), channel)
        gl.store(pointers, total, mask)
    else:
        pointers, mask = cells_of(results.out, queries.place, channel)
        gl.store(pointers, total, mask)
