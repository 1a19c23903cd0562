"""Carries states through prepared chunks, or their gradients back through them.

A state's columns evolve independently, so a program owns a few and holds them transposed, as [value, key].
Every left operand is then a result that is already in registers, and every right operand streams from memory.

A long sequence with few heads is cut into segments. A first pass finds each segment's exact affine map, by
scanning an identity beside a zero state. The maps are chained, and all segments then start at once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import (
    Batch,
    batch_of,
    count_sequences,
    count_tiles,
    find_tile,
    sequence_span,
)
from hybridattn.backends.triton.blocks import Blocks, blocks_of, load_block
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.operands import exact_product, operand, product, store_operand, transposed
from hybridattn.backends.triton.pools import Slots, find_slot
from hybridattn.backends.triton.views import View, at, only_if, unseal, view
from hybridattn.ops.kda.triton.chunks import Chunks, first_chunk
from hybridattn.ops.kda.triton.plan import Plan
from hybridattn.ops.kda.triton.steps import replay_slot
from hybridattn.ops.kda.triton.tokens import scratch_rows


class Trace(NamedTuple):
    """What a scan leaves for the gradients of single chunks, as operands."""

    states: Tensor  # [chunk number,HV,planes,V,K]: the state, or its gradient, as the scan enters the chunk
    errors: Tensor  # [B,T,HV,planes,V]: E, or in reverse the gradient of v


def scan(
    chunks: Chunks,
    like: Tensor,
    values: Tensor | None,
    out: Tensor | None,
    first_states: Tensor | None,
    last_states: Tensor | None,
    slots: Slots,
    cu_seqlens: Tensor | None,
    plan: Plan,
    *,
    shortest: int,
    may_split: bool,
    trace: Trace | None = None,
    reverse: bool = False,
) -> None:
    """Scans sequences of at least `shortest` tokens. `may_split` is false if none can be long enough.

    `like` has the batch's [B,T] axes. In reverse, `values` is the output's gradient and `out` gets v's.
    """
    sequences, batch = count_sequences(like, cu_seqlens), batch_of(like, cu_seqlens)
    pieces = count_tiles(like, cu_seqlens, plan.segment) if plan.segment else sequences
    maps = starts = None
    if plan.segment:
        tokens = like.shape[0] * like.shape[1] if may_split else 0
        segments = (tokens // plan.segment + tokens // plan.shortest_split, plan.heads)
        maps = like.new_empty(
            *segments, plan.summary_tiles * plan.value_tile, plan.key_tile, dtype=torch.float32
        )
        starts = like.new_empty(*segments, plan.padded_values, plan.key_tile, dtype=torch.float32)
    settings = (chunks.decays, view(values), batch, slots, shortest, plan, reverse)

    def inputs(with_output: bool) -> tuple[Any, ...]:
        rows = 2 * plan.chunk if plan.stacked and with_output and not reverse else plan.chunk
        heights = zip(chunks, (rows, plan.chunk, rows))
        return *(blocks_of(scratch, height, plan.bulk_loads) for scratch, height in heights), *settings

    options = {
        "num_warps": plan.scan_warps,
        "num_stages": plan.reverse_stages if reverse else plan.scan_stages,
    }
    if plan.segment and may_split:
        launch(
            _summarise, pieces * plan.heads * plan.summary_tiles, like.device, *inputs(False), maps, **options
        )
        programs = sequences * plan.heads * plan.padded_values // 16
        launch(
            _chain,
            programs,
            like.device,
            maps,
            starts,
            view(first_states),
            batch,
            slots,
            plan,
            num_warps=8,
            num_stages=1,
        )
    results = (view(out), view(first_states), view(last_states), *(trace or (None, None)))
    programs = pieces * plan.heads * plan.value_tiles
    launch(_scan, programs, like.device, *inputs(out is not None), starts, *results, **options)


@triton.jit
def _load_planes(
    blocks: Blocks,
    first: tl.tensor,
    stride: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    planes: tl.constexpr,
) -> tl.tuple:
    result: tl.tuple = ()
    for plane in tl.static_range(planes):
        result += (load_block(blocks, first + plane * stride, rows, width),)
    return result


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), 0, 2, 1))


@triton.jit
def _stacked_step(
    state: tl.tensor,
    values: tl.tensor,
    decay: tl.tensor,
    chunks: tl.tuple,
    number: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    """`_forward_step`, with reads and queries in one operand, and the inverse and the answers in another."""
    planes: tl.constexpr = plan.planes
    rows: tl.constexpr = 2 * plan.chunk
    first = number * (planes * plan.chunk)
    readers = _load_planes(chunks[0], 2 * first, rows, rows, plan.key_tile, planes)
    solvers = _load_planes(chunks[2], 2 * first, rows, rows, plan.chunk, planes)
    writes = _load_planes(chunks[1], first, plan.chunk, plan.chunk, plan.key_tile, planes)
    seeds = values.to(tl.float32)
    seeds = tl.reshape(tl.permute(tl.join(seeds, tl.zeros_like(seeds)), 0, 2, 1), (state.shape[0], rows))
    misses, out = _halves(product(operand(state, planes), transposed(readers), seeds))
    errors, answers = _halves(product(operand(misses, planes), transposed(solvers)))
    return product(operand(errors, planes), writes, state * decay[None, :]), errors, out + answers


@triton.jit
def _forward_step(
    state: tl.tensor,
    values: tl.tensor,
    decay: tl.tensor,
    chunks: tl.tuple,
    number: tl.tensor,
    with_queries: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:
    """The next state, E and the output."""
    planes: tl.constexpr = plan.planes
    rows: tl.constexpr = plan.chunk
    first, before = number * (planes * rows), operand(state, planes)
    reads = _load_planes(chunks[0], 2 * first, 2 * rows, rows, plan.key_tile, planes)
    misses = operand(product(before, transposed(reads), values.to(tl.float32)), planes)
    out = values
    if with_queries:
        queries = _load_planes(chunks[0], 2 * first + rows, 2 * rows, rows, plan.key_tile, planes)
        out = product(before, transposed(queries))
    errors = product(misses, transposed(_load_planes(chunks[2], 2 * first, 2 * rows, rows, rows, planes)))
    writes = _load_planes(chunks[1], first, rows, rows, plan.key_tile, planes)
    # The last product decides whether warps share out the state's columns or, for wide keys, its channels.
    if plan.key_tile <= 128:
        state = product(operand(errors, planes), writes, state * decay[None, :])
    if with_queries:
        answers = _load_planes(chunks[2], 2 * first + rows, 2 * rows, rows, rows, planes)
        out = product(misses, transposed(answers), out)
    if plan.key_tile > 128:
        state = product(operand(errors, planes), writes, state * decay[None, :])
    return state, errors, out


@triton.jit
def _reverse_step(
    grad_state: tl.tensor,
    grad_out: tl.tensor,
    decay: tl.tensor,
    chunks: tl.tuple,
    number: tl.tensor,
    with_queries: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:
    """The gradients of the state before the chunk, and of v."""
    planes: tl.constexpr = plan.planes
    rows: tl.constexpr = plan.chunk
    first = number * (planes * rows)
    writes = _load_planes(chunks[1], first, rows, rows, plan.key_tile, planes)
    inverse = _load_planes(chunks[2], 2 * first, 2 * rows, rows, rows, planes)
    reads = _load_planes(chunks[0], 2 * first, 2 * rows, rows, plan.key_tile, planes)
    grad_errors = product(operand(grad_state, planes), transposed(writes))
    grad_v = product(operand(grad_errors, planes), inverse)
    grad_state *= decay[None, :]
    if with_queries:
        seed = operand(grad_out, planes)
        answers = _load_planes(chunks[2], 2 * first + rows, 2 * rows, rows, rows, planes)
        queries = _load_planes(chunks[0], 2 * first + rows, 2 * rows, rows, plan.key_tile, planes)
        grad_v, grad_state = exact_product(seed, answers, grad_v), exact_product(seed, queries, grad_state)
    return product(operand(grad_v, planes), reads, grad_state), grad_v


@triton.jit
def _tokens_of(span: tl.tuple, chunk: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """A chunk's tokens, and which of them lie in the span."""
    index, offset = tl.arange(0, plan.chunk), chunk * plan.chunk
    count = tl.where(chunk < 0, 0, tl.minimum(span[2] - offset, plan.chunk)).to(tl.int32)
    return span[1] + offset + index, index < count


