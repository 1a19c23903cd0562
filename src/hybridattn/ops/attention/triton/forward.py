"""Softmax attention on GPUs: one online-softmax loop for dense, grouped, latent and sparse attention.

Only the device knows the lengths of a packed batch, so the kernel is launched on it for each job: prefill,
short prefill and decoding. Each launch leaves the sequences of the others alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, is_first_call, kernel, launch, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import constant, constants, is_given, seal, view
from hybridattn.ops.attention.records import Attended, Attention
from hybridattn.ops.attention.triton.hopper import attend_on_hopper
from hybridattn.ops.attention.triton.merging import (
    SOFTMAX_NUMBERS,
    Parts,
    finish_run,
    finish_split,
    merge_splits,
    place_of_part,
    store_result,
    sum_run,
    weigh_run,
)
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
from hybridattn.ops.attention.triton.splits import (
    FEW_QUERIES,
    LONG_CACHE,
    RUN,
    SHORT_PREFILL,
    Wave,
    size_waves,
)
from hybridattn.ops.attention.triton.tiling import Tiling, choose_tiling
from hybridattn.ops.attention.triton.work import (
    Results,
    Softmax,
    Work,
    find_work,
    queries_of,
    walk_of_splits,
    weigh,
)
from hybridattn.ops.rows.triton.source import (
    Sequence,
    Source,
    room_for_keys,
    source_of,
)
from hybridattn.ops.rows.triton.tiles import load_tile, multiply, rows_of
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

SCRATCH_BYTES = 256 * 2**20  # Larger batches are served in waves that reuse it.
_MERGED_RUNS = 4  # that a merge loads at once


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

    def launch(
        self, tiling: Tiling, parts: Parts | None, wave: Wave | None, *, tasks: int, sequences: int
    ) -> None:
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
            wave=wave,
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
    tokens, is_packed = q.shape[1], layout.cu_seqlens is not None
    sequences = count_sequences(q, layout.cu_seqlens)
    entries = count_selected(call.selection) if shape.selects else room_for_keys(k, layout)
    if first:
        entries = max(entries, LONG_CACHE.value + 1)
    if first or tokens > FEW_QUERIES.value:
        tiling = choose_tiling(shape, "prefill", device)
        job.launch(tiling, None, None, tasks=count_tiles(q, layout.cu_seqlens, tiling.tokens), sequences=1)
        if first or ((is_packed or tokens <= SHORT_PREFILL.value) and entries > LONG_CACHE.value):
            # Among many decoded sequences, there are fewer places where a prefill may lie than sequences.
            places = cdiv(tokens, FEW_QUERIES.value + 1)
            by_token = is_packed and places < sequences
            tiling = choose_tiling(shape, "short prefill", device)
            _split_in_waves(job, tiling, places if by_token else sequences, entries, True, by_token)
    if first or is_packed or tokens <= FEW_QUERIES.value:
        _split_in_waves(job, choose_tiling(shape, "decode", device), sequences, entries, False, False)


def _split_in_waves(
    job: _Job, tiling: Tiling, sequences: int, entries: int, prefills: bool, by_token: bool
) -> None:
    out, heads, value_dim = job.attended.out, tiling.heads, job.call.value_dim
    most_parts = SCRATCH_BYTES // (out.dtype.itemsize * heads * value_dim)
    in_wave, few_runs, few_splits, room, tasks, mergers = size_waves(
        tiling, prefills, sequences, out.shape[1], entries, most_parts
    )
    outs, softmaxes = out, job.attended.lse  # Where nothing is written to the parts, these stand in.
    if room:
        outs = out.new_empty(in_wave * room * (heads * value_dim))
        softmaxes = softmaxes.new_empty(in_wave * room * (heads * SOFTMAX_NUMBERS.value))
    scale, _sign = split_scale(job.call.scale)
    parts = Parts(outs, softmaxes, seal(room), scale, constant(heads), constant(value_dim))
    first, merged_tile = 0, min(tile_width(value_dim), 512)
    while first < sequences:
        count = min(in_wave, sequences - first)
        wave = Wave(seal(first), seal(int(prefills)), seal(int(by_token)), seal(few_runs), seal(few_splits))
        job.launch(tiling, parts, wave, tasks=tasks, sequences=count)
        if mergers:
            launch(
                merge_splits,
                count * mergers * cdiv(value_dim, merged_tile),
                out.device,
                source=job.source,
                sight=job.sight,
                results=job.results(merged_tile),
                parts=parts,
                tiling=constants(tiling),
                wave=wave,
                mergers=mergers,
                at_once=_MERGED_RUNS,
                num_warps=cdiv(merged_tile, 256),
            )
        first += in_wave


@kernel
def _attend(
    x: Operands,
    source: Source,
    sight: Sight,
    results: Results,
    parts: Parts,  # None in prefill, like `wave`
    tiling: Tiling,
    tasks: tl.int64,
    wave: Wave,
    recent_x: Operands,  # None without a second source, like the next two
    recent_source: Source,
    recent_sight: Sight,
) -> None:
    work = find_work(source, sight, tiling, tasks, wave)
    if work.wanted:
        for split in tl.range(work.split, work.end_split, disable_licm=True):
            queries = queries_of(sight, work, tl.arange(0, tiling.rows), tiling)
            # Loaded outside this loop, the queries would hold shared memory that the keys need.
            q = load_queries(x, queries.place, 0)
            sums = _walk_keys(x, source, sight, work, q, queries, split, tiling)
            if is_given(recent_source):
                sums = _walk_recent(
                    sums, recent_x, recent_source, recent_sight, work, q, queries, split, tiling
                )
            softmax, total = sums
            channel = tl.arange(0, tiling.value_tile) + work.slab * tiling.value_tile
            factor = finish_split(results, parts, work, queries, split, softmax, x.scale, tiling)
            store_result(
                results,
                parts,
                work,
                queries,
                split,
                work.splits == 1,
                channel,
                total * factor[:, None],
                tiling,
            )
        if tiling.splits_keys and work.merges:
            _merge_run(sight, results, parts, work, tiling)


@triton.jit
def _merge_run(sight: Sight, results: Results, parts: Parts, work: Work, tiling: Tiling) -> None:
    """Merges the splits that this program has just stored, 32 numbers a thread at a time."""
    size: tl.constexpr = min(tiling.value_tile, 32 * 32 * tiling.warps // tiling.rows)
    queries = queries_of(sight, work, tl.arange(0, tiling.rows), tiling)
    tl.debug_barrier()  # Threads read what others stored.
    run = weigh_run(parts, place_of_part(work, queries, work.split), work.end_split - work.split)
    factor = finish_run(results, parts, work, queries, run)
    for first in tl.range(0, tiling.value_tile, size, num_stages=1):
        channel = tl.arange(0, size) + (work.slab * tiling.value_tile + first)
        total = sum_run(parts, run, channel) * factor[:, None]
        tl.debug_barrier()  # The result replaces the first split's.
        store_result(results, parts, work, queries, work.split, work.splits <= RUN, channel, total, tiling)


@triton.jit
def _walk_keys(
    x: Operands,
    source: Source,
    sight: Sight,
    work: Work,
    q: Halves,
    queries: QueryTile,
    split: tl.tensor,
    tiling: Tiling,
) -> tl.tuple:
    """The rows' softmax, and their weighted sums of values."""
    walk = walk_of_splits(sight, work, queries, split, split + 1)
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
    split: tl.tensor,
    tiling: Tiling,
) -> tl.tuple:
    """The last split takes the second source too."""
    sequence, own = reopen(source, sight, work.sequence, queries)
    whole = walk_of(sight, own, work.token)
    walk = Walk(
        whole.token, whole.first, tl.where(split == work.splits - 1, whole.end, 0), whole.low, whole.high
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
