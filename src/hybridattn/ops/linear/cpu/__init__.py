"""Launches the CPU kernel of the projections."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.linear.call import Call, Results

_FORWARD = Kernel("hybridattn.ops.linear.cpu.forward:forward", Call, Results)


def linear(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=results.out.numel() * call.weight.shape[-1] // 4)