@triton.jit
def _load_ahead(
    decays: tl.tensor, values: View | None, span: tl.tuple, chunk: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """A chunk's decay and values. The compiler prefetches only the operands of products."""
    row, _start, length, head, column, first = span
    key, inside = tl.arange(0, plan.key_tile), (chunk >= 0) & (chunk * plan.chunk < length)
    decay = tl.load(
        decays + ((first + chunk) * plan.heads + head) * plan.key_tile + key, only_if(inside, key >= 0), 0.0
    )
    tile = decay
    if values is not None:
        token, present = _tokens_of(span, chunk, plan)
        in_tile = present[None, :] & (column < plan.value_dim)[:, None]
        tile = tl.load(at(values, (row, token[None, :], head, column[:, None])), in_tile, 0.0)
    return decay, tile


@triton.jit
def _advance(
    state: tl.tensor,
    place: tl.tuple,
    chunks: tl.tuple,
    decays: tl.tensor,
    values: View | None,
    batch: Batch,
    slots: Slots,
    shortest: tl.int64,
    plan: tl.constexpr,
    reverse: tl.constexpr,
    out: View | None = None,
    pool: View | None = None,
    traced_states: tl.tensor | None = None,
    traced_errors: tl.tensor | None = None,
) -> tl.tensor:
    """Takes `state` through tokens `begin` to `end` of a sequence, storing whatever has a destination."""
    sequence, begin, end, head, column = place
    row, start, _length = sequence_span(batch, sequence)
    _slot, live, _resumes = find_slot(slots, sequence)
    first = first_chunk(batch, sequence, shortest, plan) + begin // plan.chunk
    count = ((end - begin + plan.chunk - 1) // plan.chunk).to(tl.int32)
    key = tl.arange(0, plan.key_tile)
    direction: tl.constexpr = -1 if reverse else 1
    chunk = tl.cast(count - 1 if reverse else 0, tl.int64)
    span = (row, start + begin, (end - begin), head, column, first)
    ahead = _load_ahead(decays, values, span, chunk, plan)
    # Hoisted out of the loop, the addresses of saved states would take the registers of the state itself.
    for step in tl.range(count, disable_licm=slots.saved is not None):
        chunk = tl.cast(count - 1 - step if reverse else step, tl.int64)
        decay, tile = ahead
        ahead = _load_ahead(decays, values, span, chunk + direction, plan)
        token, present = _tokens_of(span, chunk, plan)
        number = (first + chunk) * plan.heads + head
        if traced_states is not None:
            size: tl.constexpr = plan.padded_values * plan.key_tile
            cells = column[:, None] * plan.key_tile + key[None, :]
            store_operand(traced_states + number * plan.planes * size + cells, size, state)
        if pool is not None and slots.saved is not None:
            slot = replay_slot(slots, row, token, only_if(live, present))
            if slot >= 0:
                pointers, in_state = _state_tile(pool, slot, head, column, plan)
                tl.store(pointers, state, in_state)

        if reverse:
            state, errors = _reverse_step(state, tile, decay, chunks, number, values is not None, plan)
            result = errors
        elif plan.stacked and out is not None:
            state, errors, result = _stacked_step(state, tile, decay, chunks, number, plan)
        else:
            state, errors, result = _forward_step(state, tile, decay, chunks, number, out is not None, plan)
        if out is not None:
            in_tile = present[None, :] & (column < plan.value_dim)[:, None]
            tl.store(
                at(out, (row, token[None, :], head, column[:, None])), tl.where(live, result, 0.0), in_tile
            )
        if traced_errors is not None:
            rows = scratch_rows(batch, row, token, head, plan)
            targets = traced_errors + rows[None, :] * plan.padded_values + column[:, None]
            store_operand(targets, plan.padded_values, errors, present[None, :])
    return state


@triton.jit
def _state_tile(
    states: View, slot: tl.tensor, head: tl.tensor, column: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """Pointers to some columns of a state, as [value, key], and their mask."""
    key = tl.arange(0, plan.key_tile)[None, :]
    mask = (key < plan.key_dim) & (column[:, None] < plan.value_dim)
    return at(states, (slot, head, key, column[:, None])), mask


@triton.jit
def _first_state(
    states: View | None,
    slots: Slots,
    sequence: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    state = tl.full([column.shape[0], plan.key_tile], 0, tl.float32)
    if states is not None:
        slot, _live, resumes = find_slot(slots, sequence)
        pointers, mask = _state_tile(states, slot, head, column, plan)
        state = tl.load(pointers, only_if(resumes, mask), 0.0)
    return state


@triton.jit
def _first_segment(batch: Batch, row: tl.tensor, start: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Where a split sequence's maps and start states begin. Sequences that are not split take no room."""
    position = row * unseal(batch.tokens) + start
    return position // plan.segment + position // plan.shortest_split


@triton.jit
def _find_segment(batch: Batch, number: tl.tensor, plan: tl.constexpr, reverse: tl.constexpr) -> tl.tuple:
    """A segment's sequence and tokens, its index in the order of the scan, and whether it is scanned last."""
    sequence, begin = find_tile(batch, number, plan.segment)
    row, start, length = sequence_span(batch, sequence)
    last = (length - 1) // plan.segment
    order = last - begin // plan.segment if reverse else begin // plan.segment
    end = tl.minimum(begin + plan.segment, length)
    return sequence, begin, end, length, _first_segment(batch, row, start, plan) + order, order == last


@kernel
def _summarise(
    readers: Blocks,
    writes: Blocks,
    solvers: Blocks,
    decays: tl.tensor,
    values: View | None,
    batch: Batch,
    slots: Slots,
    shortest: tl.int64,
    plan: tl.constexpr,
    reverse: tl.constexpr,
    maps: tl.tensor,
) -> None:
    """Stores each segment's map, transposed: first what it writes, then its transition."""
    program = program_index()
    head = program // plan.summary_tiles % plan.heads
    number = program // (plan.summary_tiles * plan.heads)
    sequence, begin, end, length, segment, is_last = _find_segment(batch, number, plan, reverse)
    if (length < plan.shortest_split) | (begin >= length) | is_last:
        return
    column = (program % plan.summary_tiles).to(tl.int32) * plan.value_tile + tl.arange(0, plan.value_tile)
    key = tl.arange(0, plan.key_tile)[None, :]
    state = tl.where(column[:, None] - plan.padded_values == key, 1.0, 0.0)
    place = (sequence, begin, end, head, column)
    state = _advance(
        state, place, (readers, writes, solvers), decays, values, batch, slots, shortest, plan, reverse
    )
    rows = (segment * plan.heads + head) * (plan.summary_tiles * plan.value_tile) + column[:, None]
    tl.store(maps + rows * plan.key_tile + key, state)


@kernel
def _chain(
    maps: tl.tensor,
    starts: tl.tensor,
    first_states: View | None,
    batch: Batch,
    slots: Slots,
    plan: tl.constexpr,
) -> None:
    """Applies a sequence's maps in turn, to 16 columns, and stores the state before each segment."""
    tiles: tl.constexpr = plan.padded_values // 16
    map_size: tl.constexpr = plan.summary_tiles * plan.value_tile * plan.key_tile
    state_size: tl.constexpr = plan.padded_values * plan.key_tile
    program = program_index()
    sequence, head = program // (tiles * plan.heads), program // tiles % plan.heads
    row, start, length = sequence_span(batch, sequence)
    if length < plan.shortest_split:
        return
    column = (program % tiles).to(tl.int32) * 16 + tl.arange(0, 16)
    key, rows = tl.arange(0, plan.key_tile)[None, :], column[:, None] * plan.key_tile
    first = _first_segment(batch, row, start, plan) * plan.heads + head
    maps += first * map_size
    starts += first * state_size
    tl.store(starts + rows + key, _first_state(first_states, slots, sequence, head, column, plan))
    for _segment in range((length - 1) // plan.segment):
        # A whole transition may not fit in shared memory, so the state is read back in slabs.
        tl.debug_barrier()
        state = tl.load(maps + rows + key)
        for slab in range(0, plan.key_tile, plan.chain_slab):
            inner = slab + tl.arange(0, plan.chain_slab)
            transition = tl.load(maps + state_size + inner[:, None] * plan.key_tile + key)
            before = operand(tl.load(starts + rows + inner[None, :]), plan.planes)
            state += product(before, operand(transition, plan.planes))
        maps += plan.heads * map_size
        starts += plan.heads * state_size
        tl.store(starts + rows + key, state)


@kernel
def _scan(
    readers: Blocks,
    writes: Blocks,
    solvers: Blocks,
    decays: tl.tensor,
    values: View | None,
    batch: Batch,
    slots: Slots,
    shortest: tl.int64,
    plan: tl.constexpr,
    reverse: tl.constexpr,
    starts: tl.tensor | None,
    out: View | None,
    first_states: View | None,
    last_states: View | None,
    traced_states: tl.tensor | None,
    traced_errors: tl.tensor | None,
) -> None:
    program = program_index()
    head = program // plan.value_tiles % plan.heads
    number = program // (plan.value_tiles * plan.heads)
    column = (program % plan.value_tiles).to(tl.int32) * plan.value_tile + tl.arange(0, plan.value_tile)
    if plan.segment == 0:
        sequence, begin = number, number * 0
        _row, _start, length = sequence_span(batch, sequence)
        end, is_last, idle = length, begin == 0, length < shortest
    else:
        sequence, begin, end, length, segment, is_last = _find_segment(batch, number, plan, reverse)
        whole = length < plan.shortest_split
        end, is_last = tl.where(whole, length, end), is_last | whole
        idle = (length < shortest) | tl.where(whole, begin > 0, begin >= length)
    if idle:
        return

    if plan.segment == 0:  # noqa: SIM114 (Triton drops the other branches only for a constant condition.)
        state = _first_state(first_states, slots, sequence, head, column, plan)
    elif whole:
        state = _first_state(first_states, slots, sequence, head, column, plan)
    else:
        # Even the first segment starts from a copy: the last one may already have written the pool.
        rows = (segment * plan.heads + head) * plan.padded_values + column[:, None]
        state = tl.load(starts + rows * plan.key_tile + tl.arange(0, plan.key_tile)[None, :])
    place = (sequence, begin, end, head, column)
    state = _advance(
        state, place, (readers, writes, solvers), decays, values, batch, slots, shortest, plan, reverse,
        out, last_states, traced_states, traced_errors,
    )  # fmt: skip
    if last_states is not None:
        slot, live, _resumes = find_slot(slots, sequence)
        pointers, mask = _state_tile(last_states, slot, head, column, plan)
        tl.debug_barrier()  # Every warp has read the slot before any writes it.
        tl.store(pointers, state, only_if(live & is_last, mask))
