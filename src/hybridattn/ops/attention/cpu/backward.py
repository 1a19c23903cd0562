"""Attention's gradient on the CPU. It walks the forward kernel's tiles, and recomputes the weights.

The weights follow from the saved LSE, and delta from the saved output. Where logits are large, both are too
coarse: the LSE has lost digits, and large queries magnify what is left of a difference that should cancel.
Such rows are *remeasured* in a first walk, with the very arithmetic that the second walk uses. So are rows
whose keys share a large mean, which magnifies what the forward pass's bfloat16 weights left in the output.

`gradient_block.py` has the formulas, and `partition.py` says how the work is shared out.
"""

import math

from hybridattn.backends.cpu.formats import round_to_pairs
from hybridattn.backends.cpu.language import Matrix, inline, step
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_rows, start_prefetch
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, flush_denormals, has_memory, kernel
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    float_at,
    prefetch_row,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    corner,
    dot,
    fill,
    floats_at,
    fma,
    load,
    splat,
    store,
)
from hybridattn.ops.attention.cpu.gradient_block import differentiate_block, multiply_strip, stage_block
from hybridattn.ops.attention.cpu.gradient_work import (
    Job,
    Work,
    gradient_rows,
    new_work,
    next_own_block,
    pair_of,
    start_own_walk,
)
from hybridattn.ops.attention.cpu.job import full_tile_rows, plan_tiles_of
from hybridattn.ops.attention.cpu.online import NO_SCORE, base_2_rate, raise_maxima
from hybridattn.ops.attention.cpu.partition import FEWEST_ROWS
from hybridattn.ops.common.cpu_tokens import Span, longest_sequence, sequence_count, span_of
from hybridattn.ops.rows.cpu.job import group_size, key_head_count
from hybridattn.ops.rows.cpu.keys import queue_keys
from hybridattn.ops.rows.cpu.schedule import Plan, list_tiles
from hybridattn.ops.rows.cpu.sinks import share_of_keys
from hybridattn.ops.rows.cpu.staging import choose_format, pack_queries, pack_rows, packed_halves
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, place_of, select_sequence
from hybridattn.ops.rows.cpu.walk import enter_tile, next_block, next_cohort, start_whole_walk

_MOST_ROWS = 256  # of a tile, all of whose weights for a block of keys are held at once
_LARGE_LSE = 32.0  # Up to here, a float32 LSE moves a weight by 2e-6 at most.
_LARGE_MEAN = 4.0  # times the keys' spread. Each unit moves dq by about 1e-3.
_SAMPLED_KEYS = 8
_FAINT_DELTA = 2.0**-60  # Below it, the terms of dk and dv that dot products flush to zero may count.
_LOOK_AHEAD = 4  # tokens. No hardware prefetcher foresees the rows of a few heads.


@inline
def _needs_remeasuring(lse: float) -> bool:
    return lse != -math.inf and abs(lse) > _LARGE_LSE


@step
def _keys_share_a_mean(job: Job, work: Work) -> bool:
    """By the last few keys of the first block. The very first key is often unlike the others."""
    start_whole_walk(job, work)
    block, key, total = work.upcoming, work.grad_keys[0], work.grad_keys[1]
    count, squares = min(block.count, _SAMPLED_KEYS), 0.0
    fill(total, 0.0, work.width)
    for at in range(block.count - count, block.count):
        read_row(key, Row(block.mains[at], job.k.dtype, job.k.step), job.q.width)
        read_row(key + work.rope_column, Row(block.ropes[at], job.k.dtype, job.k_rope.step), job.q_rope.width)
        add_scaled(total, key, 1.0, work.width)
        squares += dot(key, key, work.width)
    shared = dot(total, total, work.width) / max(count, 1)
    return count > 1 and shared > _LARGE_MEAN * _LARGE_MEAN * (squares - shared)


@step
def _read_cohort(job: Job, work: Work) -> bool:
    """Returns whether any row needs remeasuring."""
    cohort, coarse = work.cohort, False
    choose_format(job, work.operands, work.sequence, cohort.rows, True)
    work.operands.narrow, work.value_operands.quads = False, work.operands.quads  # dq needs float32 keys.
    work.value_operands.fetching = work.operands.fetching
    pack_queries(job, work.operands, work.sequence, cohort)
    for row in range(0, cohort.rows, LANES):
        packed = packed_halves(work.value_operands, cohort, row)[0]
        pack_rows(work.value_operands, packed, job.grad_out, work.sequence, cohort, row)
    for row in range(cohort.rows):
        b, token, head = place_of(work.sequence, cohort, row)
        read_row(work.queries[row], row_of(job.q, b, token, head), job.q.width)
        read_row(work.queries[row] + work.rope_column, row_of(job.q_rope, b, token, head), job.q_rope.width)
        read_row(work.grad_out[row], row_of(job.grad_out, b, token, head), job.value_dim)
        fill(work.grad_queries[row], 0.0, work.width)
        coarse = coarse or _needs_remeasuring(float_at(job.lse, b, token, head))
    return coarse


