"""One step of attention on the CPU: a cohort of queries takes in a block of keys.

Each *strip* of rows is scored, turned into weights and multiplied with the values while its scores are in the
L1 cache. Scores and weights flush denormals, which some CPUs are slow on. Sums of values keep them.
"""

from hybridattn.backends.cpu.formats import load_pairs
from hybridattn.backends.cpu.language import Floats, Ints, Matrix, inline, record, step
from hybridattn.backends.cpu.maths import exp2
from hybridattn.backends.cpu.matmul import (
    ADD,
    RESCALE,
    gathered,
    interleaving_matmul_t,
    matmul_t_gathered,
    narrow_matmul_t,
    paired_matmul_t,
    streamed_bfloat16_matmul_t,
    streamed_matmul_t,
)
from hybridattn.backends.cpu.prefetch import (
    ENTRY_BYTES,
    queue_row,
    queue_rows,
    spread_prefetch,
    start_prefetch,
)
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, flush_denormals
from hybridattn.backends.cpu.tensors import Tensor, locate, row_of
from hybridattn.backends.cpu.vectors import address_of, ceil_div, corner, fill, fma, load, store
from hybridattn.ops.attention.cpu.job import AttentionJob
from hybridattn.ops.attention.cpu.online import (
    Partial,
    base_2_rate,
    exponentiate,
    mask_unchosen,
    mask_unseen,
    raise_maxima,
)
from hybridattn.ops.common.cpu_tokens import span_of
from hybridattn.ops.rows.cpu.keys import FILLER, queue_keys, seen_by_rows
from hybridattn.ops.rows.cpu.schedule import Tile
from hybridattn.ops.rows.cpu.scores import score_key_heads, score_keys
from hybridattn.ops.rows.cpu.staging import stage_keys, stage_values
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, place_of
from hybridattn.ops.rows.cpu.walk import Walk

_ROWS_TO_PAIR = 48


@record
class Job(AttentionJob):
    out: Tensor


@record
class Work(Walk):
    scores: Matrix  # [keys, a strip of rows], and then their weights
    factors: Floats  # by which a strip's earlier sums shrink
    pair_rows: Ints  # the addresses of the values that are paired
    value_pairs: Matrix
    remainder_pairs: Matrix  # what the values of FP8 rows lost to rounding
    whole: int  # the addresses of two Partials
    part: int
    next_tile: Tile  # that this worker expects to take
    gain: float  # Weights are multiplied by 2**gain. It is 0 unless a row is tried again.
    wanted_gains: Floats  # for each row of the tile
    lone_row: Tile
    recent: Job  # from `over_recent`


@step
def _weigh(
    job: Job, work: Work, partial: Partial, keys: int, first_row: int, rows: int, masked: bool
) -> None:
    """Turns a strip's scores into weights, and brings its maxima and totals up to date."""
    rate = base_2_rate(job.scale)
    for lane in range(0, rows, LANES):
        row, scores = first_row + lane, corner(work.scores, 0, lane)
        mask_unseen(scores, work.cohort, work.block, keys, row, job.scale, masked)
        if job.mask.present:
            flags = locate(job.mask, work.sequence.row, work.cohort.first_token + row)
            mask_unchosen(scores, work.block, keys, flags, job.mask.step)
        earlier = load(partial.maxima + row)
        maxima = raise_maxima(scores, keys, earlier)
        factors = exp2((earlier - maxima) * rate)
        totals, divisors = exponentiate(scores, keys, maxima, rate, work.gain, work.in_pairs)
        store(partial.totals + row, fma(load(partial.totals + row), factors, totals))
        store(partial.divisors + row, fma(load(partial.divisors + row), factors, divisors))
        store(partial.maxima + row, maxima)
        store(work.factors + lane, factors)


@step
def _list_pairs(job: Job, work: Work, values: Ints) -> None:
    """Fills `pair_rows` for whole pairs of keys. A missing key is zeros, since a real row may hold inf."""
    block, zeros = work.block, address_of(work.operands.spare)
    fill(work.operands.spare, 0.0, job.value_dim)
    for at in range(block.count):
        work.pair_rows[at] = zeros if block.keys[at] == FILLER else values[at]
    work.pair_rows[block.count] = zeros


