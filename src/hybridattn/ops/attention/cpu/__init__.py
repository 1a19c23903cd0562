"""Launches the CPU's attention kernel."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel, thread_count

_BACKWARD = Kernel("hybridattn.ops.attention.cpu.backward:backward")
_STRIPE_BYTES = 1 << 30
_FORWARD = Kernel("hybridattn.ops.attention.cpu.forward:forward")


def attend(*args: Any) -> None:
    operands, indices, layout, sinks, rest = args[:5], args[5], args[6:12], args[12], args[13:]
    units, chosen = (indices, None) if operands[4] is None else (None, indices)
    _FORWARD(*operands, units, *layout, *rest, sinks, chosen)


def attend_backward(grad_out: Tensor, delta: Tensor, lse: Tensor, *rest: Any) -> None:
    """Workers never add to the same row. Each *stripe* of tiles has its own copy of the keys' gradients."""
    *arguments, grad_q, grad_q_rope, grad_k, grad_k_rope, grad_v = rest
    q, v = arguments[0], arguments[4]
    heads = 1 if v is None else q.shape[2]  # Heads with keys of their own need no stripes.
    affordable = _STRIPE_BYTES // (grad_k.nbytes + grad_k_rope.nbytes + grad_v.nbytes + 1)
    stripes = max(1, min(-(-thread_count() // heads), affordable, q.shape[0] * q.shape[1]))

    def striped(total: Tensor, copies: int = 1) -> Tensor | None:
        if not total.numel():
            return None
        return (
            total
            if stripes * copies == 1
            else total.new_zeros(stripes * copies * len(total), *total.shape[1:])
        )

    totals = (grad_k, grad_k_rope, grad_v)
    parts = (striped(grad_k), striped(grad_k_rope, heads), striped(grad_v))
    _BACKWARD(*arguments, grad_out, delta, lse, grad_q, grad_q_rope, *parts, stripes)
    for total, part in zip(totals, parts):
        if part is not None and part is not total:
            torch.sum(part.view(-1, *total.shape), 0, out=total)
