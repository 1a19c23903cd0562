"""The records of the gated norm. Tensors are [B,T,H,V] unless a comment says otherwise."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None  # [V]
    eps: float
    silu: bool


class Results(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call
    grad_out: Tensor


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_gate: Tensor
    grad_weight: Tensor  # float32 [V]
