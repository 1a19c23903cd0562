"""The fields that every CPU kernel over keys has. `rows/records.py` gives their shapes."""

from hybridattn.backends.cpu.language import Record, inline, record
from hybridattn.backends.cpu.tensors import Tensor


@record
class KeyedJob(Record):
    q: Tensor
    q_rope: Tensor
    k: Tensor
    k_rope: Tensor
    v: Tensor
    page_table: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    causal: bool
    window: int
    positions: Tensor
    seq_starts: Tensor
    every: int
    indices: Tensor
    block_size: int
    unit_starts: Tensor
    unfinished: bool


@inline
def key_head_count(job: KeyedJob) -> int:
    return job.k.size2


@inline
def group_size(job: KeyedJob) -> int:
    """The query heads of one key head."""
    return job.q.size2 // job.k.size2
