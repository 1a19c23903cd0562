"""The partial results of split-KV, and their merging in the order that `splits` describes.

A run is merged either by the program that walked it or by `merge_splits`, and the bits must agree. So that
code has no sum across threads, and spells out each fused multiply-add.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import only_if, unseal
from hybridattn.ops.attention.triton.splits import RUN, Wave, cut_keys, open_in_wave
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.attention.triton.work import Results, Softmax, Work, finish_rows, inverse
from hybridattn.ops.rows.triton.source import Source, place_queries
from hybridattn.ops.rows.triton.tiles import Place, cells_of, store_tile
from hybridattn.ops.rows.triton.visibility import QueryTile, Sight

# For each part and head: the peak and the mass of a split, and then those of a run.
SOFTMAX_NUMBERS = tl.constexpr(4)
_OF_SPLIT, _OF_RUN = tl.constexpr(0), tl.constexpr(2)


class Parts(NamedTuple):
    """A query's results over each split. That of a run replaces that of its first split.

    A part's LSE is `peak * scale + log(mass)`. The two are kept apart for accuracy.
    """

    out: Any  # contiguous [wave,room,heads,width]
    softmaxes: Any  # contiguous [wave,room,heads,SOFTMAX_NUMBERS]
    room: Any  # sealed
    scale: Any
    heads: Any  # a constant, like the next
    width: Any


class Run(NamedTuple):
    """The softmax over some rows' runs, and each split's weight in it."""

    softmax: Softmax
    weights: Any
    first: Place
    count: Any


@triton.jit
def place_of_part(work: Work, queries: QueryTile, split: tl.tensor) -> Place:
    return Place(work.in_wave, queries.token * work.splits + split, queries.place.head, queries.place.live)


@triton.jit
def _number_of(parts: Parts, place: Place) -> tl.tensor:
    return (place.page * unseal(parts.room) + place.row) * parts.heads + place.head


@triton.jit
def _softmax_at(parts: Parts, place: Place, kind: tl.constexpr) -> tl.tensor:
    return parts.softmaxes + _number_of(parts, place) * SOFTMAX_NUMBERS + kind


@triton.jit
def _cells_of_part(parts: Parts, place: Place, channel: tl.tensor) -> tl.tuple:
    starts = parts.out + _number_of(parts, place) * parts.width
    return starts[:, None] + channel[None, :], place.live[:, None] & (channel < parts.width)[None, :]


@triton.jit
def _finish_part(parts: Parts, place: Place, kind: tl.constexpr, softmax: Softmax) -> tl.tensor:
    """`finish_rows` for a part. Every slab's program stores the same numbers, since it may read them back."""
    tl.store(_softmax_at(parts, place, kind), softmax.peak, place.live)
    tl.store(_softmax_at(parts, place, kind + 1), softmax.mass, place.live)
    return inverse(softmax.rounded_mass)


@triton.jit
def _load_softmax(parts: Parts, place: Place, kind: tl.constexpr) -> tl.tuple:
    peak = tl.load(_softmax_at(parts, place, kind), place.live, -float("inf"))
    return peak, tl.load(_softmax_at(parts, place, kind + 1), place.live, 0.0)


@triton.jit
def _load_part(parts: Parts, place: Place, channel: tl.tensor) -> tl.tensor:
    pointers, mask = _cells_of_part(parts, place, channel)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _share(peak: tl.tensor, highest: tl.tensor, parts: Parts) -> tl.tensor:
    """A weight of 1 relative to `peak`, made relative to `highest`."""
    return tl.exp2((peak - tl.where(highest == -float("inf"), 0.0, highest)) * (parts.scale * LOG2_E))


@triton.jit
def finish_split(
    results: Results,
    parts: Parts,
    work: Work,
    queries: QueryTile,
    split: tl.tensor,
    softmax: Softmax,
    scale: tl.tensor,
    tiling: Tiling,
) -> tl.tensor:
    """`finish_rows` for one split, which may be its sequence's only one."""
    if tiling.splits_keys and work.splits > 1:
        factor = _finish_part(parts, place_of_part(work, queries, split), _OF_SPLIT, softmax)
    else:
        factor = finish_rows(results, queries.place, work.slab, softmax, scale)
    return factor


@triton.jit
def store_result(
    results: Results,
    parts: Parts,
    work: Work,
    queries: QueryTile,
    split: tl.tensor,
    is_final: tl.tensor,
    channel: tl.tensor,
    tile: tl.tensor,
    tiling: Tiling,
) -> None:
    if not tiling.splits_keys or is_final:
        pointers, mask = cells_of(results.out, queries.place, channel)
        tl.store(pointers, tile, mask)
    else:
        pointers, mask = _cells_of_part(parts, place_of_part(work, queries, split), channel)
        tl.store(pointers, tile, mask)


@triton.jit
def _place_in_run(first: Place, count: tl.tensor, split: tl.constexpr) -> Place:
    return Place(first.page, first.row + split, first.head, only_if(split < count, first.live))


