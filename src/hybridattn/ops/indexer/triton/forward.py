"""`index_topk` on GPUs: scores on tensor cores for a wave of queries, then an exact selection for each.

Scores are kept as ranks: unsigned integers in the same order, with 0 for a token that does not count. A wave
holds as many queries as fit a fixed scratch, so memory does not grow with queries times keys.
"""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import count_sequences, find_sequence, sequence_span
from hybridattn.backends.triton.device import Device, describe
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import View, at, constants, unseal, view
from hybridattn.ops.indexer.records import Indexed, Indexing
from hybridattn.ops.indexer.triton.select import select_units, write_all_units
from hybridattn.ops.rows.records import Selection
from hybridattn.ops.rows.triton.source import (
    Sequence,
    Source,
    open_sequence,
    place_keys,
    place_queries,
    room_for_keys,
    source_of,
)
from hybridattn.ops.rows.triton.tiles import (
    Place,
    Rows,
    fp8_halves,
    load_slab_scales,
    load_tile,
    load_unscaled,
    rows_of,
)
from hybridattn.ops.rows.triton.visibility import Sight, first_key, sight_of, visible_range

SCRATCH_BYTES = 160 * 2**20
_RUN = tl.constexpr(32)  # A tile of keys is loaded once for up to this many queries.
_PROGRAMS = 4096  # Enough to fill a GPU. Beyond that, each program takes several tiles of keys.


class Tiling(NamedTuple):
    heads: Any
    tile_heads: Any
    keys: Any  # in a tile
    channels: Any  # in a tile
    block_size: Any
    piece: Any  # Tokens that share a rank in the scratch. Both tiles and units are made of whole pieces.
    warps: Any
    stages: Any
    relu: Any = True
    local_units: Any = 0


@cache
def choose_tiling(heads: int, width: int, itemsize: int, block_size: int, device: Device) -> Tiling:
    """Tiles of 32 KB of keys and 16 KB of queries fit any card. Hopper has room for more."""
    keys, warps, stages = 128, 4, 2
    if itemsize == 4:
        tile_heads, keys, channels = 16, 64, min(tile_width(width), 32)
    else:
        tile_heads, channels = min(tile_width(heads), 64), min(tile_width(width), 128)
        if device.architecture == 90 and width <= channels:
            keys, warps, stages = 256, 8, 3
    return Tiling(heads, tile_heads, keys, channels, block_size, gcd(block_size, keys), warps, stages)


@planned
def index_topk(call: Indexing, results: Indexed) -> None:
    q, out = call.queries.main, results.indices
    if not call.head_groups:
        _select_for_heads(call, q, call.weights, out)
    for group in range(call.head_groups):
        size = int(q.shape[2]) // call.head_groups
        heads = slice(group * size, (group + 1) * size)
        _select_for_heads(call, q[:, :, heads], call.weights[:, :, heads], out[:, :, group])


