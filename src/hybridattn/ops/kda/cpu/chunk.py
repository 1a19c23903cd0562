"""One chunk of the delta rule for one head, as the CPU's forward and backward kernels compute it.

With `a = exp(g)` and `r_i = a_0 ... a_i`, token `j` writes with the key `beta_j k_j`, which has decayed to
`c_ij = beta_j k_j a_(j+1) ... a_i` by token `i`. Let `A_ij = k_i . c_ij` for `j < i` and `P_ij = q_i . c_ij`
for `j <= i`. Then

    Z = (I + A)^-1 (V - (k r) S);    O = (q r) S + P Z;    S' = r_last S + c_last^T Z

Keys are carried forward by multiplying, so no exponential ever grows and any gate is safe.
"""

import math

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import exp, exp_with_error, sigmoid, small_of
from hybridattn.backends.cpu.matmul import RESCALE, STORE, matmul, matmul_t
from hybridattn.backends.cpu.passes import whole_row
from hybridattn.backends.cpu.prefetch import queue_rows
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    FLOAT32,
    Row,
    Tensor,
    float_at,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    address_of,
    corner,
    dot,
    fill,
    floats_at,
    fma,
    keep_first,
    load,
    matrix,
    row_stride,
    row_sums,
    scale_row,
    splat,
    store,
    transpose,
)
from hybridattn.ops.gate.cpu_steps import Gate, GateRows, log_decay_at, new_gate_rows, read_arguments

CHUNK = 16
_GROUP = 4  # keys that `_carry_keys` takes in one pass over the channels


@record
class Inputs(Gate):
    """Either `g` or the gate's `raw` is present, and either `beta` or `beta_logits`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    beta_logits: Tensor
    beta_limit: float
    initial_state: Tensor
    cu_seqlens: Tensor
    scale: float
    qk_l2norm: bool


@record
class Place(Record):
    """One head of one sequence, or a range of its state's columns, which are independent of each other."""

    row: int
    head: int
    key_head: int
    key_dim: int
    first_column: int
    columns: int


@record
class Chunk(Place):
    tokens: int
    transposed: bool  # The state being advanced is [V,K], and lies in its pool.
    # In the forward pass these have row stride 0: each token overwrites one row, which stays in the L1 cache.
    q: Matrix  # normalised and scaled
    k: Matrix  # normalised
    decay: Matrix  # a
    # A row for each token.
    carried: Matrix  # c_last
    readers: Matrix  # -k r for each token, and then q r for each
    reads: Matrix  # readers @ S, which become V - (k r) S and O
    updates: Matrix  # Z
    overlaps: Matrix  # A
    inverse: Matrix  # (I + A)^-1
    mixing: Matrix  # P
    # A number for each token.
    beta: Floats
    head_gates: Floats  # g, where a head has only one
    q_factor: Floats
    k_factor: Floats
    # A number for each key channel.
    log_decay: Floats  # the sum of g
    state_decay: Floats  # r_last, and r_i on the way there
    decay_error: Floats  # what rounding r_last lost, which the next chunk makes up for
    gate_rows: GateRows  # for a raw gate: of one token's channels, or with one gate a head, of the tokens
    lane_sums: Floats  # a vector of partial sums for each entry in one row of A, and then of P
    spare: Floats


@inline
def _gates_of(job: Inputs) -> Tensor:
    return job.g if job.g.present else job.raw


@inline
def _betas_of(job: Inputs) -> Tensor:
    return job.beta if job.beta.present else job.beta_logits


@step
def new_chunk(job: Inputs, worker: Worker) -> Chunk:
    chunk, key_dim, value_dim = Chunk(new_record(worker)), job.k.width, job.v.width
    chunk.key_dim, chunk.columns, chunk.transposed = key_dim, value_dim, False
    chunk.q, chunk.k = matrix(new_floats(worker, key_dim), 0), matrix(new_floats(worker, key_dim), 0)
    chunk.decay, chunk.carried = matrix(new_floats(worker, key_dim), 0), new_matrix(worker, CHUNK, key_dim)
    chunk.readers, chunk.reads = (
        new_matrix(worker, 2 * CHUNK, key_dim),
        new_matrix(worker, 2 * CHUNK, value_dim),
    )
    chunk.updates, chunk.overlaps = new_matrix(worker, CHUNK, value_dim), new_matrix(worker, CHUNK, CHUNK)
    chunk.inverse, chunk.mixing = new_matrix(worker, CHUNK, CHUNK), new_matrix(worker, CHUNK, CHUNK)
    numbers, channels = new_matrix(worker, 4, CHUNK), new_matrix(worker, 3, key_dim)
    chunk.beta, chunk.q_factor, chunk.k_factor = numbers[0], numbers[1], numbers[2]
    chunk.head_gates = numbers[3]
    chunk.gate_rows = new_gate_rows(worker, key_dim if _gates_of(job).axes == 4 else CHUNK)
    chunk.log_decay, chunk.state_decay, chunk.decay_error = channels[0], channels[1], channels[2]
    chunk.lane_sums = new_floats(worker, 2 * CHUNK * LANES)
    chunk.spare = new_floats(worker, max(key_dim, value_dim))
    return chunk


