"""Launches the gated norm's CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.norm.cpu_kernel:forward")
_BACKWARD = Kernel("hybridattn.ops.norm.cpu_kernel:backward")
# Tokens are summed in this many fixed stripes, so that a gradient's bits do not depend on the threads.
_STRIPES = 128


def gated_rms_norm(x: Tensor, *rest: Any) -> None:
    _FORWARD(x, *rest, size=x.numel())


def gated_rms_norm_backward(grad: Tensor, *rest: Any) -> None:
    *arguments, grad_x, grad_gate, grad_weight = rest
    stripes = grad_weight.new_empty(_STRIPES, len(grad_weight))
    _BACKWARD(*arguments, grad_x, grad_gate, stripes, grad, size=grad.numel())
    torch.sum(stripes, 0, out=grad_weight)
