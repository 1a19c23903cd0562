"""Launches the CPU kernel of the projections."""

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.linear.cpu_kernel:forward")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _FORWARD(x, weight, bias, out, size=out.numel() * weight.shape[-1])
