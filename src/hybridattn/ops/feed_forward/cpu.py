"""Launches the CPU kernels of MLPs and experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.ops.feed_forward.api import (
    BackwardCall,
    ExpertsCall,
    Gradients,
    Matrices,
    MlpCall,
    Results,
    TrainingCall,
    TrainingResults,
)
from hybridattn.ops.rms_norm.cpu import NORM_FIELDS


class _Totals(NamedTuple):
    totals: Tensor  # float32 [T,O]


_NAME = "hybridattn.ops.feed_forward.cpu_kernel:forward"
_MLP = Kernel(
    _NAME, MlpCall, Results, renamed=NORM_FIELDS, absent=("shares", "experts", "totals", "projected")
)
_EXPERTS = Kernel(_NAME, ExpertsCall, Results, _Totals, absent=("branch", "projected", *NORM_FIELDS))
_TRAINING = Kernel(_NAME, ExpertsCall, TrainingResults, _Totals, absent=("branch", *NORM_FIELDS))
_BACKWARD = Kernel(
    "hybridattn.ops.feed_forward.cpu_backward:backward",
    BackwardCall,
    Gradients,
    _Totals,
    renamed={
        "x": "grad_out",
        "out": "grad_x",
        "up": "transposed_down",
        "down": "transposed_gate_up",
        "pick_shares": "shares",
    },
    absent=("gate", "branch", "shares", *NORM_FIELDS),
)


def mlp(call: MlpCall, results: Results) -> None:
    _MLP(call, results, size=results.out.numel() * call.matrices.down.shape[-1])


def mix_experts(call: ExpertsCall, results: Results) -> None:
    _EXPERTS(call, results, _totals_for(results.out), size=results.out.numel() * call.matrices.down.shape[-1])


def train_experts(call: TrainingCall, results: TrainingResults) -> None:
    matrices = Matrices._make((*call.gate_up.chunk(2, 1), call.down))
    apart = ExpertsCall(call.x, matrices, call.routing, call.activation)
    _TRAINING(apart, results, _totals_for(results.out), size=results.out.numel() * call.down.shape[-1])


def train_experts_backward(call: BackwardCall, gradients: Gradients) -> None:
    _BACKWARD(
        call, gradients, _totals_for(gradients.grad_x), size=call.projected.numel() * call.grad_out.shape[1]
    )


def _totals_for(out: Tensor) -> _Totals:
    totals = _Totals(torch.empty_like(out, dtype=torch.float32))
    prefer_huge_pages(totals)
    return totals
