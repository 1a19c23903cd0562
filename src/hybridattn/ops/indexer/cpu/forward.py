"""The indexer on the CPU. It scores a few tokens at a time, with attention's own matmul."""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.prefetch import start_prefetch
from hybridattn.backends.cpu.target import LANES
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
from hybridattn.backends.cpu.tensors import Tensor, locate, put_int32, read_row, row_of
from hybridattn.backends.cpu.vectors import (
    at_least,
    ceil_div,
    corner,
    floats_at,
    fma,
    keep_first,
    load,
    matrix,
    row_sums,
    splat,
    store,
    whole_vectors,
)
from hybridattn.ops.indexer.cpu.select import pool_units, select_best
from hybridattn.ops.rows.cpu.job import KeyedJob
from hybridattn.ops.rows.cpu.keys import queue_keys
from hybridattn.ops.rows.cpu.schedule import Plan, Tile, list_items, list_tiles, new_plan, splits_of, tile_of
from hybridattn.ops.rows.cpu.scores import score_keys
from hybridattn.ops.rows.cpu.staging import choose_format, pack_queries, stage_keys
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, Sequence, select_sequence, visible_range
from hybridattn.ops.rows.cpu.walk import Walk, enter_tile, next_block, next_cohort, set_up_walk, start_walk

TILE_ROWS = 256


@record
class Job(KeyedJob):
    weights: Tensor
    topk: int
    relu: bool
    head_groups: int
    local_units: int
    out: Tensor


@record
class Work(Walk):
    products: Matrix  # [keys, a strip of rows]
    weights: Floats  # for each row
    lane_sums: Floats  # a vector for each key
    floor: float  # the least value of a product: 0 under ReLU


@inline
def _score_room(sequence: Sequence) -> int:
    """Floats for one token's scores. Those of a block are stored a vector at a time, which may overhang."""
    return ceil_div(sequence.length, KEY_BLOCK) * KEY_BLOCK + 2 * KEY_BLOCK


@inline
def _groups(job: Job) -> int:
    """The rows of scores for each token: one for each group of heads."""
    return max(job.head_groups, 1)


@inline
def _padded_heads(job: KeyedJob) -> int:
    """The heads of a token, padded to whole vectors or to a divisor of one vector."""
    rows = whole_vectors(job.q.size2)
    while rows <= LANES and rows // 2 >= max(job.q.size2, 1):
        rows //= 2
    return rows


