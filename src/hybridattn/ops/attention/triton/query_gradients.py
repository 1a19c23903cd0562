"""The gradients of attention's queries. Their kernel also leaves each row's statistics for that of the keys.

A weight is recomputed as `exp2((score - anchor) * scale * LOG2_E - offset)`, and its logit's gradient is
`weight * (pull - delta)`, where the *pull* is the product of the output's gradient with the key's value.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import at, is_given, only_if
from hybridattn.ops.attention.triton.scores import (
    RECENT_STAGES,
    Halves,
    Operands,
    add_products,
    find_query_tile,
    key_head_of,
    load_keys,
    load_queries,
    queries_at,
    score,
    unchain,
)
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.work import Softmax, weigh
from hybridattn.ops.merge.triton import normalise
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Place, Rows, Slab, load_tile, multiply, store_tile
from hybridattn.ops.rows.triton.visibility import (
    QueryTile,
    Sight,
    Walk,
    drop_unseen,
    keys_at,
    reopen,
    sees,
    walk_of,
)

# Above these, for float32 and for 16-bit inputs, an LSE has too few bits left for the weights.
_LARGE_LSE, _LARGE_LSE_IN_16_BITS = tl.constexpr(32.0), tl.constexpr(1024.0)


class Upstream(NamedTuple):
    """What the call knows of each query: views [B,T,H], and the sinks."""

    lse: Any
    delta: Any
    grad_lse: Any
    sinks: Any
    closing: None = None


class Statistics(NamedTuple):
    """For each row of a tile."""

    anchor: Any
    offset: Any
    delta: Any


class Stored(NamedTuple):
    """Views [B,T,H] of every query's `Statistics`."""

    anchor: Any
    offset: Any
    delta: Any
    closing: None = None


class _Tile(NamedTuple):
    """A tile of queries, with what it keeps while it walks its keys."""

    sequence: Sequence
    queries: QueryTile
    q: Halves
    grad_out: Slab
    walk: Walk
    key_head: Any


@triton.jit
def load_values(x: Operands, k: Halves, tiling: Tiling) -> Slab:
    return Slab(load_tile(x.v, k.place, 0, k.main.dtype) if tiling.own_values else k.main, k.place)


@triton.jit
def scores_and_pulls(
    x: Operands,
    sequence: Sequence,
    q: Halves,
    grad_out: Slab,
    k: Halves,
    v: Slab,
    query_axis: tl.constexpr,
    tiling: Tiling,
) -> tl.tuple:
    scores = score(x, q, k, query_axis, tiling)
    pulls = add_products(tl.zeros(scores.shape, tl.float32), grad_out, x.grad_out, v, x.v, query_axis)
    return unchain(scores, sequence, tiling), unchain(pulls, sequence, tiling)


@triton.jit
def through_softmax(
    x: Operands,
    scores: tl.tensor,
    pulls: tl.tensor,
    seen: tl.tensor,
    rows: Statistics,
    query_axis: tl.constexpr,
) -> tl.tuple:
    """The weights, and the gradients of the products of queries with keys."""
    key_axis: tl.constexpr = 1 - query_axis
    exponents = (scores - tl.expand_dims(rows.anchor, key_axis)) * (x.scale * LOG2_E)
    weights = tl.where(seen, tl.exp2(exponents - tl.expand_dims(rows.offset, key_axis)), 0.0)
    grad_logits = weights * (pulls - tl.expand_dims(rows.delta, key_axis))
    return weights, tl.where(seen, grad_logits * (x.scale * x.sign), 0.0)


@triton.jit
def load_statistics(statistics: Stored, place: Place) -> Statistics:
    """Rows that are not live get weights of zero."""
    index = (place.page, place.row, place.head)
    return Statistics(
        tl.load(at(statistics.anchor, index), place.live, 0.0),
        tl.load(at(statistics.offset, index), place.live, float("inf")),
        tl.load(at(statistics.delta, index), place.live, 0.0),
    )


@kernel
def query_gradients(
    x: Operands,
    source: Source,
    sight: Sight,
    statistics: Stored,
    tiling: Tiling,
    tiles: tl.int64,
    upstream: Upstream,
    grad_q: Rows,
    grad_q_rope: Rows,
    recent_x: Operands,  # None without a second source, like the next two
    recent_source: Source,
    recent_sight: Sight,
) -> None:
    number, token, head_block, slab = find_query_tile(source, tiles, tiling)
    sequence = open_sequence(source, number)
    if token < sequence.queries:
        queries = queries_at(sight, sequence, token, head_block, tl.arange(0, tiling.rows), tiling)
        place, q = queries.place, load_queries(x, queries.place, 0)
        seed = Slab(load_tile(x.grad_out, place, 0, q.main.dtype), place)
        tile = _Tile(
            sequence, queries, q, seed, walk_of(sight, queries, token), key_head_of(head_block, tiling)
        )
        rows = _find_statistics(
            x, source, sight, recent_x, recent_source, recent_sight, tile, upstream, tiling
        )
        for field in tl.static_range(3):
            pointers = at(statistics[field], (place.page, place.row, place.head))
            tl.store(pointers, rows[field], only_if(slab == 0, place.live))
        totals = tl.zeros(q.main.shape, tl.float32), tl.zeros(q.rope.shape, tl.float32)
        totals = _sum_over_keys(totals, x, source, sight, tile, rows, slab, None, tiling)
        if is_given(recent_source):
            other = _turn_to(recent_source, recent_sight, tile)
            totals = _sum_over_keys(
                totals, recent_x, recent_source, recent_sight, other, rows, slab, RECENT_STAGES, tiling
            )
        total, rope_total = totals
        store_tile(grad_q, place, slab, total)
        if x.has_rope:
            store_tile(grad_q_rope, place, slab, rope_total)


