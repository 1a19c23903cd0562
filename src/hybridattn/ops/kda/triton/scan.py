"""The scan: carries each sequence's state through its prepared chunks, or its gradient back through them."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import (
    Batch,
    count_sequences,
    count_tiles,
    sequence_span,
)
from hybridattn.backends.triton.blocks import Blocks, blocks_of
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.pools import Slots, find_slot
from hybridattn.backends.triton.views import View, only_if, view
from hybridattn.ops.kda.triton.carry import Stretch, carry, first_state, state_tile
from hybridattn.ops.kda.triton.chunks import Chunks
from hybridattn.ops.kda.triton.segments import chain, find_segment, summarise
from hybridattn.ops.kda.triton.states import States, states_of
from hybridattn.ops.kda.triton.tokens import Pass, Tokens


class Trail(NamedTuple):
    """What a scan leaves for the gradients of single chunks, as operands."""

    states: Tensor  # [chunk number,HV,planes,V,K]: the state, or its gradient, as the scan enters the chunk
    updates: Tensor  # [B,T,HV,planes,V]: Z, or in reverse the gradient of v


def scan(
    chunks: Chunks,
    tokens: Tokens,
    run: Pass,
    *,
    shortest: int,
    may_split: bool,
    trail: Trail | None = None,
    reverse: bool = False,
) -> None:
    """Scans sequences of at least `shortest` tokens. `may_split` is false if none can be long enough."""
    tiling, k = tokens.tiling, tokens.k
    sequences = count_sequences(k, tokens.cu_seqlens)
    stretches = count_tiles(k, tokens.cu_seqlens, tiling.segment) if tiling.segment else sequences
    common = {"batch": tokens.batch, "slots": run.slots, "tiling": tiling}

    def launch_carry(function: Any, tiles: int, *, with_output: bool, **own: Any) -> None:
        rows = 2 * tiling.chunk if tiling.stacked and with_output and not reverse else tiling.chunk
        launch(
            function,
            stretches * tiling.heads * tiles,
            k.device,
            readers=blocks_of(chunks.readers, rows, tiling.bulk_loads),
            writes=blocks_of(chunks.writes, tiling.chunk, tiling.bulk_loads),
            solvers=blocks_of(chunks.solvers, rows, tiling.bulk_loads),
            factors=chunks.factors,
            values=view(run.values),
            shortest=shortest,
            reverse=reverse,
            **common,
            **own,
            num_warps=tiling.scan_warps,
            num_stages=tiling.reverse_stages if reverse else tiling.scan_stages,
            enable_fp_fusion=False,  # What is fused would differ between packed and plain batches.
        )

    starts = None
    if tiling.segment:
        count = k.shape[0] * k.shape[1] if may_split else 0
        segments = (count // tiling.segment + count // tiling.shortest_split, tiling.heads)
        starts = k.new_empty(*segments, tiling.padded_values, tiling.key_tile, dtype=torch.float32)
        if may_split:
            maps = starts.new_empty(*segments, tiling.summary_tiles * tiling.value_tile, tiling.key_tile)
            launch_carry(summarise, tiling.summary_tiles, with_output=False, maps=maps)
            launch(
                chain,
                sequences * tiling.heads * tiling.padded_values // 16,
                k.device,
                maps=maps,
                starts=starts,
                first_states=states_of(run.first_states),
                **common,
                num_warps=8,
                num_stages=1,
                enable_fp_fusion=False,
            )
    launch_carry(
        _scan,
        tiling.value_tiles,
        with_output=run.out is not None,
        starts=starts,
        out=view(run.out),
        first_states=states_of(run.first_states),
        last_states=states_of(run.last_states),
        trail_states=None if trail is None else trail.states,
        trail_updates=None if trail is None else trail.updates,
    )


@kernel
def _scan(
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
    starts: tl.tensor | None,
    out: View | None,
    first_states: States | None,
    last_states: States | None,
    trail_states: tl.tensor | None,
    trail_updates: tl.tensor | None,
) -> None:
    program = program_index()
    head = program // tiling.value_tiles % tiling.heads
    number = program // (tiling.value_tiles * tiling.heads)
    column = (program % tiling.value_tiles).to(tl.int32) * tiling.value_tile + tl.arange(0, tiling.value_tile)
    if tiling.segment == 0:
        sequence, begin = number, number * 0
        _row, _start, length = sequence_span(batch, sequence)
        end, is_last, idle = length, begin == 0, length < shortest
    else:
        sequence, begin, end, length, segment, is_last = find_segment(batch, number, tiling, reverse)
        whole = length < tiling.shortest_split
        end, is_last = tl.where(whole, length, end), is_last | whole
        idle = (length < shortest) | tl.where(whole, begin > 0, begin >= length)
    if idle:
        return

    if tiling.segment == 0:  # noqa: SIM114 (Triton drops the other branches only for a constant condition.)
        state = first_state(first_states, slots, sequence, head, column, tiling)
    elif whole:
        state = first_state(first_states, slots, sequence, head, column, tiling)
    else:
        # Even the first segment starts from a copy: the last one may already have written the pool.
        rows = (segment * tiling.heads + head) * tiling.padded_values + column[:, None]
        state = tl.load(starts + rows * tiling.key_tile + tl.arange(0, tiling.key_tile)[None, :])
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
        out=out,
        pool=last_states,
        trail_states=trail_states,
        trail_updates=trail_updates,
    )
    if last_states is not None:
        slot, live, _resumes = find_slot(slots, sequence)
        pointers, mask = state_tile(last_states, slot, head, column, tiling)
        tl.debug_barrier()  # Every warp has read the slot before any writes it.
        tl.store(pointers, state, only_if(live & is_last, mask))
