"""The delta rule a token at a time, in float32: for decoding, and for states saved inside a chunk.

Which thread holds which number follows from the strides of the pool. So that the bits do not, sums over keys
are fixed trees, and the compiler may fuse no multiply with an add.
"""

from typing import Any

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import Batch, count_sequences, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index
from hybridattn.backends.triton.pools import Slots, find_slot, saved_slot
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas, log_decays
from hybridattn.ops.kda.triton.states import States, state_cells, states_of
from hybridattn.ops.kda.triton.tiling import SHORTEST_CHUNKED
from hybridattn.ops.kda.triton.tokens import NORM_EPSILON, Pass, Tokens, decay_terms

RUN = tl.constexpr(16)  # keys of a state that are loaded at once


def step_short_sequences(tokens: Tokens, run: Pass) -> None:
    # Even a zero state is loaded, fully masked: the compiler takes the layout of the state from that load.
    has_first = run.first_states is not None
    _launch(
        _decode,
        count_sequences(tokens.k, tokens.cu_seqlens),
        tokens,
        run,
        out=view(run.out),
        first_states=states_of(run.first_states if has_first else run.last_states),
        last_states=states_of(run.last_states),
        has_first=int(has_first),
    )


def replay_saved_chunks(tokens: Tokens, run: Pass) -> None:
    """Fills the save slots of chunked sequences, from the states that the scan left in `replay_slot`."""
    chunks = count_tiles(tokens.k, tokens.cu_seqlens, tokens.tiling.chunk)
    _launch(_replay, chunks, tokens, run, pool=states_of(run.last_states))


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
        num_warps=tiling.step_warps,
        enable_fp_fusion=False,
    )


