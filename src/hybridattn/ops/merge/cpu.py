"""Launches the merge's CPU kernels."""

from typing import Any

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.merge.cpu_kernel:forward")
_BACKWARD = Kernel("hybridattn.ops.merge.cpu_kernel:backward")


def merge_attention(outputs: Tensor, *rest: Any) -> None:
    _FORWARD(outputs, *rest, size=outputs.numel())


def merge_attention_backward(grad_out: Tensor, grad_lse: Tensor, outputs: Tensor, *rest: Any) -> None:
    _BACKWARD(outputs, *rest, grad_out, grad_lse, size=outputs.numel())
