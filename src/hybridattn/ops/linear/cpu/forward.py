"""Projections on the CPU. A work item is a block of outputs, for one group of one head's tokens."""

from hybridattn.backends.cpu.language import Record, inline, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_ints, next_phase
from hybridattn.backends.cpu.tensors import Row, Tensor, nth_row, prefetch_row, row_of, view_row, write_row
from hybridattn.backends.cpu.vectors import add_scaled, ceil_div
from hybridattn.ops.linear.cpu.groups import (
    Round,
    admit,
    close_slice,
    fill_round,
    inputs_of,
    new_round,
    read_words,
    slice_row,
)
from hybridattn.ops.linear.cpu.product import Space, block_size, multiply, new_space, sums_of_token
from hybridattn.ops.linear.cpu.weights import Weights, block_of, count_outputs

_MOST_WEIGHTS = 6


@record
class Job(Record):
    x: Tensor  # [T,I], [B,T,I] or [B,T,H,I]
    weight: Tensor  # [O,I], or [H,O,I]
    # More weights, whose outputs follow. They lie behind the first, so they are `weight[1]` and so on.
    second: Tensor
    third: Tensor
    fourth: Tensor
    fifth: Tensor
    sixth: Tensor
    bias: Tensor
    out: Tensor


@inline
def _count_tokens(tensor: Tensor) -> int:
    return tensor.size0 if tensor.axes == 2 else tensor.size0 * tensor.size1


@inline
def _token_row(tensor: Tensor, token: int, head: int, column: int) -> Row:
    """A token's numbers from `column` on. Tokens are counted through the batch."""
    return nth_row(tensor, token * tensor.size2 + head if tensor.axes == 4 else token, column)


@step
def _pack(job: Job, worker: Worker, batch: Round) -> None:
    slices = ceil_div(batch.longest, LANES)
    for item in claim(worker, batch.count * slices):
        group, start = batch.groups[item // slices], item % slices * LANES
        if start < group.tokens:
            first = group.first - group.owner * _count_tokens(job.x)
            for token in range(start, min(start + LANES, group.tokens)):
                row = _token_row(job.x, first + token, group.owner, 0)
                read_words(slice_row(batch, inputs_of(batch, group), token), row, job.x.width, group.paired)
            close_slice(batch, inputs_of(batch, group), start)


@step
def _count_blocks(job: Job, size: int) -> int:
    blocks = 0
    for index in range(_MOST_WEIGHTS):
        blocks += ceil_div(count_outputs(job.weight[index]), size)
    return blocks


@step
def _find_block(job: Job, batch: Round, item: int, size: int, blocks: int) -> tuple[Weights, int]:
    """An item's weights, and the first column of the result that they make."""
    weight, first, column = job.weight, item % blocks * size, 0
    while first >= count_outputs(weight):
        first -= ceil_div(count_outputs(weight), size) * size
        weight, column = weight[1], column + count_outputs(weight)
    return block_of(weight, batch.groups[item // blocks].owner, first, size), column + first


@step
def _project(job: Job, worker: Worker, batch: Round, space: Space) -> None:
    size = block_size(worker, batch, job.out.width, batch.count)
    blocks = _count_blocks(job, size)
    items = batch.count * blocks
    for item in claim(worker, items):
        group = batch.groups[item // blocks]
        weights, column = _find_block(job, batch, item, size, blocks)
        upcoming = _find_block(job, batch, min(item + worker.size, items - 1), size, blocks)[0]
        sums = multiply(worker, space, space.sums, inputs_of(batch, group), weights, upcoming)
        first, outputs, bias = (
            group.first - group.owner * _count_tokens(job.x),
            weights.outputs,
            space.spare[0],
        )
        if job.bias.present:
            bias = view_row(bias, row_of(job.bias, column), outputs)
        for token in range(group.tokens):
            if token + LANES < group.tokens:
                prefetch_row(_token_row(job.out, first + token + LANES, group.owner, column), outputs)
            result = sums_of_token(space, sums, group.few, token, outputs)
            if job.bias.present:
                add_scaled(result, bias, 1.0, outputs)
            write_row(_token_row(job.out, first + token, group.owner, column), result, outputs)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, heads = _count_tokens(job.x), job.weight.size0 if job.weight.axes == 3 else 1
    batch, space, ends = new_round(worker, job.x, 0), new_space(worker), new_ints(worker, heads)
    if not has_memory(worker) or job.out.width == 0:
        return
    for index in range(_MOST_WEIGHTS):
        if job.weight[index].present:
            admit(batch, job.weight[index])
    for head in range(heads):
        ends[head] = (head + 1) * tokens
    done = 0
    while done < heads * tokens:
        if done:
            next_phase(worker)
        done = fill_round(batch, done, ends, heads)
        _pack(job, worker, batch)
        next_phase(worker)
        _project(job, worker, batch, space)
