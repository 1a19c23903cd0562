"""What Gluon kernels for Hopper share: layouts, copies of rows into shared memory, and products.

A *group* is four warps, which multiply 64 rows at a time while they go on with other work.
"""

from typing import Any, TypeAlias

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from hybridattn.ops.attention.triton.scores import Operands
from hybridattn.ops.rows.triton.tiles import Place, Rows, cells_of

Shared: TypeAlias = gl.shared_memory_descriptor

GROUP_ROWS = tl.constexpr(64)
SWIZZLED = tl.constexpr(gl.NVMMASharedLayout(128, 16))
MOVED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes of a row for each thread

# Triton 3.6 has only the second name.
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def product_layout(width: int, groups: int = 1) -> Any:
    """Of a product with 64 rows, whose columns the groups share out."""
    return gl.NVMMADistributedLayout([3, 0], [4, groups], [16, width // groups, 16])


@gluon.constexpr_function
def stored_layout(width: int, groups: int = 1) -> Any:
    """`product_layout` after neighbouring threads have swapped numbers, so that each has four of a row."""
    further = [[0, 1 << bit] for bit in range(4, (width // groups).bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    warps = [[16, 0], [32, 0], [0, width // 2]][: groups + 1]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0], *further], lanes, warps, [], [64, width])


@gluon.jit
def rows_in(layout: tl.constexpr) -> tl.tensor:
    return gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, layout))


@gluon.jit
def columns_in(layout: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    return gl.arange(0, count, gl.SliceLayout(0, layout))


@gluon.jit
def zeros(width: tl.constexpr, groups: tl.constexpr = 1) -> tl.tensor:
    return gl.zeros([GROUP_ROWS, width], gl.float32, product_layout(width, groups))


@gluon.jit
def start_row_products(left: Shared, right: Shared, groups: tl.constexpr = 1) -> Any:
    """Starts `left @ right.T`."""
    unused = zeros(right.shape[0], groups)
    return hopper.warpgroup_mma(left, right.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def start_scores(x: Operands, left: tl.tuple, right: tl.tuple, groups: tl.constexpr = 1) -> Any:
    """`start_row_products` over main and rope halves."""
    scores = start_row_products(left[0], right[0], groups)
    if x.has_rope:
        scores = hopper.warpgroup_mma(left[1], right[1].permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def allocate(rows: Rows, count: tl.constexpr, length: tl.constexpr) -> Shared:
    """`count` buffers, each for `length` of these rows."""
    return gl.allocate_shared_memory(rows.view.pointer.dtype.element_ty, [count, length, rows.tile], SWIZZLED)


@gluon.jit
def allocate_halves(x: Operands, count: tl.constexpr, length: tl.constexpr) -> tl.tuple:
    """Buffers for main and rope halves. The second repeats the first where there is no rope half."""
    main = allocate(x.q, count, length)
    if x.has_rope:
        return main, allocate(x.q_rope, count, length)
    else:  # Triton would compile what follows a return.
        return main, main


@gluon.jit
def halves_at(buffers: tl.tuple, index: tl.tensor) -> tl.tuple:
    return buffers[0].index(index), buffers[1].index(index)


@gluon.jit
def copy_rows(target: Shared, rows: Rows, place: Place, layout: tl.constexpr = MOVED) -> None:
    """Starts to copy. Rows that are not live become zeros."""
    if rows.copyable and (not rows.in_bytes or target.dtype == gl.bfloat16):
        pointers, mask = cells_of(rows, place, columns_in(layout, rows.tile))
        start_copy(target, pointers, mask)
    else:
        for first in gl.static_range(0, rows.tile, 64):
            pointers, mask = cells_of(rows, place, columns_in(layout, 64) + first)
            target.slice(first, 64, 1).store(gl.load(pointers, mask, 0.0).to(target.dtype))
        hopper.fence_async_shared()


@gluon.jit
def copy_halves(
    x: Operands, target: tl.tuple, main: Rows, rope: Rows, place: Place, layout: tl.constexpr = MOVED
) -> None:
    copy_rows(target[0], main, place, layout)
    if x.has_rope:
        copy_rows(target[1], rope, place, layout)


@gluon.jit
def finish_copies() -> None:
    """Waits until the tensor cores may read what these warps have copied."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    publish()


@gluon.jit
def publish() -> None:
    """Lets the tensor cores read what these warps have stored in shared memory."""
    hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def store_rows(rows: Rows, place: Place, tile: tl.tensor, groups: tl.constexpr = 1) -> None:
    """`place` is in the `stored_layout` of the rows' tile."""
    layout: tl.constexpr = stored_layout(rows.tile, groups)
    pointers, mask = cells_of(rows, place, gl.arange(0, rows.tile, gl.SliceLayout(0, layout)))
    gl.store(pointers, gl.convert_layout(tile.to(rows.view.pointer.dtype.element_ty), layout), mask)
