"""The experts' gradient on the CPU. It is the forward kernel's round, run through the transposed weights.

A *pick* is one of a token's experts. With `u = grad_out @ down` and `h` its activations, its share's
gradient is `u . h`, and `share * u` goes back through the activation and then through the first two weights.
"""

from hybridattn.backends.cpu.language import Matrix, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix, next_phase
from hybridattn.backends.cpu.tensors import (
    Tensor,
    float_at,
    nth_row,
    prefetch_row,
    read_row,
    set_float,
    write_row,
)
from hybridattn.backends.cpu.vectors import ceil_div, fma, lane_sum, load, splat, store
from hybridattn.ops.activation.cpu_steps import activated, gradients
from hybridattn.ops.feed_forward.cpu_kernel import (
    Job,
    Work,
    clear_totals,
    new_work,
    project_down,
    start_round,
    write_totals,
)
from hybridattn.ops.linear.cpu.groups import (
    admit,
    close_slice,
    hidden_of,
    inputs_of,
    read_words,
    slice_row,
    sort_picks,
)
from hybridattn.ops.linear.cpu.product import block_size, multiply, sums_of_token
from hybridattn.ops.linear.cpu.weights import block_of


@record
class BackwardJob(Job):
    """`x` is the output's gradient and `out` that of x. `up` and `down` are down and gate_up, transposed."""

    pick_shares: Tensor
    grad_shares: Tensor
    grad_projected: Tensor  # [T,K,2F]
    hidden: Tensor  # [T,K,F]: u, until it is replaced with share * h


@step
def _through_down(job: BackwardJob, worker: Worker, work: Work) -> None:
    batch, space, width = work.batch, work.space, job.hidden.width
    size = block_size(worker, batch, width, batch.count)
    blocks = ceil_div(width, size)
    items = batch.count * blocks
    for item in claim(worker, items):
        group, first, following = (
            batch.groups[item // blocks],
            item % blocks * size,
            min(item + worker.size, items - 1),
        )
        weights = block_of(job.up, group.owner, first, size)
        upcoming = block_of(job.up, batch.groups[following // blocks].owner, following % blocks * size, size)
        sums = multiply(worker, space, space.sums, inputs_of(batch, group), weights, upcoming)
        for member in range(group.tokens):
            row = nth_row(job.hidden, work.picks[group.first + member], first)
            write_row(row, sums_of_token(space, sums, group.few, member, weights.outputs), weights.outputs)


@step
def _through_activation(job: BackwardJob, rows: Matrix, pick: int) -> None:
    (token, rank), width = divmod(pick, job.experts.size1), job.hidden.width
    gates, ups, hidden, share, total = (
        rows[0],
        rows[1],
        rows[2],
        float_at(job.pick_shares, token, rank),
        splat(0.0),
    )
    read_row(gates, nth_row(job.projected, pick), width)
    read_row(ups, nth_row(job.projected, pick, width), width)
    read_row(hidden, nth_row(job.hidden, pick), width)
    for at in range(0, width, LANES):
        gate, up, grad = load(gates + at), load(ups + at), load(hidden + at)
        result, (grad_gate, grad_up) = activated(job, gate, up), gradients(job, gate, up, grad * share)
        total = fma(grad, result, total)
        store(gates + at, grad_gate)
        store(ups + at, grad_up)
        store(hidden + at, result * share)
    set_float(job.grad_shares, token, rank, 0, lane_sum(total))
    write_row(nth_row(job.grad_projected, pick), gates, width)
    write_row(nth_row(job.grad_projected, pick, width), ups, width)
    write_row(nth_row(job.hidden, pick), hidden, width)


@step
def _pack_projected(job: BackwardJob, worker: Worker, work: Work, rows: Matrix) -> None:
    batch, width = work.batch, job.projected.width
    slices = ceil_div(batch.longest, LANES)
    for item in claim(worker, batch.count * slices):
        group, start = batch.groups[item // slices], item % slices * LANES
        if start < group.tokens:
            packed = hidden_of(batch, group)
            for member in range(start, min(start + LANES, group.tokens)):
                pick = work.picks[group.first + member]
                prefetch_row(
                    nth_row(job.projected, work.picks[group.first + min(member + 1, group.tokens - 1)]), width
                )
                _through_activation(job, rows, pick)
                read_words(
                    slice_row(batch, packed, member), nth_row(job.grad_projected, pick), width, group.paired
                )
            close_slice(batch, packed, start)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    experts, work, rows = job.down.size0, new_work(job, worker), new_matrix(worker, 3, job.hidden.width)
    if not has_memory(worker):
        return
    admit(work.batch, job.up)
    admit(work.batch, job.down)
    sort_picks(job.experts, work.ends, work.picks, experts)
    clear_totals(job, worker, work)
    for unrouted in range(work.ends[experts - 1] + worker.rank, work.ends[experts], worker.size):
        token, rank = divmod(work.picks[unrouted], job.experts.size1)
        set_float(job.grad_shares, token, rank, 0, 0.0)
    while start_round(job, worker, work):
        _through_down(job, worker, work)
        next_phase(worker)
        _pack_projected(job, worker, work, rows)
        next_phase(worker)
        project_down(job, worker, work)
    write_totals(job, worker, work)
