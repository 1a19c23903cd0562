"""Softmax attention on GPUs: one online-softmax loop for the expanded, absorbed and sparse forms.

Only the device knows the lengths of a packed batch, so the kernel is launched on it both to prefill and to
decode, and each launch leaves the other's sequences alone.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, kernel, launch, tile_width
from hybridattn.backends.triton.views import at, only_if, view
from hybridattn.ops.attention.triton.hopper import attend_in_groups
from hybridattn.ops.attention.triton.scores import (
    Halves,
    Inputs,
    Keys,
    Operands,
    Queries,
    counts,
    drop_unseen,
    keys_at,
    listed_by,
    load_halves,
    operands_of,
    prepare,
    query_tile,
    score,
    unchain,
)
from hybridattn.ops.attention.triton.tiles import Form, choose_form
from hybridattn.ops.attention.triton.work import (
    FEW_QUERIES,
    PARTS,
    Results,
    Work,
    cut_keys,
    entries_of,
    find_work,
    finish_rows,
    place_of_part,
    weigh,
)
from hybridattn.ops.merge.triton import merge_parts
from hybridattn.ops.rows.triton.tiles import (
    Layout,
    Place,
    Sequence,
    constants,
    layout_of,
    load_tile,
    multiply,
    open_sequence,
    room_for_keys,
    rows_of,
    store_tile,
)

SCRATCH_BYTES = 256 * 2**20  # Larger batches are decoded in waves that reuse it.

# Splits that a merge loads at once. One at a time, a lone sequence would wait on memory for each.
_MERGED_PARTS = tl.constexpr(8)
_compiled: set[tuple[Any, ...]] = set()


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
        _launch_attend(inputs, layout, results, results, scale, form, tiles, 1, 0)
    if first or q.shape[1] <= FEW_QUERIES.value or cu_seqlens is not None:
        form = choose_form(shape, "decode", device)
        indices = inputs.indices
        entries = room_for_keys(k, page_table) if indices is None else indices.shape[2] * form.block_size
        splits = max(min(cdiv(entries, form.shortest_split), form.most_splits), 2 if first else 1)
        _decode_in_waves(inputs, layout, (out, lse, sinks), scale, form, sequences, splits)


def _launch_attend(
    inputs: Inputs,
    layout: Layout,
    results: Results,
    partial: Results,
    scale: float,
    form: Form,
    tiles: int,
    repeats: int,
    wave: int,
) -> None:
    arguments = (operands_of(inputs, form), layout, results, partial, scale, constants(form), tiles, wave)
    programs = repeats * tiles * form.head_blocks * form.chunks
    function = attend_in_groups if form.in_groups else _attend
    launch(function, programs, inputs.q.device, *arguments, num_warps=form.warps, num_stages=form.stages)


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
        min(sequences, max(1, SCRATCH_BYTES // (out.itemsize * parts * heads * value_dim)))
        if splits > 1
        else sequences
    )
    part_outs = out.new_empty(wave, parts if splits > 1 else 0, heads, value_dim)
    part_lses = view(out.new_empty(part_outs.shape[:3], dtype=torch.float32), vectorize=False)

    def results_in_tiles_of(channels: int) -> tuple[Results, Results]:
        final = Results(rows_of(out, channels), view(lse, vectorize=False), view(sinks))
        return final, Results(rows_of(part_outs, channels), part_lses, None)

    results, partial = results_in_tiles_of(form.value_tile)
    for first in range(0, sequences, wave):
        count = min(wave, sequences - first)
        _launch_attend(inputs, layout, results, partial, scale, form, lanes, count, first)
        if splits > 1:
            channels = min(tile_width(value_dim), 512)
            programs = count * heads * cdiv(value_dim, channels)
            listed = listed_by(inputs, form)
            merged = (layout, listed, *results_in_tiles_of(channels), constants(form), first)
            launch(_merge_splits, programs, out.device, *merged, num_warps=2)


@kernel
def _attend(
    x: Operands,
    layout: Layout,
    results: Results,
    partial: Results,
    scale: tl.float32,
    form: Form,
    tiles: tl.int64,
    wave: tl.int64,
) -> None:
    work = find_work(layout, x.listed, form, tiles, wave)
    if work.wanted:
        queries = query_tile(layout, work.sequence, work.token, work.head_block, form)
        softmax = _walk_keys(x, layout, work, queries, scale, form)
        if form.decodes and work.splits > 1:
            _store(partial, place_of_part(work, queries), work.chunk, softmax)
        else:
            _store(results, queries.place, work.chunk, softmax)


@triton.jit
def _walk_keys(
    x: Operands, layout: Layout, work: Work, queries: Queries, scale: tl.tensor, form: Form
) -> Softmax:
    q = load_halves(x, x.q, x.q_rope, queries.place, 0)
    sequence, token, head, chunk = work.sequence, work.token, work.head_block, work.chunk
    first, end, low, high = entries_of(x, work, queries, form)
    in_tile = tl.arange(0, form.keys)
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
            keys = keys_at(x, layout, sequence, token, head, entry + in_tile, diagonal, low, high, form)
            softmax = _advance(softmax, x, sequence, q, queries, keys, chunk, scale, False, form)
        first = diagonal
    for entry in range(first, end, form.keys):
        keys = keys_at(x, layout, sequence, token, head, entry + in_tile, end, low, high, form)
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
    weights, kept, peak, mass = weigh(logits, softmax.peak, softmax.mass)
    # A latent tile is loaded once, for both products.
    values = k.main if form.shared and form.chunks == 1 else load_tile(x.v, keys.place, chunk, k.main.dtype)
    return Softmax(peak, mass, multiply(weights, values, softmax.total * kept[:, None]))


@triton.jit
def _store(results: Results, place: Place, chunk: tl.tensor, softmax: Softmax) -> None:
    factor = finish_rows(results, place, chunk, softmax.peak, softmax.mass)
    store_tile(results.out, place, chunk, softmax.total * factor[:, None])


@kernel
def _merge_splits(
    layout: Layout, listed: tl.int64, results: Results, partial: Results, form: Form, first_sequence: tl.int64
) -> None:
    chunks: tl.constexpr = (results.out.width + results.out.tile - 1) // results.out.tile
    chunk, program = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    head, in_wave = tl.arange(0, 1) + program % form.heads, program // form.heads
    sequence = open_sequence(layout, first_sequence + in_wave)
    _, _, splits = cut_keys(layout, sequence, listed, form)
    live = head < form.heads
    for token in range(tl.where((sequence.queries <= FEW_QUERIES) & (splits > 1), sequence.queries, 0)):
        parts = Place(in_wave, token * splits, head, live)
        out, lse = merge_parts(partial.out, partial.lse, parts, splits, chunk, results.sinks, _MERGED_PARTS)
        place = Place(sequence.query_page, sequence.query_row + token, head, live)
        store_tile(results.out, place, chunk, out)
        tl.store(at(results.lse, (place.page, place.row, head)), lse, only_if(chunk == 0, live))
