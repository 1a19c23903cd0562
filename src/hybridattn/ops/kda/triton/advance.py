"""One chunk of a scan, forward and in reverse. The formulas and their names are in `chunks`.

A state's columns evolve independently, so a program owns a few and holds them transposed, as [value, key].
Every left operand is then a result that is already in registers, and every right operand streams from memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.blocks import Blocks, load_block
from hybridattn.backends.triton.operands import exact_product, operand, product, transposed


class Prepared(NamedTuple):
    """`Chunks` as a kernel takes them."""

    readers: Any
    writes: Any
    solvers: Any
    decays: Any


@triton.jit
def _load_planes(
    blocks: Blocks,
    first: tl.tensor,
    stride: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tuple:
    planes: tl.constexpr = tiling.planes
    result: tl.tuple = ()
    for plane in tl.static_range(planes):
        result += (load_block(blocks, first + plane * stride, rows, width),)
    return result


@triton.jit
def _load_writes(chunks: Prepared, number: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    return _load_planes(
        chunks.writes,
        number * (tiling.planes * tiling.chunk),
        tiling.chunk,
        tiling.chunk,
        tiling.key_tile,
        tiling,
    )


@triton.jit
def _load_half(
    blocks: Blocks, number: tl.tensor, half: tl.constexpr, width: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """The upper (0) or lower (1) matrix of a chunk's readers or solvers."""
    first = number * (2 * tiling.planes * tiling.chunk) + half * tiling.chunk
    return _load_planes(blocks, first, 2 * tiling.chunk, tiling.chunk, width, tiling)


@triton.jit
def _load_upper(
    blocks: Blocks, number: tl.tensor, width: tl.constexpr, stacked: tl.constexpr, tiling: tl.constexpr
) -> tl.tuple:
    """The upper matrix, and if `stacked` the lower one below it."""
    rows: tl.constexpr = 2 * tiling.chunk
    first = number * (tiling.planes * rows)
    return _load_planes(blocks, first, rows, rows if stacked else tiling.chunk, width, tiling)


@triton.jit
def _times_upper(left: tl.tuple, upper: tl.tuple, total: tl.tensor | None, stacked: tl.constexpr) -> tl.tuple:
    """`total + left @ upper^T`. If `stacked`, the same product gives `left @ lower^T` as a second result."""
    columns: tl.constexpr = left[0].shape[0]
    rows: tl.constexpr = upper[0].shape[0]
    if stacked and total is not None:
        total = tl.reshape(tl.permute(tl.join(total, tl.zeros_like(total)), 0, 2, 1), (columns, rows))
    first = product(left, transposed(upper), total)
    second = first
    if stacked:
        first, second = tl.split(tl.permute(tl.reshape(first, (columns, 2, rows // 2)), 0, 2, 1))
    return first, second


@triton.jit
def _times_lower(
    left: tl.tuple,
    blocks: Blocks,
    number: tl.tensor,
    total: tl.tensor | None,
    known: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """`total + left @ lower^T`. A stacked tiling has `known` the product since `_times_upper`."""
    if not tiling.stacked:
        result = product(left, transposed(_load_half(blocks, number, 1, left[0].shape[1], tiling)), total)
    elif total is None:
        result = known
    else:
        result = total + known
    return result


@triton.jit
def forward_step(
    state: tl.tensor,
    values: tl.tensor,
    decay: tl.tensor,
    chunks: Prepared,
    number: tl.tensor,
    with_queries: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tuple:
    """The next state, the updates Z and the output."""
    planes: tl.constexpr = tiling.planes
    stacked: tl.constexpr = tiling.stacked and with_queries
    readers = _load_upper(chunks.readers, number, tiling.key_tile, stacked, tiling)
    if stacked:  # Copies that start together share one barrier. Elsewhere, early loads would take registers.
        solvers, writes = (
            _load_upper(chunks.solvers, number, tiling.chunk, True, tiling),
            _load_writes(chunks, number, tiling),
        )
    before, out = operand(state, planes), values
    misses, known = _times_upper(before, readers, values.to(tl.float32), stacked)
    misses = operand(misses, planes)
    if with_queries:
        out = _times_lower(before, chunks.readers, number, None, known, tiling)
    if not stacked:
        solvers = _load_upper(chunks.solvers, number, tiling.chunk, False, tiling)
    updates, known = _times_upper(misses, solvers, None, stacked)
    if not stacked:
        writes = _load_writes(chunks, number, tiling)
    # The last product decides whether warps divide the state's columns or, for wide keys, its channels.
    if tiling.key_tile <= 128:
        state = product(operand(updates, planes), writes, state * decay[None, :])
    if with_queries:
        out = _times_lower(misses, chunks.solvers, number, out, known, tiling)
    if tiling.key_tile > 128:
        state = product(operand(updates, planes), writes, state * decay[None, :])
    return state, updates, out


@triton.jit
def reverse_step(
    grad_state: tl.tensor,
    grad_out: tl.tensor,
    decay: tl.tensor,
    chunks: Prepared,
    number: tl.tensor,
    with_queries: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tuple:
    """The gradients of the state before the chunk, and of v."""
    planes: tl.constexpr = tiling.planes
    writes = _load_writes(chunks, number, tiling)
    inverse = _load_half(chunks.solvers, number, 0, tiling.chunk, tiling)
    reads = _load_half(chunks.readers, number, 0, tiling.key_tile, tiling)
    grad_updates = product(operand(grad_state, planes), transposed(writes))
    grad_v = product(operand(grad_updates, planes), inverse)
    grad_state *= decay[None, :]
    if with_queries:
        seed = operand(grad_out, planes)
        answers = _load_half(chunks.solvers, number, 1, tiling.chunk, tiling)
        queries = _load_half(chunks.readers, number, 1, tiling.key_tile, tiling)
        grad_v, grad_state = exact_product(seed, answers, grad_v), exact_product(seed, queries, grad_state)
    return product(operand(grad_v, planes), reads, grad_state), grad_v
