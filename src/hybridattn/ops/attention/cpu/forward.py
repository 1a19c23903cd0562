"""Softmax attention on the CPU: one core for dense, paged, sparse and expanded keys.

A tile's queries are grouped by the keys that they walk. For each block of keys, each *strip* of a group's
rows is scored, turned into weights and multiplied with the values while its scores are in the L1 cache.
"""

import math

from hybridattn.backends.cpu.formats import load_pairs
from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.maths import LN_2, LOG2_E, exp2
from hybridattn.backends.cpu.matmul import (
    RESCALE,
    STORE,
    gathered,
    matmul_t_gathered,
    narrow_matmul_t,
    paired_matmul_t,
)
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_row, queue_rows, start_prefetch
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL, SMALL_L2
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    has_memory,
    kernel,
    new_floats,
    new_matrix,
    new_record,
    next_phase,
    private_bytes,
    shared_bytes,
)
from hybridattn.backends.cpu.tensors import (
    BFLOAT16,
    FLOAT32,
    Row,
    Tensor,
    locate,
    prefetch_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    address_of,
    at_least,
    ceil_div,
    corner,
    fill,
    floats_at,
    fma,
    load,
    prefetch,
    scale_row,
    store,
)
from hybridattn.ops.attention.cpu.online import (
    Partial,
    clear,
    exponentiate,
    fold,
    mask_unchosen,
    partial_at,
    partial_bytes,
    scale_and_mask,
)
from hybridattn.ops.common.cpu_tokens import span_of
from hybridattn.ops.merge.cpu_sinks import share_of_keys
from hybridattn.ops.rows.cpu.keys import (
    KEY_BLOCK,
    KeyedJob,
    blocks_of,
    list_keys,
    place_of,
    queue_keys,
    seen_by_rows,
    select_group,
    select_sequence,
)
from hybridattn.ops.rows.cpu.schedule import (
    Plan,
    Tile,
    first_block_of,
    list_items,
    list_tiles,
    new_plan,
    segments_of,
    tile_of,
)
from hybridattn.ops.rows.cpu.scores import (
    STRIP,
    Walk,
    pack_queries,
    score_keys,
    set_up_walk,
    stage_keys,
    value_rows,
    wants_quads,
)

_TILE_NUMBERS = (60 if SMALL_L2 else 120) * 1024  # a tile's queries and outputs together
# More rows share the copy of a head's keys. No tile that repays it fits a small L2 cache anyway.
_EXPANDED_ROWS = 768 if SMALL_L2 else 384
_FOLD_ROWS = 4


@record
class Job(KeyedJob):
    out: Tensor
    lse: Tensor
    sinks: Tensor
    chosen: Tensor  # the mask of expanded keys


@record
class Work(Walk):
    scores: Matrix
    factors: Floats
    value_pairs: Matrix
    whole: int  # the addresses of two Partials
    part: int
    next_tile: Tile  # that this worker expects to take


