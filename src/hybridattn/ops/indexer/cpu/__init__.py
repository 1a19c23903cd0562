"""Launches the CPU's indexer kernel."""

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_SELECT = Kernel("hybridattn.ops.indexer.cpu.forward:select")


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    positions: Tensor | None,
    _topk: int,
    block_size: int,
    causal: bool,
    out: Tensor,
) -> None:
    # The job is attention's, without the parts that an indexer lacks.
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    _SELECT(q, None, k, None, None, None, *layout, 1.0, 0, block_size, 0, causal, weights, out)
