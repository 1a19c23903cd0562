"""Launches the RMS norm's CPU kernel."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.rms_norm.api import Call, Results

_FORWARD = Kernel("hybridattn.ops.rms_norm.cpu_kernel:forward", Call, Results)


def rms_norm(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.x.numel())