@inline
def full_tile_rows(job: KeyedJob) -> int:
    if job.v.present:
        return _EXPANDED_ROWS
    return min(ceil_div(_TILE_NUMBERS // (job.q.width + job.q_rope.width + job.value_dim) + 1, 64) * 64, 384)


@step
def plan_tiles(job: KeyedJob, worker: Worker, rows: int) -> Plan:
    heads = job.q.size2
    if job.v.present:
        return new_plan(job, worker, min(rows, max(job.q.size1, 1)), 1)
    # A large machine has too few segments to share a decode step, so it cuts the heads too.
    while rows > 16 and 8 * ceil_div(job.q.size0 * job.q.size1 * heads, rows) < worker.size:
        rows //= 2
    return new_plan(job, worker, min(max(rows // heads, 1), max(job.q.size1, 1)), min(heads, rows))


@step
def _new_work(job: Job, worker: Worker, rows: int) -> Work:
    work, paired = Work(new_record(worker)), BF16_DOT and job.q.dtype == BFLOAT16
    set_up_walk(job, worker, work, rows, paired)
    work.scores, work.factors = new_matrix(worker, KEY_BLOCK, min(STRIP, rows)), new_floats(worker, STRIP)
    work.value_pairs = new_matrix(worker, KEY_BLOCK // 2 if paired else 0, job.value_dim)
    work.whole = private_bytes(worker, partial_bytes(rows, job.value_dim))
    work.part = private_bytes(worker, partial_bytes(rows, job.value_dim))
    return work


@step
def _pair_values(job: Job, work: Work) -> None:
    values, count = value_rows(job, work.block), work.block.count
    for key in range(0, count, 2):
        first, second, out = values[key], values[min(key + 1, count - 1)], work.value_pairs[key // 2]
        for c in range(0, job.value_dim, LANES):
            store(out + c, load_pairs(first + 2 * c, second + 2 * c))


@step
def _attend_strip(
    job: Job, worker: Worker, work: Work, partial: Partial, first_row: int, rows: int, mode: int
) -> None:
    group, block, paired = work.group, work.block, work.operands.paired
    keys, masked = seen_by_rows(group, block, first_row, rows)
    if keys == 0 and mode == RESCALE:
        return
    score_keys(worker, work.operands, group, block, work.scores, keys, first_row, rows)
    for lane in range(0, rows, LANES):
        row, scores = first_row + lane, corner(work.scores, 0, lane)
        earlier = load(partial.maxima + row)
        maxima = scale_and_mask(scores, group, block, keys, row, job.scale * LOG2_E, masked)
        if job.chosen.present:
            flags = locate(job.chosen, work.sequence.row, group.first_token + row)
            maxima = mask_unchosen(scores, block, keys, flags, job.chosen.step)
        maxima = at_least(earlier, maxima)
        factors = exp2(earlier - maxima)
        store(
            partial.totals + row,
            fma(load(partial.totals + row), factors, exponentiate(scores, keys, maxima, paired)),
        )
        store(partial.maxima + row, maxima)
        store(work.factors + lane, factors)
    out, weights = corner(partial.values, first_row), work.scores
    if paired:
        paired_matmul_t(
            worker, out, weights, work.value_pairs, (rows, job.value_dim, (keys + 1) // 2), mode, work.factors
        )
    else:
        values = gathered(value_rows(job, block))
        shape = (rows, job.value_dim, keys)
        if work.operands.narrow:
            narrow_matmul_t(worker, out, weights, values, shape, mode, work.factors)
        else:
            matmul_t_gathered(worker, out, weights, values, shape, mode, work.factors)


@step
def _queue_short_tile(job: Job, worker: Worker, tile: Tile) -> None:
    """A head of a short sequence has too little work to hide the wait for its own first rows."""
    queries, keys = span_of(job.q, job.cu_seqlens, tile.n), span_of(job.k, job.cu_seqlens_k, tile.n)
    head, count = tile.first_head, min(keys.end - keys.first, KEY_BLOCK)
    first_query = row_of(job.q, queries.row, tile.first_token, head)
    queue_rows(worker, first_query, job.q.stride1, min(tile.tokens, KEY_BLOCK), job.q.width)
    queue_rows(worker, row_of(job.k, keys.row, keys.first, head), job.k.stride1, count, job.k.width)
    queue_rows(worker, row_of(job.v, keys.row, keys.first, head), job.v.stride1, count, job.v.width)


@step
def _queue_next(job: Job, worker: Worker, work: Work, index: int, last: int) -> None:
    """Lists and queues the block of that index, or after the last one the rows of the output."""
    if index < last:
        list_keys(job, work.sequence, work.group, work.upcoming, index, work.operands.paired)
        queue_keys(job, worker, work.upcoming)
    else:
        for row in range(work.group.rows):
            b, token, head = place_of(work.sequence, work.group, row)
            queue_row(worker, row_of(job.out, b, token, head), job.value_dim)
        if job.v.present and work.group.rows <= KEY_BLOCK:
            _queue_short_tile(job, worker, work.next_tile)


@step
def _attend_blocks(
    job: Job, worker: Worker, work: Work, partial: Partial, first: int, end: int, last: int
) -> None:
    """Attends over blocks `first` to `end`. The first is already listed, and prefetching stops at `last`."""
    group, paired = work.group, work.operands.paired
    depth = (job.q.width + job.value_dim) // (2 if paired else 1)
    # Fetched before the last two strips, the next block would have left the L2 cache by its turn.
    fetching_row = max(ceil_div(group.rows, STRIP) - 2, 0) * STRIP
    clear(partial, group.rows)
    for index in range(first, end):
        work.block, work.upcoming = work.upcoming, work.block
        stage_keys(job, work.operands, group, work.block)
        if paired:
            _pair_values(job, work)
        for first_row in range(0, group.rows, STRIP):
            end_row, mode = min(first_row + STRIP, group.rows), RESCALE if index > first else STORE
            if first_row == fetching_row:
                _queue_next(job, worker, work, index + 1, last)
                start_prefetch(worker, work.block.count * max(group.rows - first_row, LANES) * depth)
            # On the causal diagonal, narrower strips skip more of the keys that they do not see.
            masked = seen_by_rows(group, work.block, first_row, end_row - first_row)[1]
            width = PANEL if masked else STRIP
            for row in range(first_row, end_row, width):
                _attend_strip(job, worker, work, partial, row, min(width, end_row - row), mode)
        finish_prefetch(worker)


@step
def _write_result(job: Job, partial: Partial, row: int, batch_row: int, token: int, head: int) -> None:
    total, values, lse = partial.totals[row], partial.values[row], -math.inf
    if total == 0:
        fill(values, 0.0, job.value_dim)
    else:
        lse = partial.maxima[row] * LN_2 + math.log(total)
        scale_row(values, values, share_of_keys(job.sinks, head, lse) / total, job.value_dim)
    write_row(row_of(job.out, batch_row, token, head), values, job.value_dim)
    floats_at(locate(job.lse, batch_row, token, head))[0] = lse


@inline
def _segment_result(job: Job, tile: Tile, segment: int, first_row: int) -> Partial:
    rows = tile.tokens * tile.heads
    return partial_at(
        tile.memory + segment * partial_bytes(rows, job.value_dim), rows, job.value_dim, first_row
    )


@step
def _attend_group(job: Job, worker: Worker, work: Work, tile: Tile, item: int) -> None:
    group, (first_segment, end_segment) = work.group, segments_of(tile, item)
    first, last = blocks_of(work.sequence, group)
    first, last = (
        max(first, first_block_of(tile, first_segment)),
        min(last, first_block_of(tile, end_segment)),
    )
    if first < last:
        list_keys(job, work.sequence, group, work.upcoming, first, work.operands.paired)
        pack_queries(job, work.operands, work.sequence, group)
    whole = partial_at(work.whole, group.rows, job.value_dim)
    clear(whole, group.rows)
    for segment in range(first_segment, end_segment):
        if tile.items > 1:
            partial = _segment_result(job, tile, segment, (group.first_token - tile.first_token) * tile.heads)
        else:
            partial = whole if tile.segments == 1 else partial_at(work.part, group.rows, job.value_dim)
        end = min(first_block_of(tile, segment + 1), last)
        _attend_blocks(job, worker, work, partial, max(first_block_of(tile, segment), first), end, last)
        if tile.items == 1 and tile.segments > 1:
            for row in range(group.rows):
                fold(whole, partial, row, job.value_dim)
    if tile.items == 1:
        for row in range(group.rows):
            b, token, head = place_of(work.sequence, group, row)
            _write_result(job, whole, row, b, token, head)


@step
def _fold_spread_tiles(job: Job, worker: Worker, work: Work, plan: Plan) -> None:
    turn = 0
    for index in range(plan.count):
        tile = plan.tiles[index]
        rows = tile.tokens * tile.heads if tile.items > 1 else 0
        for first_row in range(0, rows, _FOLD_ROWS):
            turn += 1
            if turn % worker.size != worker.rank:
                continue
            select_sequence(job, work.sequence, tile.n)
            count = min(_FOLD_ROWS, rows - first_row)
            whole = partial_at(work.whole, count, job.value_dim)
            clear(whole, count)
            for segment in range(tile.segments):
                # Other cores wrote these, so they are slow to come.
                later = _segment_result(job, tile, min(segment + 1, tile.segments - 1), first_row)
                prefetch(address_of(later.maxima))
                prefetch(address_of(later.totals))
                for row in range(count):
                    prefetch_row(Row(address_of(later.values[row]), FLOAT32, 4), job.value_dim)
                    fold(whole, _segment_result(job, tile, segment, first_row), row, job.value_dim)
            for row in range(count):
                token, head = divmod(first_row + row, tile.heads)
                _write_result(
                    job, whole, row, work.sequence.row, tile.first_token + token, tile.first_head + head
                )


@kernel
def forward(job: Job, worker: Worker) -> None:
    plan = plan_tiles(job, worker, full_tile_rows(job))
    work = _new_work(job, worker, plan.tile_tokens * plan.tile_heads)
    if not has_memory(worker):
        return
    list_tiles(job, plan, work.sequence, full_tile_rows(job))
    list_items(plan, worker.size)
    for index in range(plan.count):
        tile = plan.tiles[index]
        if tile.items > 1:
            tile.memory = shared_bytes(
                worker, tile.segments * partial_bytes(tile.tokens * tile.heads, job.value_dim)
            )
    if not has_memory(worker):
        return
    for item in claim(worker, plan.items):
        tile, work.next_tile = tile_of(plan, item), tile_of(plan, item + worker.size)
        select_sequence(job, work.sequence, tile.n)
        work.group.first_head, work.group.heads = tile.first_head, tile.heads
        tokens = 1 if job.indices.present else work.sequence.tokens
        work.operands.quads = wants_quads(work.operands, tokens if job.v.present else tokens * job.q.size2)
        token = tile.first_token
        while token < tile.first_token + tile.tokens:
            select_group(job, work.sequence, work.group, token, tile.first_token + tile.tokens)
            _attend_group(job, worker, work, tile, item)
            token += work.group.tokens
    if plan.items > plan.count:
        next_phase(worker)
        _fold_spread_tiles(job, worker, work, plan)
