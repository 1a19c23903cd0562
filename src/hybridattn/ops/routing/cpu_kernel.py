"""Chooses each token's experts on the CPU."""

import math

from hybridattn.backends.cpu.language import Floats, Record, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, small_of
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, locate, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    at_least,
    ceil_div,
    fill,
    find_lane,
    if_less,
    ints_at,
    keep_first,
    lane_max,
    lane_sum,
    load,
    scale_row,
    splat,
    store,
    whole_vectors,
)

_ITEM_TOKENS = 16
_LEAST_MERIT = -3.4028234e38


@record
class Job(Record):
    logits: Tensor
    top_k: int
    softmax: bool
    normalise: bool
    scale: float
    bias: Tensor
    groups: int
    top_groups: int
    shares: Tensor
    experts: Tensor


@step
def _score(job: Job, scores: Floats, token: int) -> None:
    experts = job.logits.width
    read_row(scores, row_of(job.logits, token), experts)
    if not job.softmax:
        for at in range(0, experts, LANES):
            store(scores + at, sigmoid(load(scores + at), small_of(load(scores + at))))
        return
    for padding in range(experts, whole_vectors(experts)):
        scores[padding] = -math.inf
    peaks, total = splat(-math.inf), splat(0.0)
    for at in range(0, experts, LANES):
        peaks = at_least(peaks, load(scores + at))
    peak = lane_max(peaks)
    for at in range(0, experts, LANES):
        store(scores + at, exp(load(scores + at) - peak))
        total += load(scores + at)
    scale_row(scores, scores, 1.0 / lane_sum(total), experts)


@step
def _copy_merits(out: Floats, merits: Floats, count: int) -> None:
    """Makes merits ready for `_take_best`. NaN counts as the best, as in `torch.topk`, and -inf as taken."""
    for at in range(0, count, LANES):
        merit = at_least(load(merits + at), splat(_LEAST_MERIT))
        store(out + at, if_less(merit, splat(math.inf), merit, splat(math.inf)))
    store(out + count, splat(-math.inf))


@step
def _take_best(merits: Floats, count: int) -> int:
    """Returns the place of the first of the largest merits, and marks it as taken."""
    peaks = splat(-math.inf)
    for at in range(0, count, LANES):
        peaks = at_least(peaks, load(merits + at))
    peak, best = lane_max(peaks), 0
    for at in range((count - 1) & -LANES, -1, -LANES):
        lane = find_lane(load(merits + at), peak)
        best = at + lane if lane < LANES else best
    # A whole vector is stored, since the next search could not load a single number back at once.
    first = best & -LANES
    marked = keep_first(splat(1.0), best + 1 - first) - keep_first(splat(1.0), best - first)
    store(merits + first, if_less(splat(0.0), marked, splat(-math.inf), load(merits + first)))
    return best


@step
def _drop_groups(job: Job, merits: Floats, group_merits: Floats, spare: Floats) -> None:
    size = job.logits.width // job.groups
    for group in range(job.groups):
        members = merits + group * size
        _copy_merits(spare, members, size)
        group_merits[group] = members[_take_best(spare, size)] + members[_take_best(spare, size)]
    _copy_merits(spare, group_merits, job.groups)
    for _ in range(job.top_groups):
        _take_best(spare, job.groups)
    for group in range(job.groups):
        for member in range(size if spare[group] > -math.inf else 0):
            merits[group * size + member] = -math.inf


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, experts = job.logits.size0, job.logits.width
    rows = new_matrix(worker, 5, experts + LANES)
    if not has_memory(worker):
        return
    scores, merits, bias, spare = rows[0], rows[1], rows[2], rows[3]
    fill(bias, 0.0, experts)
    if job.bias.present:
        read_row(bias, row_of(job.bias), experts)
    for item in claim(worker, ceil_div(tokens, _ITEM_TOKENS)):
        for token in range(item * _ITEM_TOKENS, min((item + 1) * _ITEM_TOKENS, tokens)):
            _score(job, scores, token)
            for at in range(0, experts, LANES):
                store(merits + at, load(scores + at) + load(bias + at))
            if job.top_groups < job.groups:
                _drop_groups(job, merits, spare, rows[4])
            _copy_merits(merits, merits, experts)
            total = 1e-20  # Sigmoids may all be zero.
            for rank in range(job.top_k):
                best = _take_best(merits, experts)
                ints_at(locate(job.experts, token))[rank], spare[rank] = best, scores[best]
                total += spare[rank]
            scale_row(spare, spare, job.scale / total if job.normalise else job.scale, job.top_k)
            write_row(row_of(job.shares, token), spare, job.top_k)
