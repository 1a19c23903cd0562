"""Softmax attention on GPUs: one online-softmax loop for dense, grouped, latent and sparse attention.

Only the device knows the lengths of a packed batch, so the kernel is launched on it both to prefill and to
decode, and each launch leaves the other's sequences alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, is_first_call, kernel, launch, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import at, constants, is_given, only_if, view
from hybridattn.ops.attention.records import Attended, Attention
from hybridattn.ops.attention.triton.hopper import attend_on_hopper
from hybridattn.ops.attention.triton.scores import (
    RECENT_STAGES,
    Halves,
    Inputs,
    Operands,
    key_head_of,
    load_keys,
    load_queries,
    operands_of,
    prepare,
    recent_arguments,
    score,
    split_scale,
    unchain,
)
from hybridattn.ops.attention.triton.tiling import Tiling, choose_tiling
from hybridattn.ops.attention.triton.work import (
    FEW_QUERIES,
    PARTS,
    Results,
    Softmax,
    Work,
    cut_keys,
    find_work,
    finish_part,
    finish_rows,
    place_of_part,
    queries_of,
    walk_of_split,
    weigh,
)
from hybridattn.ops.merge.triton import Parts, merge_parts
from hybridattn.ops.rows.triton.source import (
    Sequence,
    Source,
    open_sequence,
    place_queries,
    room_for_keys,
    source_of,
)
from hybridattn.ops.rows.triton.tiles import Place, load_tile, multiply, rows_of, store_tile
from hybridattn.ops.rows.triton.visibility import (
    QueryTile,
    Sight,
    Walk,
    count_selected,
    drop_unseen,
    keys_at,
    reopen,
    sees,
    sight_of,
    walk_of,
)

SCRATCH_BYTES = 256 * 2**20  # Larger batches are decoded in waves that reuse it.

# Splits that a merge loads at once. One at a time, a lone sequence would wait on memory for each.
_MERGED_PARTS = tl.constexpr(8)


class _Job(NamedTuple):
    """What the launches of one call share."""

    call: Attention
    attended: Attended
    inputs: Inputs
    source: Source
    sight: Sight

    def results(self, tile: int) -> Results:
        out, lse = self.attended.out, self.attended.lse
        return Results(rows_of(out, tile), view(lse, vectorize=False), view(self.call.sinks))

    def launch(self, tiling: Tiling, parts: Parts | None, *, tasks: int, sequences: int, first: int) -> None:
        launch(
            attend_on_hopper if tiling.on_hopper else _attend,
            sequences * tasks * tiling.head_blocks * tiling.slabs,
            self.attended.out.device,
            x=operands_of(self.inputs, self.call.scale, tiling),
            source=self.source,
            sight=self.sight,
            results=self.results(tiling.value_tile),
            parts=parts,
            tiling=constants(tiling),
            tasks=tasks,
            wave=first,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **({} if tiling.on_hopper else recent_arguments(self.call, self.inputs, tiling)),
        )


@planned
def attend(call: Attention, results: Attended) -> None:
    q, k, layout = call.queries.main, call.keys.main, call.layout
    if not (results.out.numel() and count_sequences(q, layout.cu_seqlens)):
        return
    (inputs, shape), device = prepare(call), describe(q.device)
    job = _Job(call, results, inputs, source_of(q, k, layout), sight_of(call.visibility, call.selection))
    first = is_first_call(call, shape, job.source.page_size)
    if first or q.shape[1] > FEW_QUERIES.value:
        tiling = choose_tiling(shape, "prefill", device)
        job.launch(tiling, None, tasks=count_tiles(q, layout.cu_seqlens, tiling.tokens), sequences=1, first=0)
    if first or q.shape[1] <= FEW_QUERIES.value or layout.cu_seqlens is not None:
        tiling = choose_tiling(shape, "decode", device)
        entries = count_selected(call.selection) if shape.selects else room_for_keys(k, layout)
        splits = max(min(cdiv(entries, tiling.shortest_split), tiling.most_splits), 2 if first else 1)
        _decode_in_waves(job, tiling, splits)


def _decode_in_waves(job: _Job, tiling: Tiling, splits: int) -> None:
    """`splits` is a bound: each sequence works out its own on the device."""
    out, heads, value_dim = job.attended.out, tiling.heads, job.call.value_dim
    sequences, queries = (
        count_sequences(out, job.call.layout.cu_seqlens),
        min(out.shape[1], FEW_QUERIES.value),
    )
    room = min(PARTS.value, queries * splits)
    tasks = min(room, cdiv(queries, tiling.tokens) * splits)
    if splits > 1:
        wave = min(sequences, max(1, SCRATCH_BYTES // (out.dtype.itemsize * heads * value_dim * room)))
        outs = out.new_empty(wave, room, heads, value_dim)
        peaks = out.new_empty(wave, room, heads, dtype=torch.float32)
        masses = out.new_empty(wave, room, heads, dtype=torch.float32)
    else:  # Nothing is written to the parts, so tensors of their types stand in.
        wave, outs, peaks, masses = sequences, out, job.attended.lse, job.attended.lse

    scale, _sign = split_scale(job.call.scale)

    def parts(tile: int) -> Parts:
        return Parts(rows_of(outs, tile), view(peaks, vectorize=False), view(masses, vectorize=False), scale)

    first, merged_tile = 0, min(tile_width(value_dim), 512)
    while first < sequences:
        count = min(wave, sequences - first)
        job.launch(tiling, parts(tiling.value_tile), tasks=tasks, sequences=count, first=first)
        if splits > 1:
            launch(
                _merge_splits,
                count * heads * cdiv(value_dim, merged_tile),
                out.device,
                source=job.source,
                sight=job.sight,
                results=job.results(merged_tile),
                parts=parts(merged_tile),
                tiling=constants(tiling),
                wave=first,
                num_warps=2,
            )
        first += wave


@kernel
def _attend(
    x: Operands,
    source: Source,
    sight: Sight,
    results: Results,
    parts: Parts,  # None in prefill
    tiling: Tiling,
    tasks: tl.int64,
    wave: tl.int64,
    recent_x: Operands,  # None without a second source, like the next two
    recent_source: Source,
    recent_sight: Sight,
) -> None:
    work = find_work(source, sight, tiling, tasks, wave)
    if work.wanted:
        queries = queries_of(sight, work, tl.arange(0, tiling.rows), tiling)
        q = load_queries(x, queries.place, 0)
        sums = _walk_keys(x, source, sight, work, q, queries, tiling)
        if is_given(recent_source):
            sums = _walk_recent(sums, recent_x, recent_source, recent_sight, work, q, queries, tiling)
        softmax, total = sums
        if tiling.decodes and work.splits > 1:
            place = place_of_part(work, queries)
            factor = finish_part(parts, place, work.slab, softmax)
            store_tile(parts.out, place, work.slab, total * factor[:, None])
        else:
            factor = finish_rows(results, queries.place, work.slab, softmax, x.scale)
            store_tile(results.out, queries.place, work.slab, total * factor[:, None])


@triton.jit
def _walk_keys(
    x: Operands, source: Source, sight: Sight, work: Work, q: Halves, queries: QueryTile, tiling: Tiling
) -> tl.tuple:
    """The rows' softmax, and their weighted sums of values."""
    walk = walk_of_split(sight, work, queries)
    zeros = tl.zeros((tiling.rows,), tl.float32)
    sums = Softmax(zeros - float("inf"), zeros, zeros), tl.zeros((tiling.rows, tiling.value_tile), tl.float32)
    if tiling.own_values and sight.indices is None and sight.window == 0:
        # Beside the small products of narrow keys a mask is costly, and only the diagonal needs one.
        seen_by_all = tl.minimum(tl.min(tl.where(queries.place.live, queries.high, walk.end)), walk.end)
        diagonal = walk.first + tl.maximum(seen_by_all - walk.first, 0) // tiling.keys * tiling.keys
        before = Walk(walk.token, walk.first, diagonal, walk.low, walk.high)
        sums = _add_keys(sums, x, source, sight, work, work.sequence, q, queries, before, False, None, tiling)
        walk = Walk(walk.token, diagonal, walk.end, walk.low, walk.high)
    return _add_keys(sums, x, source, sight, work, work.sequence, q, queries, walk, True, None, tiling)


