"""Launches the cross entropy's CPU kernel, which serves both passes."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.cross_entropy.api import BackwardCall, Call, Gradients, Results

_NAME = "hybridattn.ops.cross_entropy.cpu_kernel:run"
_FORWARD = Kernel(_NAME, Call, Results, absent=("grad_losses", "grad_logits"))
_BACKWARD = Kernel(_NAME, BackwardCall, Gradients, absent=("losses",))


def cross_entropy(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.logits.numel())


def cross_entropy_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, size=gradients.grad_logits.numel())
