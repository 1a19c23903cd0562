"""The delta rule a token at a time, in float32: for decoding, and for states saved inside a chunk."""

from typing import Any

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import Batch, count_sequences, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index
from hybridattn.backends.triton.pools import Slots, find_slot, saved_slot
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas, log_decays
from hybridattn.ops.kda.triton.tiling import SHORTEST_CHUNKED
from hybridattn.ops.kda.triton.tokens import NORM_EPSILON, Pass, Tokens, decay_terms


def step_short_sequences(tokens: Tokens, run: Pass) -> None:
    # Even a zero state is loaded, fully masked: the compiler takes the layout of the state from that load.
    has_first = run.first_states is not None
    _launch(
        _decode,
        count_sequences(tokens.k, tokens.cu_seqlens),
        tokens,
        run,
        out=view(run.out),
        first_states=view(run.first_states if has_first else run.last_states),
        last_states=view(run.last_states),
        has_first=int(has_first),
    )


def replay_saved_chunks(tokens: Tokens, run: Pass) -> None:
    """Fills the save slots of chunked sequences, from the states that the scan left in `replay_slot`."""
    chunks = count_tiles(tokens.k, tokens.cu_seqlens, tokens.tiling.chunk)
    _launch(_replay, chunks, tokens, run, pool=view(run.last_states))


def _launch(function: Any, stretches: int, tokens: Tokens, run: Pass, **own: Any) -> None:
    tiling = tokens.tiling
    launch(
        function,
        stretches * (tiling.heads * cdiv(tiling.value_dim, tiling.step_tile)),
        tokens.k.device,
        **tokens.arguments,
        v=view(run.values),
        slots=run.slots,
        shortest_chunked=SHORTEST_CHUNKED,
        **own,
    )


@triton.jit
def replay_slot(slots: Slots, row: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The one of a chunk's save slots that holds the state before the chunk, until the chunk is replayed."""
    return tl.max(saved_slot(slots, row, token, mask), 0)


@triton.jit
def _locate(tiling: tl.constexpr) -> tl.tuple:
    """This program's sequence or chunk; its head, keys and columns of the state; and the mask of those."""
    tiles: tl.constexpr = (tiling.value_dim + tiling.step_tile - 1) // tiling.step_tile
    program = program_index()
    key = tl.arange(0, tiling.key_tile)
    column = (program % tiles).to(tl.int32) * tiling.step_tile + tl.arange(0, tiling.step_tile)
    mask = (key < tiling.key_dim)[:, None] & (column < tiling.value_dim)[None, :]
    return program // (tiles * tiling.heads), (program // tiles % tiling.heads, key, column), mask


@triton.jit
def _cells(states: View, slot: tl.tensor, cells: tl.tuple) -> tl.tensor:
    head, key, column = cells
    return at(states, (slot, head, key[:, None], column[None, :]))


@triton.jit
def _load_key(tensor: View, index: tl.tuple, l2norm: tl.constexpr, tiling: tl.constexpr) -> tl.tensor:
    vector = tl.load(at(tensor, index), index[3] < tiling.key_dim, 0.0).to(tl.float32)
    if l2norm:
        vector *= tl.rsqrt(tl.sum(vector * vector, 0) + NORM_EPSILON)
    return vector


@triton.jit
def _step(
    state: tl.tensor,
    place: tl.tuple,
    k: View,
    v: View,
    g: Gates,
    beta: Betas,
    l2norm: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    row, token, head, key, column = place
    keys = _load_key(k, (row, token, head // tiling.group, key), l2norm, tiling)
    values = tl.load(at(v, (row, token, head, column)), column < tiling.value_dim, 0.0).to(tl.float32)
    strength = load_betas(beta, (row, token, head), True)
    gates = tl.load(at(g.stored, (row, token, head, key)), key < tiling.key_dim, 0.0)
    # A decay that was rounded first would err the same way at every token.
    leading, rest = decay_terms(log_decays(g, gates, head, key, tiling.key_dim))
    state = tl.fma(state, leading[:, None], state * rest[:, None])
    update = strength * (values - tl.sum(keys[:, None] * state, 0))
    return tl.fma(keys[:, None], update[None, :], state)


@kernel
def _decode(
    q: View | None,
    k: View,
    g: Gates,
    beta: Betas,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    v: View,
    out: View | None,
    first_states: View,
    last_states: View,
    has_first: tl.int64,
    slots: Slots,
    shortest_chunked: tl.int64,
    tiling: tl.constexpr,
) -> None:
    sequence, cells, in_state = _locate(tiling)
    head, key, column = cells
    row, start, length = sequence_span(batch, sequence)
    if length >= shortest_chunked:
        return
    slot, live, resumes = find_slot(slots, sequence)
    state = tl.load(_cells(first_states, slot, cells), only_if(resumes & (has_first != 0), in_state), 0.0)
    for offset in range(length):
        token = start + offset
        state = _step(state, (row, token, head, key, column), k, v, g, beta, l2norm, tiling)
        if q is not None:
            queries = _load_key(q, (row, token, head // tiling.group, key), l2norm, tiling)
            result = tl.where(live, scale * tl.sum(queries[:, None] * state, 0), 0.0)
            tl.store(at(out, (row, token, head, column)), result, column < tiling.value_dim)
        if slots.saved is not None:
            saved = saved_slot(slots, row, token, live)
            tl.store(_cells(last_states, saved, cells), state, only_if(saved >= 0, in_state))
    tl.debug_barrier()  # Every warp has read the slot before any writes it.
    tl.store(_cells(last_states, slot, cells), state, only_if(live, in_state))


@kernel
def _replay(
    q: View | None,
    k: View,
    g: Gates,
    beta: Betas,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    v: View,
    pool: View,
    slots: Slots,
    shortest_chunked: tl.int64,
    tiling: tl.constexpr,
) -> None:
    number, cells, in_state = _locate(tiling)
    head, key, column = cells
    sequence, begin = find_tile(batch, number, tiling.chunk)
    row, start, length = sequence_span(batch, sequence)
    _slot, live, _resumes = find_slot(slots, sequence)
    offsets = begin + tl.arange(0, tiling.chunk)
    present = only_if(live & (length >= shortest_chunked), offsets < length)
    slot = replay_slot(slots, row, start + offsets, present)
    if slot < 0:
        return
    state = tl.load(_cells(pool, slot, cells), in_state, 0.0)
    tl.debug_barrier()  # Every warp has read the slot before any writes it.
    for offset in range(tl.minimum(length - begin, tiling.chunk)):
        token = start + begin + offset
        state = _step(state, (row, token, head, key, column), k, v, g, beta, l2norm, tiling)
        saved = saved_slot(slots, row, token, live)
        tl.store(_cells(pool, saved, cells), state, only_if(saved >= 0, in_state))
