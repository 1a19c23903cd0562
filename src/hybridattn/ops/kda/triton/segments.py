"""Lets the segments of one long sequence be scanned side by side, where few heads would leave a GPU idle.

A first pass finds each segment's exact affine map, by scanning an identity beside a zero state. Chaining the
maps then gives the state before every segment.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import (
    Batch,
    find_tile,
    sequence_span,
)
from hybridattn.backends.triton.blocks import Blocks
from hybridattn.backends.triton.launch import kernel, program_index
from hybridattn.backends.triton.operands import operand, product
from hybridattn.backends.triton.pools import Slots
from hybridattn.backends.triton.views import View, unseal
from hybridattn.ops.kda.triton.carry import Stretch, carry, first_state
from hybridattn.ops.kda.triton.chunks import Chunks
from hybridattn.ops.kda.triton.states import States


@triton.jit
def _first_segment(batch: Batch, row: tl.tensor, start: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Where a split sequence's maps and start states begin. Sequences that are not split take no room."""
    position = row * unseal(batch.tokens) + start
    return position // tiling.segment + position // tiling.shortest_split


@triton.jit
def find_segment(batch: Batch, number: tl.tensor, tiling: tl.constexpr, reverse: tl.constexpr) -> tl.tuple:
    """A segment's sequence and tokens, its index in the order of the scan, and whether it is scanned last."""
    sequence, begin = find_tile(batch, number, tiling.segment)
    row, start, length = sequence_span(batch, sequence)
    last = (length - 1) // tiling.segment
    order = last - begin // tiling.segment if reverse else begin // tiling.segment
    end = tl.minimum(begin + tiling.segment, length)
    return sequence, begin, end, length, _first_segment(batch, row, start, tiling) + order, order == last


@kernel
def summarise(
    readers: Blocks,
    writes: Blocks,
    solvers: Blocks,
    factors: tl.tensor,
    values: View | None,
    batch: Batch,
    slots: Slots,
    shortest: tl.int64,
    tiling: tl.constexpr,
    reverse: tl.constexpr,
    maps: tl.tensor,
) -> None:
    """Stores each segment's map, transposed: first what it writes, then its transition."""
    program = program_index()
    head = program // tiling.summary_tiles % tiling.heads
    number = program // (tiling.summary_tiles * tiling.heads)
    sequence, begin, end, length, segment, is_last = find_segment(batch, number, tiling, reverse)
    if (length < tiling.shortest_split) | (begin >= length) | is_last:
        return
    column = (program % tiling.summary_tiles).to(tl.int32) * tiling.value_tile + tl.arange(
        0, tiling.value_tile
    )
    key = tl.arange(0, tiling.key_tile)[None, :]
    state = tl.where(column[:, None] - tiling.padded_values == key, 1.0, 0.0)
    stretch = Stretch(sequence, begin, end, head, column)
    state = carry(
        state,
        stretch,
        Chunks(readers, writes, solvers, factors),
        values,
        batch,
        slots,
        shortest,
        tiling,
        reverse,
    )
    rows = (segment * tiling.heads + head) * (tiling.summary_tiles * tiling.value_tile) + column[:, None]
    tl.store(maps + rows * tiling.key_tile + key, state)


@kernel
def chain(
    maps: tl.tensor,
    starts: tl.tensor,
    first_states: States | None,
    batch: Batch,
    slots: Slots,
    tiling: tl.constexpr,
) -> None:
    """Applies a sequence's maps in turn, to 16 columns, and stores the state before each segment."""
    tiles: tl.constexpr = tiling.padded_values // 16
    map_size: tl.constexpr = tiling.summary_tiles * tiling.value_tile * tiling.key_tile
    state_size: tl.constexpr = tiling.padded_values * tiling.key_tile
    program = program_index()
    sequence, head = program // (tiles * tiling.heads), program // tiles % tiling.heads
    row, start, length = sequence_span(batch, sequence)
    if length < tiling.shortest_split:
        return
    column = (program % tiles).to(tl.int32) * 16 + tl.arange(0, 16)
    key, rows = tl.arange(0, tiling.key_tile)[None, :], column[:, None] * tiling.key_tile
    first = _first_segment(batch, row, start, tiling) * tiling.heads + head
    maps += first * map_size
    starts += first * state_size
    tl.store(starts + rows + key, first_state(first_states, slots, sequence, head, column, tiling))
    for _segment in range((length - 1) // tiling.segment):
        # A whole transition may not fit in shared memory, so the state is read back in slabs.
        tl.debug_barrier()
        state = tl.load(maps + rows + key)
        for slab in range(0, tiling.key_tile, tiling.chain_slab):
            inner = slab + tl.arange(0, tiling.chain_slab)
            transition = tl.load(maps + state_size + inner[:, None] * tiling.key_tile + key)
            before = operand(tl.load(starts + rows + inner[None, :]), tiling.planes)
            state += product(before, operand(transition, tiling.planes))
        maps += tiling.heads * map_size
        starts += tiling.heads * state_size
        tl.store(starts + rows + key, state)
