"""Merging streams on the CPU. A work item is a few tokens, which stay cached until they are merged.

Their logits have the tokens on the lanes, so each logit is one vector.
"""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, small_of
from hybridattn.backends.cpu.passes import read_with_squares, write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    has_memory,
    kernel,
    new_floats,
    new_matrix,
    spread_stride,
)
from hybridattn.backends.cpu.tensors import FETCH_DISTANCE, Tensor, float_at, nth_row
from hybridattn.backends.cpu.vectors import (
    PAIR,
    add_scaled,
    address_of,
    at_least,
    ceil_div,
    corner,
    floats_at,
    load,
    matrix,
    scale_row,
    splat,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.linear.cpu.groups import Packed
from hybridattn.ops.linear.cpu.streaming import multiply_few
from hybridattn.ops.linear.cpu.weights import block_of

_ITEM_TOKENS = min(LANES, 8)


@record
class Job(Record):
    streams: Tensor
    weight: Tensor
    bias: Tensor
    scales: Tensor
    norm_eps: float
    floor: float
    write_gain: float
    write_floor: float
    rounds: int
    out: Tensor
    writes: Tensor
    mixing: Tensor


@step
def _find_logits(job: Job, logits: Matrix, sums: Matrix, rows: Matrix, first: int, tokens: int) -> None:
    """Reads the tokens into `rows` on the way."""
    count, width, outputs = job.streams.size2, job.weight.width, job.weight.size0
    for token in range(tokens):
        squares = 0.0
        for stream in range(count):
            source = nth_row(job.streams, (first + token) * count + stream)
            squares += read_with_squares(rows[token] + stream * job.streams.width, source, job.streams.width)
        logits[0][token] = 1.0 / math.sqrt(squares / width + job.norm_eps)
    packed = Packed(address_of(rows[0]), tokens, width, True, False, False)
    multiply_few(sums, packed, block_of(job.weight, 0, 0, outputs))
    factors = load(logits[0])
    transpose(logits, sums, LANES, outputs)
    for at in range(outputs):
        scale = float_at(job.scales, min(at // count, 2))
        store(logits[at], load(logits[at]) * factors * scale + float_at(job.bias, at))


@step
def _squash(logits: Matrix, count: int, gain: float, floor: float) -> None:
    for at in range(count):
        store(logits[at], sigmoid(load(logits[at]), small_of(load(logits[at]))) * gain + floor)


@step
def _normalise(cells: Matrix, count: int, along: int, across: int, eps: float, floor: float) -> None:
    """Divides each row or each column of a square by its sum plus `eps`, and adds `floor`."""
    for line in range(count):
        total = splat(eps)
        for at in range(count):
            total += load(cells[line * across + at * along])
        for at in range(count):
            cell = cells[line * across + at * along]
            store(cell, load(cell) / total + floor)


@step
def _balance(job: Job, cells: Matrix, count: int) -> None:
    """A softmax of each row, and then Sinkhorn's algorithm."""
    for row in range(0, count * count, count):
        peak = splat(-math.inf)
        for at in range(row, row + count):
            peak = at_least(peak, load(cells[at]))
        for at in range(row, row + count):
            store(cells[at], exp(load(cells[at]) - peak))
    for turn in range(max(job.rounds, 1)):
        _normalise(cells, count, 1, count, job.floor if turn else 0.0, 0.0 if turn else job.floor)
        _normalise(cells, count, count, 1, job.floor, 0.0)


@inline
def _write_lane(result: Tensor, row: int, vectors: Matrix, lane: int, count: int) -> None:
    out = floats_at(nth_row(result, row).address)
    for at in range(count):
        out[at] = vectors[at][lane]


@step
def _write_merged(job: Job, row: Floats, spare: Floats, reads: Matrix, lane: int, token: int) -> None:
    width = job.streams.width
    scale_row(spare, row, reads[0][lane], width)
    for stream in range(1, job.streams.size2):
        add_scaled(spare, row + stream * width, reads[stream][lane], width)
    write_result(nth_row(job.out, token), spare, width, FETCH_DISTANCE, False)


@kernel
def merge(job: Job, worker: Worker) -> None:
    total, count, outputs = job.streams.size0 * job.streams.size1, job.streams.size2, job.weight.size0
    stride, spare = spread_stride(job.weight.width), new_floats(worker, job.out.width)
    # Reading a stream overwrites a little of what follows it.
    rows = matrix(new_floats(worker, _ITEM_TOKENS * stride + PAIR + LANES), stride)
    sums, logits = new_matrix(worker, LANES, outputs + 3), new_matrix(worker, whole_vectors(outputs), LANES)
    if not has_memory(worker):
        return
    writes, mixing = corner(logits, count), corner(logits, 2 * count)
    for item in claim(worker, ceil_div(total, _ITEM_TOKENS)):
        first, tokens = item * _ITEM_TOKENS, min(_ITEM_TOKENS, total - item * _ITEM_TOKENS)
        _find_logits(job, logits, sums, rows, first, tokens)
        _squash(logits, count, 1.0, job.floor)
        _squash(writes, job.writes.width, job.write_gain, job.write_floor)
        _balance(job, mixing, job.mixing.width)
        for lane in range(tokens):
            _write_merged(job, rows[lane], spare, logits, lane, first + lane)
            _write_lane(job.writes, first + lane, writes, lane, job.writes.width)
            _write_lane(job.mixing, (first + lane) * count, mixing, lane, count * job.mixing.width)