def _select_for_heads(call: Indexing, q: Tensor, weights: Tensor, out: Tensor) -> None:
    k = call.keys.main
    queries, sequences = q.shape[0] * q.shape[1], count_sequences(q, call.layout.cu_seqlens)
    if not (out.numel() and sequences):
        return
    tiling = choose_tiling(
        int(q.shape[2]), int(q.shape[3]), q.dtype.itemsize, call.block_size, describe(q.device)
    )._replace(relu=call.relu, local_units=call.local_units)
    room = max(room_for_keys(k, call.layout), 1)
    key_tiles = cdiv(room, tiling.keys)
    pieces, units = key_tiles * (tiling.keys // tiling.piece), cdiv(room, call.block_size)
    wave = min(queries, max(1, SCRATCH_BYTES // (4 * (pieces + units))))
    candidates = out.new_empty(wave, units)
    common = {
        "source": source_of(q, k, call.layout),
        "sight": sight_of(call.visibility, Selection()),
        "tiling": constants(tiling),
        "ranks": out.new_empty(wave, pieces),
        "piece_room": pieces,
        "topk": out.shape[2],
    }
    keys = rows_of(fp8_halves(k, int(q.shape[3]))[0] if k.dtype is torch.uint8 else k, tiling.channels)
    first = 0
    while first < queries:
        count = min(wave, queries - first)
        even_runs = cdiv(count, _RUN.value)
        runs = even_runs + sequences
        sharers = min(key_tiles, cdiv(_PROGRAMS, even_runs), max(16, 8 * _PROGRAMS // runs))
        launch(
            _score,
            runs * sharers,
            q.device,
            **common,
            first=first,
            count=count,
            sharers=sharers,
            q=rows_of(q, tiling.channels),
            weights=view(weights),
            k=keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        launch(
            _select,
            count,
            q.device,
            **common,
            first=first,
            candidates=candidates,
            unit_room=units,
            out=view(out),
            num_warps=8,
        )
        first += wave


@triton.jit
def _open_query(source: Source, flat: tl.tensor) -> tl.tuple:
    """The sequence of a token counted through the whole batch, and the token counted within it."""
    tokens = unseal(source.queries.tokens)
    sequence = open_sequence(source, find_sequence(source.queries, flat // tokens, flat % tokens))
    return sequence, (flat % tokens - sequence.query_row).to(tl.int32)


@triton.jit
def _count_units(low: tl.tensor, high: tl.tensor, tiling: Tiling) -> tl.tensor:
    return tl.where(low < high, (high - 1) // tiling.block_size - low // tiling.block_size + 1, 0)


@triton.jit
def _find_run(source: Source, run: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A run's sequence, its range of tokens in that sequence, and its first row of the scratch.

    Runs start at every `_RUN`th query of the wave, and then at each sequence that starts between those.
    """
    even_runs = tl.cdiv(count, _RUN)
    page, token, queries = sequence_span(source.queries, tl.maximum(run - even_runs, 0))
    row = tl.where(run < even_runs, run * _RUN, page * unseal(source.queries.tokens) + token - first)
    real = (run < even_runs) | ((queries > 0) & (row > 0) & (row < count) & (row % _RUN != 0))
    row = tl.where(real, row, 0)
    sequence, first_token = _open_query(source, first + row)
    length = tl.minimum(tl.minimum(row // _RUN * _RUN + _RUN, count) - row, sequence.queries - first_token)
    return (
        sequence,
        first_token,
        first_token + tl.where(real & (first_token >= 0), length, 0).to(tl.int32),
        row,
    )


@kernel
def _score(
    source: Source,
    sight: Sight,
    tiling: Tiling,
    ranks: tl.tensor,
    piece_room: tl.int64,
    topk: tl.int64,
    first: tl.int64,
    count: tl.int64,
    sharers: tl.int64,
    q: Rows,
    k: Rows,
    weights: View,
) -> None:
    """Ranks the keys for a run of queries. `sharers` programs take that run's tiles of keys in turn."""
    sequence, first_token, end_token, row = _find_run(source, program_index() // sharers, first, count)
    tokens = first_token + tl.arange(0, _RUN)
    lows, highs = visible_range(sight, sequence, tokens)
    contested = (tokens < end_token) & (_count_units(lows, highs, tiling) > topk)
    end_key = tl.max(tl.where(contested, highs, 0))
    start = first_key(sight, sequence)
    first_tile = start // tiling.keys + (program_index() % sharers).to(tl.int32)
    for tile in range(first_tile, tl.cdiv(end_key, tiling.keys), sharers.to(tl.int32)):
        key = tile * tiling.keys + tl.arange(0, tiling.keys)
        place = place_keys(source, sequence, key, 0, (key >= start) & (key < end_key))
        keys = load_unscaled(k, place, 0, q.view.pointer.dtype.element_ty)
        piece = tile * (tiling.keys // tiling.piece) + tl.arange(0, tiling.keys // tiling.piece)
        for token in range(first_token, end_token):
            scores = _score_keys(q, weights, sequence, token, keys, k, place, tiling)
            _, high = visible_range(sight, sequence, token)
            rank = tl.where(place.live & (key < high), _rank(scores), 0)
            if tiling.piece > 1:
                rank = tl.max(tl.reshape(rank, (tiling.keys // tiling.piece, tiling.piece)), 1)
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
    tiling: Tiling,
) -> tl.tensor:
    """One query's scores. Keys lie along the rows, so the sum over heads stays within four threads."""
    scores = tl.zeros((tiling.keys,), tl.float32)
    for first_head in range(0, tiling.heads, tiling.tile_heads):
        head = tl.arange(0, tiling.tile_heads) + first_head
        heads = place_queries(sequence, token, head, head < tiling.heads)
        # The selection is exact on float32 scores, so float32 inputs are not rounded for tensor cores.
        products = tl.dot(keys, tl.trans(load_tile(q, heads, 0, keys.dtype)), input_precision="ieee")
        if k.scales is not None:  # FP8 codes are exact in 16 bits, and their products with a scale are not.
            products *= load_slab_scales(k, place, 0)
        for slab in range(1, (k.width + k.tile - 1) // k.tile):
            more_keys = load_unscaled(k, place, slab, keys.dtype)
            more_heads = tl.trans(load_tile(q, heads, slab, keys.dtype))
            if k.scales is None:
                products = tl.dot(more_keys, more_heads, products, input_precision="ieee")
            else:
                products += tl.dot(more_keys, more_heads, input_precision="ieee") * load_slab_scales(
                    k, place, slab
                )
        if tiling.heads % tiling.tile_heads != 0:  # An infinite key times a head of padding is NaN.
            products = tl.where(heads.live[None, :], products, 0.0)
        weight = tl.load(at(weights, (heads.page, heads.row, head)), heads.live, 0.0).to(tl.float32)
        if tiling.relu:
            products = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL)
        scores += tl.sum(products * weight[None, :], 1)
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
    source: Source,
    sight: Sight,
    tiling: Tiling,
    ranks: tl.tensor,
    piece_room: tl.int64,
    topk: tl.int64,
    first: tl.int64,
    candidates: tl.tensor,
    unit_room: tl.int64,
    out: View,
) -> None:
    row, tokens = program_index(), unseal(source.queries.tokens)
    sequence, token = _open_query(source, first + row)
    owned = (token >= 0) & (token < sequence.queries)
    low, high = visible_range(sight, sequence, tl.maximum(token, 0))
    units = tl.where(owned, _count_units(low, high, tiling), 0)
    chosen = at(out, ((first + row) // tokens, (first + row) % tokens))
    if units > topk:
        scratch = (ranks + row * piece_room, candidates + row * unit_room)
        select_units(
            scratch[0],
            scratch[1],
            low,
            high,
            chosen,
            topk.to(tl.int32),
            tiling.block_size,
            tiling.piece,
            tiling.local_units,
        )
    else:
        write_all_units(chosen, low // tiling.block_size, units, topk)
