"""One step of attention's gradient on the CPU: a cohort of queries meets a block of keys.

With P the weights and dS = scale P (grad_out . v - delta):  dq = dS k,  dk = dS^T q,  dv = P^T grad_out.

In bfloat16, four of the five products use dot products if the CPU has them. That for dq stays in float32:
a row of dS sums to zero, so rounding it would leak whatever all the keys have in common into dq.
"""

from hybridattn.backends.cpu.formats import round_to_pairs
from hybridattn.backends.cpu.language import Floats, Ints, Matrix, inline, step
from hybridattn.backends.cpu.maths import exp2
from hybridattn.backends.cpu.matmul import (
    ADD,
    STORE,
    gathered,
    matmul,
    matmul_t,
    matmul_t_gathered,
    paired_matmul,
)
from hybridattn.backends.cpu.prefetch import queue_bytes, start_prefetch
from hybridattn.backends.cpu.target import BF16_DOT, LANES
from hybridattn.backends.cpu.team import Worker
from hybridattn.backends.cpu.tensors import BFLOAT16, Row, read_row
from hybridattn.backends.cpu.vectors import (
    LINE,
    PAIR,
    corner,
    floats_at,
    fma,
    if_less,
    keep_first,
    load,
    prefetch,
    splat,
    store,
)
from hybridattn.ops.attention.cpu.gradient_work import Job, Work, gradient_rows, pair_of
from hybridattn.ops.attention.cpu.online import base_2_rate, mask_unseen
from hybridattn.ops.rows.cpu.keys import KeyBlock, page_and_row, queue_keys, seen_by_rows
from hybridattn.ops.rows.cpu.scores import score_keys
from hybridattn.ops.rows.cpu.staging import stage_keys, stage_values
from hybridattn.ops.rows.cpu.visibility import STRIP

# Weights below 2 to this power count as 0. Their products would be denormal, which some CPUs are slow on.
_FAINTEST = -80.0
# A narrow register tile of fewer keys is bound by latency, and takes as long as one of this many.
_KEYS_AT_ONCE = 4
_FEW_KEYS = 12  # With few rows, moving the keys' gradients is most of the work. So many stay in the L1 cache.


@inline
def _in_whole_tiles(keys: int) -> int:
    return (keys + _KEYS_AT_ONCE - 1) & -_KEYS_AT_ONCE


@inline
def _pad_table(addresses: Ints, count: int) -> None:
    for at in range(count, _in_whole_tiles(count)):
        addresses[at] = addresses[0]


@step
def stage_block(job: Job, work: Work, block: KeyBlock) -> None:
    operands = work.operands
    stage_keys(job, operands, work.cohort, block)
    stage_values(job, operands, work.cohort, block)
    work.value_operands.mains = operands.values
    _pad_table(operands.mains, block.count)
    _pad_table(operands.values, block.count)
    if job.q_rope.width:
        _pad_table(operands.ropes, block.count)


@step
def multiply_strip(job: Job, worker: Worker, work: Work, block: KeyBlock, first_row: int, rows: int) -> int:
    """Puts a strip's masked scores in `weights`, and `grad_out . v` in `grad_scores`. Returns their keys."""
    cohort, operands = work.cohort, work.operands
    keys, masked = seen_by_rows(cohort, block, first_row, rows)
    padded = _in_whole_tiles(keys) if rows <= PAIR else keys
    score_keys(worker, operands, cohort, corner(work.weights, 0, first_row), padded, first_row, rows)
    grads = corner(work.grad_scores, 0, first_row)
    score_keys(worker, work.value_operands, cohort, grads, padded, first_row, rows)
    for row in range(first_row, first_row + rows, LANES):
        mask_unseen(corner(work.weights, 0, row), cohort, block, keys, row, job.scale, masked)
    return keys


@step
def _weigh_strip(job: Job, work: Work, keys: int, first_row: int, rows: int) -> None:
    """Turns what `multiply_strip` left into P and dS, with zeros for the block's other keys."""
    rate = base_2_rate(job.scale)
    for row in range(first_row, first_row + rows, LANES):
        weights, grads = corner(work.weights, 0, row), corner(work.grad_scores, 0, row)
        maxima, offsets, deltas = load(work.maxima + row), load(work.offsets + row), load(work.deltas + row)
        for at in range(keys):
            power = fma(load(weights[at]) - maxima, splat(rate), offsets)
            weight = if_less(power, splat(_FAINTEST), splat(0.0), exp2(power))
            store(weights[at], weight)
            store(grads[at], weight * job.scale * (load(grads[at]) - deltas))
        for at in range(keys, work.own.count):
            store(weights[at], splat(0.0))
            store(grads[at], splat(0.0))