@step
def select_head(job: Inputs, place: Place, row: int, head: int, first_column: int, columns: int) -> None:
    place.row, place.head, place.key_head = row, head, head // (job.v.size2 // job.k.size2)
    place.key_dim, place.first_column, place.columns = job.k.width, first_column, columns


@inline
def lies_transposed(states: Tensor) -> bool:
    """Whether `states` is the `.mT` of float32 [V,K] matrices whose sides are multiples of LANES."""
    whole = states.size2 % LANES == 0 and states.width % LANES == 0
    return whole and states.dtype == FLOAT32 and states.stride2 == 4


@inline
def transposed_part(chunk: Chunk, states: Tensor, slot: int) -> Matrix:
    """The chunk's [columns, K] part of states that lie transposed."""
    return matrix(
        floats_at(row_of(states, slot, chunk.head, 0, chunk.first_column).address), states.step // 4
    )


@step
def read_state(chunk: Chunk, state: Matrix, states: Tensor, slot: int) -> None:
    """Copies the chunk's part of `states[slot]`, or zeros for slot -1."""
    if slot >= 0 and lies_transposed(states):
        transpose(state, transposed_part(chunk, states, slot), chunk.columns, chunk.key_dim)
        return
    for c in range(chunk.key_dim):
        if slot < 0:
            fill(state[c], 0.0, chunk.columns)
        else:
            read_row(state[c], row_of(states, slot, chunk.head, c, chunk.first_column), chunk.columns)


@step
def write_state(chunk: Chunk, state: Matrix, states: Tensor, slot: int) -> None:
    if chunk.transposed:
        part = transposed_part(chunk, states, slot)
        for j in range(chunk.columns):
            scale_row(part[j], state[j], 1.0, chunk.key_dim)
    elif lies_transposed(states):
        transpose(transposed_part(chunk, states, slot), state, chunk.key_dim, chunk.columns)
    else:
        for c in range(chunk.key_dim):
            write_row(row_of(states, slot, chunk.head, c, chunk.first_column), state[c], chunk.columns)


@inline
def column_of_four(rows: Matrix, c: int, terms: int) -> tuple[Vec, Vec, Vec, Vec]:
    """Entry `c` of each of `terms` rows, on all lanes. The last is repeated to make four."""
    last = terms - 1
    return splat(rows[0][c]), splat(rows[min(1, last)][c]), splat(rows[min(2, last)][c]), splat(rows[last][c])


@inline
def weighted_rows(terms: int, factors: tuple[Vec, Vec, Vec, Vec], rows: Matrix, at: int) -> Vec:
    total = factors[0] * load(rows[0] + at)
    total = fma(factors[1], load(rows[1] + at), total) if terms > 1 else total
    total = fma(factors[2], load(rows[2] + at), total) if terms > 2 else total
    return fma(factors[3], load(rows[3] + at), total) if terms > 3 else total


@step
def view_direction(
    job: Inputs, chunk: Chunk, spare: Floats, tensor: Tensor, token: int, scale: float
) -> tuple[Floats, float]:
    """A token's q or k as float32, and the factor that applies `scale` and any L2 normalisation."""
    source = view_row(spare, row_of(tensor, chunk.row, token, chunk.key_head), chunk.key_dim)
    return source, scale / math.sqrt(dot(source, source, chunk.key_dim) + 1e-6) if job.qk_l2norm else scale


@step
def _apply_gate(job: Inputs, rows: GateRows, out: Floats, raw: Row) -> None:
    read_arguments(job, rows, raw, 0)
    for c in range(0, rows.count, LANES):
        store(out + c, log_decay_at(job, rows, c))


@step
def read_token_numbers(job: Inputs, chunk: Chunk, first: int, tokens: int) -> None:
    """Fills in `beta` and `head_gates`. Raw inputs get their activations here, a token on each lane."""
    for i in range(tokens):
        chunk.beta[i] = float_at(_betas_of(job), chunk.row, first + i, chunk.head)
    if job.beta_logits.present:
        for i in range(0, tokens, LANES):
            logits = load(chunk.beta + i)
            store(chunk.beta + i, sigmoid(logits, small_of(logits)) * job.beta_limit)
    if _gates_of(job).axes == 3:
        for i in range(tokens):
            chunk.head_gates[i] = float_at(_gates_of(job), chunk.row, first + i, chunk.head)
        if job.raw.present:
            _apply_gate(job, chunk.gate_rows, chunk.head_gates, Row(address_of(chunk.head_gates), FLOAT32, 4))