@triton.jit
def _walk_recent(
    sums: tl.tuple,
    x: Operands,
    source: Source,
    sight: Sight,
    work: Work,
    q: Halves,
    queries: QueryTile,
    tiling: Tiling,
) -> tl.tuple:
    """The last split takes the second source too."""
    sequence, own = reopen(source, sight, work.sequence, queries)
    whole = walk_of(sight, own, work.token)
    walk = Walk(
        whole.token, whole.first, tl.where(work.split == work.splits - 1, whole.end, 0), whole.low, whole.high
    )
    return _add_keys(sums, x, source, sight, work, sequence, q, own, walk, True, RECENT_STAGES, tiling)


@triton.jit
def _add_keys(
    sums: tl.tuple,
    x: Operands,
    source: Source,
    sight: Sight,
    work: Work,
    sequence: Sequence,
    q: Halves,
    queries: QueryTile,
    walk: Walk,
    masked: tl.constexpr,
    stages: tl.constexpr,
    tiling: Tiling,
) -> tl.tuple:
    softmax, total = sums
    key_head = key_head_of(work.head_block, tiling)
    for entry in tl.range(walk.first, walk.end, tiling.keys, num_stages=stages):
        keys = keys_at(source, sight, sequence, walk, key_head, entry + tl.arange(0, tiling.keys))
        keys = drop_unseen(sight, queries, keys)
        k = load_keys(x, keys.place, 0)
        scores = unchain(score(x, q, k, 0, tiling), sequence, tiling)
        if masked:
            scores = tl.where(sees(sight, queries, keys, 0), scores, -float("inf"))
        elif source.page_table is not None:  # Even a key that all queries see may lie outside the cache.
            scores = tl.where(keys.place.live[None, :], scores, -float("inf"))
        weights, kept, softmax = weigh(scores, softmax, x.scale, k.main.dtype)
        values = k.main  # A latent tile is loaded once, for both products.
        if tiling.own_values or tiling.slabs > 1:
            values = load_tile(x.v, keys.place, work.slab, k.main.dtype)
        total = multiply(weights, values, total * kept[:, None])
    return softmax, total


@kernel
def _merge_splits(
    source: Source, sight: Sight, results: Results, parts: Parts, tiling: Tiling, wave: tl.int64
) -> None:
    slabs: tl.constexpr = (results.out.width + results.out.tile - 1) // results.out.tile
    slab, program = tl.program_id(0) % slabs, tl.program_id(0) // slabs
    head, in_wave = tl.arange(0, 1) + program % tiling.heads, program // tiling.heads
    sequence = open_sequence(source, wave + in_wave)
    _, _, splits = cut_keys(sight, sequence, tiling)
    live = head < tiling.heads
    for token in range(tl.where((sequence.queries <= FEW_QUERIES) & (splits > 1), sequence.queries, 0)):
        first_part = Place(in_wave, token * splits, head, live)
        out, lse = merge_parts(parts, first_part, splits, slab, results.sinks, _MERGED_PARTS)
        place = place_queries(sequence, token, head, live)
        store_tile(results.out, place, slab, out)
        tl.store(at(results.lse, (place.page, place.row, head)), lse, only_if(slab == 0, live))
