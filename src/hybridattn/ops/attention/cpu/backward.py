"""Attention's gradient on the CPU. It walks the forward kernel's tiles, and recomputes the weights.

With P the weights and dS = scale P (grad_out . v - delta):  dq = dS k,  dk = dS^T q,  dv = P^T grad_out.

P follows from the saved LSE, and delta from the saved output. Where logits are large, both are too coarse:
the LSE has lost digits, and large queries magnify what is left of a difference that should cancel. Such rows
are *remeasured* in a first walk, with the very arithmetic that the second walk uses.
"""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.matmul import ADD, STORE, gathered, matmul, matmul_t_gathered
from hybridattn.backends.cpu.prefetch import queue_row, start_prefetch
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    flush_denormals,
    has_memory,
    kernel,
    new_floats,
    new_matrix,
    new_record,
)
from hybridattn.backends.cpu.tensors import Row, Tensor, float_at, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    corner,
    fill,
    floats_at,
    fma,
    if_less,
    load,
    splat,
    store,
    whole_vectors,
)
from hybridattn.ops.attention.cpu.job import AttentionJob, full_tile_rows, over_recent, plan_tiles
from hybridattn.ops.attention.cpu.online import NO_SCORE, base_2_rate, mask_unseen, raise_maxima
from hybridattn.ops.rows.cpu.job import key_head_count
from hybridattn.ops.rows.cpu.keys import page_and_row, queue_keys, seen_by_rows
from hybridattn.ops.rows.cpu.schedule import Plan, list_tiles
from hybridattn.ops.rows.cpu.scores import multiply_rows, score_keys
from hybridattn.ops.rows.cpu.sinks import share_of_keys
from hybridattn.ops.rows.cpu.staging import pack_queries, pack_rows, panel_of, stage_keys, stage_values
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, place_of, select_sequence
from hybridattn.ops.rows.cpu.walk import (
    Walk,
    enter_tile,
    next_block,
    next_cohort,
    set_up_walk,
    start_whole_walk,
)

_MOST_ROWS = 256  # of a tile, all of whose weights for a block of keys are held at once
_LARGE_LSE = 32.0  # Up to here, a float32 LSE moves a weight by 2e-6 at most.
# Weights below 2 to this power count as 0. Their products would be denormal, which some CPUs are slow on.
_FAINTEST = -80.0


@record
class Job(AttentionJob):
    grad_out: Tensor
    delta: Tensor
    grad_lse: Tensor
    grad_q: Tensor
    grad_q_rope: Tensor
    # The first axis holds a copy for every stripe, and in the rope's for every key head too.
    grad_k: Tensor
    grad_k_rope: Tensor
    grad_v: Tensor
    grad_recent: Tensor
    grad_recent_rope: Tensor
    stripes: int


@record
class Work(Walk):
    recent: Job  # from `over_recent`
    stripe: int
    rope_column: int  # where the rope half starts in rows that hold both halves
    # For each of the cohort's rows.
    queries: Matrix
    grad_queries: Matrix
    grad_out: Matrix
    packed_grad_out: Floats
    maxima: Floats  # A weight is exp2((score - maximum) * rate + offset).
    offsets: Floats
    deltas: Floats
    # For each of the block's keys.
    weights: Matrix
    grad_scores: Matrix
    grad_keys: Matrix
    grad_values: Matrix


@step
def _new_work(job: Job, worker: Worker, plan: Plan) -> Work:
    work, rows = Work(new_record(worker)), plan.most_rows
    set_up_walk(job, worker, work, plan, rows, False)
    work.rope_column = whole_vectors(job.q.width)
    width = work.rope_column + job.q_rope.width
    work.queries, work.grad_queries = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    work.grad_out = new_matrix(worker, rows, job.value_dim)
    work.packed_grad_out = new_floats(worker, whole_vectors(rows) * whole_vectors(job.value_dim))
    work.maxima, work.offsets = new_floats(worker, rows), new_floats(worker, rows)
    work.deltas = new_floats(worker, rows)
    work.weights, work.grad_scores = new_matrix(worker, KEY_BLOCK, rows), new_matrix(worker, KEY_BLOCK, rows)
    work.grad_keys = new_matrix(worker, KEY_BLOCK, width)
    work.grad_values = new_matrix(worker, KEY_BLOCK, job.value_dim) if job.v.present else work.grad_keys
    work.recent = recent = Job(over_recent(job, worker))
    recent.grad_k, recent.grad_k_rope = job.grad_recent, job.grad_recent_rope
    return work


@inline
def _needs_remeasuring(lse: float) -> bool:
    return lse != -math.inf and abs(lse) > _LARGE_LSE


