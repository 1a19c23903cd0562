"""The low-rank update on the CPU. Both passes *narrow* a tile of tokens to the rank, and *widen* it again:

    forward     low = scale x down^T              out = base + low up^T
    backward    grad_low = scale grad_out up      grad_x = grad_low down

The backward pass also sums grad_up^T = low^T grad_out and grad_down = grad_low^T x while those rows are in
the cache. A work item is a *stripe* of tokens with sums of its own, which are then added in a fixed order.
"""

from hybridattn.backends.cpu.language import Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import ADD, STORE, matmul, matmul_t
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_row, start_prefetch
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    claim_runs,
    has_memory,
    kernel,
    new_matrix,
    new_record,
    next_phase,
    shared_bytes,
    spread_stride,
)
from hybridattn.backends.cpu.tensors import Row, Tensor, count_rows, nth_row, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    ceil_div,
    corner,
    fill,
    floats_at,
    matrix,
    scale_row,
    transpose,
    whole_vectors,
)

_TILE_TOKENS = 24  # a multiple of every register tile's height
_TILE_COLUMNS = 32 * LANES


@record
class Job(Record):
    source: Tensor  # what is narrowed: x, or grad_out
    base: Tensor
    down: Tensor
    up: Tensor
    scale: float
    low: Tensor  # The forward pass writes it, and the backward pass reads it.
    out: Tensor  # or grad_x
    # Only the backward pass has these.
    forward_x: Tensor
    grad_down: Tensor
    grad_up: Tensor
    threads: int


@record
class Work(Record):
    rank: int
    narrowing: Matrix  # [the source's columns, rank]
    widening: Matrix  # [rank, the result's columns]
    tile: Matrix
    narrowed: Matrix  # [tokens, rank]
    forward_low: Matrix
    sums: Matrix  # [stripes * rank, the source's columns and then the result's]
    # The tile in hand, and the end of its stripe.
    first: int
    tokens: int
    end: int


@step
def _read_matrix(work: Work, out: Matrix, weight: Tensor, transposed: bool) -> None:
    if not transposed:
        for row in range(weight.size0):
            read_row(out[row], row_of(weight, row), weight.width)
        return
    for first in range(0, weight.size0, LANES):
        for column in range(0, weight.width, _TILE_COLUMNS):
            count = min(_TILE_COLUMNS, weight.width - column)
            for lane in range(LANES):
                if first + lane < weight.size0:
                    read_row(work.tile[lane], row_of(weight, first + lane, column=column), count)
                else:
                    fill(work.tile[lane], 0.0, count)
            transpose(corner(out, column, first), work.tile, LANES, count)


@step
def _queue_following(worker: Worker, work: Work, tensor: Tensor, column: int) -> None:
    """Queues the part of `tensor` that is visited after these columns of the tile."""
    first, column = work.first, column + _TILE_COLUMNS
    if column >= tensor.width:
        first, column = first + _TILE_TOKENS, 0
    for token in range(first, min(first + _TILE_TOKENS, work.end) if tensor.present else first):
        queue_row(worker, nth_row(tensor, token, column), min(_TILE_COLUMNS, tensor.width - column))


@step
def _read_tile(worker: Worker, work: Work, tensor: Tensor, column: int, count: int) -> None:
    for token in range(work.tokens):
        read_row(work.tile[token], nth_row(tensor, work.first + token, column), count)
    _queue_following(worker, work, tensor, column)


@inline
def _start_products(job: Job, worker: Worker, work: Work, count: int) -> None:
    start_prefetch(worker, work.tokens * count * work.rank * (2 if job.forward_x.present else 1))


@step
def _narrow(job: Job, worker: Worker, work: Work, sums: Matrix) -> None:
    tokens, rank, tile = work.tokens, work.rank, work.tile
    for token in range(tokens if job.forward_x.present else 0):
        read_row(work.forward_low[token], nth_row(job.low, work.first + token), rank)
    for column in range(0, job.source.width, _TILE_COLUMNS):
        count, weights = min(_TILE_COLUMNS, job.source.width - column), corner(work.narrowing, column)
        _read_tile(worker, work, job.source, column, count)
        _start_products(job, worker, work, count)
        matmul(worker, work.narrowed, tile, weights, (tokens, rank, count), ADD if column else STORE, tile[0])
        if job.forward_x.present:
            out = corner(sums, 0, column)
            matmul_t(worker, out, work.forward_low, tile, (rank, count, tokens), ADD, tile[0])
        finish_prefetch(worker)
    for token in range(tokens):
        scale_row(work.narrowed[token], work.narrowed[token], job.scale, rank)
        if not job.forward_x.present:
            write_row(nth_row(job.low, work.first + token), work.narrowed[token], rank)


