"""Chooses each token's experts on the CPU."""

import math

from hybridattn.backends.cpu.language import Floats, Ints, Record, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, small_of
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_ints, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, locate, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    at_least,
    ceil_div,
    fill,
    ints_at,
    lane_max,
    lane_sum,
    load,
    scale_row,
    splat,
    store,
    whole_vectors,
)

_ITEM_TOKENS = 16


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
def _find_best(best: Ints, wanted: int, merits: Floats, count: int) -> None:
    """An insertion sort that keeps the `wanted` largest. Most candidates fail its first comparison."""
    for candidate in range(count):
        place = min(candidate, wanted)
        while place > 0 and merits[candidate] > merits[best[place - 1]]:
            best[place] = best[place - 1]
            place -= 1
        best[place] = candidate


@step
def _drop_groups(job: Job, merits: Floats, group_merits: Floats, best: Ints) -> None:
    size = job.logits.width // job.groups
    for group in range(job.groups):
        members = merits + group * size
        _find_best(best, 2, members, size)
        group_merits[group] = members[best[0]] + members[best[1]]
    _find_best(best, job.groups, group_merits, job.groups)
    for rank in range(job.top_groups, job.groups):
        for member in range(size):
            merits[best[rank] * size + member] = -math.inf


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, experts = job.logits.size0, job.logits.width
    rows, best = new_matrix(worker, 4, experts), new_ints(worker, experts + 1)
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
                _drop_groups(job, merits, spare, best)
            _find_best(best, job.top_k, merits, experts)
            total = 1e-20  # Sigmoids may all be zero.
            for rank in range(job.top_k):
                ints_at(locate(job.experts, token))[rank] = best[rank]
                spare[rank] = scores[best[rank]]
                total += spare[rank]
            scale_row(spare, spare, job.scale / total if job.normalise else job.scale, job.top_k)
            write_row(row_of(job.shares, token), spare, job.top_k)