@step
def _pair_values(job: Job, work: Work, pairs: Matrix, values: Ints) -> None:
    """Interleaves the values of every two keys."""
    _list_pairs(job, work, values)
    for at in range(0, work.block.count, 2):
        out, first, second = pairs[at // 2], work.pair_rows[at], work.pair_rows[at + 1]
        for c in range(0, job.value_dim, LANES):
            store(out + c, load_pairs(first + 2 * c, second + 2 * c))


@inline
def _pairs_in_matmul(work: Work) -> bool:
    """Whether too few rows use the values to repay a pass that pairs them. The bits are the same."""
    return work.in_pairs and work.cohort.rows < _ROWS_TO_PAIR and not work.operands.remainder_terms


@step
def _attend_strip(
    job: Job, worker: Worker, work: Work, partial: Partial, first_row: int, rows: int, mode: int
) -> None:
    keys, masked = seen_by_rows(work.cohort, work.block, first_row, rows)
    if keys == 0 and mode == RESCALE:
        return
    flush_denormals(True)
    score_keys(worker, work.operands, work.cohort, work.scores, keys, first_row, rows)
    _weigh(job, work, partial, keys, first_row, rows, masked)
    flush_denormals(False)
    out, weights, values = corner(partial.values, first_row), work.scores, gathered(work.operands.values)
    shape = (rows, job.value_dim, (keys + 1) // 2 if work.in_pairs else keys)
    if _pairs_in_matmul(work):
        interleaving_matmul_t(worker, out, weights, gathered(work.pair_rows), shape, mode, work.factors)
    elif work.in_pairs:
        paired_matmul_t(worker, out, weights, work.value_pairs, shape, mode, work.factors)
        if work.operands.remainder_terms:
            paired_matmul_t(worker, out, weights, work.remainder_pairs, shape, ADD, work.factors)
    elif work.operands.narrow:
        narrow_matmul_t(worker, out, weights, values, shape, mode, work.factors)
    elif work.operands.fetching:
        streamed_matmul_t(worker, out, weights, values, shape, mode, work.factors)
    else:
        matmul_t_gathered(worker, out, weights, values, shape, mode, work.factors)


@step
def _queue_short_tile(job: Job, worker: Worker, tile: Tile) -> None:
    """Queues the next tile's first queries and keys, whose latency a short tile cannot hide itself."""
    queries, keys = span_of(job.q, job.cu_seqlens, tile.n), span_of(job.k, job.cu_seqlens_k, tile.n)
    for head in range(tile.first_head, tile.first_head + tile.heads):
        first_query = row_of(job.q, queries.row, tile.first_token, head)
        queue_rows(worker, first_query, job.q.stride1, min(tile.tokens, KEY_BLOCK), job.q.width)
    if not job.page_table.present:
        head, count = tile.first_key_head, min(keys.end - keys.first, KEY_BLOCK)
        queue_rows(worker, row_of(job.k, keys.row, keys.first, head), job.k.stride1, count, job.k.width)
        queue_rows(worker, row_of(job.v, keys.row, keys.first, head), job.v.stride1, count, job.v.width)


@step
def _queue_next(job: Job, worker: Worker, work: Work) -> None:
    """Queues the upcoming block, or after the last one the rows of the output."""
    if work.upcoming_index < work.end_index:
        queue_keys(job, worker, work.cohort, work.upcoming)
        return
    for row in range(work.cohort.rows):
        b, token, head = place_of(work.sequence, work.cohort, row)
        queue_row(worker, row_of(job.out, b, token, head), job.value_dim)
    if (
        job.v.present
        and work.cohort.rows <= KEY_BLOCK
        and not (work.sequence.streamed or job.indices.present)
    ):
        _queue_short_tile(job, worker, work.next_tile)


@inline
def _count_fetches(job: Job, work: Work, rows: int) -> int:
    """The queue entries that a block's streamed matmuls fetch. Each register tile reads its rows again."""
    key_numbers = (job.q.width + job.q_rope.width) * ceil_div(4 * rows, PANEL)
    value_passes = 1 if work.in_pairs or rows in (1, 2, 4, 6) else max(ceil_div(rows, 6), 2)
    value_numbers = job.value_dim * value_passes
    size = 2 if work.operands.paired or work.operands.narrow else 4
    return work.block.count * work.cohort.key_heads * (key_numbers + value_numbers) * size // ENTRY_BYTES


@step
def attend_in_strips(job: Job, worker: Worker, work: Work, partial: Partial, mode: int) -> None:
    """Attends a block when arithmetic is the limit. The cohort has one key head."""
    cohort = work.cohort
    depth = (job.q.width + job.value_dim) // (2 if work.in_pairs else 1)
    # Prefetch during the last two strips. Any earlier, and the next block would leave L2 before it is used.
    fetching_row = max(ceil_div(cohort.rows, STRIP) - 2, 0) * STRIP
    stage_keys(job, work.operands, cohort, work.block)
    stage_values(job, work.operands, cohort, work.block)
    if _pairs_in_matmul(work):
        _list_pairs(job, work, work.operands.values)
    elif work.in_pairs:
        _pair_values(job, work, work.value_pairs, work.operands.values)
        if work.operands.remainder_terms:
            _pair_values(job, work, work.remainder_pairs, work.operands.remainders)
    for first_row in range(0, cohort.rows, STRIP):
        end_row = min(first_row + STRIP, cohort.rows)
        if first_row == fetching_row:
            _queue_next(job, worker, work)
            if work.operands.fetching:
                spread_prefetch(worker, _count_fetches(job, work, cohort.rows))
            else:
                start_prefetch(worker, work.block.count * max(cohort.rows - first_row, LANES) * depth)
        # On the causal diagonal, narrower strips skip more of the keys that they do not see.
        masked = seen_by_rows(cohort, work.block, first_row, end_row - first_row)[1]
        width = PANEL if masked else STRIP
        for row in range(first_row, end_row, width):
            _attend_strip(job, worker, work, partial, row, min(width, end_row - row), mode)


@step
def attend_streamed(job: Job, worker: Worker, work: Work, partial: Partial, mode: int) -> None:
    """Attends a block when memory is the limit: a few query rows for each of several key heads, in one strip.

    The matmuls fetch a byte of the next block for each that they read of this one, so memory is never idle.
    """
    cohort, block, operands = work.cohort, work.block, work.operands
    rows, short = cohort.tokens * cohort.heads, operands.paired or operands.narrow
    _queue_next(job, worker, work)
    spread_prefetch(worker, _count_fetches(job, work, rows))
    flush_denormals(True)
    score_key_heads(job, worker, operands, cohort, block, work.scores)
    _weigh(job, work, partial, block.count, 0, cohort.rows, seen_by_rows(cohort, block, 0, rows)[1])
    flush_denormals(False)
    shape = (rows, job.value_dim, (block.count + 1) // 2 if work.in_pairs else block.count)
    for key_head in range(cohort.key_heads):
        stage_values(job, operands, cohort, block, key_head)
        first_row, values = key_head * rows, gathered(operands.values)
        out, weights = corner(partial.values, first_row), corner(work.scores, 0, first_row)
        factors = work.factors + first_row
        if work.in_pairs:
            _list_pairs(job, work, operands.values)
            interleaving_matmul_t(worker, out, weights, gathered(work.pair_rows), shape, mode, factors)
        elif short:
            streamed_bfloat16_matmul_t(worker, out, weights, values, shape, mode, factors)
            if operands.remainder_terms:
                rest = gathered(operands.remainders)
                streamed_bfloat16_matmul_t(worker, out, weights, rest, shape, ADD, work.factors)
        else:
            streamed_matmul_t(worker, out, weights, values, shape, mode, factors)