@triton.jit
def weigh_run(parts: Parts, first: Place, count: tl.tensor) -> Run:
    """The run of `count` splits from `first.row` on. Any further ones have no keys."""
    softmaxes: tl.tuple = ()
    for split in tl.static_range(RUN):
        softmaxes += (_load_softmax(parts, _place_in_run(first, count, split), _OF_SPLIT),)
    peak = softmaxes[0][0]
    for split in tl.static_range(1, RUN):
        peak = tl.maximum(peak, softmaxes[split][0])
    weights: tl.tuple = ()
    mass = tl.where(first.live, 0.0, 0.0)
    for split in tl.static_range(RUN):
        share = _share(softmaxes[split][0], peak, parts)
        mass = tl.fma(share, softmaxes[split][1], mass)
        weights += (share * softmaxes[split][1],)
    return Run(Softmax(peak, mass, mass), weights, first, count)


@triton.jit
def sum_run(parts: Parts, run: Run, channel: tl.tensor) -> tl.tensor:
    """Some channels of the weighted sum of a run's splits."""
    outs: tl.tuple = ()
    for split in tl.static_range(RUN):
        outs += (_load_part(parts, _place_in_run(run.first, run.count, split), channel),)
    total = run.weights[0][:, None] * outs[0]
    for split in tl.static_range(1, RUN):
        total = tl.fma(run.weights[split][:, None], outs[split], total)
    return total


@triton.jit
def finish_run(results: Results, parts: Parts, work: Work, queries: QueryTile, run: Run) -> tl.tensor:
    """`finish_rows` for a run that one program has walked, and that may be its sequence's only one."""
    if work.splits > RUN:
        factor = _finish_part(parts, place_of_part(work, queries, work.split), _OF_RUN, run.softmax)
    else:
        factor = finish_rows(results, queries.place, work.slab, run.softmax, parts.scale)
    return factor


@kernel
def merge_splits(
    source: Source,
    sight: Sight,
    results: Results,
    parts: Parts,
    tiling: Tiling,
    wave: Wave,
    mergers: tl.int64,
    at_once: tl.constexpr,
) -> None:
    """A program takes one slab of every `mergers`th of a sequence's rows: the heads of its queries."""
    slabs: tl.constexpr = (results.out.width + results.out.tile - 1) // results.out.tile
    slab, program = tl.program_id(0) % slabs, tl.program_id(0) // slabs
    first_row, in_wave = program % mergers.to(tl.int32), program // mergers.to(tl.int32)
    sequence, owned = open_in_wave(source, sight, wave, in_wave)
    cut, channel = (
        cut_keys(sight, sequence, wave, tiling),
        tl.arange(0, results.out.tile) + slab * results.out.tile,
    )
    rows = tl.where(owned & (cut.splits > cut.share), sequence.queries * tiling.heads, 0)
    for row in tl.range(first_row, rows, mergers.to(tl.int32), disable_licm=True):
        token, head = (tl.arange(0, 1) + row) // tiling.heads, (tl.arange(0, 1) + row) % tiling.heads
        live = head < tiling.heads
        first = Place(in_wave, token * cut.splits, head, live)
        if cut.splits > RUN:
            softmax, total = _merge_runs(parts, first, cut.splits, cut.share == RUN, channel, at_once)
        else:
            run = weigh_run(parts, first, cut.splits)
            softmax, total = run.softmax, sum_run(parts, run, channel)
        place = place_queries(sequence, token, head, live)
        factor = finish_rows(results, place, slab, softmax, parts.scale)
        store_tile(results.out, place, slab, total * factor[:, None])


@triton.jit
def _merge_runs(
    parts: Parts,
    first: Place,
    splits: tl.tensor,
    are_merged: tl.tensor,
    channel: tl.tensor,
    at_once: tl.constexpr,
) -> tl.tuple:
    """The softmax and the weighted sum over one query's runs, which lie along a tile's rows."""
    peak, mass = tl.full((1,), -float("inf"), tl.float32), tl.zeros((1,), tl.float32)
    total = tl.zeros((1, channel.shape[0]), tl.float32)
    for first_split in range(0, splits, at_once * RUN):
        split = tl.arange(0, at_once) * RUN + first_split
        place = Place(first.page, first.row + split, first.head, split < splits)
        if are_merged:
            peaks, masses = _load_softmax(parts, place, _OF_RUN)
            outs = _load_part(parts, place, channel)
        else:
            run = weigh_run(parts, place, splits - split)
            peaks, masses = run.softmax.peak, run.softmax.mass
            outs = sum_run(parts, run, channel) * inverse(masses)[:, None]
            outs = outs.to(parts.out.dtype.element_ty).to(tl.float32)  # as if it were stored
        highest = tl.maximum(peak, tl.max(peaks, 0))
        kept, weights = _share(peak, highest, parts), _share(peaks, highest, parts) * masses
        total = total * kept[:, None] + tl.sum(weights[:, None] * outs, 0, keep_dims=True)
        peak, mass = highest, mass * kept + tl.sum(weights, 0)
    return Softmax(peak, mass, mass), total
