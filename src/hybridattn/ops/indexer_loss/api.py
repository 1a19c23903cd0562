"""Training the indexer: `index_scores` and `indexer_kl_loss`."""

from typing import Any, Literal

import torch
from torch import Tensor

from hybridattn.ops.attention.api import Rows, latent_operands
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.indexer.api import check_operands
from hybridattn.ops.indexer_loss import reference
from hybridattn.ops.rows.layout import check_layout_values, expect_layout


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
    weights = check_operands(q, k, weights)
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, positions)
    selection = _check_selection(q, "k", k, indices, layout, block_size, causal)
    return _run(_SCORES, backend, q, k, weights, *selection)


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
    (q, q_rope, kv, kv_rope), _ = latent_operands(q, kv, value_dim=1)  # No value is read.
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, positions)
    selection = _check_selection(q, "kv", kv, indices, layout, block_size, causal)
    checks.expect("scores", scores, indices.shape, checks.FLOATS, q.device)
    if sinks is not None:
        sinks = checks.side_input("sinks", sinks, q.shape[2:3], q)
    if window is not None:
        checks.positive("window", window)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    options = (checks.finite("scale", scale), min(window or 0, torch.iinfo(torch.int32).max))
    with torch.no_grad():
        target = _run(_TARGET, backend, q, kv, q_rope, kv_rope, sinks, *options, *selection)
    ignored = target == 0
    no_key = ignored.all(-1, keepdim=True)
    predicted = scores.to(target.dtype).masked_fill(no_key, 0).log_softmax(-1).masked_fill(ignored, 0)
    losses = (target.xlogy(target) - target * predicted).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (~no_key).sum().clamp(min=1)


def _check_selection(
    q: Tensor,
    name: str,
    keys: Tensor,
    indices: Tensor,
    layout: tuple[Any, ...],
    block_size: int,
    causal: bool,
) -> tuple[Any, ...]:
    """Returns the arguments with which every op of this file ends."""
    page_table, seq_lens, seq_starts, cu_seqlens, positions = layout
    expect_layout(q, name, keys, page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    topk = checks.leading("indices", indices, "B,T,topk", checks.INDICES)[2]
    checks.expect("indices", indices, (*q.shape[:2], topk), checks.INDICES, q.device)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    return indices, *layout, block_size, causal


def _run(op: Operator, backend: Backend | None, *args: Any) -> Tensor:
    backend = choose_backend(backend, args[0])
    if backend != "reference":
        return op(backend, *args)
    if args[0].is_cpu:
        _check_values(*args)
    return getattr(reference, op.name)(*args)


def _check_values(q: Tensor, keys: Tensor, *rest: Any) -> None:
    page_table, seq_lens, seq_starts, cu_seqlens, positions, _block_size, causal = rest[-7:]
    check_layout_values(q, keys, page_table, seq_lens, seq_starts, cu_seqlens, None, positions, causal)


def _allocate_per_unit(q: Tensor, *rest: Any) -> tuple[Tensor]:
    indices = rest[-8]
    return (q.new_empty(indices.shape, dtype=torch.float32),)


def _allocate_gradients(grad: Tensor, q: Tensor, k: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_zeros(q.shape), grad.new_zeros(k.shape), weights.new_zeros(weights.shape)


_SELECTION = (
    "Tensor indices, Tensor? page_table, Tensor? seq_lens, Tensor? seq_starts, Tensor? cu_seqlens, "
    "Tensor? positions, int block_size, bool causal"
)
# The work is batched matmuls, so one module serves CPUs and GPUs.
_TILED = "indexer_loss.tiles"
_SCORES = Operator(
    "index_scores",
    f"Tensor q, Tensor k, Tensor weights, {_SELECTION}",
    results=1,
    module=_TILED,
    allocate=_allocate_per_unit,
    check_values=_check_values,
    gradient=lambda run, args, _, grad: run(_BACKWARD, grad, *args),
)
_BACKWARD: Operator = Operator(
    "index_scores_backward",
    f"Tensor grad, Tensor q, Tensor k, Tensor weights, {_SELECTION}",
    results=3,
    module=_TILED,
    allocate=_allocate_gradients,
)
_TARGET = Operator(
    "indexer_target",
    "Tensor q, Tensor kv, Tensor? q_rope, Tensor? kv_rope, Tensor? sinks, float scale, int window, "
    f"{_SELECTION}",
    results=1,
    module=_TILED,
    allocate=_allocate_per_unit,
    check_values=_check_values,
)
