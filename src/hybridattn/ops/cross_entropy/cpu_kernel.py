"""The cross entropy and its gradient on the CPU. A work item is a row, with an online softmax over parts."""

import math

from hybridattn.backends.cpu.language import Floats, Record, record, step
from hybridattn.backends.cpu.maths import exp
from hybridattn.backends.cpu.passes import bytes_of, is_streamed, write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats
from hybridattn.backends.cpu.tensors import Tensor, float_at, integer_at, read_row, row_of, set_float
from hybridattn.backends.cpu.vectors import (
    at_least,
    fill,
    first_lane,
    lane_max,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
    whole_vectors,
)

_PART = 1024
_NO_LOGIT = -3.4028234e38  # Unlike -inf, it can be subtracted from itself.


@record
class Job(Record):
    logits: Tensor
    labels: Tensor
    ignored: int
    softmax: Tensor  # The forward pass writes it, and the backward pass reads it.
    losses: Tensor
    grad_losses: Tensor
    grad_logits: Tensor


@step
def _read_part(job: Job, part: Floats, row: int, column: int) -> int:
    count = min(_PART, job.logits.width - column)
    read_row(part, row_of(job.logits, row, column=column), count)
    for lane in range(count, whole_vectors(count)):
        part[lane] = -math.inf
    return count


@step
def _exponentiate(job: Job, part: Floats, row: int, column: int, largest: float, factor: float) -> float:
    """Leaves `factor * exp(logit - largest)` in `part`, and returns their sum. It fetches the next part."""
    total, following = splat(0.0), row_of(job.logits, row, column=column + _PART).address
    for at in range(0, min(_PART, job.logits.width - column), LANES):
        prefetch(following + at * job.logits.step)
        weight = exp(load(part + at) - largest) * factor
        store(part + at, weight)
        total += weight
    return lane_sum(total)


@step
def _find_loss(job: Job, part: Floats, row: int, label: int) -> float:
    largest, total = _NO_LOGIT, 0.0
    for column in range(0, job.logits.width, _PART):
        maxima = splat(largest)
        for at in range(0, _read_part(job, part, row, column), LANES):
            maxima = at_least(maxima, load(part + at))
        total *= first_lane(exp(splat(largest) - lane_max(maxima)))
        largest = lane_max(maxima)
        total += _exponentiate(job, part, row, column, largest, 1.0)
    set_float(job.softmax, row, 0, 0, largest)
    set_float(job.softmax, row, 1, 0, total)
    return largest - float_at(job.logits, row, label) + math.log(total)


@step
def _write_gradient(job: Job, part: Floats, row: int, label: int) -> None:
    grad, out = float_at(job.grad_losses, row), job.grad_logits
    largest, total = float_at(job.softmax, row, 0), float_at(job.softmax, row, 1)
    for column in range(0, out.width, _PART):
        count = min(_PART, out.width - column)
        if label == job.ignored:
            fill(part, 0.0, count)
        else:
            _read_part(job, part, row, column)
            _exponentiate(job, part, row, column, largest, grad / total)
            if column <= label < column + count:
                part[label - column] -= grad
        streamed = is_streamed(out, bytes_of(out))
        write_result(row_of(out, row, column=column), part, count, _PART * out.step, streamed)


@kernel
def run(job: Job, worker: Worker) -> None:
    part = new_floats(worker, _PART)
    if not has_memory(worker):
        return
    for row in claim(worker, job.logits.size0):
        label = integer_at(job.labels, row)
        if job.grad_logits.present:
            _write_gradient(job, part, row, label)
        elif label == job.ignored:
            for column in range(2):
                set_float(job.softmax, row, column, 0, 0.0)
            set_float(job.losses, row, 0, 0, 0.0)
        else:
            set_float(job.losses, row, 0, 0, _find_loss(job, part, row, label))
