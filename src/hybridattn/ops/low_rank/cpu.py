"""Launches the CPU kernels of the low-rank update. The general one serves both passes."""

from hybridattn.backends.cpu.launch import Kernel, Threads, thread_count
from hybridattn.ops.low_rank.api import BackwardCall, Call, Gradients, Results

_NAME = "hybridattn.ops.low_rank.cpu_kernel:update"
_FORWARD = Kernel(
    _NAME, Call, Results, renamed={"source": "x"}, absent=("threads", "forward_x", "grad_down", "grad_up")
)
_FEW = Kernel("hybridattn.ops.low_rank.cpu_few:update", Call, Results)
_FEW_TOKENS = 16  # With no more, rearranging the factors would take longer than the products.
_BACKWARD = Kernel(
    _NAME,
    BackwardCall,
    Gradients,
    Threads,
    renamed={"source": "grad_out", "out": "grad_x", "forward_x": "x"},
    absent=("base",),
)


def add_low_rank(call: Call, results: Results) -> None:
    if call.x.numel() <= _FEW_TOKENS * call.down.shape[1]:
        _FEW(call, results, size=(call.down.numel() + call.up.numel()) // 4)
    else:
        _FORWARD(call, results, size=call.x.numel() + call.base.numel())


def add_low_rank_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(call, gradients, Threads(thread_count()), size=call.x.numel() + call.grad_out.numel())
