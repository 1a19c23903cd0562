"""Launches the gated activation's CPU kernel, which serves both passes."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.activation.api import BackwardCall, Call, Gradients, Results

_NAME = "hybridattn.ops.activation.cpu_kernel:activate"
_FORWARD = Kernel(_NAME, Call, Results, absent=("grad_out", *Gradients._fields))
_BACKWARD = Kernel(_NAME, BackwardCall, Gradients, absent=Results._fields)


def gated_activation(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.up.numel())


def gated_activation_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, size=call.grad_out.numel())
