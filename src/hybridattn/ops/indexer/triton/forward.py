"""`index_topk` on GPUs: scores on tensor cores for a wave of queries, then an exact selection for each.

Scores are kept as ranks: unsigned integers in the same order, with 0 for a token that does not count. A wave
holds as many queries as fit a fixed scratch, so memory does not grow with queries times keys.
"""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import count_sequences, find_sequence, sequence_span
from hybridattn.backends.triton.device import Device, describe
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.views import View, at, unseal, view
from hybridattn.ops.indexer.triton.select import select_units, write_all_units
from hybridattn.ops.rows.triton.tiles import (
    Layout,
    Place,
    Rows,
    Sequence,
    constants,
    layout_of,
    load_tile,
    open_sequence,
    place_keys,
    room_for_keys,
    rows_of,
    visible_range,
)

SCRATCH_BYTES = 160 * 2**20
_RUN = tl.constexpr(32)  # A tile of keys is loaded once for up to this many queries.
_PROGRAMS = 4096  # Enough to fill a GPU. Beyond that, each program takes several tiles of keys.


class Form(NamedTuple):
    heads: Any
    tile_heads: Any
    keys: Any  # in a tile
    channels: Any  # in a tile
    block_size: Any
    piece: Any  # Tokens that share a rank in the scratch. Both tiles and units are made of whole pieces.
    causal: Any
    warps: Any
    stages: Any