@step
def _pair_rows(pairs: Matrix, source: Matrix, rows: int, width: int) -> None:
    for row in range(rows):
        if not row & LANES:
            out = pairs[pair_of(row)]
            for c in range(0, width, LANES):
                partner = load(source[row + LANES] + c) if row + LANES < rows else splat(0.0)
                store(out + c, round_to_pairs(load(source[row] + c), partner))


@step
def _remeasure_strip(job: Job, worker: Worker, work: Work, first_row: int) -> None:
    """An online softmax. `offsets` holds its totals, and `deltas` its weighted sums of `grad_out . v`."""
    rows, rate = min(STRIP, work.cohort.rows - first_row), base_2_rate(job.scale)
    keys = multiply_strip(job, worker, work, work.block, first_row, rows)
    for row in range(first_row, first_row + rows, LANES):
        scores, grads = corner(work.weights, 0, row), corner(work.grad_scores, 0, row)
        earlier = load(work.maxima + row)
        maxima, totals, sums = raise_maxima(scores, keys, earlier), splat(0.0), splat(0.0)
        for at in range(keys):
            weight = exp2((load(scores[at]) - maxima) * rate)
            totals, sums = totals + weight, fma(weight, load(grads[at]), sums)
        factors = exp2((earlier - maxima) * rate)
        store(work.offsets + row, fma(load(work.offsets + row), factors, totals))
        store(work.deltas + row, fma(load(work.deltas + row), factors, sums))
        store(work.maxima + row, maxima)


@step
def _remeasure(job: Job, worker: Worker, work: Work) -> None:
    cohort = work.cohort
    start_whole_walk(job, work)
    while next_block(job, work):
        queue_keys(job, worker, cohort, work.upcoming)
        start_prefetch(worker, work.block.count * cohort.rows * (job.q.width + job.value_dim))
        stage_block(job, work, work.block)
        for first_row in range(0, cohort.rows, STRIP):
            _remeasure_strip(job, worker, work, first_row)


@step
def _find_softmax(job: Job, worker: Worker, work: Work, coarse: bool) -> float:
    """Sets each row's maximum, offset and delta. Returns the size of the largest delta."""
    cohort, largest, every_row = work.cohort, 0.0, False
    if work.operands.paired:
        every_row = _keys_share_a_mean(job, work) or (
            job.recent_main.present and _keys_share_a_mean(work.recent, work)
        )
    coarse = coarse or every_row
    fill(work.maxima, NO_SCORE if coarse else 0.0, cohort.rows)
    fill(work.offsets, 0.0, cohort.rows)
    fill(work.deltas, 0.0, cohort.rows)
    if coarse:
        _remeasure(job, worker, work)
        if job.recent_main.present:
            _remeasure(work.recent, worker, work)
    for row in range(cohort.rows):
        b, token, head = place_of(work.sequence, cohort, row)
        lse = float_at(job.lse, b, token, head)
        if _needs_remeasuring(lse) or (every_row and lse != -math.inf):
            delta = work.deltas[row] / work.offsets[row] * share_of_keys(job.sinks, head, lse, 0.0)
            work.offsets[row] = -math.log(work.offsets[row]) * LOG2_E
        else:
            prefetch_row(row_of(job.out, b, token + _LOOK_AHEAD, head), job.value_dim)
            out = view_row(work.operands.spare, row_of(job.out, b, token, head), job.value_dim)
            delta = dot(work.grad_out[row], out, job.value_dim)
            work.maxima[row], work.offsets[row] = 0.0, 0.0 if lse == -math.inf else -lse * LOG2_E
        work.deltas[row], largest = delta - float_at(job.grad_lse, b, token, head), max(largest, abs(delta))
    return largest


@inline
def _queue_head(worker: Worker, tensor: Tensor, span: Span, head: int) -> None:
    count = min(span.end - span.first, KEY_BLOCK)
    queue_rows(worker, row_of(tensor, span.row, span.first, head), tensor.stride1, count, tensor.width)


