"""The softmax with a sink, in float64, which the references share."""

import torch
from torch import Tensor


def softmax_with_sink(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and LSE over the last axis of [rows,H,n]. Rows of `-inf` give zeros, and finite gradients."""
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(empty, 0)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
    return (logits - total).exp().masked_fill(empty, 0), lse.masked_fill(empty, -torch.inf)[..., 0]
