"""Merging by log-sum-exp on GPUs. Decoding merges its splits with the same functions."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.merge.records import Merge, MergeBackward, Merged, MergeGradients
from hybridattn.ops.rows.triton.tiles import Place, Rows, load_tile, rows_of, store_tile

_NUMBERS_IN_TILE = 2048
_PARTS_AT_ONCE = tl.constexpr(4)


def merge_attention(call: Merge, results: Merged) -> None:
    _launch(_merge, *call, [results.out[:, None]], [results.lse])


def merge_attention_backward(call: MergeBackward, gradients: MergeGradients) -> None:
    ((outputs, lses, sinks), grad_out, grad_lse), (grad_outputs, grad_lses, grad_sinks) = call, gradients
    vectors = [grad_out[:, None], grad_outputs.transpose(0, 1)]
    _launch(_merge_backward, outputs, lses, sinks, vectors, [grad_lse, grad_lses.transpose(0, 1), grad_sinks])


def _launch(
    function: Any,
    outputs: Tensor,
    lses: Tensor,
    sinks: Tensor | None,
    vectors: list[Tensor],
    scalars: list[Tensor],
) -> None:
    """Kernels see outputs [rows,parts,H,V], and take a tile of (row, head) pairs each."""
    parts, rows, heads, width = outputs.shape
    channels = min(tile_width(width), 512)
    pairs = _NUMBERS_IN_TILE // channels
    launch(
        function,
        cdiv(rows * heads, pairs),
        outputs.device,
        *[rows_of(x, channels) for x in (outputs.transpose(0, 1), *vectors)],
        *[view(x, vectorize=False) for x in (lses.transpose(0, 1), sinks, *scalars)],
        parts,
        rows,
        heads,
        pairs,
        num_warps=8,
    )


@triton.jit
def normalise(peak: tl.tensor, mass: tl.tensor, sinks: View, head: tl.tensor, live: tl.tensor) -> tl.tuple:
    """What turns weights relative to `peak`, which add up to `mass`, into a softmax; and their LSE."""
    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    lse = peak + tl.log(mass)
    if sinks is not None:
        sink = tl.load(at(sinks, (head,)), live, 0.0).to(tl.float32)
        mass += tl.exp(sink - tl.where(empty, 0.0, peak))
    return tl.where(empty, 0.0, 1.0 / mass), lse


@triton.jit
def _weigh_parts(lses: View, place: Place, parts: tl.tensor, at_once: tl.constexpr) -> tl.tuple:
    """The largest LSE, a finite stand-in for it, and the parts' mass relative to that."""
    peak = tl.full(place.live.shape, -float("inf"), tl.float32)
    anchor, mass = tl.zeros(peak.shape, tl.float32), tl.zeros(peak.shape, tl.float32)
    starts = at(lses, (place.page, place.row, place.head))
    for first in range(0, parts, at_once):
        part = tl.arange(0, at_once)[None, :] + first
        pointers = at(View(starts[:, None], lses.strides, lses.alignment), (0, part))
        lse = tl.load(pointers, place.live[:, None] & (part < parts), -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(lse, 1))
        anchor = tl.where(higher == -float("inf"), 0.0, higher)
        mass = mass * tl.exp(peak - anchor) + tl.sum(tl.exp(lse - anchor[:, None]), 1)
        peak = higher
    return peak, anchor, mass


