"""All the gradients of sparse attention over latents, in one kernel for Hopper.

A program takes 64 heads of one query. Their rows and their outputs' gradients stay in shared memory. Their
own gradients stay in the registers of two groups of warps, which each hold half the columns of every product.
That leaves room for one tile of keys. The next is copied in while this one's gradients are added atomically.
"""

import functools
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import is_given
from hybridattn.ops.attention.triton import warp_groups as groups
from hybridattn.ops.attention.triton.scores import (
    Operands,
    find_query_tile,
    key_head_of,
    queries_at,
    with_sign,
)
from hybridattn.ops.attention.triton.statistics import (
    Statistics,
    Upstream,
    inherit_statistics,
    measure,
    nothing_measured,
    replace_statistics,
    through_softmax,
    with_lse_gradient,
)
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.warp_groups import GROUP_ROWS, SWIZZLED, product_layout, stored_layout
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Place, Rows, cells_of
from hybridattn.ops.rows.triton.visibility import QueryTile, Sight, Walk, keys_at, reopen, walk_of

_KEYS = tl.constexpr(64)  # in a tile
_PIECE = tl.constexpr(128)  # channels of the keys' gradients that fit in the registers that are left
_SCORES = tl.constexpr(product_layout(_KEYS.value, 2))
_MOVED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_LISTED = tl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


class KeyGradients(NamedTuple):
    main: Any
    rope: Any
    closing: None = None


class _Buffers(NamedTuple):
    q: Any  # main and rope halves, like `k`
    k: Any
    grad_out: Any
    weights: Any
    grad_scores: Any


class _Listing(NamedTuple):
    """The query's keys in one source of rows."""

    sequence: Sequence
    walk: Walk
    key_head: Any


@functools.partial(kernel, jit=gluon.jit)
def sparse_gradients_on_hopper(
    x: Operands,
    source: Source,
    sight: Sight,
    tiling: Tiling,
    tiles: tl.int64,
    upstream: Upstream,
    grad_q: Rows,
    grad_q_rope: Rows,
    grad_k: KeyGradients,
    recent_x: Operands,  # None without a second source, like the next three
    recent_source: Source,
    recent_sight: Sight,
    grad_recent: KeyGradients,
) -> None:
    number, token, head_block, _slab = find_query_tile(source, tiles, tiling)
    sequence = open_sequence(source, number)
    if token < sequence.queries:
        buffers, queries = (
            _allocate(x),
            queries_at(sight, sequence, token, head_block, groups.rows_in(_MOVED), tiling),
        )
        groups.copy_halves(x, buffers.q, x.q, x.q_rope, queries.place, _MOVED)
        groups.copy_rows(buffers.grad_out, x.grad_out, queries.place, _MOVED)
        listing = _Listing(sequence, walk_of(sight, queries, token), key_head_of(head_block, tiling))
        if is_given(recent_source):
            recent = _turn_to(recent_source, recent_sight, listing, queries)

        place = queries_at(sight, sequence, token, head_block, groups.rows_in(_SCORES), tiling).place
        rows, large = inherit_statistics(upstream, place, buffers.grad_out.dtype)
        if gl.max(large.to(gl.int32), 0) > 0:
            sums = _remeasure(nothing_measured(rows), x, source, sight, listing, buffers)
            if is_given(recent_source):
                sums = _remeasure(sums, recent_x, recent_source, recent_sight, recent, buffers)
            rows = replace_statistics(rows, large, sums, x, upstream, place)
        rows = with_lse_gradient(rows, upstream, place)

        totals = groups.zeros(tiling.key_tile, 2), groups.zeros(tiling.rope_tile, 2)
        totals = _walk_keys(totals, x, source, sight, listing, buffers, rows, grad_k)
        if is_given(recent_source):
            totals = _walk_keys(
                totals, recent_x, recent_source, recent_sight, recent, buffers, rows, grad_recent
            )
        for half in gl.static_range(2 if x.has_rope else 1):
            row = groups.rows_in(stored_layout(totals[half].shape[1], 2))
            stored = queries_at(sight, sequence, token, head_block, row, tiling).place
            groups.store_rows(grad_q_rope if half else grad_q, stored, totals[half], 2)


@gluon.jit
def _allocate(x: Operands) -> _Buffers:
    dtype: tl.constexpr = x.q.view.pointer.dtype.element_ty
    return _Buffers(
        groups.halves_at(groups.allocate_halves(x, 1, GROUP_ROWS), 0),
        groups.halves_at(groups.allocate_halves(x, 1, _KEYS), 0),
        groups.allocate(x.grad_out, 1, GROUP_ROWS).index(0),
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, _KEYS], SWIZZLED),
        gl.allocate_shared_memory(dtype, [GROUP_ROWS, _KEYS], SWIZZLED),
    )


@gluon.jit
def _turn_to(source: Source, sight: Sight, listing: _Listing, queries: QueryTile) -> _Listing:
    sequence, own = reopen(source, sight, listing.sequence, queries)
    return _Listing(sequence, walk_of(sight, own, listing.walk.token), listing.key_head)


@gluon.jit
def _keys_from(source: Source, sight: Sight, listing: _Listing, entry: tl.tensor) -> Place:
    """All the rows of the tile are one query's, so it sees every key that is live."""
    entries = entry + gl.arange(0, _KEYS, _LISTED)
    return keys_at(source, sight, listing.sequence, listing.walk, listing.key_head, entries).place


