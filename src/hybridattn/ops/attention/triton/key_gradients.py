"""The gradients of attention's keys and values. A tile of keys sums over every query head of its group.

In dense attention over a flat cache, a key's gradient has one writer. Pages can be shared and units are
selected by many queries, so there the gradients are added atomically.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import find_tile
from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import at, unseal
from hybridattn.ops.attention.triton.query_gradients import (
    Stored,
    load_statistics,
    load_values,
    scores_and_pulls,
    through_softmax,
)
from hybridattn.ops.attention.triton.scores import Operands, load_keys, load_queries, queries_at, unchain
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Place, Slab, load_tile, multiply, tile_of
from hybridattn.ops.rows.triton.visibility import (
    KeyTile,
    Sight,
    Walk,
    first_key,
    keys_at,
    queries_that_may_see,
    sees,
    walk_of,
)


class Sum(NamedTuple):
    """A gradient of keys or values."""

    rows: Any  # float32, or int64 where there are peaks
    peaks: Any  # the bits of each row's largest term, or None
    closing: None = None


class _Tile(NamedTuple):
    """A tile of keys, and the range of its sequence's queries that may see them."""

    sequence: Sequence
    keys: KeyTile
    first_token: Any
    end_token: Any


@kernel
def key_gradients(
    x: Operands,
    source: Source,
    sight: Sight,
    statistics: Stored,
    tiling: Tiling,
    tiles: tl.int64,
    grad_k: Sum,
    grad_k_rope: Sum,
    grad_v: Sum,
    whole: tl.float32,
) -> None:
    slab, program = tl.program_id(0) % tiling.slabs, tl.program_id(0) // tiling.slabs
    tile = _find_tile(source, sight, program % tiles, (program // tiles).to(tl.int32), tiling)
    place = tile.keys.place
    if tl.max(place.live.to(tl.int32)) > 0:
        total, rope_total, value_total = _sum_over_queries(x, sight, statistics, tile, slab, tiling)
        contended: tl.constexpr = sight.indices is not None or source.page_table is not None
        _add(grad_k, place, slab, total, whole, contended)
        if x.has_rope:
            _add(grad_k_rope, place, slab, rope_total, whole, contended)
        if tiling.own_values:
            _add(grad_v, place, slab, value_total, whole, contended)


@triton.jit
def _find_tile(source: Source, sight: Sight, tile: tl.tensor, key_head: tl.tensor, tiling: Tiling) -> _Tile:
    """Tiles cover each query's selection if there is one, and otherwise each sequence's keys."""
    if sight.indices is not None:
        in_selection = tl.cdiv(unseal(sight.selected).to(tl.int32), tiling.keys)
        number, token = find_tile(source.queries, tile // in_selection, 1)
        sequence, first_token = open_sequence(source, number), token.to(tl.int32)
        queries = queries_at(sight, sequence, first_token, 0, tl.arange(0, tiling.rows), tiling)
        walk, first = walk_of(sight, queries, first_token), (tile % in_selection).to(tl.int32) * tiling.keys
        end_token = first_token + 1
    else:
        number, offset = find_tile(source.keys, tile, tiling.keys)
        sequence = open_sequence(source, number)
        first = tl.minimum(offset + first_key(sight, sequence), sequence.length).to(tl.int32)
        walk = Walk(0, first, sequence.length, first, sequence.length)
        first_token, end_token = queries_that_may_see(sight, sequence, first, tiling.keys)
    keys = keys_at(source, sight, sequence, walk, key_head, first + tl.arange(0, tiling.keys))
    return _Tile(sequence, keys, first_token, end_token)


@triton.jit
def _sum_over_queries(
    x: Operands,
    sight: Sight,
    statistics: Stored,
    tile: _Tile,
    slab: tl.tensor,
    tiling: Tiling,
) -> tl.tuple:
    """The gradients of a tile's main halves, rope halves and own values."""
    k = load_keys(x, tile.keys.place, 0)
    v = load_values(x, k, tiling)
    total, rope_total = tl.zeros(k.main.shape, tl.float32), tl.zeros(k.rope.shape, tl.float32)
    value_total = tl.zeros(v.tile.shape, tl.float32)
    blocks: tl.constexpr = tiling.group_blocks
    for count in range(tl.cdiv(tile.end_token - tile.first_token, tiling.tokens) * blocks):
        step = tl.full((), count, tl.int32)
        token, head_block = (
            tile.first_token + step // blocks * tiling.tokens,
            k.place.head * blocks + step % blocks,
        )
        queries = queries_at(sight, tile.sequence, token, head_block, tl.arange(0, tiling.rows), tiling)
        q, seed = load_queries(x, queries.place, 0), load_tile(x.grad_out, queries.place, 0, k.main.dtype)
        rows = load_statistics(statistics, queries.place)
        scores, pulls = scores_and_pulls(x, tile.sequence, q, Slab(seed, queries.place), k, v, 1, tiling)
        weights, grad_scores = through_softmax(x, scores, pulls, sees(sight, queries, tile.keys, 1), rows, 1)
        if tiling.slabs > 1:
            q = load_queries(x, queries.place, slab)
            seed = load_tile(x.grad_out, queries.place, slab, k.main.dtype)
        total = multiply(grad_scores, q.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, q.rope, rope_total)
        if tiling.own_values:
            value_total = multiply(weights, seed, value_total)
        else:
            total = multiply(weights, seed, unchain(total, tile.sequence, tiling))
    return total, rope_total, value_total


@triton.jit
def _add(
    gradient: Sum, place: Place, slab: tl.tensor, terms: tl.tensor, whole: tl.tensor, contended: tl.constexpr
) -> None:
    """With peaks, `whole` is the integer that stands for a row's peak, or 0 while peaks are being found."""
    pointers, mask = tile_of(gradient.rows, place, slab)
    if not contended:
        tl.store(pointers, terms, mask)
    elif gradient.peaks is None:
        tl.atomic_add(pointers, terms, mask, sem="relaxed")
    else:
        peaks = at(gradient.peaks, (place.page, place.row, place.head))
        if whole == 0:
            # Compared as integers, NaN is the largest, and so reaches the gradient.
            largest = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
            tl.atomic_max(peaks, largest, place.live, sem="relaxed")
        else:
            peak = tl.load(peaks, place.live, 0).to(tl.float32, bitcast=True)
            fractions = terms / tl.where(peak == 0, 1.0, peak)[:, None] * whole
            tl.atomic_add(pointers, fractions.to(tl.int64), mask, sem="relaxed")
