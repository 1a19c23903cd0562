"""Launches the convolution's CPU kernels. The forward one serves calls with and without a pool."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.conv.call import BackwardCall, Call, Gradients, Results, UpdateCall, UpdateResults

_FORWARD_KERNEL = "hybridattn.ops.conv.cpu.forward:forward"
_FORWARD = Kernel(_FORWARD_KERNEL, Call, Results, absent=("slots", "fresh", "save_slots"))
_UPDATE = Kernel(
    _FORWARD_KERNEL, UpdateCall, UpdateResults, renamed={"history": "states", "final_history": "states"}
)
_BACKWARD = Kernel("hybridattn.ops.conv.cpu.backward:backward", BackwardCall, Gradients)


def causal_conv1d(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=4 * results.out.numel())


def causal_conv1d_update(call: UpdateCall, results: UpdateResults) -> None:
    _UPDATE(call, results, size=4 * results.out.numel())


def causal_conv1d_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, size=4 * call.grad_out.numel())
