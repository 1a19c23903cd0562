"""`index_topk`: scoring and selection for sparse attention."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.rows.layout import check_layout_values, expect_layout


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    block_size: int = 1,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Selects each query's best `topk` units by `score[t,s] = sum_h weights[t,h] * relu(q[t,h] . k[s])`.

    A unit is `block_size` consecutive tokens, and scores the maximum over those that the query sees.
    The selection is exact on the op's own float32 scores, and ties go to the lower unit. If every visible
    unit fits, all are chosen; otherwise a token that scores NaN counts as not visible.

    Args:
        q: [B,T,H,K].
        k: [N,S,K], or [pages,page_size,K] with a page table.
        weights: [B,T,H].

    The other keywords are those of `mla`.

    Returns:
        int32 [B,T,topk]: units in ascending order, then -1.
    """
    weights = check_operands(q, k, weights)
    checks.positive("topk", topk)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    expect_layout(q, "k", k, page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, positions)
    with torch.no_grad():
        return _INDEX(choose_backend(backend, q), q, k, weights, *layout, topk, block_size, causal)


def check_operands(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """Checks the indexer's three inputs, and returns the weights as kernels take them."""
    shape = checks.leading("q", q, "B,T,H,K")
    checks.has_channels("q", shape)
    pages, page_size, _ = checks.leading("k", k, "N,S,K")
    checks.expect("k", k, (pages, page_size, shape[3]), (q.dtype,), q.device)
    return checks.side_input("weights", weights, shape[:3], q)


def _check_values(q: Tensor, k: Tensor, _weights: Tensor, *rest: Any) -> None:
    page_table, seq_lens, seq_starts, cu_seqlens, positions, _topk, _block_size, causal = rest
    check_layout_values(q, k, page_table, seq_lens, seq_starts, cu_seqlens, None, positions, causal)


def _allocate(q: Tensor, *rest: Any) -> tuple[Tensor]:
    topk = rest[-3]
    return (q.new_empty(*q.shape[:2], topk, dtype=torch.int32),)


_INDEX = Operator(
    "index_topk",
    "Tensor q, Tensor k, Tensor weights, Tensor? page_table, Tensor? seq_lens, Tensor? seq_starts, "
    "Tensor? cu_seqlens, Tensor? positions, SymInt topk, int block_size, bool causal",
    results=1,
    module="indexer.{}",
    allocate=_allocate,
    check_values=_check_values,
)
