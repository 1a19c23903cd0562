"""Launches the CPU kernel of the rotary embedding."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.rope.api import Call, Results

_FORWARD = Kernel("hybridattn.ops.rope.cpu_kernel:forward", Call, Results)


def rotate(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.q.numel())
