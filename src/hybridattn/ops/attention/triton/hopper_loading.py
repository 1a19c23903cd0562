"""The shared memory of Hopper's latent kernel, and the group of warps that fills it with tiles of keys."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from hybridattn.ops.attention.triton.scores import Operands, key_head_of
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.warp_groups import (
    GROUP_ROWS,
    MOVED,
    SWIZZLED,
    Shared,
    columns_in,
    copy_halves,
    copy_rows,
    rows_in,
)
from hybridattn.ops.attention.triton.work import Work
from hybridattn.ops.rows.fp8 import SCALE_GROUP
from hybridattn.ops.rows.triton.fp8 import (
    carries_of,
    multipliers_of,
    needs_float32,
    widen_in_float32,
    widen_words,
)
from hybridattn.ops.rows.triton.source import Source
from hybridattn.ops.rows.triton.tiles import Place, Rows, cells_of, load_scales, load_words
from hybridattn.ops.rows.triton.visibility import KeyTile, Sight, Walk, keys_at

_WIDTH, _ROPE = tl.constexpr(512), tl.constexpr(64)
PIECE = tl.constexpr(SCALE_GROUP)  # the channels of FP8 rows that share a scale
_THREADS = tl.constexpr(128)
_LINE = tl.constexpr(128)  # bytes

# Layouts for FP8 rows, which all give a thread the same rows. Four threads a row, with 16 codes each, store
# their numbers without bank conflicts.
_WORDS = tl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_NUMBERS = tl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_LINES = tl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Buffers(NamedTuple):
    """Shared memory. Those with a leading axis of 2 hold every other tile."""

    q: Any
    q_rope: Any
    k: Any  # and after a split's last tile its results, on their way out
    k_rope: Any
    keys: Any  # -1 where not live
    is_rounded: Any  # not zero if a tile of FP8 rows went through float32, and so may have lost bits
    weights: Any
    kept: Any
    factors: Any  # that finish a split's rows
    loaded: Any  # barriers, like the next three
    weighed: Any
    summed: Any
    finished: Any


@gluon.jit
def allocate(dtype: tl.constexpr) -> Buffers:
    buffers = Buffers(
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, _WIDTH], SWIZZLED),
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, _ROPE], SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, GROUP_ROWS, _WIDTH], SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, GROUP_ROWS, _ROPE], SWIZZLED),
        gl.allocate_shared_memory(gl.int32, [2, GROUP_ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.int32, [2, 1], _PLAIN),
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, GROUP_ROWS], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [GROUP_ROWS], _PLAIN),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
    )
    mbarrier.init(buffers.weighed, 1)
    mbarrier.init(buffers.finished, 1)
    for turn in gl.static_range(2):
        mbarrier.init(
            buffers.loaded.index(turn), _THREADS + 1
        )  # Each thread's copies, and the group's stores.
        mbarrier.init(buffers.summed.index(turn), 2)
    return buffers


@gluon.jit
def count_tiles(walk: Walk) -> tl.tensor:
    """Even a walk without keys has a tile, whose buffer its results pass through."""
    return gl.maximum(gl.cdiv(walk.end - walk.first, GROUP_ROWS), 1)


@gluon.jit
def signal(barrier: Shared) -> None:
    """Arrives once, when the whole group is done with shared memory."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def await_sums(buffers: Buffers, tile: tl.tensor) -> None:
    """Waits until both groups have added `tile`. Tiles -2 and -1 count as added."""
    mbarrier.wait(buffers.summed.index(tile & 1), (tile >> 1) & 1)


@gluon.jit
def _convert_place(place: Place, layout: tl.constexpr) -> Place:
    """For a layout that gives each thread the same rows."""
    rows: tl.constexpr = gl.SliceLayout(1, layout)
    page, row = gl.convert_layout(place.page + place.row * 0, rows), gl.convert_layout(place.row, rows)
    return Place(page, row, place.head, gl.convert_layout(place.live, rows))