@inline
def read_gate(job: Inputs, chunk: Chunk, i: int, token: int) -> Floats:
    """The log-decay of each key channel for `token`, which is the chunk's token `i`."""
    if job.g.axes == 4:
        return view_row(chunk.spare, row_of(job.g, chunk.row, token, chunk.head), chunk.key_dim)
    if job.raw.axes == 4:
        raw = whole_row(chunk.spare, row_of(job.raw, chunk.row, token, chunk.head), chunk.key_dim)
        _apply_gate(job, chunk.gate_rows, chunk.spare, raw)
    else:
        fill(chunk.spare, chunk.head_gates[i], chunk.key_dim)
    return chunk.spare


@inline
def read_value(tensor: Tensor, chunk: Chunk, token: int) -> Floats:
    return view_row(
        chunk.spare, row_of(tensor, chunk.row, token, chunk.head, chunk.first_column), chunk.columns
    )


@inline
def queue_keylike(worker: Worker, place: Place, tensor: Tensor, head: int, first: int, end: int) -> None:
    """Queues those tokens of a tensor that has a number for each key channel, or only one."""
    count = place.key_dim if tensor.axes == 4 else 1
    queue_rows(worker, row_of(tensor, place.row, first, head), tensor.stride1, end - first, count)


@inline
def queue_values(worker: Worker, place: Place, tensor: Tensor, first: int, end: int) -> None:
    row = row_of(tensor, place.row, first, place.head, place.first_column)
    queue_rows(worker, row, tensor.stride1, end - first, place.columns)


@step
def queue_tokens(job: Inputs, worker: Worker, place: Place, first: int, end: int) -> None:
    queue_keylike(worker, place, job.k, place.key_head, first, end)
    queue_keylike(worker, place, _gates_of(job), place.head, first, end)
    queue_keylike(worker, place, _betas_of(job), place.head, first, end)
    if job.q.present:
        queue_keylike(worker, place, job.q, place.key_head, first, end)
    queue_values(worker, place, job.v, first, end)


@step
def _read_token(job: Inputs, chunk: Chunk, i: int, token: int) -> None:
    """Fills in a token's q, k, decay and readers. Without queries, q is zero."""
    key_dim, prefix, log_decay = chunk.key_dim, chunk.state_decay, chunk.log_decay
    q, k, decay, g = chunk.q[i], chunk.k[i], chunk.decay[i], read_gate(job, chunk, i, token)
    k_source, k_factor = view_direction(job, chunk, k, job.k, token, 1.0)
    q_source, q_factor = k_source, 0.0
    if job.q.present:
        q_source, q_factor = view_direction(job, chunk, q, job.q, token, job.scale)
    chunk.k_factor[i], chunk.q_factor[i] = k_factor, q_factor
    for c in range(0, key_dim, LANES):
        k_i, q_i = load(k_source + c) * k_factor, load(q_source + c) * q_factor
        store(k + c, k_i)
        store(q + c, q_i)
        store(decay + c, exp(load(g + c)))
    k_reader, q_reader = chunk.readers[i], chunk.readers[chunk.tokens + i]
    for c in range(0, key_dim, LANES):
        r = load(prefix + c) * load(decay + c)
        store(prefix + c, r)
        store(log_decay + c, load(log_decay + c) + load(g + c))
        store(k_reader + c, 0.0 - load(k + c) * r)
        store(q_reader + c, load(q + c) * r)


@inline
def _carry(key: Floats, decay: Vec, k: Vec, q: Vec, sums: tuple[Vec, Vec]) -> tuple[Vec, Vec]:
    carried = load(key) * decay
    store(key, carried)
    return fma(carried, k, sums[0]), fma(carried, q, sums[1])


@inline
def _store_sums(out: Floats, sums: tuple[Vec, Vec]) -> None:
    store(out, sums[0])
    store(out + CHUNK * LANES, sums[1])