@triton.jit
def replay_slot(slots: Slots, row: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The one of a chunk's save slots that holds the state before the chunk, until the chunk is replayed."""
    return tl.max(saved_slot(slots, row, token, mask), 0)


@triton.jit
def _load_state(
    states: States,
    cells: tl.tuple,
    wanted: tl.tensor,
    first: tl.constexpr,
    count: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    """`count` keys of a state from the `first` on, as [run of keys, key in the run, column], or zeros.

    Each run has a load of its own. Whatever the strides, a thread then holds the same cells of every run.
    """
    if count == RUN:
        pointers, mask = _run_cells(states, cells, first, tiling)
        tile = tl.reshape(tl.load(pointers, only_if(wanted, mask), 0.0), (1, RUN, tiling.step_tile))
    else:
        low = _load_state(states, cells, wanted, first, count // 2, tiling)
        high = _load_state(states, cells, wanted, first + count // 2, count // 2, tiling)
        tile = tl.reshape(tl.permute(tl.join(low, high), 3, 0, 1, 2), (count // RUN, RUN, tiling.step_tile))
    return tile


@triton.jit
def _store_state(
    states: States,
    cells: tl.tuple,
    wanted: tl.tensor,
    first: tl.constexpr,
    tile: tl.tensor,
    tiling: tl.constexpr,
) -> None:
    half: tl.constexpr = tile.shape[0] // 2
    if half == 0:
        pointers, mask = _run_cells(states, cells, first, tiling)
        tl.store(pointers, tl.reshape(tile, (RUN, tiling.step_tile)), only_if(wanted, mask))
    else:
        low, high = tl.split(tl.permute(tl.reshape(tile, (2, half, RUN, tiling.step_tile)), 1, 2, 3, 0))
        _store_state(states, cells, wanted, first, low, tiling)
        _store_state(states, cells, wanted, first + half * RUN, high, tiling)


@triton.jit
def _along_keys(vector: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    return tl.reshape(vector, (tiling.key_tile // RUN, RUN))[:, :, None]


@triton.jit
def _sum_keys(terms: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Sums [keys..., column] by adding the halves of the keys again and again."""
    levels: tl.constexpr = tiling.key_levels
    width: tl.constexpr = terms.shape[-1]
    for level in tl.static_range(levels):
        terms = tl.sum(tl.reshape(terms, (2, tiling.key_tile >> (level + 1), width)), 0)
    return tl.reshape(terms, [width])


@triton.jit
def _locate(tiling: tl.constexpr) -> tl.tuple:
    """This program's sequence or chunk, its head, and its keys and columns of the state."""
    tiles: tl.constexpr = (tiling.value_dim + tiling.step_tile - 1) // tiling.step_tile
    program = program_index()
    key = tl.arange(0, tiling.key_tile)
    column = (program % tiles).to(tl.int32) * tiling.step_tile + tl.arange(0, tiling.step_tile)
    return program // (tiles * tiling.heads), program // tiles % tiling.heads, key, column


@triton.jit
def _run_cells(states: States, cells: tl.tuple, first: tl.constexpr, tiling: tl.constexpr) -> tl.tuple:
    slot, head, column = cells
    key = tl.arange(0, RUN)[:, None] + first
    mask = (key < tiling.key_dim) & (column < tiling.value_dim)[None, :]
    return state_cells(states, slot, head, key, column[None, :]), mask


@triton.jit
def _load_key(tensor: View, index: tl.tuple, l2norm: tl.constexpr, tiling: tl.constexpr) -> tl.tensor:
    vector = tl.load(at(tensor, index), index[3] < tiling.key_dim, 0.0).to(tl.float32)
    if l2norm:
        vector *= tl.rsqrt(_sum_keys((vector * vector)[:, None], tiling) + NORM_EPSILON)
    return _along_keys(vector, tiling)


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
    state = tl.fma(state, _along_keys(leading, tiling), state * _along_keys(rest, tiling))
    update = strength * (values - _sum_keys(keys * state, tiling))
    return tl.fma(keys, update[None, None, :], state)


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
    first_states: States,
    last_states: States,
    has_first: tl.int64,
    slots: Slots,
    shortest_chunked: tl.int64,
    tiling: tl.constexpr,
) -> None:
    sequence, head, key, column = _locate(tiling)
    row, start, length = sequence_span(batch, sequence)
    if length >= shortest_chunked:
        return
    slot, live, resumes = find_slot(slots, sequence)
    state = _load_state(
        first_states, (slot, head, column), resumes & (has_first != 0), 0, tiling.key_tile, tiling
    )
    for offset in range(length):
        token = start + offset
        state = _step(state, (row, token, head, key, column), k, v, g, beta, l2norm, tiling)
        if q is not None:
            queries = _load_key(q, (row, token, head // tiling.group, key), l2norm, tiling)
            result = tl.where(live, scale * _sum_keys(queries * state, tiling), 0.0)
            tl.store(at(out, (row, token, head, column)), result, column < tiling.value_dim)
        if slots.saved is not None:
            saved = saved_slot(slots, row, token, live)
            _store_state(last_states, (saved, head, column), saved >= 0, 0, state, tiling)
    tl.debug_barrier()  # Every warp has read the slot before any writes it.
    _store_state(last_states, (slot, head, column), live, 0, state, tiling)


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
    pool: States,
    slots: Slots,
    shortest_chunked: tl.int64,
    tiling: tl.constexpr,
) -> None:
    number, head, key, column = _locate(tiling)
    sequence, begin = find_tile(batch, number, tiling.chunk)
    row, start, length = sequence_span(batch, sequence)
    _slot, live, _resumes = find_slot(slots, sequence)
    offsets = begin + tl.arange(0, tiling.chunk)
    present = only_if(live & (length >= shortest_chunked), offsets < length)
    slot = replay_slot(slots, row, start + offsets, present)
    if slot < 0:
        return
    state = _load_state(pool, (slot, head, column), slot >= 0, 0, tiling.key_tile, tiling)
    tl.debug_barrier()  # Every warp has read the slot before any writes it.
    for offset in range(tl.minimum(length - begin, tiling.chunk)):
        token = start + begin + offset
        state = _step(state, (row, token, head, key, column), k, v, g, beta, l2norm, tiling)
        saved = saved_slot(slots, row, token, live)
        _store_state(pool, (saved, head, column), saved >= 0, 0, state, tiling)