@gluon.jit
def _prefetch(rows: Rows, place: Place) -> None:
    """Brings the codes or the rope half of FP8 rows into L2, where they wait for registers to be free."""
    line: tl.constexpr = _LINE // 2 if rows.in_bytes else _LINE
    pointers, mask = cells_of(
        rows, _convert_place(place, _LINES), columns_in(_LINES, rows.tile // line) * line
    )
    pointers = gl.where(mask, pointers, rows.view.pointer.to(pointers.dtype))
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _keys(
    source: Source,
    sight: Sight,
    work: Work,
    walk: Walk,
    tile: tl.tensor,
    layout: tl.constexpr,
    tiling: Tiling,
) -> KeyTile:
    entries = rows_in(layout) + (walk.first + tile * GROUP_ROWS)
    return keys_at(source, sight, work.sequence, walk, key_head_of(work.head_block, tiling), entries)


@gluon.jit
def _hand_over(buffers: Buffers, keys: KeyTile, turn: tl.tensor) -> None:
    async_copy.mbarrier_arrive(buffers.loaded.index(turn), increment_count=False)
    buffers.keys.index(turn).store(gl.where(keys.place.live, keys.key, -1))
    signal(buffers.loaded.index(turn))


@gluon.jit
def load_rows(
    x: Operands, buffers: Buffers, source: Source, sight: Sight, work: Work, walk: Walk, tiling: Tiling
) -> None:
    if x.k.scales is None:
        _copy_tiles(x, buffers, source, sight, work, walk, tiling)
    else:
        _widen_tiles(x, buffers, source, sight, work, walk, tiling)
    async_copy.commit_group()
    async_copy.wait_group(0)  # A thread must outlive its copies.


@gluon.jit
def _copy_tiles(
    x: Operands, buffers: Buffers, source: Source, sight: Sight, work: Work, walk: Walk, tiling: Tiling
) -> None:
    keys = _keys(source, sight, work, walk, 0, MOVED, tiling)
    for tile in tl.range(count_tiles(walk), disable_licm=True):
        await_sums(buffers, tile - 2)
        copy_halves(x, (buffers.k.index(tile & 1), buffers.k_rope.index(tile & 1)), x.k, x.k_rope, keys.place)
        _hand_over(buffers, keys, tile & 1)
        keys = _keys(source, sight, work, walk, tile + 1, MOVED, tiling)


@gluon.jit
def _widen_tiles(
    x: Operands, buffers: Buffers, source: Source, sight: Sight, work: Work, walk: Walk, tiling: Tiling
) -> None:
    """A tile's codes wait in registers for their buffer."""
    keys = _keys(source, sight, work, walk, 0, _WORDS, tiling)
    for tile in tl.range(count_tiles(walk), disable_licm=True):
        words: tl.tuple = ()
        scales: tl.tuple = ()
        for piece in gl.static_range(_WIDTH // PIECE):
            words += (load_words(x.k, keys.place, columns_in(_WORDS, PIECE // 4) + piece * PIECE // 4),)
            scales += (load_scales(x.k, keys.place, columns_in(_WORDS, 1) + piece),)
        following = _keys(source, sight, work, walk, tile + 1, _WORDS, tiling)
        _prefetch(x.k, following.place)
        if x.has_rope:
            _prefetch(x.k_rope, following.place)
        multipliers: tl.tuple = ()
        unfit, carries = (
            gl.zeros([GROUP_ROWS, 1], gl.int32, _WORDS),
            gl.zeros([GROUP_ROWS, PIECE // 4], gl.int32, _WORDS),
        )
        for piece in gl.static_range(_WIDTH // PIECE):
            own_multipliers, unfit_scales = multipliers_of(scales[piece], buffers.k.dtype)
            multipliers += (own_multipliers,)
            unfit, carries = unfit | unfit_scales, carries | carries_of(words[piece])
        is_rounded = needs_float32(carries, unfit).to(gl.int32)

        turn, target = tile & 1, buffers.k.index(tile & 1)
        await_sums(buffers, tile - 2)
        if x.has_rope:
            place = _convert_place(keys.place, _NUMBERS)
            copy_rows(buffers.k_rope.index(turn), x.k_rope, place, _NUMBERS)
        if is_rounded == 0:
            for piece in gl.static_range(_WIDTH // PIECE):
                target.slice(piece * PIECE, PIECE, 1).store(widen_words(words[piece], multipliers[piece]))
        else:
            for piece in gl.static_range(_WIDTH // PIECE):
                numbers = widen_in_float32(words[piece], scales[piece], True)
                target.slice(piece * PIECE, PIECE, 1).store(numbers.to(target.dtype))
        buffers.is_rounded.index(turn).store(gl.full([1], is_rounded, gl.int32, gl.SliceLayout(0, _WORDS)))
        hopper.fence_async_shared()
        _hand_over(buffers, keys, turn)
        keys = following
