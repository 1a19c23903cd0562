"""Launches the merge's CPU kernels."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.merge.records import Merge, MergeBackward, Merged, MergeGradients

_FORWARD = Kernel("hybridattn.ops.merge.cpu_kernel:forward", Merge, Merged)
_BACKWARD = Kernel("hybridattn.ops.merge.cpu_kernel:backward", MergeBackward, MergeGradients)


def merge_attention(call: Merge, results: Merged) -> None:
    _FORWARD(call, results, size=call.outputs.numel())


def merge_attention_backward(call: MergeBackward, gradients: MergeGradients) -> None:
    _BACKWARD(call, gradients, size=call.forward.outputs.numel())
