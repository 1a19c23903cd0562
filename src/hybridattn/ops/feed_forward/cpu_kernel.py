"""Gated MLPs on the CPU, in the terms of `linear/cpu/groups.py`. A dense MLP is one expert with every token.

A round has three phases: pack the tokens, activate, and project down. The activations are stored already
packed for the last product. There a work item is a block of outputs for all the round's groups, so no two
workers add to one total, and a token's experts are added in their own order at any thread count.
"""

from hybridattn.backends.cpu.formats import round_to_pairs
from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import (
    Worker,
    claim,
    has_memory,
    kernel,
    new_floats,
    new_ints,
    new_record,
    next_phase,
)
from hybridattn.backends.cpu.tensors import (
    BFLOAT16,
    FLOAT32,
    Row,
    Tensor,
    count_rows,
    float_at,
    nth_row,
    prefetch_row,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    address_of,
    ceil_div,
    corner,
    fill,
    load,
    splat,
    store,
    store_quads,
)
from hybridattn.ops.activation.cpu_steps import Activated, activate_row
from hybridattn.ops.linear.cpu.groups import (
    Group,
    Packed,
    Round,
    admit,
    close_slice,
    fill_round,
    hidden_of,
    inputs_of,
    new_round,
    panel_at,
    quads_at,
    read_words,
    round_to_words,
    slice_row,
    sort_picks,
    token_rows,
    words_in,
)
from hybridattn.ops.linear.cpu.product import Space, block_size, multiply, new_space, sums_of_token
from hybridattn.ops.linear.cpu.weights import block_of
from hybridattn.ops.rms_norm.cpu_kernel import Normed, normalise, read_scales


@record
class Job(Normed, Activated):
    x: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    branch: Tensor
    shares: Tensor
    experts: Tensor
    out: Tensor
    totals: Tensor
    projected: Tensor  # [T,K,2F]: for training, each pick's gate and up before the activation


@record
class Work(Record):
    batch: Round
    space: Space
    ends: Ints  # of each expert's run in `picks`
    picks: Ints  # token * top_k + rank, sorted by expert
    done: int  # picks, in the rounds so far
    scales: Floats  # of the norm
    spare: Floats


@inline
def _token_of(job: Job, work: Work, group: Group, member: int) -> int:
    if job.experts.present:
        return work.picks[group.first + member] // job.experts.size1
    return group.first + member


@step
def _read_residual(job: Job, out: Floats, spare: Floats, token: int, column: int, count: int) -> None:
    read_row(out, nth_row(job.x, token, column), count)
    add_scaled(out, view_row(spare, nth_row(job.branch, token, column), count), 1.0, count)