@gluon.jit
def _as_rows(keys: Place, layout: tl.constexpr) -> Place:
    """Hands each thread the places of its rows. No gradient of latents has room for 2**31 of them."""
    by_row: tl.constexpr = gl.SliceLayout(1, layout)
    page, row = keys.page, gl.convert_layout(gl.where(keys.live, keys.row.to(gl.int32), -1), by_row)
    if len(page.shape) > 0:
        page = gl.convert_layout(page, by_row)
    return Place(page, row, keys.head, row >= 0)


@gluon.jit
def _copy_keys(x: Operands, buffers: _Buffers, keys: Place) -> None:
    tl.debug_barrier()  # Both groups are done with the last tile.
    groups.copy_halves(x, buffers.k, x.k, x.k_rope, _as_rows(keys, _MOVED), _MOVED)


@gluon.jit
def _start_tile(x: Operands, buffers: _Buffers, keys: Place) -> tl.tuple:
    """Which keys are seen, and their scores and pulls, which are under way."""
    seen = gl.convert_layout(keys.live, gl.SliceLayout(0, _SCORES))[None, :]
    groups.finish_copies()
    scores = groups.start_scores(x, buffers.q, buffers.k, 2)
    return seen, scores, groups.start_row_products(buffers.grad_out, buffers.k[0], 2)


@gluon.jit
def _remeasure(
    sums: tl.tuple, x: Operands, source: Source, sight: Sight, listing: _Listing, buffers: _Buffers
) -> tl.tuple:
    for entry in tl.range(listing.walk.first, listing.walk.end, _KEYS, disable_licm=True):
        keys = _keys_from(source, sight, listing, entry)
        _copy_keys(x, buffers, keys)
        seen, scores, pulls = _start_tile(x, buffers, keys)
        scores, pulls = hopper.warpgroup_mma_wait(0, (scores, pulls))
        sums = measure(sums, x, with_sign(scores, x), pulls, seen)
    return sums


@gluon.jit
def _walk_keys(
    totals: tl.tuple,
    x: Operands,
    source: Source,
    sight: Sight,
    listing: _Listing,
    buffers: _Buffers,
    rows: Statistics,
    gradients: KeyGradients,
) -> tl.tuple:
    """Adds to the gradients of one source's keys, and returns the queries' `totals` with those keys."""
    total, rope_total = totals
    keys = _keys_from(source, sight, listing, listing.walk.first)
    _copy_keys(x, buffers, keys)
    # Addresses that were hoisted out of the loop would not fit in the registers.
    for entry in tl.range(listing.walk.first, listing.walk.end, _KEYS, disable_licm=True):
        seen, scores, pulls = _start_tile(x, buffers, keys)
        following = _keys_from(source, sight, listing, entry + _KEYS)
        scores, pulls = hopper.warpgroup_mma_wait(0, (scores, pulls))
        weights, grad_scores = through_softmax(x, with_sign(scores, x), pulls, seen, rows, 0)
        buffers.weights.store(weights.to(buffers.weights.dtype))
        buffers.grad_scores.store(grad_scores.to(buffers.weights.dtype))
        groups.publish()
        summing = hopper.warpgroup_mma(buffers.grad_scores, buffers.k[0], total, is_async=True)
        if x.has_rope:
            rope_total = hopper.warpgroup_mma(buffers.grad_scores, buffers.k[1], rope_total)
        total = hopper.warpgroup_mma_wait(0, (summing,))
        _copy_keys(x, buffers, following)
        _add_key_gradients(x, buffers, keys, gradients)
        keys = following
    groups.finish_copies()
    return total, rope_total


@gluon.jit
def _add_key_gradients(x: Operands, buffers: _Buffers, keys: Place, gradients: KeyGradients) -> None:
    weights, grad_scores = buffers.weights.permute((1, 0)), buffers.grad_scores.permute((1, 0))
    place = _as_rows(keys, stored_layout(_PIECE, 2))
    for first in gl.static_range(0, x.q.tile, _PIECE):
        q, grad_out = buffers.q[0].slice(first, _PIECE, 1), buffers.grad_out.slice(first, _PIECE, 1)
        terms = hopper.warpgroup_mma(grad_scores, q, groups.zeros(_PIECE, 2), use_acc=False, is_async=True)
        _add(gradients.main, place, first, hopper.warpgroup_mma(weights, grad_out, terms))
    if x.has_rope:
        unused = groups.zeros(x.q_rope.tile, 2)
        rope_terms = hopper.warpgroup_mma(grad_scores, buffers.q[1], unused, use_acc=False)
        _add(gradients.rope, _as_rows(place, stored_layout(x.q_rope.tile, 2)), 0, rope_terms)


@gluon.jit
def _add(gradient: Rows, place: Place, first: tl.constexpr, terms: tl.tensor) -> None:
    layout: tl.constexpr = stored_layout(terms.shape[1], 2)
    channel = gl.arange(first, first + terms.shape[1], gl.SliceLayout(0, layout))
    pointers, mask = cells_of(gradient, place, channel)
    gl.atomic_add(pointers, gl.convert_layout(terms, layout), mask, sem="relaxed")
