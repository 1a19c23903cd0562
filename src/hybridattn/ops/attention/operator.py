"""The one op behind `attention`, `mla` and `sparse_mla`, and its gradient.

    q [B,T,H,K], q_rope [B,T,H,P] or None
    k [pages,page_size,K] shared by all heads, with v None and values k[..., :value_dim];
      or [N,S,H,K] with v [N,S,H,value_dim]; or uint8 FP8 rows, which hold the rope half too
    k_rope [pages,page_size,P] exactly where there is a q_rope and k is not FP8
    window 0 for none; indices None for dense attention
    with v, indices can only be a `selection_mask`, for which there is no Triton kernel and no gradient

Without a page table or `cu_seqlens_k`, sequence `n` has page `n` to itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common.dispatch import Operator
from hybridattn.ops.rows.fp8 import LOST_GRADIENTS
from hybridattn.ops.rows.layout import check_layout_values

_TENSORS = (
    "Tensor q, Tensor? q_rope, Tensor k, Tensor? k_rope, Tensor? v, Tensor? indices, Tensor? page_table, "
    "Tensor? seq_lens, Tensor? seq_starts, Tensor? cu_seqlens, Tensor? cu_seqlens_k, Tensor? positions"
)
_CACHE_LINE = 64
_OPTIONS = "float scale, int value_dim, int block_size, int window, bool causal"


def selection_mask(indices: Tensor, block_size: int, keys: int, unmasked: int) -> Tensor:
    """Whether each query has chosen each key, as bool [B,T,keys]. The first `unmasked` queries choose all.

    The CPU kernel reads a whole vector of queries at once, so they lie side by side, with room behind them.
    """
    (batch, tokens, _), units = indices.shape, -(-keys // block_size)
    # The first and the last row take the units that do not exist.
    flags = indices.new_zeros(batch, units + 2, tokens + _CACHE_LINE, dtype=torch.bool)
    flags[..., :unmasked] = True
    flags[..., unmasked:tokens].mT.scatter_(2, indices[:, unmasked:].clamp(-1, units).add_(1).long(), True)
    flags = flags[:, 1:-1] if block_size == 1 else flags[:, torch.arange(keys) // block_size + 1]
    return flags[..., :tokens].mT


def _allocate(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    value_dim = rest[-4]
    return q.new_empty(batch, tokens, heads, value_dim), q.new_empty(
        batch, tokens, heads, dtype=torch.float32
    )


def _check_values(
    q: Tensor, _q_rope: Any, k: Tensor, _k_rope: Any, _v: Any, _indices: Any, *rest: Any
) -> None:
    layout, causal = rest[:6], rest[-1]
    check_layout_values(q, k, *layout, causal)  # type: ignore[call-arg]


def _allocate_gradients(_grad_out: Tensor, _delta: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Queries' gradients are written. Those of keys and values are added to, so they are float32 zeros."""
    queries, keys = rest[:2], rest[2:5]
    return (
        *(lse.new_empty(0) if x is None else x.new_empty(*x.shape) for x in queries),
        *(lse.new_zeros(0 if x is None or x.dtype is torch.uint8 else x.shape) for x in keys),
    )


def _gradient(
    run: Callable[..., Any], args: list[Any], results: list[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> list[Tensor | None]:
    """Reduces sinks and the LSE to two terms, so that kernels see `dS = P * (grad_out . v - delta)`."""
    tensors, sinks, options = args[:12], args[12], args[13:]
    if tensors[2].dtype is torch.uint8 and LOST_GRADIENTS and tensors[2].untyped_storage() in LOST_GRADIENTS:
        raise RuntimeError(
            "rows written to an FP8 cache get no gradient; detach them, or train without a cache"
        )
    out, lse = results
    delta, grad_sinks = (grad_out.float() * out).sum(-1), None
    if sinks is not None:
        kept = torch.sigmoid(lse - sinks).nan_to_num(0.0)  # The share of the softmax that real keys hold.
        grad_sinks = (delta * (kept - 1)).sum((0, 1))
        grad_out, delta = (grad_out * kept[..., None]).to(out.dtype), delta * kept
    gradients = run(_BACKWARD, grad_out, delta - grad_lse, lse, *tensors, *options)
    return [*gradients, *[None] * 7, grad_sinks]


ATTEND = Operator(
    "attend",
    f"{_TENSORS}, Tensor? sinks, {_OPTIONS}",
    results=2,
    module="attention.{}",
    allocate=_allocate,
    check_values=_check_values,
    gradient=_gradient,
    keeps_results=True,
)
_BACKWARD = Operator(
    "attend_backward",
    f"Tensor grad_out, Tensor delta, Tensor lse, {_TENSORS}, {_OPTIONS}",
    results=5,
    module="attention.{}",
    allocate=_allocate_gradients,
)