@triton.jit
def _load_part(outputs: Rows, lses: View, place: Place, part: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """A part's output, as zeros where it had no keys, and its LSE."""
    row = place.row + part
    lse = tl.load(at(lses, (place.page, row, place.head)), place.live, -float("inf")).to(tl.float32)
    out = load_tile(outputs, Place(place.page, row, place.head, place.live), chunk, tl.float32)
    return tl.where(lse[:, None] == -float("inf"), 0.0, out), lse


@triton.jit
def merge_parts(
    outputs: Rows,
    lses: View,
    place: Place,
    parts: tl.tensor,
    chunk: tl.tensor,
    sinks: View,
    at_once: tl.constexpr,
) -> tl.tuple:
    """Merges the `parts` rows from `place.row` on, in order. Returns a tile of the output, and the LSE."""
    peak, anchor, mass = _weigh_parts(lses, place, parts, at_once * at_once)
    total = tl.zeros((peak.shape[0], outputs.tile), tl.float32)
    for first in range(0, parts, at_once):
        for offset in tl.static_range(at_once):  # Unrolled, the parts' loads overlap.
            live = only_if(first + offset < parts, place.live)
            out, lse = _load_part(
                outputs, lses, Place(place.page, place.row, place.head, live), first + offset, chunk
            )
            total += tl.exp(lse - anchor)[:, None] * out
    factor, merged_lse = normalise(peak, mass, sinks, place.head, place.live)
    return total * factor[:, None], merged_lse


@triton.jit
def _place_pairs(rows: tl.tensor, heads: tl.tensor, pairs: tl.constexpr) -> Place:
    pair = program_index() * pairs + tl.arange(0, pairs)
    return Place(pair // heads, pair * 0, pair % heads, pair < rows * heads)


@kernel
def _merge(
    outputs: Rows,
    out: Rows,
    lses: View,
    sinks: View,
    lse: View,
    parts: tl.int64,
    rows: tl.int64,
    heads: tl.int64,
    pairs: tl.constexpr,
) -> None:
    place = _place_pairs(rows, heads, pairs)
    for chunk in range(tl.cdiv(max(outputs.width, 1), outputs.tile)):
        merged, merged_lse = merge_parts(outputs, lses, place, parts, chunk, sinks, _PARTS_AT_ONCE)
        store_tile(out, place, chunk, merged)
        tl.store(at(lse, (place.page, place.head)), merged_lse, place.live)


@triton.jit
def _pull(outputs: Rows, lses: View, grad_out: Rows, place: Place, part: tl.tensor) -> tl.tensor:
    """The product of a part's output with the merged output's gradient."""
    pull = tl.zeros(place.live.shape, tl.float32)
    for chunk in range(tl.cdiv(outputs.width, outputs.tile)):
        out, _ = _load_part(outputs, lses, place, part, chunk)
        pull += tl.sum(out * load_tile(grad_out, place, chunk, tl.float32), 1)
    return pull


@kernel
def _merge_backward(
    outputs: Rows,
    grad_out: Rows,
    grad_outputs: Rows,
    lses: View,
    sinks: View,
    grad_lse: View,
    grad_lses: View,
    grad_sinks: View,
    parts: tl.int64,
    rows: tl.int64,
    heads: tl.int64,
    pairs: tl.constexpr,
) -> None:
    place = _place_pairs(rows, heads, pairs)
    row, head, live = place.page, place.head, place.live
    peak, anchor, mass = _weigh_parts(lses, place, parts, _PARTS_AT_ONCE)
    factor, merged_lse = normalise(peak, mass, sinks, head, live)
    mean_pull = tl.zeros(mass.shape, tl.float32)
    for part in tl.range(parts, disable_licm=True):
        lse = tl.load(at(lses, (row, part, head)), live, -float("inf")).to(tl.float32)
        mean_pull += tl.exp(lse - anchor) * factor * _pull(outputs, lses, grad_out, place, part)

    through_lse = tl.load(at(grad_lse, (row, head)), live, 0.0) / tl.where(mass == 0, 1.0, mass)
    for part in tl.range(parts, disable_licm=True):
        lse = tl.load(at(lses, (row, part, head)), live, -float("inf")).to(tl.float32)
        weight = tl.exp(lse - anchor)
        gradient = weight * (factor * (_pull(outputs, lses, grad_out, place, part) - mean_pull) + through_lse)
        tl.store(at(grad_lses, (row, part, head)), tl.where(lse == -float("inf"), 0.0, gradient), live)
        for chunk in range(tl.cdiv(outputs.width, outputs.tile)):
            share = (weight * factor)[:, None] * load_tile(grad_out, place, chunk, tl.float32)
            store_tile(grad_outputs, Place(row, place.row + part, head, live), chunk, share)

    sink_share = tl.zeros(mass.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(at(sinks, (head,)), live, 0.0).to(tl.float32)
        sink_share = tl.sigmoid(sink - tl.where(mass == 0, 0.0, merged_lse))
    tl.store(at(grad_sinks, (row, head)), -sink_share * mean_pull, live)
