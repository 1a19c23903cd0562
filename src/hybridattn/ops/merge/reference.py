"""Merging by log-sum-exp in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype


def softmax_with_sink(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and LSE over the last axis of [rows,H,n]. Rows of `-inf` give zeros, and finite gradients."""
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(empty, 0)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
    return (logits - total).exp().masked_fill(empty, 0), lse.masked_fill(empty, -torch.inf)[..., 0]


def merge_attention(outputs: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    weights, lse = softmax_with_sink(lses.double().movedim(0, -1), sinks)
    values = outputs.double().masked_fill((lses == -torch.inf)[..., None], 0)
    out = torch.einsum("rhp,prhv->rhv", weights, values)
    return out.to(outputs.dtype), lse.to(accumulator_dtype(outputs))
