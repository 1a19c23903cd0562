"""`index_topk`: scoring and selection for sparse attention."""

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend, planned
from hybridattn.ops.indexer.records import Indexed, Indexing
from hybridattn.ops.rows.layout import check_call_values, expect_layout
from hybridattn.ops.rows.operands import indexer_operands
from hybridattn.ops.rows.records import MOST_KEYS, Layout, Visibility
from hybridattn.ops.rows.visibility import checked_every


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    topk: int,
    *,
    block_size: int = 1,
    relu: bool = True,
    head_groups: int | None = None,
    local_units: int = 0,
    every: int = 1,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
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
        k: [N,S,K], or [pages,page_size,K] with a page table. FP8 keys, as `write_cache` makes them, are
            uint8 and `fp8_row_bytes(K, 0)` wide.
        weights: [B,T,H], or None for ones.
        relu: without it, products count with their signs.
        head_groups: cuts the heads into so many runs, each of which selects alone.
        local_units: the last so many units that a query sees are always among its `topk`.

    The other keywords are those of `mla`.

    Returns:
        int32 [B,T,topk], or [B,T,head_groups,topk]: units in ascending order, then -1.
    """
    if weights is None:
        weights = _unit_weights(q)
    queries, keys, weights = indexer_operands(q, k, weights, takes_fp8=True)
    groups = _plan(q.shape[2], topk, block_size, head_groups, local_units, every, positions is not None)
    layout, visibility = (
        Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k),
        Visibility(causal, 0, positions, seq_starts, every),
    )
    expect_layout(q, "k", k, layout, visibility)
    call = Indexing(
        queries, keys, layout, visibility, weights, topk, block_size, bool(relu), groups, local_units
    )
    return _INDEX(choose_backend(backend, q), call).indices


def _unit_weights(q: Tensor) -> Tensor:
    shape = checks.leading("q", q, "B,T,H,K")
    return q.new_ones(shape[2]).expand(shape[:3])


@planned
def _plan(
    heads: int,
    topk: int,
    block_size: int,
    head_groups: int | None,
    local_units: int,
    every: int,
    has_positions: bool,
) -> int:
    """Checks the options, and returns `head_groups` as the call holds it."""
    checks.positive("topk", topk, MOST_KEYS)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    checked_every(every, has_positions)
    if type(local_units) is not int or local_units:
        checks.positive("local_units", local_units, topk)
    if head_groups is None:
        return 0
    checks.positive("head_groups", head_groups)
    if heads % head_groups:
        raise ValueError(f"head_groups is {head_groups}, which must divide the {heads} heads of q")
    return head_groups


def _allocate(call: Indexing) -> Indexed:
    q = call.queries.main
    batch, tokens, _, _ = q.shape
    if call.head_groups:
        return Indexed(q.new_empty(batch, tokens, call.head_groups, call.topk, dtype=torch.int32))
    return Indexed(q.new_empty(batch, tokens, call.topk, dtype=torch.int32))


_INDEX = Operator(
    "index_topk", Indexing, Indexed, module="indexer.{}", allocate=_allocate, check_values=check_call_values
)
