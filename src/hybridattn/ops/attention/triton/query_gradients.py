"""The gradients of attention's queries. Their kernel leaves statistics or factors for that of the keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import is_given, only_if, unseal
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
from hybridattn.ops.attention.triton.selected_gradients import GRAD_SCORES, WEIGHTS, Factors, factors_at
from hybridattn.ops.attention.triton.statistics import (
    Statistics,
    Stored,
    Upstream,
    inherit_statistics,
    measure,
    nothing_measured,
    replace_statistics,
    store_statistics,
    through_softmax,
    with_lse_gradient,
)
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Rows, Slab, load_tile, multiply, store_tile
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
    factors: Factors,  # None unless selected keys get gradients
    recent_x: Operands,  # None without a second source, like the next two
    recent_source: Source,
    recent_sight: Sight,
) -> None:
    first_task = unseal(factors.first_task) if is_given(factors) else 0
    number, token, head_block, slab = find_query_tile(source, tiles, tiling, first_task)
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
        if slab == 0:
            store_statistics(statistics, place, rows)
        totals = tl.zeros(q.main.shape, tl.float32), tl.zeros(q.rope.shape, tl.float32)
        totals = _sum_over_keys(totals, x, source, sight, tile, rows, factors, slab, None, tiling)
        if is_given(recent_source):
            other = _turn_to(recent_source, recent_sight, tile)
            totals = _sum_over_keys(
                totals, recent_x, recent_source, recent_sight, other, rows, None, slab, RECENT_STAGES, tiling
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
    for entry in tl.range(tile.walk.first, tile.walk.end, tiling.keys, num_stages=1):
        _k, seen, scores, pulls = _meet_keys(x, source, sight, tile, entry, tiling)
        sums = measure(sums, x, scores, pulls, seen)
    return sums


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
    rows, large = inherit_statistics(upstream, place, tile.q.main.dtype)
    if tl.max(large.to(tl.int32), 0) > 0:
        sums = _remeasure(nothing_measured(rows), x, source, sight, tile, tiling)
        if is_given(recent_source):
            other = _turn_to(recent_source, recent_sight, tile)
            sums = _remeasure(sums, recent_x, recent_source, recent_sight, other, tiling)
        rows = replace_statistics(rows, large, sums, x, upstream, place)
    return with_lse_gradient(rows, upstream, place)


@triton.jit
def _sum_over_keys(
    totals: tl.tuple,
    x: Operands,
    source: Source,
    sight: Sight,
    tile: _Tile,
    rows: Statistics,
    factors: Factors,
    slab: tl.tensor,
    stages: tl.constexpr,
    tiling: Tiling,
) -> tl.tuple:
    """Adds a source's keys to the gradients of a tile's main and rope halves."""
    total, rope_total = totals
    for entry in tl.range(tile.walk.first, tile.walk.end, tiling.keys, num_stages=stages):
        k, seen, scores, pulls = _meet_keys(x, source, sight, tile, entry, tiling)
        weights, grad_scores = through_softmax(x, scores, pulls, seen, rows, 0)
        if is_given(factors):
            task, place = tl.program_id(0) // (tiling.slabs * tiling.group_blocks), tile.queries.place
            entries, stored = entry + tl.arange(0, tiling.keys), only_if(slab == 0, place.live)[:, None]
            tl.store(factors_at(factors, task, WEIGHTS, place, entries, tiling), weights, stored)
            tl.store(factors_at(factors, task, GRAD_SCORES, place, entries, tiling), grad_scores, stored)
        if tiling.slabs > 1:
            k = load_keys(x, k.place, slab)
        total = multiply(grad_scores, k.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, k.rope, rope_total)
    return total, rope_total
