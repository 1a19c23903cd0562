"""Softmax attention on GPUs: one online-softmax loop for the expanded, absorbed and sparse forms.

A sequence's own sizes decide how it is served, so its bits are the same in any batch. One with few queries is
decoded: its keys are cut into splits that run side by side and are merged in order. Any other is prefilled in
large tiles of queries. Only the device knows the lengths of a packed batch, so both kernels are launched on
it, and each leaves the other's sequences alone.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, kernel, launch, tile_width
from hybridattn.backends.triton.views import at, only_if, unseal, view
from hybridattn.ops.attention.triton_rows import (
    Layout,
    Place,
    Sequence,
    clamp,
    constants,
    layout_of,
    load_tile,
    multiply,
    open_sequence,
    room_for_keys,
    rows_of,
    store_tile,
)
from hybridattn.ops.attention.triton_scores import (
    LOG2_E,
    Halves,
    Inputs,
    Keys,
    Operands,
    Queries,
    counts,
    drop_unseen,
    entries_to_walk,
    find_query_tile,
    key_tile,
    load_halves,
    operands_of,
    prepare,
    query_tile,
    score,
    unchain,
)
from hybridattn.ops.attention.triton_tiles import Form, choose_form
from hybridattn.ops.merge.triton import merge_parts, normalise

FEW_QUERIES = tl.constexpr(16)  # A sequence with no more is decoded.
PARTS = tl.constexpr(64)  # the most partial results of one sequence: its queries times its splits
# Each split writes its float32 result and the merge reads it again, which shorter splits would not repay.
SHORTEST_DENSE_SPLIT = tl.constexpr(512)
SHORTEST_SPARSE_SPLIT = tl.constexpr(256)
SCRATCH_BYTES = 256 * 2**20  # Larger batches are decoded in waves that reuse it.

_MERGED_HEADS = tl.constexpr(2)  # in one program
_compiled: set[tuple[Any, ...]] = set()


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    closing: None = None


class Softmax(NamedTuple):
    """The running softmax of a tile's rows, relative to the largest base-2 logit so far."""

    peak: Any
    mass: Any
    total: Any


def attend(*arguments: Any) -> None:
    """Takes the arguments of `operator.ATTEND`, then its results."""
    tensors, metadata = arguments[:6], arguments[6:12]
    sinks, scale, *options, out, lse = arguments[12:]
    q, k, page_table, cu_seqlens = tensors[0], tensors[2], metadata[0], metadata[3]
    sequences = count_sequences(q, cu_seqlens)
    if not (out.numel() and sequences):
        return
    inputs, shape = prepare(tensors, page_table is not None, *options)
    layout, device = layout_of(q, k, *metadata), describe(q.device)
    # The first call of a kind launches every kernel, even idle ones, so that no later length compiles one.
    kind = (shape, q.device, *[None if x is None else x.dtype for x in arguments[:13]])
    first = kind not in _compiled
    _compiled.add(kind)

    if first or q.shape[1] > FEW_QUERIES.value:
        form = choose_form(shape, "prefill", device)
        tiles = count_tiles(q, cu_seqlens, form.tokens)
        results = Results(rows_of(out, form.value_tile), view(lse, vectorize=False), view(sinks))
        common = (operands_of(inputs, form), layout, results, scale, constants(form))
        programs = tiles * form.head_blocks * form.chunks
        launch(_prefill, programs, q.device, *common, tiles, num_warps=form.warps, num_stages=form.stages)
    if first or q.shape[1] <= FEW_QUERIES.value or cu_seqlens is not None:
        form = choose_form(shape, "decode", device)
        if inputs.indices is None:
            splits = cdiv(room_for_keys(k, page_table), SHORTEST_DENSE_SPLIT.value)
        else:
            splits = cdiv(inputs.indices.shape[2] * form.block_size, SHORTEST_SPARSE_SPLIT.value)
        splits = max(min(splits, form.most_splits), 2 if first else 1)
        _decode_in_waves(inputs, layout, (out, lse, sinks), scale, form, sequences, splits)


