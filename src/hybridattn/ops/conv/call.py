"""The records of the causal convolution. Shapes are those of the public functions."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.pool import Pool


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    silu: bool


class Call(NamedTuple):
    inputs: Inputs
    history: Tensor | None


class Results(NamedTuple):
    out: Tensor
    final_history: Tensor


class UpdateCall(NamedTuple):
    inputs: Inputs
    pool: Pool  # of histories


class UpdateResults(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call
    grad_out: Tensor
    grad_final_history: Tensor


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_weight: Tensor  # float32, like the two below
    grad_bias: Tensor
    grad_history: Tensor