@step
def _pair_strip(pairs: Matrix, source: Matrix, keys: int, first_row: int, end_row: int) -> None:
    for row in range(first_row, end_row, PAIR):
        out, first = corner(pairs, 0, row // 2), corner(source, 0, row)
        if row + LANES < end_row:
            for at in range(keys):
                # Lanes past the last row hold anything, which must not meet their partners' zeros.
                second = keep_first(load(first[at] + LANES), end_row - row - LANES)
                store(out[at], round_to_pairs(load(first[at]), second))
        else:
            for at in range(keys):
                store(out[at], round_to_pairs(load(first[at]), splat(0.0)))


@step
def _add_query_gradients(job: Job, worker: Worker, work: Work, keys: int, first_row: int, rows: int) -> None:
    operands, grads, out = (
        work.operands,
        corner(work.grad_scores, 0, first_row),
        corner(work.grad_queries, first_row),
    )
    if BF16_DOT and operands.paired:
        matmul_t(worker, out, grads, work.wide_keys, (rows, work.width, keys), ADD, out[0])
        return
    matmul_t_gathered(worker, out, grads, gathered(operands.mains), (rows, job.q.width, keys), ADD, out[0])
    out, shape = corner(out, 0, work.rope_column), (rows, job.q_rope.width, keys)
    matmul_t_gathered(worker, out, grads, gathered(operands.ropes), shape, ADD, out[0])


@step
def _widen_keys(job: Job, work: Work) -> None:
    for at in range(work.own.count):
        read_row(work.wide_keys[at], Row(work.operands.mains[at], BFLOAT16, 2), job.q.width)
        if job.q_rope.width:
            rope = Row(work.operands.ropes[at], BFLOAT16, 2)
            read_row(work.wide_keys[at] + work.rope_column, rope, job.q_rope.width)


@step
def _sum_over_rows(job: Job, worker: Worker, work: Work, first_row: int, first_key: int, keys: int) -> None:
    """Takes those keys' dk and dv from the cohort's rows from `first_row` on."""
    first, end, mode = first_row, work.cohort.rows, STORE if job.v.present else ADD
    grads, queries, weights, grad_out = work.grad_scores, work.queries, work.weights, work.grad_out
    if work.sums_in_pairs:
        first, end, grads, queries = pair_of(first), pair_of(end), work.grad_score_pairs, work.query_pairs
        weights, grad_out = work.weight_pairs, work.grad_out_pairs
    grads, queries = corner(grads, first_key, first), corner(queries, first)
    weights, grad_out = corner(weights, first_key, first), corner(grad_out, first)
    key_shape, value_shape = (keys, work.width, end - first), (keys, job.value_dim, end - first)
    if work.sums_in_pairs:
        paired_matmul(worker, work.grad_keys, grads, queries, key_shape, STORE, work.deltas)
        paired_matmul(worker, work.grad_values, weights, grad_out, value_shape, mode, work.deltas)
    else:
        matmul(worker, work.grad_keys, grads, queries, key_shape, STORE, work.deltas)
        matmul(worker, work.grad_values, weights, grad_out, value_shape, mode, work.deltas)


@inline
def _rows_of_key(job: Job, work: Work, at: int) -> tuple[Row, Row, Row]:
    page, row = page_and_row(job, work.sequence, work.own.keys[at])
    return gradient_rows(job, work, work.cohort.first_key_head, page, row)


@inline
def _add_to(row: Row, source: Floats, count: int, upcoming: Row) -> None:
    out = floats_at(row.address)
    for c in range(0, count & -LANES, LANES):
        if LANES == LINE:
            prefetch(upcoming.address + 4 * c)
        store(out + c, load(out + c) + load(source + c))
    for c in range(count & -LANES, count):
        out[c] += source[c]


@inline
def _fetches_as_it_adds(work: Work) -> bool:
    """Whether the products are too short to fetch all of a block's gradients."""
    return LANES == LINE and work.operands.fetching


@step
def _start_fetching(job: Job, worker: Worker, work: Work) -> None:
    """Fetches this block's gradients and the next block's rows behind the block's products."""
    keys = min(_FEW_KEYS, work.own.count) if _fetches_as_it_adds(work) else work.own.count
    for at in range(keys if job.grad_k.present else 0):
        main, rope, value = _rows_of_key(job, work, at)
        queue_bytes(worker, main.address, 4 * job.grad_k.width)
        queue_bytes(worker, rope.address, 4 * job.grad_k_rope.width)
        queue_bytes(worker, value.address, 4 * job.grad_v.width)
    queue_keys(job, worker, work.cohort, work.own_upcoming)
    depth = 2 * work.width + job.value_dim // 2 if work.operands.paired else 3 * work.width + job.value_dim
    start_prefetch(worker, work.own.count * work.cohort.rows * depth)


@step
def differentiate_block(job: Job, worker: Worker, work: Work) -> None:
    block, first_seeing = work.own, work.cohort.rows  # Rows before the causal diagonal see none of the keys.
    _start_fetching(job, worker, work)
    stage_block(job, work, block)
    if work.operands.paired:
        _widen_keys(job, work)
    for first_row in range(0, work.cohort.rows, STRIP):
        rows = min(STRIP, work.cohort.rows - first_row)
        keys = multiply_strip(job, worker, work, block, first_row, rows)
        first_seeing = min(first_seeing, first_row) if keys else first_seeing
        if first_row >= first_seeing:
            _weigh_strip(job, work, keys, first_row, rows)
            _add_query_gradients(job, worker, work, keys, first_row, rows)
            if work.sums_in_pairs:
                _pair_strip(work.weight_pairs, work.weights, block.count, first_row, first_row + rows)
                _pair_strip(work.grad_score_pairs, work.grad_scores, block.count, first_row, first_row + rows)
    if job.grad_k.present and first_seeing < work.cohort.rows:
        run = _FEW_KEYS if work.cohort.rows <= PAIR else block.count
        for first_key in range(0, block.count, run):
            keys = min(run, block.count - first_key)
            _sum_over_rows(job, worker, work, first_seeing, first_key, keys)
            for at in range(keys):
                main, rope, value = later = _rows_of_key(job, work, first_key + at)
                if _fetches_as_it_adds(work):
                    later = _rows_of_key(job, work, min(first_key + at + _FEW_KEYS, block.count - 1))
                _add_to(main, work.grad_keys[at], job.grad_k.width, later[0])
                _add_to(rope, work.grad_keys[at] + work.rope_column, job.grad_k_rope.width, later[1])
                _add_to(value, work.grad_values[at], job.grad_v.width, later[2])
