"""Launches the CPU kernel of the delta rule's gradient."""

from typing import Any

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_BACKWARD = Kernel("hybridattn.ops.kda.cpu_gradient:backward")


def kda_backward(grad_out: Tensor, grad_state: Tensor, *rest: Any) -> None:
    _BACKWARD(*rest, grad_out, grad_state)
