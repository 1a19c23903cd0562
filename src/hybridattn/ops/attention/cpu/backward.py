"""Attention's gradient on the CPU. It walks the forward kernel's tiles, and recomputes the weights.

With P the weights and dS = scale P (grad_out . v - delta):  dq = dS k,  dk = dS^T q,  dv = P^T grad_out.
"""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, record, step
from hybridattn.backends.cpu.maths import LOG2_E, exp2
from hybridattn.backends.cpu.matmul import ADD, STORE, gathered, matmul, matmul_t_gathered
from hybridattn.backends.cpu.prefetch import queue_row, start_prefetch
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import Row, Tensor, float_at, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    corner,
    fill,
    floats_at,
    load,
    store,
    whole_vectors,
)
from hybridattn.ops.attention.cpu.forward import full_tile_rows, plan_tiles
from hybridattn.ops.attention.cpu.online import scale_and_mask
from hybridattn.ops.rows.cpu.keys import (
    KEY_BLOCK,
    KeyedJob,
    blocks_of,
    list_keys,
    page_and_row,
    place_of,
    queue_keys,
    seen_by_rows,
    select_group,
    select_sequence,
)
from hybridattn.ops.rows.cpu.schedule import list_tiles
from hybridattn.ops.rows.cpu.scores import (
    STRIP,
    Walk,
    multiply_keys,
    pack_queries,
    pack_rows,
    panel_of,
    score_keys,
    set_up_walk,
    stage_keys,
    value_rows,
)

_MOST_ROWS = 256  # of a tile, all of whose weights for a block of keys are held at once


@record
class Job(KeyedJob):
    grad_out: Tensor
    delta: Tensor
    lse: Tensor
    grad_q: Tensor
    grad_q_rope: Tensor
    # The first axis holds a copy for every stripe, and in the rope's for every head with its own keys too.
    grad_k: Tensor
    grad_k_rope: Tensor
    grad_v: Tensor
    stripes: int


@record
class Work(Walk):
    stripe: int
    rope_column: int  # where the rope half starts in rows that hold both halves
    # For each of the group's rows.
    queries: Matrix
    grad_queries: Matrix
    grad_out: Matrix
    packed_grad_out: Floats
    lse: Floats
    delta: Floats
    # For each of the block's keys.
    weights: Matrix
    grad_scores: Matrix
    grad_keys: Matrix
    grad_values: Matrix


@step
def _new_work(job: Job, worker: Worker, rows: int) -> Work:
    work = Work(new_record(worker))
    set_up_walk(job, worker, work, rows, False)
    work.rope_column = whole_vectors(job.q.width)
    width = work.rope_column + job.q_rope.width
    work.queries, work.grad_queries = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    work.grad_out = new_matrix(worker, rows, job.value_dim)
    work.packed_grad_out = new_floats(worker, whole_vectors(rows) * whole_vectors(job.value_dim))
    work.lse, work.delta = new_floats(worker, rows), new_floats(worker, rows)
    work.weights, work.grad_scores = new_matrix(worker, KEY_BLOCK, rows), new_matrix(worker, KEY_BLOCK, rows)
    work.grad_keys = new_matrix(worker, KEY_BLOCK, width)
    work.grad_values = new_matrix(worker, KEY_BLOCK, job.value_dim) if job.v.present else work.grad_keys
    return work


@step
def _read_group(job: Job, work: Work) -> None:
    group = work.group
    pack_queries(job, work.operands, work.sequence, group)
    for row in range(0, group.rows, LANES):
        panel = panel_of(work.packed_grad_out, whole_vectors(job.value_dim), group.rows, row)
        pack_rows(work.operands, panel, job.grad_out, work.sequence, group, row)
    for row in range(group.rows):
        b, token, head = place_of(work.sequence, group, row)
        read_row(work.queries[row], row_of(job.q, b, token, head), job.q.width)
        read_row(work.queries[row] + work.rope_column, row_of(job.q_rope, b, token, head), job.q_rope.width)
        read_row(work.grad_out[row], row_of(job.grad_out, b, token, head), job.value_dim)
        fill(work.grad_queries[row], 0.0, work.rope_column + job.q_rope.width)
        lse = float_at(job.lse, b, token, head)
        work.lse[row] = 0.0 if lse == -math.inf else lse * LOG2_E
        work.delta[row] = float_at(job.delta, b, token, head)


