"""Carries some columns of a state through a stretch of prepared chunks, or their gradient back through it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import (
    Batch,
    sequence_span,
)
from hybridattn.backends.triton.operands import store_operand
from hybridattn.backends.triton.pools import Slots, find_slot
from hybridattn.backends.triton.views import View, at, only_if
from hybridattn.ops.kda.triton.advance import forward_step, load_factors, reverse_step
from hybridattn.ops.kda.triton.chunks import Chunks, first_chunk
from hybridattn.ops.kda.triton.states import States, state_cells
from hybridattn.ops.kda.triton.steps import replay_slot
from hybridattn.ops.kda.triton.tokens import scratch_rows


class Stretch(NamedTuple):
    """A program's work: some columns of one head's state, over a sequence's tokens from `begin` to `end`."""

    sequence: Any
    begin: Any
    end: Any
    head: Any
    column: Any


class _Span(NamedTuple):
    """Where a stretch lies in the batch, and the number of its first chunk."""

    row: Any
    start: Any
    length: Any
    first_chunk: Any


@triton.jit
def _tokens_of(span: _Span, chunk: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """A chunk's tokens, and which of them lie in the span."""
    index, offset = tl.arange(0, tiling.chunk), chunk * tiling.chunk
    count = tl.where(chunk < 0, 0, tl.minimum(span.length - offset, tiling.chunk)).to(tl.int32)
    return span.start + offset + index, index < count


@triton.jit
def _load_ahead(
    chunks: Chunks,
    values: View | None,
    stretch: Stretch,
    span: _Span,
    chunk: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """A chunk's factors and values. The compiler prefetches only the operands of products."""
    head, column, row = stretch.head, stretch.column, span.row
    inside = (chunk >= 0) & (chunk * tiling.chunk < span.length)
    factors = load_factors(chunks, (span.first_chunk + chunk, head), inside, tiling)
    tile = factors[0]
    if values is not None:
        token, present = _tokens_of(span, chunk, tiling)
        in_tile = present[None, :] & (column < tiling.value_dim)[:, None]
        tile = tl.load(at(values, (row, token[None, :], head, column[:, None])), in_tile, 0.0)
    return factors, tile


@triton.jit
def carry(
    state: tl.tensor,
    stretch: Stretch,
    chunks: Chunks,
    values: View | None,
    batch: Batch,
    slots: Slots,
    shortest: tl.int64,
    tiling: tl.constexpr,
    reverse: tl.constexpr,
    out: View | None = None,
    pool: States | None = None,
    trail_states: tl.tensor | None = None,
    trail_updates: tl.tensor | None = None,
) -> tl.tensor:
    """Returns `state` after the stretch. On the way it fills whichever of the last four it is given."""
    sequence, begin, end, head, column = stretch
    row, start, _length = sequence_span(batch, sequence)
    _slot, live, _resumes = find_slot(slots, sequence)
    first = first_chunk(batch, sequence, shortest, tiling) + begin // tiling.chunk
    count = ((end - begin + tiling.chunk - 1) // tiling.chunk).to(tl.int32)
    key = tl.arange(0, tiling.key_tile)
    direction: tl.constexpr = -1 if reverse else 1
    chunk = tl.cast(count - 1 if reverse else 0, tl.int64)
    span = _Span(row, start + begin, end - begin, first)
    ahead = _load_ahead(chunks, values, stretch, span, chunk, tiling)
    # Hoisted out of the loop, the addresses of saved states would take the registers of the state itself.
    for step in tl.range(count, disable_licm=slots.saved is not None):
        chunk = tl.cast(count - 1 - step if reverse else step, tl.int64)
        factors, tile = ahead
        ahead = _load_ahead(chunks, values, stretch, span, chunk + direction, tiling)
        token, present = _tokens_of(span, chunk, tiling)
        place, number = (first + chunk, head), (first + chunk) * tiling.heads + head
        if trail_states is not None:
            size: tl.constexpr = tiling.padded_values * tiling.key_tile
            cells = column[:, None] * tiling.key_tile + key[None, :]
            store_operand(trail_states + number * tiling.planes * size + cells, size, state)
        if pool is not None and slots.saved is not None:
            slot = replay_slot(slots, row, token, only_if(live, present))
            if slot >= 0:
                pointers, in_state = state_tile(pool, slot, head, column, tiling)
                tl.store(pointers, state, in_state)

        if reverse:
            state, updates = reverse_step(state, tile, factors, chunks, place, values is not None, tiling)
            result = updates
        else:
            state, updates, result = forward_step(
                state, tile, factors, chunks, place, out is not None, tiling
            )
        if out is not None:
            in_tile = present[None, :] & (column < tiling.value_dim)[:, None]
            tl.store(
                at(out, (row, token[None, :], head, column[:, None])), tl.where(live, result, 0.0), in_tile
            )
        if trail_updates is not None:
            rows = scratch_rows(batch, row, token, head, tiling)
            targets = trail_updates + rows[None, :] * tiling.padded_values + column[:, None]
            store_operand(targets, tiling.padded_values, updates, present[None, :])
    return state


@triton.jit
def state_tile(
    states: States, slot: tl.tensor, head: tl.tensor, column: tl.tensor, tiling: tl.constexpr
) -> tl.tuple:
    """Pointers to some columns of a state, as [value, key], and their mask."""
    key = tl.arange(0, tiling.key_tile)[None, :]
    mask = (key < tiling.key_dim) & (column[:, None] < tiling.value_dim)
    return state_cells(states, slot, head, key, column[:, None]), mask


@triton.jit
def first_state(
    states: States | None,
    slots: Slots,
    sequence: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    state = tl.full([column.shape[0], tiling.key_tile], 0, tl.float32)
    if states is not None:
        slot, _live, resumes = find_slot(slots, sequence)
        pointers, mask = state_tile(states, slot, head, column, tiling)
        state = tl.load(pointers, only_if(resumes, mask), 0.0)
    return state
