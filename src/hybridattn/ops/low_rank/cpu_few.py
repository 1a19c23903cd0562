"""The low-rank update of a few tokens, as in decoding. The factors are read once, as they lie."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, next_phase
from hybridattn.backends.cpu.tensors import Tensor, count_rows, nth_row, read_row, row_of, view_row, write_row
from hybridattn.backends.cpu.vectors import (
    add_square_products,
    ceil_div,
    corner,
    dot,
    fill,
    floats_at,
    load,
    load_transposed,
    matrix,
    store,
)

_ITEM_OUTPUTS = 256


@record
class Job(Record):
    x: Tensor
    base: Tensor
    down: Tensor
    up: Tensor
    scale: float
    low: Tensor
    out: Tensor


@step
def _read_up(job: Job, room: Floats, first: int, count: int) -> Matrix:
    """That many rows of `up`, without gaps. Zeros follow them, as far as whole squares reach."""
    rank = job.up.width
    if job.up.stride0 == rank * job.up.step:
        read_row(room, row_of(job.up, first), count * rank)
    else:
        for output in range(count):
            read_row(room + output * rank, row_of(job.up, first + output), rank)
    fill(room + count * rank, 0.0, LANES * (rank + 1))
    return matrix(room, rank)


@kernel
def update(job: Job, worker: Worker) -> None:
    tokens, rank, inputs, outputs = count_rows(job.x), job.down.size0, job.x.width, job.out.width
    x, low = new_matrix(worker, tokens, inputs), new_matrix(worker, tokens, rank)
    sums, spare = new_matrix(worker, tokens, _ITEM_OUTPUTS), new_floats(worker, inputs)
    room = new_floats(worker, (_ITEM_OUTPUTS + LANES) * (rank + 1))
    if not has_memory(worker):
        return
    for token in range(tokens):
        read_row(x[token], nth_row(job.x, token), inputs)
    for row in claim(worker, rank):
        down = view_row(spare, row_of(job.down, row), inputs)
        for token in range(tokens):
            floats_at(nth_row(job.low, token, row).address)[0] = job.scale * dot(x[token], down, inputs)
    next_phase(worker)
    for token in range(tokens):
        # It is padded with zeros, which cancel what a square holds of the following rows of `up`.
        read_row(low[token], nth_row(job.low, token), rank)
    for item in claim(worker, ceil_div(outputs, _ITEM_OUTPUTS)):
        first = item * _ITEM_OUTPUTS
        count = min(_ITEM_OUTPUTS, outputs - first)
        up = _read_up(job, room, first, count)
        for token in range(tokens):
            read_row(sums[token], nth_row(job.base, token, first), count)
        for output in range(0, count, LANES):
            for column in range(0, rank, LANES):
                square = load_transposed(corner(up, output, column))
                for token in range(tokens):
                    total = sums[token] + output
                    store(total, add_square_products(load(total), low[token] + column, square))
        for token in range(tokens):
            write_row(nth_row(job.out, token, first), sums[token], count)