@cache
def choose_form(heads: int, width: int, itemsize: int, block_size: int, causal: bool, device: Device) -> Form:
    """Tiles of 32 KB of keys and 16 KB of queries fit any card. Hopper has room for more."""
    keys, warps, stages = 128, 4, 2
    if itemsize == 4:
        tile_heads, keys, channels = 16, 64, min(tile_width(width), 32)
    else:
        tile_heads, channels = min(tile_width(heads), 64), min(tile_width(width), 128)
        if device.architecture == 90 and width <= channels:
            keys, warps, stages = 256, 8, 3
    return Form(heads, tile_heads, keys, channels, block_size, gcd(block_size, keys), causal, warps, stages)


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    positions: Tensor | None,
    topk: int,
    block_size: int,
    causal: bool,
    out: Tensor,
) -> None:
    batch, tokens, heads, width = q.shape
    room, sequences = max(room_for_keys(k, page_table), 1), count_sequences(q, cu_seqlens)
    if not (out.numel() and sequences):
        return
    form = choose_form(heads, width, q.element_size(), block_size, causal, describe(q.device))
    layout = layout_of(q, k, page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    key_tiles = cdiv(room, form.keys)
    pieces, units = key_tiles * form.keys // form.piece, cdiv(room, block_size)
    wave = min(batch * tokens, max(1, SCRATCH_BYTES // (4 * (pieces + units))))
    ranks, candidates = out.new_empty(wave, pieces), out.new_empty(wave, units)
    operands = rows_of(q, form.channels), rows_of(k, form.channels), view(weights)
    for first in range(0, batch * tokens, wave):
        count = min(wave, batch * tokens - first)
        runs = cdiv(count, _RUN.value) + sequences
        lanes = min(
            key_tiles, max(cdiv(_PROGRAMS, cdiv(count, _RUN.value)), 1), max(16, 8 * _PROGRAMS // runs)
        )
        common = (layout, constants(form), ranks, pieces, topk, first)
        launch(
            _score,
            runs * lanes,
            q.device,
            *common,
            count,
            lanes,
            *operands,
            num_warps=form.warps,
            num_stages=form.stages,
        )
        launch(_select, count, q.device, *common, candidates, units, view(out), num_warps=8)


@triton.jit
def _open_query(layout: Layout, flat: tl.tensor) -> tl.tuple:
    """The sequence of a token counted through the whole batch, and the token counted within it."""
    tokens = unseal(layout.queries.tokens)
    sequence = open_sequence(layout, find_sequence(layout.queries, flat // tokens, flat % tokens))
    return sequence, (flat % tokens - sequence.query_row).to(tl.int32)


@triton.jit
def _count_units(low: tl.tensor, high: tl.tensor, form: Form) -> tl.tensor:
    return tl.where(low < high, (high - 1) // form.block_size - low // form.block_size + 1, 0)


@triton.jit
def _find_run(layout: Layout, run: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A run's sequence, its range of tokens in that sequence, and its first row of the scratch.

    Runs start at every `_RUN`th query of the wave, and then at each sequence that starts between those.
    """
    even_runs = tl.cdiv(count, _RUN)
    page, token, queries = sequence_span(layout.queries, tl.maximum(run - even_runs, 0))
    row = tl.where(run < even_runs, run * _RUN, page * unseal(layout.queries.tokens) + token - first)
    real = (run < even_runs) | ((queries > 0) & (row > 0) & (row < count) & (row % _RUN != 0))
    row = tl.where(real, row, 0)
    sequence, first_token = _open_query(layout, first + row)
    length = tl.minimum(tl.minimum(row // _RUN * _RUN + _RUN, count) - row, sequence.queries - first_token)
    return (
        sequence,
        first_token,
        first_token + tl.where(real & (first_token >= 0), length, 0).to(tl.int32),
        row,
    )


@kernel
def _score(
    layout: Layout,
    form: Form,
    ranks: tl.tensor,
    piece_room: tl.int64,
    topk: tl.int64,
    first: tl.int64,
    count: tl.int64,
    lanes: tl.int64,
    q: Rows,
    k: Rows,
    weights: View,
) -> None:
    sequence, first_token, end_token, row = _find_run(layout, program_index() // lanes, first, count)
    tokens = first_token + tl.arange(0, _RUN)
    lows, highs = visible_range(layout, sequence, tokens, form.causal, 0)
    contested = (tokens < end_token) & (_count_units(lows, highs, form) > topk)
    end_key = tl.max(tl.where(contested, highs, 0))
    first_tile = sequence.start // form.keys + (program_index() % lanes).to(tl.int32)
    for tile in range(first_tile, tl.cdiv(end_key, form.keys), lanes.to(tl.int32)):
        key = tile * form.keys + tl.arange(0, form.keys)
        place = place_keys(layout, sequence, key, 0, (key >= sequence.start) & (key < end_key))
        keys = load_tile(k, place, 0, k.view.pointer.dtype.element_ty)
        piece = tile * (form.keys // form.piece) + tl.arange(0, form.keys // form.piece)
        for token in range(first_token, end_token):
            scores = _score_keys(q, weights, sequence, token, keys, k, place, form)
            _, high = visible_range(layout, sequence, token, form.causal, 0)
            rank = tl.where(place.live & (key < high), _rank(scores), 0)
            if form.piece > 1:
                rank = tl.max(tl.reshape(rank, (form.keys // form.piece, form.piece)), 1)
            tl.store(
                ranks + (row + token - first_token) * piece_room + piece, rank.to(tl.int32, bitcast=True)
            )


@triton.jit
def _score_keys(
    q: Rows,
    weights: View,
    sequence: Sequence,
    token: tl.tensor,
    keys: tl.tensor,
    k: Rows,
    place: Place,
    form: Form,
) -> tl.tensor:
    """One query's scores. Keys lie along the rows, so the sum over heads stays within four threads."""
    scores = tl.zeros((form.keys,), tl.float32)
    for first_head in range(0, form.heads, form.tile_heads):
        head = tl.arange(0, form.tile_heads) + first_head
        heads = Place(sequence.query_page, sequence.query_row + token, head, head < form.heads)
        # The selection is exact on float32 scores, so float32 inputs are not rounded for tensor cores.
        products = tl.dot(keys, tl.trans(load_tile(q, heads, 0, keys.dtype)), input_precision="ieee")
        for chunk in range(1, (k.width + k.tile - 1) // k.tile):
            more_keys, more_heads = (
                load_tile(k, place, chunk, keys.dtype),
                load_tile(q, heads, chunk, keys.dtype),
            )
            products = tl.dot(more_keys, tl.trans(more_heads), products, input_precision="ieee")
        if form.heads % form.tile_heads != 0:  # An infinite key times a head of padding is NaN.
            products = tl.where(heads.live[None, :], products, 0.0)
        weight = tl.load(at(weights, (heads.page, heads.row, head)), heads.live, 0.0).to(tl.float32)
        scores += tl.sum(tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :], 1)
    return scores


@triton.jit
def _rank(scores: tl.tensor) -> tl.tensor:
    """Keeps the order of scores, with both zeros equal, and gives 0 for NaN alone."""
    bits = scores.to(tl.uint32, bitcast=True)
    size = bits & 0x7FFFFFFF
    middle = tl.full((), 0x80000000, tl.uint32)
    return tl.where(size > 0x7F800000, 0, tl.where(bits == size, middle + size, middle - size))


@kernel
def _select(
    layout: Layout,
    form: Form,
    ranks: tl.tensor,
    piece_room: tl.int64,
    topk: tl.int64,
    first: tl.int64,
    candidates: tl.tensor,
    unit_room: tl.int64,
    out: View,
) -> None:
    row, tokens = program_index(), unseal(layout.queries.tokens)
    sequence, token = _open_query(layout, first + row)
    owned = (token >= 0) & (token < sequence.queries)
    low, high = visible_range(layout, sequence, tl.maximum(token, 0), form.causal, 0)
    units = tl.where(owned, _count_units(low, high, form), 0)
    chosen = at(out, ((first + row) // tokens, (first + row) % tokens))
    if units > topk:
        scratch = (ranks + row * piece_room, candidates + row * unit_room)
        select_units(
            scratch[0], scratch[1], low, high, chosen, topk.to(tl.int32), form.block_size, form.piece
        )
    else:
        write_all_units(chosen, low // form.block_size, units, topk)
