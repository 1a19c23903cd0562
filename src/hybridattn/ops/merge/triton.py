"""Merging by log-sum-exp on GPUs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.merge.records import Merge, MergeBackward, Merged, MergeGradients
from hybridattn.ops.rows.triton.tiles import Place, Rows, load_tile, rows_of, store_tile

_NUMBERS_IN_TILE = 2048
_PARTS_AT_ONCE = tl.constexpr(4)


class Parts(NamedTuple):
    """Results over some keys each."""

    out: Any  # [rows,parts,H,V]
    lses: Any  # [rows,parts,H]
    closing: None = None


@planned
def merge_attention(call: Merge, results: Merged) -> None:
    _launch(_merge, call, vectors={"out": results.out[:, None]}, scalars={"lse": results.lse})


def merge_attention_backward(call: MergeBackward, gradients: MergeGradients) -> None:
    vectors = {"grad_out": call.grad_out[:, None], "grad_outputs": gradients.grad_outputs.transpose(0, 1)}
    scalars = {
        "grad_lse": call.grad_lse,
        "grad_lses": gradients.grad_lses.transpose(0, 1),
        "grad_sinks": gradients.grad_sinks,
    }
    _launch(_merge_backward, call.forward, vectors=vectors, scalars=scalars)


def _launch(function: Any, call: Merge, *, vectors: dict[str, Tensor], scalars: dict[str, Tensor]) -> None:
    """Each program takes `at_once` of the rows' heads."""
    outputs, lses, sinks = call.outputs, call.lses, call.sinks
    count, rows, heads, width = outputs.shape
    channels = min(tile_width(width), 512)
    at_once = _NUMBERS_IN_TILE // channels
    launch(
        function,
        cdiv(rows * heads, at_once),
        outputs.device,
        parts=Parts(rows_of(outputs.transpose(0, 1), channels), view(lses.transpose(0, 1), vectorize=False)),
        sinks=view(sinks, vectorize=False),
        **{name: rows_of(x, channels) for name, x in vectors.items()},
        **{name: view(x, vectorize=False) for name, x in scalars.items()},
        count=count,
        rows=rows,
        heads=heads,
        at_once=at_once,
        num_warps=8,
    )


