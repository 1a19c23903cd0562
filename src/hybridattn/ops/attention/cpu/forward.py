"""Softmax attention on the CPU: one kernel for dense, grouped, latent and sparse keys in any layout.

Weights are divided by their total only at the end, and the largest is 1. So the sum of values near float32's
limits can overflow, or vanish in dot products, though their mean would not. Such a row is *tried again* by
itself, with weights that are smaller or larger by a power of two.
"""

import math

from hybridattn.backends.cpu.language import inline, step
from hybridattn.backends.cpu.maths import LN_2
from hybridattn.backends.cpu.matmul import RESCALE, STORE
from hybridattn.backends.cpu.prefetch import finish_prefetch
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    flush_denormals,
    has_memory,
    kernel,
    new_floats,
    new_ints,
    new_matrix,
    new_record,
    next_phase,
    private_bytes,
    shared_bytes,
)
from hybridattn.backends.cpu.tensors import FLOAT32, UINT8, Row, locate, prefetch_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    address_of,
    fill,
    floats_at,
    fma,
    lane_sum,
    load,
    magnitude,
    prefetch,
    splat,
    store,
)
from hybridattn.ops.attention.cpu.block import Job, Work, attend_in_strips, attend_streamed
from hybridattn.ops.attention.cpu.job import full_tile_rows, over_recent, plan_tiles
from hybridattn.ops.attention.cpu.online import (
    Partial,
    base_2_rate,
    clear,
    fold,
    late_scale,
    partial_at,
    partial_bytes,
)
from hybridattn.ops.rows.cpu.job import group_size
from hybridattn.ops.rows.cpu.schedule import (
    Plan,
    Tile,
    cut_out_row,
    first_block_of,
    list_items,
    list_tiles,
    splits_of,
    tile_of,
)
from hybridattn.ops.rows.cpu.sinks import share_of_keys
from hybridattn.ops.rows.cpu.staging import choose_format, pack_queries
from hybridattn.ops.rows.cpu.visibility import (
    KEY_BLOCK,
    STREAMED_ROWS,
    STRIP,
    place_of,
    select_sequence,
    unit_at,
)
from hybridattn.ops.rows.cpu.walk import (
    enter_tile,
    next_block,
    next_cohort,
    set_up_walk,
    start_walk,
    start_whole_walk,
)

_FOLD_ROWS = 4
_GAIN = 32.0  # No sequence has 2**32 keys.
_FAINT_SUM = 2.0**-100  # Below this sum, the denormal terms that dot products flush to zero may matter.


@step
def _new_work(job: Job, worker: Worker, plan: Plan) -> Work:
    work, rows = Work(new_record(worker)), plan.most_rows
    set_up_walk(job, worker, work, plan, rows, True)
    work.scores, work.factors = new_matrix(worker, KEY_BLOCK, min(STRIP, rows)), new_floats(worker, STRIP)
    pairs = KEY_BLOCK // 2 if work.operands.paired else 0
    work.pair_rows, work.value_pairs = (
        new_ints(worker, KEY_BLOCK + 1),
        new_matrix(worker, pairs, job.value_dim),
    )
    work.remainder_pairs = new_matrix(worker, pairs if job.k.dtype == UINT8 else 0, job.value_dim)
    work.whole = private_bytes(worker, partial_bytes(rows, job.value_dim))
    work.part = private_bytes(worker, partial_bytes(rows, job.value_dim))
    work.gain, work.wanted_gains, work.lone_row = 0.0, new_floats(worker, rows), Tile(new_record(worker))
    work.recent = Job(over_recent(job, worker))
    return work


@step
def _start_tile(job: Job, work: Work, tile: Tile) -> None:
    enter_tile(job, work, tile)
    # The fewest rows wait for memory alone, so their weights need not be rounded for dot products.
    is_idle = work.sequence.streamed and work.sequence.tokens * group_size(job) <= STREAMED_ROWS
    work.in_pairs = work.operands.paired and not is_idle


@step
def _choose_format(job: Job, work: Work) -> None:
    """It follows from a token's own sequence and selection, so the cohort that it joins changes no bit."""
    tokens = 1 if job.indices.present else work.sequence.tokens  # that are sure to share their keys
    # Early tokens select all that they see, which leaves room in their lists. Neighbours then select alike.
    is_alone = not job.indices.width or unit_at(job, work.cohort.units, job.indices.width - 1) >= 0
    choose_format(job, work.operands, work.sequence, tokens * group_size(job), is_alone)


@step
def _attend_blocks(job: Job, worker: Worker, work: Work, partial: Partial, end_block: int, mode: int) -> int:
    """Attends the blocks up to `end_block`. Returns the matmul's mode for the block after them."""
    while work.upcoming_index < end_block and next_block(job, work):
        if work.sequence.streamed:
            attend_streamed(job, worker, work, partial, mode)
        else:
            attend_in_strips(job, worker, work, partial, mode)
        finish_prefetch(worker)
        mode = RESCALE
    return mode


@step
def _attend_split(job: Job, worker: Worker, work: Work, partial: Partial, tile: Tile, split: int) -> None:
    clear(partial, work.cohort.rows)
    mode = _attend_blocks(job, worker, work, partial, first_block_of(tile, split + 1), STORE)
    if job.recent_main.present and split == tile.splits - 1:  # The last split takes the second source too.
        start_whole_walk(work.recent, work)
        _attend_blocks(work.recent, worker, work, partial, work.end_index, mode)
        select_sequence(job, work.sequence, tile.n)