@triton.jit
def _turn_to(source: Source, sight: Sight, tile: _Tile) -> _Tile:
    """The tile as it meets another source of rows."""
    sequence, queries = reopen(source, sight, tile.sequence, tile.queries)
    return _Tile(
        sequence, queries, tile.q, tile.grad_out, walk_of(sight, queries, tile.walk.token), tile.key_head
    )


@triton.jit
def _meet_keys(
    x: Operands, source: Source, sight: Sight, tile: _Tile, entry: tl.tensor, tiling: Tiling
) -> tl.tuple:
    """The tile of keys from `entry` on, which queries see them, and the scores and pulls."""
    keys = keys_at(source, sight, tile.sequence, tile.walk, tile.key_head, entry + tl.arange(0, tiling.keys))
    keys = drop_unseen(sight, tile.queries, keys)
    k = load_keys(x, keys.place, 0)
    scores, pulls = scores_and_pulls(
        x, tile.sequence, tile.q, tile.grad_out, k, load_values(x, k, tiling), 0, tiling
    )
    return k, sees(sight, tile.queries, keys, 0), scores, pulls


@triton.jit
def _remeasure(
    sums: tl.tuple, x: Operands, source: Source, sight: Sight, tile: _Tile, tiling: Tiling
) -> tl.tuple:
    """Adds a source's keys to the rows' softmax, and to their weighted sums of pulls."""
    softmax, total_pull = sums
    for entry in tl.range(tile.walk.first, tile.walk.end, tiling.keys, num_stages=1):
        _k, seen, scores, pulls = _meet_keys(x, source, sight, tile, entry, tiling)
        weights, kept, softmax = weigh(tl.where(seen, scores, -float("inf")), softmax, x.scale, tl.float32)
        total_pull = total_pull * kept + tl.sum(tl.where(seen, weights * pulls, 0.0), 1)
    return softmax, total_pull


@triton.jit
def _find_statistics(
    x: Operands,
    source: Source,
    sight: Sight,
    recent_x: Operands,
    recent_source: Source,
    recent_sight: Sight,
    tile: _Tile,
    upstream: Upstream,
    tiling: Tiling,
) -> Statistics:
    """Most rows take theirs from the forward pass. Those with large logits walk their keys once more."""
    place = tile.queries.place
    index = (place.page, place.row, place.head)
    lse = tl.load(at(upstream.lse, index), place.live, float("inf"))
    anchor, offset = tl.zeros(lse.shape, tl.float32), lse * LOG2_E
    delta = tl.load(at(upstream.delta, index), place.live, 0.0)
    limit: tl.constexpr = _LARGE_LSE if tile.q.main.dtype == tl.float32 else _LARGE_LSE_IN_16_BITS
    large = (tl.abs(lse) > limit) & (tl.abs(lse) < float("inf"))
    if tl.max(large.to(tl.int32), 0) > 0:
        sums = _remeasure(
            (Softmax(anchor - float("inf"), anchor, anchor), anchor), x, source, sight, tile, tiling
        )
        if is_given(recent_source):
            other = _turn_to(recent_source, recent_sight, tile)
            sums = _remeasure(sums, recent_x, recent_source, recent_sight, other, tiling)
        softmax, total_pull = sums
        factor, _lse = normalise(softmax.peak, x.scale, softmax.mass, upstream.sinks, place.head, place.live)
        anchor = tl.where(large, softmax.peak, anchor)
        offset = tl.where(large, tl.log2(tl.where(large, softmax.mass, 1.0)), offset)
        delta = tl.where(large, total_pull * factor, delta)
    return Statistics(anchor, offset, delta - tl.load(at(upstream.grad_lse, index), place.live, 0.0))


@triton.jit
def _sum_over_keys(
    totals: tl.tuple,
    x: Operands,
    source: Source,
    sight: Sight,
    tile: _Tile,
    rows: Statistics,
    slab: tl.tensor,
    stages: tl.constexpr,
    tiling: Tiling,
) -> tl.tuple:
    """Adds a source's keys to the gradients of a tile's main and rope halves."""
    total, rope_total = totals
    for entry in tl.range(tile.walk.first, tile.walk.end, tiling.keys, num_stages=stages):
        k, seen, scores, pulls = _meet_keys(x, source, sight, tile, entry, tiling)
        _weights, grad_scores = through_softmax(x, scores, pulls, seen, rows, 0)
        if tiling.slabs > 1:
            k = load_keys(x, k.place, slab)
        total = multiply(grad_scores, k.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, k.rope, rope_total)
    return total, rope_total
