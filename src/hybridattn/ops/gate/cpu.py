"""Launches the gate's CPU kernels."""

import torch

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.gate.call import BackwardCall, Gate, Gradients, Results

_FORWARD = Kernel("hybridattn.ops.gate.cpu_kernel:forward", Gate, Results)
_BACKWARD = Kernel("hybridattn.ops.gate.cpu_kernel:backward", BackwardCall, Gradients)
# Tokens are summed in this many fixed stripes, so that a gradient's bits do not depend on the threads.
_STRIPES = 64


def kda_gate(call: Gate, results: Results) -> None:
    _FORWARD(call, results, size=call.raw.numel())


def kda_gate_backward(call: BackwardCall, gradients: Gradients) -> None:
    a_log_terms, bias_terms = call.grad_g.new_empty(2, _STRIPES, *call.grad_g.shape[2:])
    _BACKWARD(call, Gradients(gradients.grad_raw, a_log_terms, bias_terms), size=call.grad_g.numel())
    torch.sum(a_log_terms, (0, *range(2, a_log_terms.ndim)), out=gradients.grad_a_log)
    torch.sum(bias_terms, 0, out=gradients.grad_dt_bias)
