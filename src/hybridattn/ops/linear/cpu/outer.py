"""A weight's gradient on the CPU: the sum over tokens of `grad[t] (outer) x[t]`, for each owner of tokens.

A work item is a block of one owner's result. It stages a run of tokens at a time, and with bfloat16 dot
products interleaves every two of them.
"""

from hybridattn.backends.cpu.formats import load_pairs, round_to_pairs
from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import ADD, STORE, matmul_t, paired_matmul_t
from hybridattn.backends.cpu.passes import bytes_of, is_streamed, write_result
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_row, start_prefetch
from hybridattn.backends.cpu.target import BF16_DOT, LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_ints, new_matrix, new_record
from hybridattn.backends.cpu.tensors import BFLOAT16, Row, Tensor, count_rows, nth_row, read_row, row_of
from hybridattn.backends.cpu.vectors import ceil_div, corner, fill, load, store
from hybridattn.ops.linear.cpu.groups import sort_picks, words_in

_MOST_ROWS, _MOST_COLUMNS = 96 if LANES < 16 else 192, 384  # of a block, whose sums stay in the L2 cache
_DEPTH = 128  # words. A panel of so many stays in the L1 cache.
_ROWS_AT_ONCE = 24  # of the last product. Their results are written while they are in the L1 cache.


@record
class Job(Record):
    grad: Tensor  # [...,O]
    x: Tensor  # [...,I]
    owners: Tensor  # [T,K], for operands [T,K,*]
    out: Tensor  # [O,I], or [owners,O,I]


@record
class Work(Record):
    paired: bool
    picks: Ints  # the operands' rows, sorted by owner
    left: Matrix  # [words, the block's rows]
    right: Matrix  # [words, its columns]
    sums: Matrix
    spare: Matrix
    # The block in hand.
    owner: int
    first_row: int
    rows: int
    first_column: int
    columns: int


@inline
def _token_row(job: Job, work: Work, tensor: Tensor, token: int, column: int) -> Row:
    return nth_row(tensor, work.picks[token] if job.owners.present else token, column)


@step
def _interleave(work: Work, out: Floats, even: Row, odd: Row, count: int, has_odd: bool) -> None:
    if has_odd and even.step == 2 and count % LANES == 0:
        for at in range(0, count, LANES):
            store(out + at, load_pairs(even.address + 2 * at, odd.address + 2 * at))
        return
    read_row(work.spare[0], even, count)
    if has_odd:
        read_row(work.spare[1], odd, count)
    else:
        fill(work.spare[1], 0.0, count)
    for at in range(0, count, LANES):
        store(out + at, round_to_pairs(load(work.spare[0] + at), load(work.spare[1] + at)))


@step
def _stage(
    job: Job, work: Work, out: Matrix, tensor: Tensor, tokens: tuple[int, int], part: tuple[int, int]
) -> None:
    (first, end), (column, count) = tokens, part
    for token in range(first, end, 2 if work.paired else 1):
        row = _token_row(job, work, tensor, token, column)
        if work.paired:
            odd = _token_row(job, work, tensor, min(token + 1, end - 1), column)
            _interleave(work, out[(token - first) >> 1], row, odd, count, token + 1 < end)
        else:
            read_row(out[token - first], row, count)


@step
def _multiply(
    worker: Worker, work: Work, sums: Matrix, first_row: int, shape: tuple[int, int, int], mode: int
) -> None:
    if work.paired:
        paired_matmul_t(worker, sums, corner(work.left, 0, first_row), work.right, shape, mode, sums[0])
    else:
        matmul_t(worker, sums, corner(work.left, 0, first_row), work.right, shape, mode, sums[0])


@step
def _finish_block(job: Job, worker: Worker, work: Work, words: int, mode: int) -> None:
    """Multiplies the last run of tokens, and writes the results."""
    out, streamed = job.out, is_streamed(job.out, bytes_of(job.out))
    stride = out.stride1 if out.axes == 3 else out.stride0
    first = row_of(out, work.owner, column=work.first_column)
    for row in range(0, work.rows, _ROWS_AT_ONCE):
        rows, sums = min(_ROWS_AT_ONCE, work.rows - row), corner(work.sums, row if mode == ADD else 0)
        _multiply(worker, work, sums, row, (rows, work.columns, words), mode)
        for i in range(rows):
            result = Row(first.address + (work.first_row + row + i) * stride, first.dtype, first.step)
            write_result(result, sums[i], work.columns, 8 * stride, streamed)


@step
def _sum_block(job: Job, worker: Worker, work: Work, first: int, end: int) -> None:
    run, mode = 2 * _DEPTH if work.paired else _DEPTH, STORE
    for start in range(first, max(end, first + 1), run):
        stop = min(start + run, end)
        words = words_in(stop - start, work.paired)
        _stage(job, work, work.left, job.grad, (start, stop), (work.first_row, work.rows))
        _stage(job, work, work.right, job.x, (start, stop), (work.first_column, work.columns))
        for token in range(stop, min(stop + run, end)):
            queue_row(worker, _token_row(job, work, job.grad, token, work.first_row), work.rows)
            queue_row(worker, _token_row(job, work, job.x, token, work.first_column), work.columns)
        start_prefetch(worker, work.rows * work.columns * words)
        if stop == end:
            _finish_block(job, worker, work, words, mode)
        else:
            _multiply(worker, work, work.sums, 0, (work.rows, work.columns, words), mode)
            finish_prefetch(worker)
        mode = ADD


@kernel
def outer_sums(job: Job, worker: Worker) -> None:
    work, tokens, outputs, inputs = Work(new_record(worker)), count_rows(job.x), job.grad.width, job.x.width
    owners = job.out.size0 if job.owners.present else 1
    work.paired = BF16_DOT and job.grad.dtype == BFLOAT16 and job.x.dtype == BFLOAT16
    ends, work.picks = new_ints(worker, owners + 2), new_ints(worker, tokens if job.owners.present else 0)
    work.left, work.right = new_matrix(worker, _DEPTH, _MOST_ROWS), new_matrix(worker, _DEPTH, _MOST_COLUMNS)
    work.sums, work.spare = (
        new_matrix(worker, _MOST_ROWS, _MOST_COLUMNS),
        new_matrix(worker, 2, _MOST_COLUMNS),
    )
    if not has_memory(worker) or owners * outputs * inputs == 0:
        return
    ends[0] = tokens
    if job.owners.present:
        sort_picks(job.owners, ends, work.picks, owners)
    columns = ceil_div(inputs, ceil_div(inputs, _MOST_COLUMNS) * 64) * 64
    across = ceil_div(inputs, columns)
    cuts = max(ceil_div(outputs, _MOST_ROWS), ceil_div(4 * worker.size, owners * across))
    rows = ceil_div(outputs, cuts * 48) * 48  # whole vectors, and whole register tiles
    blocks = ceil_div(outputs, rows) * across
    for item in claim(worker, owners * blocks):
        # Workers that run side by side take different rows, so they write to different pages.
        work.owner, block = divmod(item, blocks)
        column, row = divmod(block, blocks // across)
        work.first_row, work.first_column = row * rows, column * columns
        work.rows, work.columns = min(rows, outputs - row * rows), min(columns, inputs - column * columns)
        _sum_block(job, worker, work, ends[work.owner - 1] if work.owner else 0, ends[work.owner])
