"""Launches the CPU kernel of the convolution's gradient."""

from typing import Any

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_BACKWARD = Kernel("hybridattn.ops.conv.cpu_gradient:backward")


def causal_conv1d_backward(grad_out: Tensor, grad_final: Tensor, *rest: Any) -> None:
    _BACKWARD(*rest, grad_out, grad_final, size=4 * grad_out.numel())
