"""`index_topk`: scoring and selection for sparse attention."""

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.indexer.records import Indexed, Indexing
from hybridattn.ops.rows.layout import check_call_values, expect_layout
from hybridattn.ops.rows.operands import indexer_operands
from hybridattn.ops.rows.records import MOST_KEYS, Layout, Visibility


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
    queries, keys, weights = indexer_operands(q, k, weights)
    checks.positive("topk", topk, MOST_KEYS)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    layout, visibility = (
        Layout(page_table, seq_lens, cu_seqlens),
        Visibility(causal, 0, positions, seq_starts),
    )
    expect_layout(q, "k", k, layout, visibility)
    call = Indexing(queries, keys, layout, visibility, weights, topk, block_size)
    return _INDEX(choose_backend(backend, q), call).indices


def _allocate(call: Indexing) -> Indexed:
    q = call.queries.main
    batch, tokens, _, _ = q.shape
    return Indexed(q.new_empty(batch, tokens, call.topk, dtype=torch.int32))


_INDEX = Operator(
    "index_topk", Indexing, Indexed, module="indexer.{}", allocate=_allocate, check_values=check_call_values
)
