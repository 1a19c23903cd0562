"""Training the indexer: `index_scores` and `indexer_kl_loss`."""

from typing import Literal

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.indexer_loss.records import (
    PerUnit,
    Scoring,
    ScoringBackward,
    ScoringGradients,
    Targeting,
    selected_units,
)
from hybridattn.ops.rows.layout import check_call_values, expect_layout
from hybridattn.ops.rows.operands import Rows, indexer_operands, latent_operands
from hybridattn.ops.rows.records import Layout, Visibility
from hybridattn.ops.rows.visibility import checked_selection, checked_window


def index_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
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
    """The scores by which `index_topk` ranks the units in `indices`, with gradients for q, k and weights.

    Args:
        indices: [B,T,topk], as `sparse_mla` takes them.

    The other arguments are those of `index_topk`.

    Returns:
        float32 [B,T,topk]: the best score among each unit's visible tokens, or `-inf` if it has none.
    """
    queries, keys, weights = indexer_operands(q, k, weights)
    layout, visibility = (
        Layout(page_table, seq_lens, cu_seqlens),
        Visibility(causal, 0, positions, seq_starts),
    )
    expect_layout(q, "k", k, layout, visibility)
    call = Scoring(queries, keys, layout, visibility, checked_selection(q, indices, block_size), weights)
    return _SCORES(choose_backend(backend, q), call).out


def indexer_kl_loss(
    scores: Tensor,
    q: Rows,
    kv: Rows,
    indices: Tensor,
    *,
    scale: float,
    block_size: int = 1,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    backend: Backend | None = None,
) -> Tensor:
    """`KL(target || softmax(scores))` over each query's selected units.

    The target is the probability that `sparse_mla` gives each unit, summed over heads and scaled to a total
    of 1. It is a constant: only `scores` gets a gradient.

    Args:
        scores: [B,T,topk] from `index_scores`.
        q, kv: the main attention's, as `sparse_mla` takes them.
        reduction: "mean" averages over the queries that have a key. "none" gives [B,T], with 0 for the rest.

    The other arguments are those of `sparse_mla`.
    """
    queries, keys, _ = latent_operands(q, kv, value_dim=1)  # No value is read.
    q, layout = queries.main, Layout(page_table, seq_lens, cu_seqlens)
    visibility = Visibility(causal, checked_window(window), positions, seq_starts)
    expect_layout(q, "kv", keys.main, layout, visibility)
    selection = checked_selection(q, indices, block_size)
    checks.expect("scores", scores, indices.shape, checks.FLOATS, q.device)
    if sinks is not None:
        sinks = checks.side_input("sinks", sinks, q.shape[2:3], q)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    call = Targeting(queries, keys, layout, visibility, selection, sinks, checks.finite("scale", scale))
    with torch.no_grad():
        target = _TARGET(choose_backend(backend, q), call).out.detach()  # `detach` drops tangents too.
    ignored = target == 0
    no_key = ignored.all(-1, keepdim=True)
    predicted = scores.to(target.dtype).masked_fill(no_key, 0).log_softmax(-1).masked_fill(ignored, 0)
    losses = (target.xlogy(target) - target * predicted).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (~no_key).sum().clamp(min=1)


def _allocate_per_unit(call: Scoring | Targeting) -> PerUnit:
    return PerUnit(call.queries.main.new_empty(selected_units(call).shape, dtype=torch.float32))


def _allocate_gradients(call: ScoringBackward) -> ScoringGradients:
    q, k, weights = call.forward.queries.main, call.forward.keys.main, call.forward.weights
    return ScoringGradients(
        q.new_zeros(q.shape), call.grad_out.new_zeros(k.shape), weights.new_zeros(weights.shape)
    )


def _gradient(backend: Backend, call: Scoring, _: None, grads: PerUnit) -> dict[str, Tensor]:
    found = _BACKWARD(backend, ScoringBackward(call, grads.out))
    return {"queries_main": found.grad_q, "keys_main": found.grad_k, "weights": found.grad_weights}


# The work is batched matmuls, so one module serves CPUs and GPUs.
_TILED = "indexer_loss.tiles"
_SCORES = Operator(
    "index_scores",
    Scoring,
    PerUnit,
    module=_TILED,
    allocate=_allocate_per_unit,
    check_values=check_call_values,
    gradient=_gradient,
)
_BACKWARD = Operator(
    "index_scores_backward", ScoringBackward, ScoringGradients, module=_TILED, allocate=_allocate_gradients
)
_TARGET = Operator(
    "indexer_target",
    Targeting,
    PerUnit,
    module=_TILED,
    allocate=_allocate_per_unit,
    check_values=check_call_values,
)