@step
def _queue_next_item(job: Job, worker: Worker, work: Work) -> None:
    """A key head of a short sequence has too little work to hide the wait for its own first rows."""
    n, key_head = divmod(work.next_item // (job.stripes * job.shards), key_head_count(job))
    if n < sequence_count(job.q, job.cu_seqlens):
        queries, keys = span_of(job.q, job.cu_seqlens, n), span_of(job.k, job.cu_seqlens_k, n)
        for head in range(key_head * group_size(job), (key_head + 1) * group_size(job)):
            for tensor in (job.q, job.grad_out, job.out, job.grad_q):
                _queue_head(worker, tensor, queries, head)
        for tensor in (job.k, job.v, job.grad_k, job.grad_v):
            _queue_head(worker, tensor, keys, key_head)


@step
def _differentiate_source(job: Job, worker: Worker, work: Work) -> None:
    start_own_walk(job, work)
    while next_own_block(job, work):
        is_short = job.by_sequence and work.own_upcoming.count == 0 and work.sequence.tokens <= KEY_BLOCK
        if is_short and not job.indices.present:
            _queue_next_item(job, worker, work)
        differentiate_block(job, worker, work)
        finish_prefetch(worker)


@step
def _differentiate_cohort(job: Job, worker: Worker, work: Work) -> None:
    rows, largest_delta = work.cohort.rows, _find_softmax(job, worker, work, _read_cohort(job, work))
    work.sums_in_pairs = work.operands.paired and job.grad_k.present and largest_delta > _FAINT_DELTA
    if work.sums_in_pairs:
        _pair_rows(work.query_pairs, work.queries, rows, work.width)
        _pair_rows(work.grad_out_pairs, work.grad_out, rows, job.value_dim)
    _differentiate_source(job, worker, work)
    if job.recent_main.present:
        _differentiate_source(work.recent, worker, work)
        select_sequence(job, work.sequence, work.sequence.n)
    for row in range(rows):
        (b, token, head), grads = place_of(work.sequence, work.cohort, row), work.grad_queries[row]
        b += work.shard * job.q.size0
        write_row(row_of(job.grad_q, b, token, head), grads, job.q.width)
        write_row(row_of(job.grad_q_rope, b, token, head), grads + work.rope_column, job.q_rope.width)


@step
def _clear(row: Row, count: int) -> None:
    out = floats_at(row.address)
    fill(out, 0.0, count & -LANES)
    for c in range(count & -LANES, count):
        out[c] = 0.0


@step
def _clear_gradients(job: Job, work: Work, n: int, key_head: int) -> None:
    span = span_of(job.k, job.cu_seqlens_k, n)
    for row in range(span.first, span.end):
        main, rope, value = gradient_rows(job, work, key_head, span.row, row)
        _clear(main, job.grad_k.width)
        _clear(rope, job.grad_k_rope.width)
        _clear(value, job.grad_v.width)


@step
def _first_tile_of(plan: Plan, n: int) -> int:
    """The first tile of sequence `n`, or of a later one."""
    low, high = 0, plan.count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if plan.tiles[middle].n < n else (low, middle)
    return low


@step
def _run_item(job: Job, worker: Worker, work: Work, plan: Plan, item: int) -> None:
    item, work.shard = divmod(item, job.shards)
    item, work.stripe = divmod(item, job.stripes)
    n, key_head = divmod(item, key_head_count(job))
    first, end = (
        (_first_tile_of(plan, n), _first_tile_of(plan, n + 1)) if job.by_sequence else (0, plan.count)
    )
    if job.clears:
        _clear_gradients(job, work, n, key_head)
    turn = 0
    for index in range(first, end):
        tile = plan.tiles[index]
        if tile.first_key_head == key_head:
            # Tiles come from the longest to the shortest, so they are dealt back and forth.
            if min(turn, 2 * job.stripes - 1 - turn) == work.stripe:
                enter_tile(job, work, tile)
                while next_cohort(job, work, tile):
                    _differentiate_cohort(job, worker, work)
            turn = (turn + 1) % (2 * job.stripes)


@step
def _tile_rows(job: Job) -> int:
    """Few enough that every stripe of the longest sequence gets two tiles."""
    rows, longest = min(full_tile_rows(job), _MOST_ROWS), longest_sequence(job.q, job.cu_seqlens)
    while job.stripes > 1 and rows > FEWEST_ROWS and longest * group_size(job) < 2 * job.stripes * rows:
        rows = max(rows // 2, FEWEST_ROWS)
    return rows


@kernel
def backward(job: Job, worker: Worker) -> None:
    plan = plan_tiles_of(job, worker, _tile_rows(job), False)
    work = new_work(job, worker, plan)
    if not has_memory(worker):
        return
    # The order of the tiles is that of the sums, so it must not follow the team's size.
    list_tiles(job, plan, 1, full_tile_rows(job), True)
    flush_denormals(False)
    sequences = sequence_count(job.q, job.cu_seqlens) if job.by_sequence else 1
    for item in claim(worker, sequences * key_head_count(job) * job.stripes * job.shards):
        work.next_item = item + worker.size
        _run_item(job, worker, work, plan, item)
