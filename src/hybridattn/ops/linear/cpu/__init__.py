"""Launches the CPU kernels of the projections."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.linear.call import Call, JoinedCall, OuterCall, Results

_NAME = "hybridattn.ops.linear.cpu.forward:forward"
_FORWARD = Kernel(_NAME, Call, Results, absent=JoinedCall._fields[2:])
_JOINED = Kernel(_NAME, JoinedCall, Results, absent=("bias",))
_OUTER = Kernel("hybridattn.ops.linear.cpu.outer:outer_sums", OuterCall, Results, unused=("weight",))


def linear(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=results.out.numel() * call.weight.shape[-1] // 4)


def outer_sums(call: OuterCall, results: Results) -> None:
    _OUTER(call, results, size=results.out.numel() + call.x.numel())


def joined_linear(call: JoinedCall, results: Results) -> None:
    _JOINED(call, results, size=results.out.numel() * call.weight.shape[-1] // 4)