@step
def _write_result(job: Job, work: Work, partial: Partial, row: int, cohort_row: int) -> float:
    """Normalises and writes one row. Returns the gain with which to try it again, or 0 if it is fine."""
    b, token, head = place_of(work.sequence, work.cohort, cohort_row)
    values, lse, sizes = partial.values[row], -math.inf, splat(0.0)
    if partial.totals[row] == 0:
        fill(values, 0.0, job.value_dim)
    else:
        peak = partial.maxima[row] * late_scale(job.scale)
        log_total = math.log(partial.totals[row]) - work.gain * LN_2
        factor = splat(share_of_keys(job.sinks, head, peak, log_total) / partial.divisors[row])
        for c in range(0, job.value_dim, LANES):
            sizes += magnitude(load(values + c))
            # Adding 0 turns -0 into 0. Otherwise the sign would depend on masked keys that other rows see.
            store(values + c, fma(load(values + c), factor, splat(0.0)))
        lse = peak + log_total
    write_row(row_of(job.out, b, token, head), values, job.value_dim)
    floats_at(locate(job.lse, b, token, head))[0] = lse
    size = lane_sum(sizes)
    if size < math.inf or math.isnan(lse):
        return _GAIN if work.in_pairs and 0 < size < _FAINT_SUM else 0.0
    return -_GAIN


@inline
def _split_result(job: Job, tile: Tile, split: int, first_row: int) -> Partial:
    address = tile.memory + split * partial_bytes(tile.rows, job.value_dim)
    return partial_at(address, tile.rows, job.value_dim, first_row)


@step
def _attend_cohort(job: Job, worker: Worker, work: Work, tile: Tile, item: int) -> None:
    cohort, (first_split, end_split) = work.cohort, splits_of(tile, item)
    _choose_format(job, work)
    if start_walk(job, work, tile, first_split, end_split) or job.recent_main.present:
        pack_queries(job, work.operands, work.sequence, cohort)
    whole = partial_at(work.whole, cohort.rows, job.value_dim)
    clear(whole, cohort.rows)
    first_row = (cohort.first_token - tile.first_token) * tile.heads  # within the tile
    for split in range(first_split, end_split):
        if tile.items > 1:
            partial = _split_result(job, tile, split, first_row)
        else:
            partial = whole if tile.splits == 1 else partial_at(work.part, cohort.rows, job.value_dim)
        _attend_split(job, worker, work, partial, tile, split)
        if tile.items == 1 and tile.splits > 1:
            for row in range(cohort.rows):
                fold(whole, partial, row, job.value_dim, base_2_rate(job.scale))
    if tile.items == 1:
        for row in range(cohort.rows):
            gain = _write_result(job, work, whole, row, row)
            if work.gain == 0:
                work.wanted_gains[first_row + row] = gain


@step
def _try_again(job: Job, worker: Worker, work: Work, tile: Tile, first_row: int, end_row: int) -> None:
    """Recomputes those of the tile's rows that want a gain."""
    for row in range(first_row, end_row):
        if work.wanted_gains[row] != 0:
            work.gain, work.next_tile = work.wanted_gains[row], tile
            cut_out_row(work.lone_row, tile, row)
            _start_tile(job, work, work.lone_row)
            next_cohort(job, work, work.lone_row)
            _attend_cohort(job, worker, work, work.lone_row, 0)
    work.gain = 0.0


@step
def _fold_rows(job: Job, worker: Worker, work: Work, tile: Tile, first_row: int) -> None:
    _start_tile(job, work, tile)
    work.cohort.tokens, count = tile.tokens, min(_FOLD_ROWS, tile.rows - first_row)
    whole = partial_at(work.whole, count, job.value_dim)
    clear(whole, count)
    for split in range(tile.splits):
        # Prefetch the next split's results, which lie in another core's cache.
        later = _split_result(job, tile, min(split + 1, tile.splits - 1), first_row)
        prefetch(address_of(later.maxima))
        prefetch(address_of(later.totals))
        prefetch(address_of(later.divisors))
        for row in range(count):
            prefetch_row(Row(address_of(later.values[row]), FLOAT32, 4), job.value_dim)
            fold(
                whole, _split_result(job, tile, split, first_row), row, job.value_dim, base_2_rate(job.scale)
            )
    for row in range(count):
        work.wanted_gains[first_row + row] = _write_result(job, work, whole, row, first_row + row)
    _try_again(job, worker, work, tile, first_row, first_row + count)


@step
def _fold_spread_tiles(job: Job, worker: Worker, work: Work, plan: Plan) -> None:
    turn = 0
    for index in range(plan.count):
        tile = plan.tiles[index]
        for first_row in range(0, tile.rows if tile.items > 1 else 0, _FOLD_ROWS):
            turn += 1
            if turn % worker.size == worker.rank:
                _fold_rows(job, worker, work, tile, first_row)


@kernel
def forward(job: Job, worker: Worker) -> None:
    # `job.mask` needs consecutive tokens on the lanes. Streaming puts several key heads there.
    plan = plan_tiles(job, worker, full_tile_rows(job), not job.mask.present)
    work = _new_work(job, worker, plan)
    if not has_memory(worker):
        return
    list_tiles(job, plan, worker.size, full_tile_rows(job), True)
    list_items(plan, worker.size)
    for index in range(plan.count):
        tile = plan.tiles[index]
        if tile.items > 1:
            tile.memory = shared_bytes(worker, tile.splits * partial_bytes(tile.rows, job.value_dim))
    if not has_memory(worker):
        return
    flush_denormals(False)
    for item in claim(worker, plan.items):
        tile, work.next_tile = tile_of(plan, item), tile_of(plan, item + worker.size)
        _start_tile(job, work, tile)
        while next_cohort(job, work, tile):
            _attend_cohort(job, worker, work, tile, item)
        if tile.items == 1:
            _try_again(job, worker, work, tile, 0, tile.rows)
    if plan.items > plan.count:
        next_phase(worker)
        _fold_spread_tiles(job, worker, work, plan)