@step
def _pack(job: Job, worker: Worker, work: Work) -> None:
    batch, width = work.batch, job.x.width
    slices = ceil_div(batch.longest, LANES)
    for item in claim(worker, batch.count * slices):
        group, start = batch.groups[item // slices], item % slices * LANES
        if start < group.tokens:
            for member in range(start, min(start + LANES, group.tokens)):
                row, token = (
                    slice_row(batch, inputs_of(batch, group), member),
                    _token_of(job, work, group, member),
                )
                if job.branch.present:
                    _read_residual(job, row, work.spare, token, 0, width)
                    normalise(job, row, work.scales)
                    round_to_words(row, width, group.paired)
                else:
                    read_words(row, nth_row(job.x, token), width, group.paired)
            close_slice(batch, inputs_of(batch, group), start)


@inline
def _word_of(hidden: Packed, values: Matrix, word: int, outputs: int) -> Vec:
    """One word of `values` [outputs, tokens], for a vector of tokens."""
    if not hidden.paired:
        return load(values[word])
    odd = load(values[2 * word + 1]) if 2 * word + 1 < outputs else splat(0.0)
    return round_to_pairs(load(values[2 * word]), odd)


@step
def _store_hidden(hidden: Packed, values: Matrix, first: int, outputs: int) -> None:
    """Puts activations, laid out as `multiply` returns them, where the last product reads them."""
    if hidden.few:
        dtype, size = (BFLOAT16, 2) if hidden.paired else (FLOAT32, 4)
        for token in range(hidden.tokens):
            row = Row(address_of(token_rows(hidden)[token]) + first * size, dtype, size)
            write_row(row, values[token], outputs)
        return
    first_word, words = words_in(first, hidden.paired), words_in(outputs, hidden.paired)
    if hidden.quads:
        for at in range(0, words, 4):
            a, b = _word_of(hidden, values, at, outputs), _word_of(hidden, values, at + 1, outputs)
            c, d = _word_of(hidden, values, at + 2, outputs), _word_of(hidden, values, at + 3, outputs)
            store_quads(quads_at(hidden, first_word + at)[0], (a, b, c, d))
        return
    for token in range(0, hidden.tokens, LANES):
        panel = panel_at(hidden, token, first_word)
        for at in range(words):
            store(panel[at], _word_of(hidden, corner(values, 0, token), at, outputs))


@step
def _keep_projected(job: Job, work: Work, group: Group, sums: Matrix, column: int, outputs: int) -> None:
    for member in range(group.tokens):
        if member + LANES < group.tokens:
            prefetch_row(nth_row(job.projected, work.picks[group.first + member + LANES], column), outputs)
        row = nth_row(job.projected, work.picks[group.first + member], column)
        write_row(row, sums_of_token(work.space, sums, group.few, member, outputs), outputs)


@step
def _activate(job: Job, worker: Worker, work: Work) -> None:
    batch, space = work.batch, work.space
    size = block_size(worker, batch, batch.hidden_width, batch.count)
    blocks = ceil_div(batch.hidden_width, size)
    items = batch.count * blocks
    for item in claim(worker, items):
        group, first, following = batch.groups[item // blocks], item % blocks * size, item + worker.size
        gate, up = block_of(job.gate, group.owner, first, size), block_of(job.up, group.owner, first, size)
        upcoming = block_of(job.down, batch.groups[0].owner, 0, 0)
        if following < items:
            upcoming = block_of(
                job.gate, batch.groups[following // blocks].owner, following % blocks * size, size
            )
        gates = multiply(worker, space, space.sums, inputs_of(batch, group), gate, up)
        values = multiply(worker, space, space.more_sums, inputs_of(batch, group), up, upcoming)
        if job.projected.present:
            _keep_projected(job, work, group, gates, first, gate.outputs)
            _keep_projected(job, work, group, values, batch.hidden_width + first, gate.outputs)
        rows, columns = (group.tokens, gate.outputs) if group.few else (gate.outputs, group.tokens)
        for row in range(rows):
            activate_row(job, gates[row], values[row], columns)
        _store_hidden(hidden_of(batch, group), values, first, gate.outputs)


@step
def _deliver(job: Job, work: Work, group: Group, sums: Matrix, column: int, outputs: int) -> None:
    target, spare = job.totals if job.experts.present else job.out, work.space.spare
    for member in range(group.tokens):
        if member + LANES < group.tokens:
            prefetch_row(nth_row(target, _token_of(job, work, group, member + LANES), column), outputs)
        token, result = (
            _token_of(job, work, group, member),
            sums_of_token(work.space, sums, group.few, member, outputs),
        )
        if job.experts.present:
            rank = work.picks[group.first + member] - token * job.experts.size1
            share = float_at(job.shares, token, rank) if job.shares.present else 1.0
            read_row(spare[0], nth_row(target, token, column), outputs)
            add_scaled(spare[0], result, share, outputs)
            result = spare[0]
        elif job.branch.present:
            _read_residual(job, spare[0], spare[1], token, column, outputs)
            add_scaled(result, spare[0], 1.0, outputs)
        write_row(nth_row(target, token, column), result, outputs)


@step
def project_down(job: Job, worker: Worker, work: Work) -> None:
    batch, size = work.batch, block_size(worker, work.batch, job.out.width, 1)
    blocks = ceil_div(job.out.width, size)
    for block in claim(worker, blocks):
        for index in range(batch.count):
            group = batch.groups[index]
            weights = block_of(job.down, group.owner, block * size, size)
            upcoming = block_of(
                job.down, batch.groups[0].owner, min(block + worker.size, blocks - 1) * size, size
            )
            if index + 1 < batch.count:
                upcoming = block_of(job.down, batch.groups[index + 1].owner, block * size, size)
            sums = multiply(worker, work.space, work.space.sums, hidden_of(batch, group), weights, upcoming)
            _deliver(job, work, group, sums, block * size, weights.outputs)


@inline
def _count_experts(job: Job) -> int:
    return job.down.size0 if job.experts.present else 1


@step
def new_work(job: Job, worker: Worker) -> Work:
    work = Work(new_record(worker))
    work.batch, work.space = new_round(worker, job.x, job.down.width), new_space(worker)
    work.ends, work.done = new_ints(worker, _count_experts(job) + 2), 0
    work.picks = new_ints(worker, job.experts.size0 * job.experts.size1)
    work.scales = new_floats(worker, job.x.width)
    work.spare = new_floats(worker, max(job.x.width, job.out.width))
    return work


@step
def start_round(job: Job, worker: Worker, work: Work) -> bool:
    """Packs the next round's tokens. Returns False if none are left."""
    experts = _count_experts(job)
    if work.done >= work.ends[experts - 1]:
        return False
    if work.done:
        next_phase(worker)
    work.done = fill_round(work.batch, work.done, work.ends, experts)
    _pack(job, worker, work)
    next_phase(worker)
    return True


@step
def clear_totals(job: Job, worker: Worker, work: Work) -> None:
    fill(work.spare, 0.0, job.out.width)
    for token in range(worker.rank, job.totals.size0, worker.size):
        write_row(row_of(job.totals, token), work.spare, job.out.width)


@step
def write_totals(job: Job, worker: Worker, work: Work) -> None:
    next_phase(worker)
    for token in range(worker.rank, job.totals.size0, worker.size):
        totals = view_row(work.spare, row_of(job.totals, token), job.out.width)
        write_row(row_of(job.out, token), totals, job.out.width)


@kernel
def forward(job: Job, worker: Worker) -> None:
    experts, work = _count_experts(job), new_work(job, worker)
    if not has_memory(worker):
        return
    admit(work.batch, job.gate)
    admit(work.batch, job.up)
    admit(work.batch, job.down)
    work.ends[0] = count_rows(job.x)
    if job.branch.present:
        read_scales(job, work.scales)
    if job.experts.present:
        sort_picks(job.experts, work.ends, work.picks, experts)
        clear_totals(job, worker, work)
    while start_round(job, worker, work):
        _activate(job, worker, work)
        next_phase(worker)
        project_down(job, worker, work)
    if job.experts.present:
        write_totals(job, worker, work)
