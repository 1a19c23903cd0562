"""Launches the RMS norm's CPU kernels."""

from hybridattn.backends.cpu.launch import Kernel, Threads, thread_count
from hybridattn.ops.rms_norm.api import BackwardCall, Call, Gradients, Norm, Results

NORM_FIELDS = {f"norm_{name}": name for name in Norm._fields}
_FORWARD = Kernel("hybridattn.ops.rms_norm.cpu_kernel:forward", Call, Results)
_BACKWARD = Kernel(
    "hybridattn.ops.rms_norm.cpu_kernel:backward", BackwardCall, Gradients, Threads, renamed=NORM_FIELDS
)


def rms_norm(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.x.numel())


def rms_norm_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, Threads(thread_count()), size=call.grad_out.numel())
