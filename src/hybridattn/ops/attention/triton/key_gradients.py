"""The gradients of dense attention's keys and values. A tile of keys sums over its group of query heads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import find_tile
from hybridattn.backends.triton.launch import kernel
from hybridattn.ops.attention.triton.key_sums import Sum, add_terms
from hybridattn.ops.attention.triton.query_gradients import load_values, scores_and_pulls
from hybridattn.ops.attention.triton.scores import (
    Operands,
    load_keys,
    load_queries,
    queries_at,
    tile_and_key_head,
    unchain,
)
from hybridattn.ops.attention.triton.statistics import Stored, load_statistics, through_softmax
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Slab, load_tile, multiply
from hybridattn.ops.rows.triton.visibility import (
    KeyTile,
    QueryTile,
    Sight,
    Walk,
    first_key,
    keys_at,
    queries_that_may_see,
    sees,
)


class Span(NamedTuple):
    """A tile of keys from `walk.first` on, and the range of its sequence's queries that may see them."""

    sequence: Sequence
    walk: Walk
    key_head: Any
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
) -> None:
    slab, span = tl.program_id(0) % tiling.slabs, find_key_tile(source, sight, tiles, tiling)
    entries = span.walk.first + tl.arange(0, tiling.keys)
    keys = keys_at(source, sight, span.sequence, span.walk, span.key_head, entries)
    place = keys.place
    if tl.max(place.live.to(tl.int32)) > 0:
        total, rope_total, value_total = _sum_over_queries(x, sight, statistics, span, keys, slab, tiling)
        contended: tl.constexpr = source.page_table is not None
        add_terms(grad_k, place, slab, total, contended)
        if x.has_rope:
            add_terms(grad_k_rope, place, slab, rope_total, contended)
        if tiling.own_values:
            add_terms(grad_v, place, slab, value_total, contended)


@triton.jit
def find_key_tile(source: Source, sight: Sight, tiles: tl.tensor, tiling: Tiling) -> Span:
    tile, key_head = tile_and_key_head(tl.program_id(0) // tiling.slabs, tiles, tiling)
    number, offset = find_tile(source.keys, tile, tiling.keys)
    sequence = open_sequence(source, number)
    first = tl.minimum(offset + first_key(sight, sequence), sequence.length).to(tl.int32)
    walk = Walk(0, first, sequence.length, first, sequence.length)
    first_token, end_token = queries_that_may_see(sight, sequence, first, tiling.keys)
    return Span(sequence, walk, key_head, first_token, end_token)


@triton.jit
def count_steps(span: Span, tiling: Tiling) -> tl.tensor:
    return tl.cdiv(span.end_token - span.first_token, tiling.tokens) * tiling.group_blocks


@triton.jit
def queries_of_step(sight: Sight, span: Span, step: tl.tensor, row: tl.tensor, tiling: Tiling) -> QueryTile:
    token = span.first_token + step // tiling.group_blocks * tiling.tokens
    head_block = span.key_head * tiling.group_blocks + step % tiling.group_blocks
    return queries_at(sight, span.sequence, token, head_block, row, tiling)


@triton.jit
def _sum_over_queries(
    x: Operands,
    sight: Sight,
    statistics: Stored,
    span: Span,
    keys: KeyTile,
    slab: tl.tensor,
    tiling: Tiling,
) -> tl.tuple:
    """The gradients of a tile's main halves, rope halves and own values."""
    k = load_keys(x, keys.place, 0)
    v = load_values(x, k, tiling)
    total, rope_total = tl.zeros(k.main.shape, tl.float32), tl.zeros(k.rope.shape, tl.float32)
    value_total = tl.zeros(v.tile.shape, tl.float32)
    for step in range(count_steps(span, tiling)):
        queries = queries_of_step(sight, span, tl.full((), step, tl.int32), tl.arange(0, tiling.rows), tiling)
        q, seed = load_queries(x, queries.place, 0), load_tile(x.grad_out, queries.place, 0, k.main.dtype)
        rows = load_statistics(statistics, queries.place)
        scores, pulls = scores_and_pulls(x, span.sequence, q, Slab(seed, queries.place), k, v, 1, tiling)
        weights, grad_scores = through_softmax(x, scores, pulls, sees(sight, queries, keys, 1), rows, 1)
        if tiling.slabs > 1:
            q = load_queries(x, queries.place, slab)
            seed = load_tile(x.grad_out, queries.place, slab, k.main.dtype)
        total = multiply(grad_scores, q.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, q.rope, rope_total)
        if tiling.own_values:
            value_total = multiply(weights, seed, value_total)
        else:
            total = multiply(weights, seed, unchain(total, span.sequence, tiling))
    return total, rope_total, value_total