@step
def _differentiate_strip(job: Job, worker: Worker, work: Work, first_row: int) -> None:
    group, block = work.group, work.block
    rows = min(STRIP, group.rows - first_row)
    keys, masked = seen_by_rows(group, block, first_row, rows)
    score_keys(worker, work.operands, group, block, corner(work.weights, 0, first_row), keys, first_row, rows)
    for row in range(first_row, first_row + rows, PANEL):
        panel = panel_of(work.packed_grad_out, whole_vectors(job.value_dim), group.rows, row)
        shape = (keys, min(PANEL, first_row + rows - row), job.value_dim)
        multiply_keys(
            worker,
            work.operands,
            corner(work.grad_scores, 0, row),
            value_rows(job, block),
            panel,
            shape,
            STORE,
        )
    for row in range(first_row, first_row + rows, LANES):
        weights, grads = corner(work.weights, 0, row), corner(work.grad_scores, 0, row)
        scale_and_mask(weights, group, block, keys, row, job.scale * LOG2_E, masked)
        lse, delta = load(work.lse + row), load(work.delta + row)
        for key in range(keys):
            weight = exp2(load(weights[key]) - lse)
            store(weights[key], weight)
            store(grads[key], weight * job.scale * (load(grads[key]) - delta))
        for key in range(keys, block.count):
            fill(weights[key], 0.0, LANES)
            fill(grads[key], 0.0, LANES)
    grads, out = corner(work.grad_scores, 0, first_row), corner(work.grad_queries, first_row)
    matmul_t_gathered(worker, out, grads, gathered(block.mains), (rows, job.q.width, keys), ADD, work.lse)
    out = corner(out, 0, work.rope_column)
    matmul_t_gathered(
        worker, out, grads, gathered(block.ropes), (rows, job.q_rope.width, keys), ADD, work.lse
    )


@step
def _gradient_rows(job: Job, work: Work, key: int) -> tuple[Row, Row, Row]:
    page, row = page_and_row(job, work.sequence, work.block.positions[key])
    head, heads = (work.group.first_head, job.q.size2) if job.v.present else (0, 1)
    own_page, rope_page = page + work.stripe * job.k.size0, page + (work.stripe * heads + head) * job.k.size0
    return (
        row_of(job.grad_k, own_page, row, head),
        row_of(job.grad_k_rope, rope_page, row),
        row_of(job.grad_v, own_page, row, head),
    )


@step
def _add_to(row: Row, source: Floats, count: int) -> None:
    out = floats_at(row.address)
    add_scaled(out, source, 1.0, count & -LANES)
    for c in range(count & -LANES, count):
        out[c] += source[c]


@step
def _differentiate_block(job: Job, worker: Worker, work: Work) -> None:
    group, keys, width = work.group, work.block.count, work.rope_column + job.q_rope.width
    for key in range(keys if job.grad_k.present else 0):
        main, rope, value = _gradient_rows(job, work, key)
        queue_row(worker, main, job.grad_k.width)
        queue_row(worker, rope, job.grad_k_rope.width)
        queue_row(worker, value, job.grad_v.width)
    start_prefetch(worker, keys * group.rows * (3 * width + job.value_dim))
    stage_keys(job, work.operands, group, work.block)
    for first_row in range(0, group.rows, STRIP):
        _differentiate_strip(job, worker, work, first_row)
    if not job.grad_k.present:
        return
    matmul(worker, work.grad_keys, work.grad_scores, work.queries, (keys, width, group.rows), STORE, work.lse)
    shape, mode = (keys, job.value_dim, group.rows), STORE if job.v.present else ADD
    matmul(worker, work.grad_values, work.weights, work.grad_out, shape, mode, work.lse)
    for key in range(keys):
        main, rope, value = _gradient_rows(job, work, key)
        _add_to(main, work.grad_keys[key], job.grad_k.width)
        _add_to(rope, work.grad_keys[key] + work.rope_column, job.grad_k_rope.width)
        _add_to(value, work.grad_values[key], job.grad_v.width)


@step
def _differentiate_group(job: Job, worker: Worker, work: Work) -> None:
    group = work.group
    _read_group(job, work)
    first, end = blocks_of(work.sequence, group)
    list_keys(job, work.sequence, group, work.upcoming, first, False)
    for index in range(first, end):
        work.block, work.upcoming = work.upcoming, work.block
        list_keys(job, work.sequence, group, work.upcoming, index + 1, False)
        queue_keys(job, worker, work.upcoming)
        _differentiate_block(job, worker, work)
    for row in range(group.rows):
        b, token, head = place_of(work.sequence, group, row)
        write_row(row_of(job.grad_q, b, token, head), work.grad_queries[row], job.q.width)
        write_row(
            row_of(job.grad_q_rope, b, token, head),
            work.grad_queries[row] + work.rope_column,
            job.q_rope.width,
        )


@kernel
def backward(job: Job, worker: Worker) -> None:
    plan = plan_tiles(job, worker, min(full_tile_rows(job), _MOST_ROWS))
    work = _new_work(job, worker, plan.tile_tokens * plan.tile_heads)
    if not has_memory(worker):
        return
    list_tiles(job, plan, work.sequence, full_tile_rows(job))
    for item in claim(worker, job.stripes * (job.q.size2 if job.v.present else 1)):
        head, work.stripe = divmod(item, job.stripes)
        turn = -1
        for index in range(plan.count):
            tile = plan.tiles[index]
            if job.v.present and tile.first_head != head:
                continue
            turn += 1
            if turn % job.stripes != work.stripe:
                continue
            select_sequence(job, work.sequence, tile.n)
            work.group.first_head, work.group.heads = tile.first_head, tile.heads
            token = tile.first_token
            while token < tile.first_token + tile.tokens:
                select_group(job, work.sequence, work.group, token, tile.first_token + tile.tokens)
                _differentiate_group(job, worker, work)
                token += work.group.tokens