@step
def _carry_keys(chunk: Chunk, i: int) -> None:
    """Decays the keys up to token `i`, and takes that row of A and P from them."""
    key_dim, stride, lane_sums = chunk.key_dim, row_stride(chunk.carried), chunk.lane_sums
    q, k, decay = chunk.q[i], chunk.k[i], chunk.decay[i]
    # A group may reach past key i - 1. What it computes there is overwritten or masked below.
    for j in range(0, i, _GROUP):
        sums0 = sums1 = sums2 = sums3 = (splat(0.0), splat(0.0))
        for c in range(0, key_dim, LANES):
            a, k_i, q_i, key = load(decay + c), load(k + c), load(q + c), chunk.carried[j] + c
            sums0 = _carry(key, a, k_i, q_i, sums0)
            sums1 = _carry(key + stride, a, k_i, q_i, sums1)
            sums2 = _carry(key + 2 * stride, a, k_i, q_i, sums2)
            sums3 = _carry(key + 3 * stride, a, k_i, q_i, sums3)
        _store_sums(lane_sums + j * LANES, sums0)
        _store_sums(lane_sums + (j + 1) * LANES, sums1)
        _store_sums(lane_sums + (j + 2) * LANES, sums2)
        _store_sums(lane_sums + (j + 3) * LANES, sums3)
    own, beta = splat(0.0), chunk.beta[i]
    for c in range(0, key_dim, LANES):
        written = load(k + c) * beta
        store(chunk.carried[i] + c, written)
        own = fma(written, load(q + c), own)
    store(lane_sums + (CHUNK + i) * LANES, own)
    fill(chunk.mixing[i], 0.0, CHUNK)
    for j in range(0, i + 1, LANES):
        store(chunk.overlaps[i] + j, row_sums(lane_sums + j * LANES))
        store(chunk.mixing[i] + j, keep_first(row_sums(lane_sums + (CHUNK + j) * LANES), i + 1 - j))


@step
def _invert_overlaps(chunk: Chunk) -> None:
    """Forward substitution, which unlike a power series stays exact on repeated keys."""
    identity = chunk.lane_sums
    fill(identity, 0.0, 2 * CHUNK)
    identity[CHUNK] = 1.0
    for i in range(chunk.tokens):
        for column in range(0, CHUNK, LANES):
            earlier = splat(0.0)
            for j in range(column, i):
                earlier = fma(splat(chunk.overlaps[i][j]), load(chunk.inverse[j] + column), earlier)
            store(chunk.inverse[i] + column, load(identity + (CHUNK - i + column)) - earlier)


@step
def prepare_chunk(job: Inputs, chunk: Chunk, first: int, tokens: int) -> None:
    """Computes all that does not depend on the state."""
    chunk.tokens = tokens
    read_token_numbers(job, chunk, first, tokens)
    fill(chunk.state_decay, 1.0, chunk.key_dim)
    scale_row(chunk.log_decay, chunk.decay_error, 1.0, chunk.key_dim)
    for i in range(tokens):
        _read_token(job, chunk, i, first + i)
        _carry_keys(chunk, i)
    for c in range(0, chunk.key_dim, LANES):
        # Use exp(sum of g): a product of rounded decays would drift over thousands of tokens.
        rounded, error = exp_with_error(load(chunk.log_decay + c))
        store(chunk.state_decay + c, rounded)
        store(chunk.decay_error + c, error)
    _invert_overlaps(chunk)


@inline
def read_through(worker: Worker, chunk: Chunk, state: Matrix, readers: int) -> None:
    """Sets `reads = readers @ state`, for that many readers."""
    matmul(
        worker, chunk.reads, chunk.readers, state, (readers, chunk.columns, chunk.key_dim), STORE, chunk.spare
    )


@step
def solve_updates(job: Inputs, worker: Worker, chunk: Chunk, first: int) -> None:
    tokens, columns, reads = chunk.tokens, chunk.columns, chunk.reads
    for i in range(tokens):
        v, read = read_value(job.v, chunk, first + i), reads[i]
        for c in range(0, columns, LANES):
            store(read + c, load(read + c) + load(v + c))
    multiply_lower(worker, chunk.updates, chunk.inverse, reads, tokens, columns, STORE)


@step
def multiply_lower(
    worker: Worker, out: Matrix, lower: Matrix, right: Matrix, tokens: int, columns: int, mode: int
) -> None:
    """Multiplies by a lower-triangular matrix, skipping most of its zeros."""
    for first in range(0, tokens, 6):
        end = min(first + 6, tokens)
        matmul(
            worker, corner(out, first), corner(lower, first), right, (end - first, columns, end), mode, out[0]
        )


@step
def advance_state(worker: Worker, chunk: Chunk, state: Matrix, first_row: int, rows: int) -> None:
    out, keys = corner(state, first_row), corner(chunk.carried, 0, first_row)
    shape = (rows, chunk.columns, chunk.tokens)
    matmul_t(worker, out, keys, chunk.updates, shape, RESCALE, chunk.state_decay + first_row)
