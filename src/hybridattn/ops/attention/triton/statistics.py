"""The softmax in attention's backward kernels: each row's statistics, and the weights that follow from them.

A weight is recomputed as `exp2((score - anchor) * scale * LOG2_E - offset)`, and its logit's gradient is
`weight * (pull - delta)`, where the *pull* is the product of the output's gradient with the key's value.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.launch import kernel, program_index
from hybridattn.backends.triton.views import View, at
from hybridattn.ops.attention.triton.scores import Operands
from hybridattn.ops.attention.triton.work import Softmax, weigh
from hybridattn.ops.merge.triton import normalise
from hybridattn.ops.rows.triton.tiles import Place, Rows, load_tile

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


@kernel
def find_deltas(
    grad_out: Rows,
    out: Rows,
    deltas: View,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """A row's `delta` is its weighted mean of pulls: its output times that output's gradient."""
    number = program_index() * rows + tl.arange(0, rows)
    place = Place(number // heads // tokens, number // heads % tokens, number % heads, number < count)
    products = tl.zeros((rows, out.tile), tl.float32)
    for slab in range((out.width + out.tile - 1) // out.tile):
        products += load_tile(grad_out, place, slab, tl.float32) * load_tile(out, place, slab, tl.float32)
    tl.store(at(deltas, (place.page, place.row, place.head)), tl.sum(products, 1), place.live)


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
    weights = tl.where(seen, weights_of(x, scores, rows, query_axis), 0.0)
    return weights, tl.where(seen, score_gradients(x, weights, pulls, rows.delta, query_axis), 0.0)


@triton.jit
def weights_of(x: Operands, scores: tl.tensor, rows: Statistics, query_axis: tl.constexpr) -> tl.tensor:
    exponents = (scores - tl.expand_dims(rows.anchor, 1 - query_axis)) * (x.scale * LOG2_E)
    return tl.exp2(exponents - tl.expand_dims(rows.offset, 1 - query_axis))


@triton.jit
def score_gradients(
    x: Operands, weights: tl.tensor, pulls: tl.tensor, delta: tl.tensor, query_axis: tl.constexpr
) -> tl.tensor:
    return weights * (pulls - tl.expand_dims(delta, 1 - query_axis)) * (x.scale * x.sign)


@triton.jit
def store_statistics(statistics: Stored, place: Place, rows: Statistics) -> None:
    for field in tl.static_range(3):
        tl.store(at(statistics[field], (place.page, place.row, place.head)), rows[field], place.live)


@triton.jit
def load_statistics(statistics: Stored, place: Place) -> Statistics:
    """Rows that are not live get weights of zero."""
    index = (place.page, place.row, place.head)
    return Statistics(
        tl.load(at(statistics.anchor, index), place.live, 0.0),
        tl.load(at(statistics.offset, index), place.live, float("inf")),
        tl.load(at(statistics.delta, index), place.live, 0.0),
    )


@triton.jit
def inherit_statistics(upstream: Upstream, place: Place, dtype: tl.constexpr) -> tl.tuple:
    """The statistics that the forward pass left, and which rows have logits too large to rely on them."""
    index = (place.page, place.row, place.head)
    lse = tl.load(at(upstream.lse, index), place.live, float("inf"))
    delta = tl.load(at(upstream.delta, index), place.live, 0.0)
    limit: tl.constexpr = _LARGE_LSE if dtype == tl.float32 else _LARGE_LSE_IN_16_BITS
    large = (tl.abs(lse) > limit) & (tl.abs(lse) < float("inf"))
    return Statistics((place.head * 0).to(tl.float32), lse * LOG2_E, delta), large


@triton.jit
def nothing_measured(inherited: Statistics) -> tl.tuple:
    zeros = inherited.anchor
    return Softmax(zeros - float("inf"), zeros, zeros), zeros


@triton.jit
def measure(sums: tl.tuple, x: Operands, scores: tl.tensor, pulls: tl.tensor, seen: tl.tensor) -> tl.tuple:
    """Adds a tile of keys to the rows' softmax, and to their weighted sums of pulls."""
    softmax, total_pull = sums
    weights, kept, softmax = weigh(tl.where(seen, scores, -float("inf")), softmax, x.scale, tl.float32)
    return softmax, total_pull * kept + tl.sum(tl.where(seen, weights * pulls, 0.0), 1)


@triton.jit
def replace_statistics(
    rows: Statistics, large: tl.tensor, sums: tl.tuple, x: Operands, upstream: Upstream, place: Place
) -> Statistics:
    """Gives the `large` rows what `measure` has found over all their keys."""
    softmax, total_pull = sums
    factor, _lse = normalise(softmax.peak, x.scale, softmax.mass, upstream.sinks, place.head, place.live)
    return Statistics(
        tl.where(large, softmax.peak, rows.anchor),
        tl.where(large, tl.log2(tl.where(large, softmax.mass, 1.0)), rows.offset),
        tl.where(large, total_pull * factor, rows.delta),
    )


@triton.jit
def with_lse_gradient(rows: Statistics, upstream: Upstream, place: Place) -> Statistics:
    grad_lse = tl.load(at(upstream.grad_lse, (place.page, place.row, place.head)), place.live, 0.0)
    return Statistics(rows.anchor, rows.offset, rows.delta - grad_lse)