@step
def _read_cohort(job: Job, work: Work) -> bool:
    """Returns whether any row needs remeasuring."""
    cohort, coarse = work.cohort, False
    pack_queries(job, work.operands, work.sequence, cohort)
    for row in range(0, cohort.rows, LANES):
        panel = panel_of(work.packed_grad_out, whole_vectors(job.value_dim), cohort.rows, row)
        pack_rows(work.operands, panel, job.grad_out, work.sequence, cohort, row)
    for row in range(cohort.rows):
        b, token, head = place_of(work.sequence, cohort, row)
        read_row(work.queries[row], row_of(job.q, b, token, head), job.q.width)
        read_row(work.queries[row] + work.rope_column, row_of(job.q_rope, b, token, head), job.q_rope.width)
        read_row(work.grad_out[row], row_of(job.grad_out, b, token, head), job.value_dim)
        fill(work.grad_queries[row], 0.0, work.rope_column + job.q_rope.width)
        coarse = coarse or _needs_remeasuring(float_at(job.lse, b, token, head))
    return coarse


@step
def _multiply_strip(job: Job, worker: Worker, work: Work, first_row: int, rows: int) -> int:
    """Puts a strip's masked scores in `weights`, and `grad_out . v` in `grad_scores`. Returns their keys."""
    cohort, operands = work.cohort, work.operands
    keys, masked = seen_by_rows(cohort, work.block, first_row, rows)
    score_keys(worker, operands, cohort, corner(work.weights, 0, first_row), keys, first_row, rows)
    for row in range(first_row, first_row + rows, PANEL):
        panel = panel_of(work.packed_grad_out, whole_vectors(job.value_dim), cohort.rows, row)
        shape = (keys, min(PANEL, first_row + rows - row), job.value_dim)
        multiply_rows(
            worker, operands, corner(work.grad_scores, 0, row), operands.values, panel, shape, STORE
        )
    for row in range(first_row, first_row + rows, LANES):
        mask_unseen(corner(work.weights, 0, row), cohort, work.block, keys, row, job.scale, masked)
    return keys


@step
def _remeasure_strip(job: Job, worker: Worker, work: Work, first_row: int) -> None:
    """An online softmax. `offsets` holds its totals, and `deltas` its weighted sums of `grad_out . v`."""
    rows, rate = min(STRIP, work.cohort.rows - first_row), base_2_rate(job.scale)
    keys = _multiply_strip(job, worker, work, first_row, rows)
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


@inline
def _stage_block(job: Job, work: Work) -> None:
    stage_keys(job, work.operands, work.cohort, work.block)
    stage_values(job, work.operands, work.cohort, work.block)


@step
def _remeasure(job: Job, worker: Worker, work: Work) -> None:
    cohort = work.cohort
    start_whole_walk(job, work)
    while next_block(job, work):
        queue_keys(job, worker, cohort, work.upcoming)
        start_prefetch(worker, work.block.count * cohort.rows * (job.q.width + job.value_dim))
        _stage_block(job, work)
        for first_row in range(0, cohort.rows, STRIP):
            _remeasure_strip(job, worker, work, first_row)


@step
def _find_softmax(job: Job, worker: Worker, work: Work, coarse: bool) -> None:
    """Sets each row's maximum, offset and delta."""
    cohort = work.cohort
    fill(work.maxima, NO_SCORE if coarse else 0.0, cohort.rows)
    fill(work.offsets, 0.0, cohort.rows)
    fill(work.deltas, 0.0, cohort.rows)
    if coarse:
        _remeasure(job, worker, work)
        if job.recent_main.present:
            _remeasure(work.recent, worker, work)
    for row in range(cohort.rows):
        b, token, head = place_of(work.sequence, cohort, row)
        lse, delta = float_at(job.lse, b, token, head), float_at(job.delta, b, token, head)
        if _needs_remeasuring(lse):
            delta = work.deltas[row] / work.offsets[row] * share_of_keys(job.sinks, head, lse, 0.0)
            work.offsets[row] = -math.log(work.offsets[row]) * LOG2_E
        else:
            work.maxima[row], work.offsets[row] = 0.0, 0.0 if lse == -math.inf else -lse * LOG2_E
        work.deltas[row] = delta - float_at(job.grad_lse, b, token, head)


