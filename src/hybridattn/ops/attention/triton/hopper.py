"""Latent attention on Hopper, in Gluon: the loop of `forward`, with warp specialisation.

64 rows of sums over 512 channels fill the registers of two groups, and a warp that waits for memory cannot
feed the tensor cores. So there are three groups. The loader copies tiles of keys into two buffers in turn.
The scorer finds each tile's weights and sums the low half of the channels. The helper sums the high half.
Where two programs share a split, each one's helper sums one of the halves, and its scorer only scores.
"""

import functools

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from hybridattn.backends.triton.launch import kernel
from hybridattn.ops.attention.triton.hopper_loading import (
    PIECE,
    Buffers,
    allocate,
    await_sums,
    count_tiles,
    load_rows,
    signal,
)
from hybridattn.ops.attention.triton.merging import (
    Parts,
    finish_run,
    finish_split,
    place_of_part,
    store_result,
    sum_run,
    weigh_run,
)
from hybridattn.ops.attention.triton.scores import Operands, key_head_of, with_sign
from hybridattn.ops.attention.triton.splits import RUN, Wave
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.warp_groups import (
    GROUP_ROWS,
    MOVED,
    Shared,
    columns_in,
    copy_halves,
    finish_copies,
    product_layout,
    publish,
    rows_in,
    start_scores,
    zeros,
)
from hybridattn.ops.attention.triton.work import (
    Results,
    Softmax,
    Work,
    find_work,
    queries_of,
    walk_of_splits,
    weigh,
)
from hybridattn.ops.rows.triton.source import Source, place_keys
from hybridattn.ops.rows.triton.tiles import Place, cells_of, load_remainders
from hybridattn.ops.rows.triton.visibility import KeyTile, QueryTile, Sight, Walk, sees

_HALF = tl.constexpr(256)  # channels
_MERGED = tl.constexpr(64)  # channels at once

_SCORES, _SUMS = tl.constexpr(product_layout(GROUP_ROWS)), tl.constexpr(product_layout(_HALF))
_NARROW = tl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0]))
_LEFT = tl.constexpr(gl.DotOperandLayout(0, _SCORES.value, 2))  # a product's left operand in registers


@functools.partial(kernel, jit=gluon.jit)
def attend_on_hopper(
    x: Operands,
    source: Source,
    sight: Sight,
    results: Results,
    parts: Parts,
    tiling: Tiling,
    tasks: tl.int64,
    wave: Wave,
) -> None:
    work = find_work(source, sight, tiling, tasks, wave)
    if work.wanted:
        walk = walk_of_splits(sight, work, _queries(sight, work, _SCORES, tiling), work.split, work.end_split)
        buffers = allocate(x.q.view.pointer.dtype.element_ty)
        gl.warp_specialize(
            [
                (_score, (x, buffers, source, sight, work, walk, results, parts, tiling)),
                (_help, (buffers, sight, work, walk, results, parts, tiling)),
                (load_rows, (x, buffers, source, sight, work, walk, tiling)),
            ],
            [4, 4],
            [160, 112 if x.k.scales is None else 128],
        )


@gluon.jit
def _queries(sight: Sight, work: Work, registers: tl.constexpr, tiling: Tiling) -> QueryTile:
    return queries_of(sight, work, rows_in(registers), tiling)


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
    copy_halves(x, (buffers.q, buffers.q_rope), x.q, x.q_rope, _queries(sight, work, MOVED, tiling).place)
    finish_copies()

    queries, tiles, step = _queries(sight, work, _SCORES, tiling), count_tiles(walk), work.size // GROUP_ROWS
    for first in tl.range(0, tiles, step, disable_licm=True):
        end, mass = (
            gl.minimum(first + step, tiles),
            gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, _SCORES)),
        )
        softmax, total = Softmax(mass - float("inf"), mass, mass), zeros(_HALF)
        for tile in tl.range(first, end, disable_licm=True):  # Hoisted addresses would be spilled.
            scores = _score_tile(x, buffers, source, sight, work, queries, tile, tiling)
            weights, kept, softmax = weigh(scores, softmax, x.scale, dtype)
            await_sums(buffers, tile - 1)
            buffers.weights.store(weights)
            buffers.kept.store(kept)
            hopper.fence_async_shared()
            signal(buffers.weighed)
            if not tiling.splits_keys or work.half < 0:
                total = _add_tile(
                    total, gl.convert_layout(kept, gl.SliceLayout(1, _SUMS)), buffers, tile, False
                )
            _release(buffers, tile, tile + 1 < end)
        split = work.split + first // step
        buffers.factors.store(finish_split(results, parts, work, queries, split, softmax, x.scale, tiling))
        signal(buffers.finished)
        if tiling.splits_keys and work.half >= 0:
            _release(buffers, end - 1, True)
        else:
            _store_half(total, buffers, sight, work, results, parts, split, end - 1, False, tiling)
    if tiling.splits_keys and work.merges:
        _merge_half(sight, work, results, parts, gl.cdiv(tiles, step), 0, tiling)


