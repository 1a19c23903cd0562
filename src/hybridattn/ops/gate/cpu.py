"""Launches the gate's CPU kernels."""

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.gate.cpu_kernel:forward")
_BACKWARD = Kernel("hybridattn.ops.gate.cpu_kernel:backward")
# Tokens are summed in this many fixed stripes, so that a gradient's bits do not depend on the threads.
_STRIPES = 64


def kda_gate(
    raw: Tensor, a_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None, g: Tensor
) -> None:
    _FORWARD(raw, a_log, dt_bias, lower_bound is not None, lower_bound or 0.0, g, size=g.numel())


def kda_gate_backward(
    grad: Tensor,
    raw: Tensor,
    a_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    grad_raw: Tensor,
    grad_a_log: Tensor,
    grad_dt_bias: Tensor,
) -> None:
    a_log_terms, bias_terms = grad.new_empty(2, _STRIPES, *raw.shape[2:])
    arguments = (raw, a_log, dt_bias, lower_bound is not None, lower_bound or 0.0)
    _BACKWARD(*arguments, grad_raw, grad, a_log_terms, bias_terms, size=grad.numel())
    torch.sum(a_log_terms, (0, *range(2, a_log_terms.ndim)), out=grad_a_log)
    torch.sum(bias_terms, 0, out=grad_dt_bias)