@inline
def _visible_units(job: Job, sequence: Sequence, token: int) -> tuple[int, int]:
    first, end = visible_range(job, sequence, token)
    return (first // job.block_size, ceil_div(end, job.block_size)) if first < end else (0, 0)


@step
def _weigh_heads(work: Work, first_row: int, lane: int, heads: int, keys: int, continues: bool) -> None:
    """Adds `heads` weighted ReLUs of the strip, from `lane`, to each key's vector of sums."""
    weights, whole, zero = work.weights + (first_row + lane), heads & -LANES, splat(0.0)
    last_weights, floor = keep_first(load(weights + whole), heads - whole), splat(work.floor)
    for key in range(keys):
        products = work.products[key] + lane
        total = load(work.lane_sums + key * LANES) if continues else zero
        for head in range(0, whole, LANES):
            total = fma(at_least(load(products + head), floor), load(weights + head), total)
        if whole < heads:
            total = fma(
                keep_first(at_least(load(products + whole), floor), heads - whole), last_weights, total
            )
        store(work.lane_sums + key * LANES, total)


@step
def _score_block(job: Job, worker: Worker, work: Work, scores: Matrix) -> None:
    cohort, block, groups = work.cohort, work.block, _groups(job)
    size = job.q.size2 // groups
    for first_row in range(0, cohort.rows, STRIP):
        rows = min(STRIP, cohort.rows - first_row)
        if not work.operands.quads:
            score_keys(worker, work.operands, cohort, work.products, block.count, first_row, rows)
        lane = 0
        while lane < rows:
            token, head = divmod(first_row + lane, cohort.heads)
            group = min(head // size, groups - 1) if groups > 1 else 0
            end_head = cohort.heads if group == groups - 1 else (group + 1) * size
            heads, real = min(end_head - head, rows - lane), min(job.q.size2 - head, rows - lane)
            # A token at a time, to skip the rows that pad its heads.
            if work.operands.quads and (head == 0 or lane == 0):
                products = corner(work.products, 0, lane)
                score_keys(worker, work.operands, cohort, products, block.count, first_row + lane, real)
            _weigh_heads(work, first_row, lane, min(heads, real), block.count, head > group * size)
            if head + heads == end_head:
                _store_scores(work.lane_sums, scores[token * groups + group] + block.lowest, block.count)
            lane += heads


@inline
def _store_scores(lane_sums: Floats, out: Floats, count: int) -> None:
    for key in range(0, count & -LANES, LANES):
        store(out + key, row_sums(lane_sums + key * LANES))
    if count % LANES:
        # Write no further: the next block's scores follow, and another worker may have written them.
        tail = lane_sums + (count & -LANES) * LANES
        store(tail, row_sums(tail))
        for key in range(count % LANES):
            out[(count & -LANES) + key] = tail[key]


@step
def _score_item(job: Job, worker: Worker, work: Work, tile: Tile, item: int, scores: Matrix) -> None:
    sequence, cohort, needed = work.sequence, work.cohort, False
    for token in range(tile.first_token, tile.first_token + tile.tokens):
        first_unit, end_unit = _visible_units(job, sequence, token)
        needed = needed or end_unit - first_unit > job.topk
    if not needed:
        return
    cohort.heads = _padded_heads(job)
    # Tokens that share a vector fill its lanes together.
    sharing = min(sequence.tokens, max(LANES // cohort.heads, 1))
    choose_format(job, work.operands, sequence, sharing * job.q.size2, sequence.tokens <= sharing)
    next_cohort(job, work, tile)  # With no window and no selection, that is the whole tile.
    for token in range(tile.tokens):
        weights = row_of(job.weights, sequence.row, tile.first_token + token)
        read_row(work.weights + token * cohort.heads, weights, job.q.size2)
    pack_queries(job, work.operands, sequence, cohort)
    first_split, end_split = splits_of(tile, item)
    start_walk(job, work, tile, first_split, end_split)
    while next_block(job, work):
        queue_keys(job, worker, cohort, work.upcoming)
        start_prefetch(worker, work.block.count * cohort.rows * work.operands.main_depth)
        stage_keys(job, work.operands, cohort, work.block)
        _score_block(job, worker, work, scores)


@step
def _write_selection(job: Job, sequence: Sequence, token: int, group: int, scores: Floats) -> None:
    out, topk, local = locate(job.out, sequence.row, token, group), job.topk, job.local_units
    first_unit, end_unit = _visible_units(job, sequence, token)
    chosen = end_unit - first_unit
    if chosen <= topk:
        for place in range(chosen):
            put_int32(out + 4 * place, first_unit + place)
    else:
        if job.block_size > 1:
            first, end = visible_range(job, sequence, token)
            pool_units(scores, first, end, job.block_size)
        contested, chosen = chosen - local, 0
        if topk > local:
            chosen = select_best(scores + first_unit, contested, first_unit, out, topk - local)
        for unit in range(end_unit - local, end_unit):
            put_int32(out + 4 * chosen, unit)
            chosen += 1
    for place in range(chosen, topk):
        put_int32(out + 4 * place, -1)


@step
def _new_work(job: Job, worker: Worker, plan: Plan) -> Work:
    work, rows = Work(new_record(worker)), plan.tile_tokens * _padded_heads(job)
    set_up_walk(job, worker, work, plan, rows, True)
    work.products = new_matrix(worker, KEY_BLOCK, STRIP + LANES)
    work.weights = new_floats(worker, rows + LANES)
    work.lane_sums = new_floats(worker, KEY_BLOCK * LANES)
    work.floor = 0.0 if job.relu else -math.inf
    return work


@step
def plan_scoring(job: KeyedJob, worker: Worker) -> Plan:
    return new_plan(job, worker, max(TILE_ROWS // whole_vectors(job.q.size2), 1), job.q.size2, False)


@kernel
def select(job: Job, worker: Worker) -> None:
    plan = plan_scoring(job, worker)
    work = _new_work(job, worker, plan)
    if not has_memory(worker):
        return
    sequence, own_floats, groups = work.sequence, 0, _groups(job)
    list_tiles(job, plan, worker.size, TILE_ROWS, False)
    list_items(plan, worker.size)
    for index in range(plan.count):
        tile = plan.tiles[index]
        select_sequence(job, sequence, tile.n)
        if tile.items > 1:
            tile.memory = shared_bytes(worker, 4 * tile.tokens * groups * _score_room(sequence))
        else:
            own_floats = max(own_floats, tile.tokens * groups * _score_room(sequence))
    own_memory = private_bytes(worker, 4 * own_floats)
    if not has_memory(worker):
        return
    for item in claim(worker, plan.items):
        tile = tile_of(plan, item)
        enter_tile(job, work, tile)
        scores = matrix(floats_at(tile.memory if tile.items > 1 else own_memory), _score_room(sequence))
        _score_item(job, worker, work, tile, item, scores)
        for row in range(tile.tokens * groups if tile.items == 1 else 0):
            _write_selection(job, sequence, tile.first_token + row // groups, row % groups, scores[row])
    if plan.items > plan.count:
        next_phase(worker)
        for item in claim(worker, plan.count * plan.tile_tokens):
            tile, token = plan.tiles[item // plan.tile_tokens], item % plan.tile_tokens
            if tile.items > 1 and token < tile.tokens:
                select_sequence(job, sequence, tile.n)
                scores = matrix(floats_at(tile.memory), _score_room(sequence))
                for group in range(groups):
                    _write_selection(
                        job, sequence, tile.first_token + token, group, scores[token * groups + group]
                    )
