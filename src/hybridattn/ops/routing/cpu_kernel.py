"""Chooses each token's experts on the CPU. Tokens lie on the lanes, so an expert's numbers are one vector."""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import exp, sigmoid, small_of
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix
from hybridattn.backends.cpu.tensors import Tensor, locate, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    at_least,
    at_most,
    ceil_div,
    fill,
    if_less,
    ints_at,
    load,
    matrix,
    scale_row,
    splat,
    store,
    transpose,
    whole_vectors,
)

_LEAST_MERIT = -3.4028234e38  # -inf marks what has been taken.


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


@inline
def _new_vectors(worker: Worker, count: int) -> Matrix:
    return matrix(new_floats(worker, count * LANES), LANES)


@step
def _score(job: Job, logits: Matrix) -> None:
    """Turns logits into scores."""
    experts, peak, total = job.logits.width, splat(-math.inf), splat(0.0)
    if not job.softmax:
        for expert in range(experts):
            store(logits[expert], sigmoid(load(logits[expert]), small_of(load(logits[expert]))))
        return
    for expert in range(experts):
        peak = at_least(peak, load(logits[expert]))
    for expert in range(experts):
        store(logits[expert], exp(load(logits[expert]) - peak))
        total += load(logits[expert])
    factor = 1.0 / total
    for expert in range(experts):
        store(logits[expert], load(logits[expert]) * factor)


@inline
def _as_merit(value: Vec) -> Vec:
    """NaN counts as the best, as in `torch.topk`."""
    return if_less(value, splat(math.inf), at_least(value, splat(_LEAST_MERIT)), splat(math.inf))


@step
def _take_best(places: Floats, merits: Matrix, count: int, tokens: int) -> None:
    """Stores the place of the first of each token's largest merits, and marks it as taken."""
    peak, best, place = splat(-math.inf), splat(0.0), splat(0.0)
    for at in range(count):
        merit = load(merits[at])
        peak, best, place = at_least(peak, merit), if_less(peak, merit, place, best), place + 1.0
    store(places, best)
    for token in range(tokens):
        merits[int(places[token])][token] = -math.inf


@step
def _drop_groups(job: Job, merits: Matrix, group_merits: Matrix, tokens: int) -> None:
    size, least = job.logits.width // job.groups, splat(_LEAST_MERIT)
    for group in range(job.groups):
        best = second = least
        for expert in range(group * size, (group + 1) * size):
            merit = load(merits[expert])
            best, second = at_least(best, merit), at_least(second, at_most(best, merit))
        store(group_merits[group], _as_merit(best + second))
    for _ in range(job.top_groups):
        _take_best(group_merits[job.groups], group_merits, job.groups, tokens)
    for group in range(job.groups):
        for expert in range(group * size, (group + 1) * size):
            store(merits[expert], if_less(load(group_merits[group]), least, load(merits[expert]), least))


@step
def _write_choice(job: Job, scores: Matrix, chosen: Matrix, shares: Floats, token: int) -> None:
    lane, total = token % LANES, 1e-20  # Sigmoids may all be zero.
    for rank in range(job.top_k):
        expert = int(chosen[rank][lane])
        ints_at(locate(job.experts, token))[rank], shares[rank] = expert, scores[expert][lane]
        total += shares[rank]
    scale_row(shares, shares, job.scale / total if job.normalise else job.scale, job.top_k)
    write_row(row_of(job.shares, token), shares, job.top_k)


@kernel
def forward(job: Job, worker: Worker) -> None:
    experts = job.logits.width
    rows, bias = new_matrix(worker, LANES, experts), new_floats(worker, experts)
    scores, merits = _new_vectors(worker, whole_vectors(experts)), _new_vectors(worker, experts)
    group_merits, chosen = _new_vectors(worker, job.groups + 1), _new_vectors(worker, job.top_k)
    if not has_memory(worker):
        return
    fill(bias, 0.0, experts)
    if job.bias.present:
        read_row(bias, row_of(job.bias), experts)
    for item in claim(worker, ceil_div(job.logits.size0, LANES)):
        first, tokens = item * LANES, min(LANES, job.logits.size0 - item * LANES)
        for lane in range(tokens):
            read_row(rows[lane], row_of(job.logits, first + lane), experts)
        transpose(scores, rows, LANES, experts)
        _score(job, scores)
        for expert in range(experts):
            store(merits[expert], _as_merit(load(scores[expert]) + bias[expert]))
        if job.top_groups < job.groups:
            _drop_groups(job, merits, group_merits, tokens)
        for rank in range(job.top_k):
            _take_best(chosen[rank], merits, experts, tokens)
        for token in range(first, first + tokens):
            _write_choice(job, scores, chosen, rows[0], token)