def _decode_in_waves(
    inputs: Inputs,
    layout: Layout,
    tensors: tuple[Any, ...],
    scale: float,
    form: Form,
    sequences: int,
    splits: int,
) -> None:
    """`splits` is a bound: each sequence works out its own on the device."""
    out, lse, sinks = tensors
    _, tokens, heads, value_dim = out.shape
    queries = min(tokens, FEW_QUERIES.value)
    parts = min(PARTS.value, queries * splits)
    lanes = min(parts, cdiv(queries, form.tokens) * splits)
    wave = (
        min(sequences, max(1, SCRATCH_BYTES // (4 * parts * heads * value_dim))) if splits > 1 else sequences
    )
    part_outs = out.new_empty(wave, parts if splits > 1 else 0, heads, value_dim, dtype=torch.float32)
    part_lses = view(part_outs.new_empty(part_outs.shape[:3]), vectorize=False)

    def results_in_tiles_of(channels: int) -> tuple[Results, Results]:
        final = Results(rows_of(out, channels), view(lse, vectorize=False), view(sinks))
        return final, Results(rows_of(part_outs, channels), part_lses, None)

    results, partial = results_in_tiles_of(form.value_tile)
    common = (operands_of(inputs, form), layout, results, scale, constants(form), partial, lanes)
    for first in range(0, sequences, wave):
        count = min(wave, sequences - first)
        programs = count * lanes * form.head_blocks * form.chunks
        launch(_decode, programs, out.device, *common, first, num_warps=form.warps, num_stages=form.stages)
        if splits > 1:
            channels = min(tile_width(value_dim), 512)
            programs = count * cdiv(heads, _MERGED_HEADS.value) * cdiv(value_dim, channels)
            listed = common[0].listed
            merged = (layout, listed, *results_in_tiles_of(channels), constants(form), first)
            launch(_merge_splits, programs, out.device, *merged, num_warps=4)


@kernel
def _prefill(
    x: Operands, layout: Layout, results: Results, scale: tl.float32, form: Form, tiles: tl.int64
) -> None:
    number, token, head_block, chunk = find_query_tile(layout, tiles, form)
    sequence = open_sequence(layout, number)
    if (sequence.queries > FEW_QUERIES) & (token < sequence.queries):
        queries = query_tile(layout, sequence, token, head_block, form)
        softmax = _attend(x, layout, sequence, queries, head_block, chunk, 0, 2**31 - 1, scale, form)
        _store(results, queries.place, chunk, softmax)


@kernel
def _decode(
    x: Operands,
    layout: Layout,
    results: Results,
    scale: tl.float32,
    form: Form,
    partial: Results,
    lanes: tl.int64,
    first_sequence: tl.int64,
) -> None:
    chunk, program = tl.program_id(0) % form.chunks, tl.program_id(0) // form.chunks
    head_block, program = program % form.head_blocks, program // form.head_blocks
    lane, in_wave = program % lanes.to(tl.int32), program // lanes.to(tl.int32)
    sequence = open_sequence(layout, first_sequence + in_wave)
    first, size, splits = _cut_keys(layout, sequence, x.listed, form)
    tiles = (sequence.queries + form.tokens - 1) // form.tokens
    if (sequence.queries <= FEW_QUERIES) & (lane < tiles * splits):
        split = lane // tiles
        queries = query_tile(layout, sequence, lane % tiles * form.tokens, head_block, form)
        first += split * size
        end = first + tl.minimum(size, 2**31 - 1 - first)
        softmax = _attend(x, layout, sequence, queries, head_block, chunk, first, end, scale, form)
        if splits == 1:
            _store(results, queries.place, chunk, softmax)
        else:
            part = queries.token * splits + split
            _store(partial, Place(in_wave, part, queries.place.head, queries.place.live), chunk, softmax)


@triton.jit
def _cut_keys(layout: Layout, sequence: Sequence, listed: tl.tensor, form: Form) -> tl.tuple:
    """A decoded sequence's first entry, the entries in a split, and its number of splits."""
    if form.block_size > 0:
        first, end, shortest = sequence.start * 0, unseal(listed).to(tl.int32), SHORTEST_SPARSE_SPLIT
    else:
        first, end, shortest = sequence.start, sequence.length, SHORTEST_DENSE_SPLIT
        if form.window > 0 and layout.positions is None:
            first = tl.maximum(first, tl.maximum(end - sequence.queries, 0) - (form.window - 1))
    most = clamp(tl.full((), PARTS, tl.int32) // tl.maximum(sequence.queries, 1), 1, form.most_splits)
    size = tl.maximum(tl.cdiv(end - first, most * form.keys) * form.keys, shortest)
    return first, size, tl.maximum((end - first - 1) // size + 1, 1)


@triton.jit
def _attend(
    x: Operands,
    layout: Layout,
    sequence: Sequence,
    queries: Queries,
    head: tl.tensor,
    chunk: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    form: Form,
) -> Softmax:
    """The softmax of a tile of queries over the entries from `first` to `end`."""
    q = load_halves(x, x.q, x.q_rope, queries.place, 0)
    token, low, high = tl.min(queries.token), tl.min(queries.low), tl.max(queries.high)
    own_first, own_end = entries_to_walk(x, low, high, form)
    first, end = tl.maximum(own_first, first), tl.minimum(own_end, end)
    rows: tl.constexpr = form.tokens * form.tile_heads
    softmax = Softmax(
        tl.full((rows,), -float("inf"), tl.float32),
        tl.zeros((rows,), tl.float32),
        tl.zeros((rows, form.value_tile), tl.float32),
    )
    if not form.shared and form.window == 0:
        # Beside the expanded form's small products a mask is costly, and only the diagonal needs one.
        seen_by_all = tl.minimum(tl.min(tl.where(queries.place.live, queries.high, end)), end)
        diagonal = first + tl.maximum(seen_by_all - first, 0) // form.keys * form.keys
        for entry in range(first, diagonal, form.keys):
            keys = key_tile(x, layout, sequence, token, head, entry, diagonal, low, high, form)
            softmax = _advance(softmax, x, sequence, q, queries, keys, chunk, scale, False, form)
        first = diagonal
    for entry in range(first, end, form.keys):
        keys = key_tile(x, layout, sequence, token, head, entry, end, low, high, form)
        keys = drop_unseen(layout, queries, keys, form)
        softmax = _advance(softmax, x, sequence, q, queries, keys, chunk, scale, True, form)
    return softmax


@triton.jit
def _advance(
    softmax: Softmax,
    x: Operands,
    sequence: Sequence,
    q: Halves,
    queries: Queries,
    keys: Keys,
    chunk: tl.tensor,
    scale: tl.tensor,
    masked: tl.constexpr,
    form: Form,
) -> Softmax:
    k = load_halves(x, x.k, x.k_rope, keys.place, 0)
    logits = unchain(score(x, q, queries.place, k, keys.place, scale, 0, form), sequence, form)
    if masked:
        logits = tl.where(counts(queries, keys, 0, form), logits, -float("inf"))
    peak = tl.maximum(softmax.peak, tl.max(logits, 1))
    anchor = tl.where(peak == -float("inf"), 0.0, peak)
    weights, kept = tl.exp2(logits - anchor[:, None]), tl.exp2(softmax.peak - anchor)
    # A latent tile is loaded once, for both products.
    values = k.main if form.shared and form.chunks == 1 else load_tile(x.v, keys.place, chunk, k.main.dtype)
    total = multiply(weights, values, softmax.total * kept[:, None])
    return Softmax(peak, softmax.mass * kept + tl.sum(weights, 1), total)


@triton.jit
def _store(results: Results, place: Place, chunk: tl.tensor, softmax: Softmax) -> None:
    factor, lse = normalise(softmax.peak / LOG2_E, softmax.mass, results.sinks, place.head, place.live)
    store_tile(results.out, place, chunk, softmax.total * factor[:, None])
    tl.store(at(results.lse, (place.page, place.row, place.head)), lse, only_if(chunk == 0, place.live))


@kernel
def _merge_splits(
    layout: Layout, listed: tl.int64, results: Results, partial: Results, form: Form, first_sequence: tl.int64
) -> None:
    chunks: tl.constexpr = (results.out.width + results.out.tile - 1) // results.out.tile
    head_blocks: tl.constexpr = (form.heads + _MERGED_HEADS - 1) // _MERGED_HEADS
    chunk, program = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    head, in_wave = (
        tl.arange(0, _MERGED_HEADS) + program % head_blocks * _MERGED_HEADS,
        program // head_blocks,
    )
    sequence = open_sequence(layout, first_sequence + in_wave)
    _, _, splits = _cut_keys(layout, sequence, listed, form)
    live = head < form.heads
    for token in range(tl.where((sequence.queries <= FEW_QUERIES) & (splits > 1), sequence.queries, 0)):
        parts = Place(in_wave, token * splits, head, live)
        out, lse = merge_parts(partial.out, partial.lse, parts, splits, chunk, results.sinks, PARTS)
        place = Place(sequence.query_page, sequence.query_row + token, head, live)
        store_tile(results.out, place, chunk, out)
        tl.store(at(results.lse, (place.page, place.row, head)), lse, only_if(chunk == 0, live))