@step
def _widen(job: Job, worker: Worker, work: Work, sums: Matrix) -> None:
    tokens, rank, tile, backward = work.tokens, work.rank, work.tile, job.forward_x.present
    for column in range(0, job.out.width, _TILE_COLUMNS):
        count, weights = min(_TILE_COLUMNS, job.out.width - column), corner(work.widening, 0, column)
        _read_tile(worker, work, job.forward_x if backward else job.base, column, count)
        _queue_following(worker, work, job.out, column)
        _start_products(job, worker, work, count)
        if backward:
            matmul_t(
                worker, corner(sums, 0, column), work.narrowed, tile, (rank, count, tokens), ADD, tile[0]
            )
        matmul(
            worker, tile, work.narrowed, weights, (tokens, count, rank), STORE if backward else ADD, tile[0]
        )
        for token in range(tokens):
            write_row(nth_row(job.out, work.first + token, column), tile[token], count)
        finish_prefetch(worker)


@step
def _run_stripe(job: Job, worker: Worker, work: Work, stripe: int, stripes: int) -> None:
    tokens, backward, sums = (
        count_rows(job.source),
        job.forward_x.present,
        corner(work.sums, stripe * work.rank),
    )
    _read_matrix(work, work.narrowing, job.up if backward else job.down, not backward)
    _read_matrix(work, work.widening, job.down if backward else job.up, not backward)
    for row in range(work.rank if backward else 0):
        fill(sums[row], 0.0, whole_vectors(job.source.width) + job.out.width)
    work.end = (stripe + 1) * tokens // stripes
    for first in range(stripe * tokens // stripes, work.end, _TILE_TOKENS):
        work.first, work.tokens = first, min(_TILE_TOKENS, work.end - first)
        _narrow(job, worker, work, sums)
        _widen(job, worker, work, corner(sums, 0, whole_vectors(job.source.width)))


@step
def _write_sums(job: Job, work: Work, row: int, stripes: int) -> None:
    total, down_column, grad_up = work.sums[row], whole_vectors(job.source.width), job.grad_up
    for stripe in range(1, stripes):
        add_scaled(total, work.sums[stripe * work.rank + row], 1.0, down_column + job.out.width)
    write_row(Row(grad_up.address + row * grad_up.step, grad_up.dtype, grad_up.stride0), total, grad_up.size0)
    write_row(row_of(job.grad_down, row), total + down_column, job.out.width)


@kernel
def update(job: Job, worker: Worker) -> None:
    work, rank, backward = Work(new_record(worker)), job.down.size0, job.forward_x.present
    stripes = max(
        min(job.threads if backward else worker.size, ceil_div(count_rows(job.source), _TILE_TOKENS)), 1
    )
    work.rank, work.tile = rank, new_matrix(worker, _TILE_TOKENS, _TILE_COLUMNS)
    work.narrowing = new_matrix(worker, whole_vectors(job.source.width), rank)
    work.widening = new_matrix(worker, whole_vectors(rank), job.out.width)
    work.narrowed = new_matrix(worker, _TILE_TOKENS, rank)
    work.forward_low = new_matrix(worker, _TILE_TOKENS, rank)
    stride = spread_stride(whole_vectors(job.source.width) + job.out.width)
    work.sums = matrix(
        floats_at(shared_bytes(worker, 4 * stripes * rank * stride if backward else 0)), stride
    )
    if not has_memory(worker):
        return
    for stripe in claim(worker, stripes):
        _run_stripe(job, worker, work, stripe, stripes)
    if backward:
        next_phase(worker)
        # A cache line of `grad_up` holds neighbouring rows of the sums, so one worker takes them together.
        for row in claim_runs(worker, rank, LANES):
            _write_sums(job, work, row, stripes)
