"""The job and the scratch of attention's gradient on the CPU, and the walk through a shard's keys."""

from hybridattn.backends.cpu.language import Floats, Matrix, inline, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import UINT8, Row, Tensor, row_of
from hybridattn.backends.cpu.vectors import whole_pairs, whole_vectors
from hybridattn.ops.attention.cpu.job import AttentionJob, over_recent
from hybridattn.ops.rows.cpu.job import key_head_count
from hybridattn.ops.rows.cpu.keys import KeyBlock, new_key_block, page_and_row
from hybridattn.ops.rows.cpu.schedule import Plan
from hybridattn.ops.rows.cpu.staging import Operands, packed_depth
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK
from hybridattn.ops.rows.cpu.walk import Walk, next_block, set_up_walk, start_whole_walk

_SHARD_RUN = 32  # neighbouring rows of the cache that belong to one shard


@record
class Job(AttentionJob):
    out: Tensor
    grad_out: Tensor
    grad_lse: Tensor
    # The first axis holds a copy for every shard.
    grad_q: Tensor
    grad_q_rope: Tensor
    # The first axis holds a copy for every stripe, and in the rope's for every key head too.
    grad_k: Tensor
    grad_k_rope: Tensor
    grad_v: Tensor
    grad_recent: Tensor
    grad_recent_rope: Tensor
    # See `Partition`.
    by_sequence: bool
    stripes: int
    shards: int
    clears: bool


@record
class Work(Walk):
    recent: Job  # from `over_recent`
    value_operands: Operands  # They multiply values with `grad_out` as `operands` do keys with queries.
    stripe: int
    shard: int
    next_item: int  # that this worker expects to take
    rope_column: int  # where the rope half starts in rows that hold both halves
    width: int  # of such rows
    # The shard's keys: the block in hand, and the one to prefetch.
    own: KeyBlock
    own_upcoming: KeyBlock
    gathered: KeyBlock  # With several shards, those two take turns in these two.
    more_gathered: KeyBlock
    taken: int  # of the keys in the walk's `block`
    # For each of the cohort's rows.
    queries: Matrix
    grad_queries: Matrix
    grad_out: Matrix
    maxima: Floats  # A weight is exp2((score - maximum) * rate + offset).
    offsets: Floats
    deltas: Floats
    # For each of the block's keys.
    wide_keys: Matrix  # in float32, where the staged ones are bfloat16
    weights: Matrix
    grad_scores: Matrix
    grad_keys: Matrix
    grad_values: Matrix
    # The operands of the sums over the cohort's rows, as bfloat16 pairs: see `pair_of`.
    sums_in_pairs: bool
    query_pairs: Matrix
    grad_out_pairs: Matrix
    weight_pairs: Matrix
    grad_score_pairs: Matrix


@step
def _new_value_operands(job: Job, worker: Worker, keyed: Operands, rows: int) -> Operands:
    operands = Operands(new_record(worker))
    operands.paired, operands.narrow = keyed.paired, False
    operands.main_depth = (job.value_dim + 1) // 2 if keyed.paired else job.value_dim
    operands.rope_depth = operands.remainder_terms = 0
    lanes, depth = whole_vectors(rows), packed_depth(operands)
    operands.queries, operands.quad_queries = (
        new_floats(worker, lanes * depth),
        new_matrix(worker, depth // 4, 4 * lanes),
    )
    operands.quad_scores, operands.square, operands.spare = keyed.quad_scores, keyed.square, keyed.spare
    return operands


@step
def new_work(job: Job, worker: Worker, plan: Plan) -> Work:
    work, rows = Work(new_record(worker)), plan.most_rows
    set_up_walk(job, worker, work, plan, rows, job.k.dtype != UINT8)
    work.gathered, work.more_gathered = new_key_block(worker), new_key_block(worker)
    work.rope_column = whole_vectors(job.q.width)
    work.width = width = work.rope_column + job.q_rope.width
    work.queries, work.grad_queries = new_matrix(worker, rows, width), new_matrix(worker, rows, width)
    work.grad_out = new_matrix(worker, rows, job.value_dim)
    work.value_operands = _new_value_operands(job, worker, work.operands, rows)
    work.maxima, work.offsets = new_floats(worker, rows), new_floats(worker, rows)
    work.deltas = new_floats(worker, rows)
    work.weights, work.grad_scores = new_matrix(worker, KEY_BLOCK, rows), new_matrix(worker, KEY_BLOCK, rows)
    work.grad_keys = new_matrix(worker, KEY_BLOCK, width)
    work.grad_values = new_matrix(worker, KEY_BLOCK, job.value_dim) if job.v.present else work.grad_keys
    pairs = whole_pairs(rows) // 2 if work.operands.paired else 0
    work.wide_keys = new_matrix(worker, KEY_BLOCK if work.operands.paired else 0, width)
    work.query_pairs = new_matrix(worker, pairs, width)
    work.grad_out_pairs = new_matrix(worker, pairs, job.value_dim)
    work.weight_pairs = new_matrix(worker, KEY_BLOCK, pairs)
    work.grad_score_pairs = new_matrix(worker, KEY_BLOCK, pairs)
    work.recent = recent = Job(over_recent(job, worker))
    recent.grad_k, recent.grad_k_rope = job.grad_recent, job.grad_recent_rope
    return work


@inline
def pair_of(row: int) -> int:
    """Of every two vectors of rows, each row of the first is paired with that lane of the second."""
    return row // (2 * LANES) * LANES + min(row % (2 * LANES), LANES)


@inline
def gradient_rows(job: Job, work: Work, key_head: int, page: int, row: int) -> tuple[Row, Row, Row]:
    """Where this worker sums the gradients of a row's key, rope half and value."""
    own_page = page + work.stripe * job.k.size0
    rope_page = page + (work.stripe * key_head_count(job) + key_head) * job.k.size0
    return (
        row_of(job.grad_k, own_page, row, key_head),
        row_of(job.grad_k_rope, rope_page, row),
        row_of(job.grad_v, own_page, row, key_head),
    )


@step
def _gather(job: Job, work: Work, own: KeyBlock) -> None:
    """Fills a block with the shard's next keys. A key belongs to a shard by where its row lies."""
    own.count, own.lowest, own.highest = 0, work.sequence.length, 0
    while own.count < work.sequence.block:
        if work.taken == work.block.count:
            if not next_block(job, work):
                return
            work.taken = 0
            continue
        listed, at = work.block, work.taken
        key, work.taken = listed.keys[at], at + 1
        page, row = page_and_row(job, work.sequence, key)
        if (page * job.k.size1 + row) // _SHARD_RUN % job.shards == work.shard:
            own.keys[own.count], own.mains[own.count] = key, listed.mains[at]
            own.ropes[own.count], own.values[own.count] = listed.ropes[at], listed.values[at]
            own.count, own.lowest, own.highest = own.count + 1, min(own.lowest, key), max(own.highest, key)


@step
def start_own_walk(job: Job, work: Work) -> None:
    start_whole_walk(job, work)
    if job.shards > 1:
        work.own, work.own_upcoming, work.taken, work.block.count = work.gathered, work.more_gathered, 0, 0
        _gather(job, work, work.own_upcoming)


@step
def next_own_block(job: Job, work: Work) -> bool:
    if job.shards == 1:
        more = next_block(job, work)
        work.own, work.own_upcoming = work.block, work.upcoming
        return more
    work.own, work.own_upcoming = work.own_upcoming, work.own
    _gather(job, work, work.own_upcoming)
    return work.own.count > 0
