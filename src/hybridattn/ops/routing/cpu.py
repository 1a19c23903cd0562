"""Launches the CPU kernel that chooses experts."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.routing.api import Call, Routing

_FORWARD = Kernel("hybridattn.ops.routing.cpu_kernel:forward", Call, Routing)


def route(call: Call, results: Routing) -> None:
    _FORWARD(call, results, size=4 * call.logits.numel())