@step
def _differentiate_strip(job: Job, worker: Worker, work: Work, first_row: int) -> None:
    operands, rows, rate = work.operands, min(STRIP, work.cohort.rows - first_row), base_2_rate(job.scale)
    keys = _multiply_strip(job, worker, work, first_row, rows)
    for row in range(first_row, first_row + rows, LANES):
        weights, grads = corner(work.weights, 0, row), corner(work.grad_scores, 0, row)
        maxima, offsets, deltas = load(work.maxima + row), load(work.offsets + row), load(work.deltas + row)
        for at in range(keys):
            power = fma(load(weights[at]) - maxima, splat(rate), offsets)
            weight = if_less(power, splat(_FAINTEST), splat(0.0), exp2(power))
            store(weights[at], weight)
            store(grads[at], weight * job.scale * (load(grads[at]) - deltas))
        for at in range(keys, work.block.count):
            fill(weights[at], 0.0, LANES)
            fill(grads[at], 0.0, LANES)
    grads, out = corner(work.grad_scores, 0, first_row), corner(work.grad_queries, first_row)
    matmul_t_gathered(worker, out, grads, gathered(operands.mains), (rows, job.q.width, keys), ADD, out[0])
    out, shape = corner(out, 0, work.rope_column), (rows, job.q_rope.width, keys)
    matmul_t_gathered(worker, out, grads, gathered(operands.ropes), shape, ADD, out[0])


@step
def _gradient_rows(job: Job, work: Work, at: int) -> tuple[Row, Row, Row]:
    page, row = page_and_row(job, work.sequence, work.block.keys[at])
    key_head, pages = work.cohort.first_key_head, job.k.size0
    own_page = page + work.stripe * pages
    rope_page = page + (work.stripe * key_head_count(job) + key_head) * pages
    return (
        row_of(job.grad_k, own_page, row, key_head),
        row_of(job.grad_k_rope, rope_page, row),
        row_of(job.grad_v, own_page, row, key_head),
    )


@step
def _add_to(row: Row, source: Floats, count: int) -> None:
    out = floats_at(row.address)
    add_scaled(out, source, 1.0, count & -LANES)
    for c in range(count & -LANES, count):
        out[c] += source[c]


@step
def _differentiate_block(job: Job, worker: Worker, work: Work) -> None:
    rows, keys, width = work.cohort.rows, work.block.count, work.rope_column + job.q_rope.width
    queue_keys(job, worker, work.cohort, work.upcoming)
    for at in range(keys if job.grad_k.present else 0):
        main, rope, value = _gradient_rows(job, work, at)
        queue_row(worker, main, job.grad_k.width)
        queue_row(worker, rope, job.grad_k_rope.width)
        queue_row(worker, value, job.grad_v.width)
    start_prefetch(worker, keys * rows * (3 * width + job.value_dim))
    _stage_block(job, work)
    for first_row in range(0, rows, STRIP):
        _differentiate_strip(job, worker, work, first_row)
    if not job.grad_k.present:
        return
    matmul(worker, work.grad_keys, work.grad_scores, work.queries, (keys, width, rows), STORE, work.deltas)
    shape, mode = (keys, job.value_dim, rows), STORE if job.v.present else ADD
    matmul(worker, work.grad_values, work.weights, work.grad_out, shape, mode, work.deltas)
    for at in range(keys):
        main, rope, value = _gradient_rows(job, work, at)
        _add_to(main, work.grad_keys[at], job.grad_k.width)
        _add_to(rope, work.grad_keys[at] + work.rope_column, job.grad_k_rope.width)
        _add_to(value, work.grad_values[at], job.grad_v.width)


@step
def _differentiate_source(job: Job, worker: Worker, work: Work) -> None:
    start_whole_walk(job, work)
    while next_block(job, work):
        _differentiate_block(job, worker, work)


@step
def _differentiate_cohort(job: Job, worker: Worker, work: Work) -> None:
    _find_softmax(job, worker, work, _read_cohort(job, work))
    _differentiate_source(job, worker, work)
    if job.recent_main.present:
        _differentiate_source(work.recent, worker, work)
        select_sequence(job, work.sequence, work.sequence.n)
    for row in range(work.cohort.rows):
        (b, token, head), grads = place_of(work.sequence, work.cohort, row), work.grad_queries[row]
        write_row(row_of(job.grad_q, b, token, head), grads, job.q.width)
        write_row(row_of(job.grad_q_rope, b, token, head), grads + work.rope_column, job.q_rope.width)


@kernel
def backward(job: Job, worker: Worker) -> None:
    plan = plan_tiles(job, worker, min(full_tile_rows(job), _MOST_ROWS), False)
    work = _new_work(job, worker, plan)
    if not has_memory(worker):
        return
    list_tiles(job, plan, worker.size, full_tile_rows(job), True)
    flush_denormals(False)
    for item in claim(worker, job.stripes * key_head_count(job)):
        key_head, work.stripe = divmod(item, job.stripes)
        turn = -1
        for index in range(plan.count):
            tile = plan.tiles[index]
            turn += tile.first_key_head == key_head
            if tile.first_key_head == key_head and turn % job.stripes == work.stripe:
                enter_tile(job, work, tile)
                while next_cohort(job, work, tile):
                    _differentiate_cohort(job, worker, work)