@gluon.jit
def _score_tile(
    x: Operands,
    buffers: Buffers,
    source: Source,
    sight: Sight,
    work: Work,
    queries: QueryTile,
    tile: tl.tensor,
    tiling: Tiling,
) -> tl.tensor:
    turn = tile & 1
    mbarrier.wait(buffers.loaded.index(turn), (tile >> 1) & 1)
    hopper.fence_async_shared()
    products = start_scores(
        x, (buffers.q, buffers.q_rope), (buffers.k.index(turn), buffers.k_rope.index(turn))
    )
    key = buffers.keys.index(turn).load(gl.SliceLayout(0, _SCORES))
    seen = sees(sight, queries, KeyTile(Place(0, 0, 0, key >= 0), key), 0)
    scores = hopper.warpgroup_mma_wait(0, (products,))
    if x.k.scales is not None:  # noqa: SIM102 (One condition is compiled in, and the other is not.)
        if gl.max(buffers.is_rounded.index(turn).load(gl.SliceLayout(0, _SCORES)), 0) != 0:
            await_sums(buffers, tile - 1)
            scores = _add_remainders(scores, x, buffers, source, sight, work, turn, tiling)
    return gl.where(seen, with_sign(scores, x), -float("inf"))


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
        channel, group = columns_in(_NARROW, 16), columns_in(_NARROW, 1)
        staged = buffers.weights.slice(0, 16, 1)
        staged.store(load_remainders(x.k, keys, channel + first, group + first // PIECE, staged.dtype))
        publish()
        queries = _queries(sight, work, _LEFT, tiling).place
        pointers, mask = cells_of(x.q, queries, columns_in(_LEFT, 16) + first)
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
    tiles, step = count_tiles(walk), work.size // GROUP_ROWS
    is_high = work.half != 0 if tiling.splits_keys else True
    for first in tl.range(0, tiles, step, disable_licm=True):
        end, total = gl.minimum(first + step, tiles), zeros(_HALF)
        for tile in range(first, end):
            mbarrier.wait(buffers.weighed, tile & 1)
            total = _add_tile(total, buffers.kept.load(gl.SliceLayout(1, _SUMS)), buffers, tile, is_high)
            _release(buffers, tile, tile + 1 < end)
        mbarrier.wait(buffers.finished, (first // step) & 1)
        split = work.split + first // step
        _store_half(total, buffers, sight, work, results, parts, split, end - 1, is_high, tiling)
    if tiling.splits_keys and work.merges:
        _merge_half(sight, work, results, parts, gl.cdiv(tiles, step), _HALF, tiling)


@gluon.jit
def _half_of(buffers: Buffers, tile: tl.tensor, is_high: tl.tensor) -> Shared:
    rows = buffers.k.index(tile & 1)
    values = rows.slice(0, _HALF, 1)
    if is_high:
        values = rows.slice(_HALF, _HALF, 1)
    return values


@gluon.jit
def _add_tile(
    total: tl.tensor, kept: tl.tensor, buffers: Buffers, tile: tl.tensor, is_high: tl.tensor
) -> tl.tensor:
    return hopper.warpgroup_mma(buffers.weights, _half_of(buffers, tile, is_high), total * kept[:, None])


@gluon.jit
def _release(buffers: Buffers, tile: tl.tensor, is_free: tl.tensor) -> None:
    """A split's last buffer is not free yet, because its results pass through it."""
    tl.debug_barrier()
    mbarrier.arrive(buffers.summed.index(tile & 1), pred=is_free)


@gluon.jit
def _store_half(
    total: tl.tensor,
    buffers: Buffers,
    sight: Sight,
    work: Work,
    results: Results,
    parts: Parts,
    split: tl.tensor,
    last_tile: tl.tensor,
    is_high: tl.tensor,
    tiling: Tiling,
) -> None:
    total *= buffers.factors.load(gl.SliceLayout(1, _SUMS))[:, None]
    if results.out.view.pointer.dtype.element_ty == gl.float32:
        registers: tl.constexpr = _SUMS
    else:  # Through shared memory, each thread gets 16 bytes of a row to store at once.
        registers: tl.constexpr = MOVED  # type: ignore[no-redef]
        staged = _half_of(buffers, last_tile, is_high)
        staged.store(total.to(staged.dtype))
        tl.debug_barrier()
        total = staged.load(MOVED)
    _release(buffers, last_tile, True)
    queries, channel = (
        _queries(sight, work, registers, tiling),
        columns_in(registers, _HALF) + (_HALF if is_high else 0),
    )
    store_result(results, parts, work, queries, split, work.splits == 1, channel, total, tiling)


@gluon.jit
def _merge_half(
    sight: Sight,
    work: Work,
    results: Results,
    parts: Parts,
    count: tl.tensor,
    first: tl.constexpr,
    tiling: Tiling,
) -> None:
    """Merges the splits that this group has just stored. A thread overwrites only what it has read itself."""
    tl.debug_barrier()
    queries = _queries(sight, work, MOVED, tiling)
    run = weigh_run(parts, place_of_part(work, queries, work.split), count)
    factor = finish_run(results, parts, work, queries, run)
    for offset in range(first, first + _HALF, _MERGED):
        channel = columns_in(MOVED, _MERGED) + offset
        total = sum_run(parts, run, channel) * factor[:, None]
        store_result(results, parts, work, queries, work.split, work.splits <= RUN, channel, total, tiling)