@triton.jit
def normalise(
    peak: tl.tensor, scale: tl.tensor, mass: tl.tensor, sinks: View, head: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """For weights relative to `peak * scale` that sum to `mass`: their softmax's factor, and their LSE."""
    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    lse = tl.fma(peak, scale, tl.log(mass))
    if sinks is not None:
        sink = tl.load(at(sinks, (head,)), live, 0.0).to(tl.float32)
        mass += tl.exp(tl.fma(tl.where(empty, 0.0, -peak), scale, sink))
    return tl.where(empty, 0.0, 1.0 / mass), lse


@triton.jit
def _load_across(
    numbers: View, place: Place, part: tl.tensor, live: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """[rows, parts] numbers."""
    starts = at(numbers, (place.page, place.row, place.head))
    pointers = at(View(starts[:, None], numbers.strides, numbers.alignment), (0, part))
    return tl.load(pointers, live, other).to(tl.float32)


@triton.jit
def _weigh_parts(parts: Parts, place: Place, count: tl.tensor, at_once: tl.constexpr) -> tl.tuple:
    """The highest peak, a finite stand-in for it, and the parts' mass relative to that."""
    peak = tl.full(place.live.shape, -float("inf"), tl.float32)
    anchor, mass = tl.zeros(peak.shape, tl.float32), tl.zeros(peak.shape, tl.float32)
    for first in range(0, count, at_once):
        part = tl.arange(0, at_once)[None, :] + first
        live = place.live[:, None] & (part < count)
        peaks = _load_across(parts.lses, place, part, live, -float("inf"))
        higher = tl.maximum(peak, tl.max(peaks, 1))
        anchor = tl.where(higher == -float("inf"), 0.0, higher)
        weights = tl.exp(peaks - anchor[:, None])
        mass = mass * tl.exp(peak - anchor) + tl.sum(weights, 1)
        peak = higher
    return peak, anchor, mass


@triton.jit
def _weigh_part(parts: Parts, place: Place, anchor: tl.tensor) -> tl.tuple:
    """One part's mass relative to `anchor`, and whether it had no keys."""
    index = (place.page, place.row, place.head)
    peak = tl.load(at(parts.lses, index), place.live, -float("inf")).to(tl.float32)
    weight = tl.exp(peak - anchor)
    return weight, peak == -float("inf")


@triton.jit
def _load_output(parts: Parts, place: Place, slab: tl.tensor, empty: tl.tensor) -> tl.tensor:
    return tl.where(empty[:, None], 0.0, load_tile(parts.out, place, slab, tl.float32))


@triton.jit
def _merge_parts(
    parts: Parts, place: Place, count: tl.tensor, slab: tl.tensor, sinks: View, at_once: tl.constexpr
) -> tl.tuple:
    """Merges `count` parts from `place.row` on, in order. Returns a tile of the output, and the LSE."""
    peak, anchor, mass = _weigh_parts(parts, place, count, at_once * at_once)
    total = tl.zeros((peak.shape[0], parts.out.tile), tl.float32)
    for first in range(0, count, at_once):
        for offset in tl.static_range(at_once):  # Unrolled, the parts' loads overlap.
            part = Place(
                place.page,
                place.row + first + offset,
                place.head,
                only_if(first + offset < count, place.live),
            )
            weight, empty = _weigh_part(parts, part, anchor)
            total += weight[:, None] * _load_output(parts, part, slab, empty)
    factor, merged_lse = normalise(peak, 1.0, mass, sinks, place.head, place.live)
    return total * factor[:, None], merged_lse


@triton.jit
def _place_heads(rows: tl.tensor, heads: tl.tensor, at_once: tl.constexpr) -> Place:
    number = program_index() * at_once + tl.arange(0, at_once)
    return Place(number // heads, number * 0, number % heads, number < rows * heads)


@kernel
def _merge(
    parts: Parts,
    sinks: View,
    out: Rows,
    lse: View,
    count: tl.int64,
    rows: tl.int64,
    heads: tl.int64,
    at_once: tl.constexpr,
) -> None:
    place = _place_heads(rows, heads, at_once)
    for slab in range(tl.cdiv(max(out.width, 1), out.tile)):
        merged, merged_lse = _merge_parts(parts, place, count, slab, sinks, _PARTS_AT_ONCE)
        store_tile(out, place, slab, merged)
        tl.store(at(lse, (place.page, place.head)), merged_lse, place.live)


@triton.jit
def _pull(parts: Parts, part: Place, empty: tl.tensor, grad_out: Rows, place: Place) -> tl.tensor:
    """The product of a part's output with the merged output's gradient."""
    pull = tl.zeros(place.live.shape, tl.float32)
    for slab in range(tl.cdiv(grad_out.width, grad_out.tile)):
        pull += tl.sum(
            _load_output(parts, part, slab, empty) * load_tile(grad_out, place, slab, tl.float32), 1
        )
    return pull


@kernel
def _merge_backward(
    parts: Parts,
    sinks: View,
    grad_out: Rows,
    grad_outputs: Rows,
    grad_lse: View,
    grad_lses: View,
    grad_sinks: View,
    count: tl.int64,
    rows: tl.int64,
    heads: tl.int64,
    at_once: tl.constexpr,
) -> None:
    place = _place_heads(rows, heads, at_once)
    row, head, live = place.page, place.head, place.live
    peak, anchor, mass = _weigh_parts(parts, place, count, _PARTS_AT_ONCE)
    factor, merged_lse = normalise(peak, 1.0, mass, sinks, head, live)
    mean_pull = tl.zeros(mass.shape, tl.float32)
    for number in tl.range(count, disable_licm=True):
        part = Place(row, place.row + number, head, live)
        weight, empty = _weigh_part(parts, part, anchor)
        mean_pull += weight * factor * _pull(parts, part, empty, grad_out, place)

    through_lse = tl.load(at(grad_lse, (row, head)), live, 0.0) / tl.where(mass == 0, 1.0, mass)
    for number in tl.range(count, disable_licm=True):
        part = Place(row, place.row + number, head, live)
        weight, empty = _weigh_part(parts, part, anchor)
        gradient = weight * (factor * (_pull(parts, part, empty, grad_out, place) - mean_pull) + through_lse)
        tl.store(at(grad_lses, (row, number, head)), tl.where(empty, 0.0, gradient), live)
        for slab in range(tl.cdiv(grad_out.width, grad_out.tile)):
            share = (weight * factor)[:, None] * load_tile(grad_out, place, slab, tl.float32)
            store_tile(grad_outputs, part, slab, share)

    sink_share = tl.zeros(mass.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(at(sinks, (head,)), live, 0.0).to(tl.float32)
        sink_share = tl.sigmoid(sink - tl.where(mass == 0, 0.0, merged_lse))
    tl.store(at(grad_sinks, (row, head)), -sink_share * mean_pull, live)
