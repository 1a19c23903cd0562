"""What the two CPU kernels of attention share: their job's fields, and the size of their tiles."""

from llvmlite import ir
from numba.core import cgutils

from hybridattn.backends.cpu.language import I64, POINTER, RECORD_BYTES, inline, primitive, record, step
from hybridattn.backends.cpu.target import SMALL_L2
from hybridattn.backends.cpu.team import Worker, new_record
from hybridattn.backends.cpu.tensors import Tensor
from hybridattn.backends.cpu.vectors import ceil_div
from hybridattn.ops.rows.cpu.job import KeyedJob, group_size
from hybridattn.ops.rows.cpu.schedule import Plan, new_plan

_TILE_NUMBERS = (60 if SMALL_L2 else 120) * 1024  # a tile's queries and outputs together
_MOST_ROWS = 384
# A tile copies its key head's rows. A tile large enough to repay the copy overflows a small L2 cache anyway,
# so there it is made larger still.
_ROWS_PAST_L2 = 768


@record
class AttentionJob(KeyedJob):
    mask: Tensor
    sinks: Tensor
    scale: float
    value_dim: int
    lse: Tensor
    recent_main: Tensor
    recent_rope: Tensor
    recent_window: int
    recent_page_table: Tensor
    recent_seq_lens: Tensor
    recent_cu_seqlens_k: Tensor
    recent_seq_starts: Tensor
    nothing: Tensor  # always absent


@primitive
def _copy_job(builder: ir.IRBuilder, address: int, job: AttentionJob) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(address, POINTER), job, I64(RECORD_BYTES), 1)


@step
def over_recent(job: AttentionJob, worker: Worker) -> int:
    """The address of a copy of the job whose keys are the `recent` rows, for the same steps to walk."""
    address = new_record(worker)
    if job.recent_main.present:
        _copy_job(address, job)
        other = AttentionJob(address)
        other.k, other.k_rope, other.window = job.recent_main, job.recent_rope, job.recent_window
        other.page_table, other.seq_lens = job.recent_page_table, job.recent_seq_lens
        other.cu_seqlens_k, other.seq_starts = job.recent_cu_seqlens_k, job.recent_seq_starts
        other.causal, other.positions, other.indices = True, job.nothing, job.nothing
    return address


@inline
def full_tile_rows(job: AttentionJob) -> int:
    if SMALL_L2 and job.v.present:
        return _ROWS_PAST_L2
    fitting = _TILE_NUMBERS // (job.q.width + job.q_rope.width + job.value_dim)
    return min(ceil_div(fitting + 1, 64) * 64, _MOST_ROWS)


@step
def plan_tiles(job: AttentionJob, worker: Worker, rows: int, may_stream: bool) -> Plan:
    """A tile holds a whole group of query heads if `rows` allows, so they share one pass over the keys."""
    # A decode step has too few splits for a large team, so then the group of query heads is cut too.
    while rows > 16 and 8 * ceil_div(job.q.size0 * job.q.size1 * job.q.size2, rows) < worker.size:
        rows //= 2
    return plan_tiles_of(job, worker, rows, may_stream)


@step
def plan_tiles_of(job: AttentionJob, worker: Worker, rows: int, may_stream: bool) -> Plan:
    """Tiles of up to `rows` rows, whatever the team's size."""
    group = group_size(job)
    tokens = min(max(rows // group, 1), max(job.q.size1, 1))
    return new_plan(job, worker, tokens, min(group, rows), may_stream)
