"""Launches the gated norm's CPU kernels."""

import torch

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.norm.call import BackwardCall, Call, Gradients, Results

_FORWARD = Kernel("hybridattn.ops.norm.cpu_kernel:forward", Call, Results)
_BACKWARD = Kernel("hybridattn.ops.norm.cpu_kernel:backward", BackwardCall, Gradients)
# Tokens are summed in this many fixed stripes, so that a gradient's bits do not depend on the threads.
_STRIPES = 128


def gated_rms_norm(call: Call, results: Results) -> None:
    _FORWARD(call, results, size=call.x.numel())


def gated_rms_norm_backward(call: BackwardCall, gradients: Gradients) -> None:
    stripes = gradients.grad_weight.new_empty(_STRIPES, len(gradients.grad_weight))
    _BACKWARD(call, gradients._replace(grad_weight=stripes), size=call.grad_out.numel())
    torch.sum(stripes, 0, out=gradients.grad_weight)
