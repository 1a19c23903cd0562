"""Launches the delta rule's CPU kernels. The forward one serves calls with and without a pool."""

from hybridattn.backends.cpu.launch import Kernel, Threads, thread_count
from hybridattn.ops.kda.call import BackwardCall, Call, Gradients, Results, UpdateCall, UpdateResults

_FORWARD_KERNEL = "hybridattn.ops.kda.cpu.forward:forward"
_FORWARD = Kernel(_FORWARD_KERNEL, Call, Results, absent=("slots", "fresh", "save_slots"))
_UPDATE = Kernel(
    _FORWARD_KERNEL, UpdateCall, UpdateResults, renamed={"initial_state": "states", "final_state": "states"}
)
_BACKWARD = Kernel("hybridattn.ops.kda.cpu.backward:backward", BackwardCall, Gradients, Threads)


def kda(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=results.final_state.numel() + 16 * call.tokens.v.numel())


def kda_update(call: UpdateCall, results: UpdateResults) -> None:
    _UPDATE(call, results, size=64 * results.out.numel())


def kda_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, Threads(thread_count()))
