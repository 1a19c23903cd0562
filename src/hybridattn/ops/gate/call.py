"""The records of the decay gate."""

from typing import NamedTuple

from torch import Tensor

LARGEST_A_LOG = 88.0  # Kernels clamp to it. Float32 holds no larger rate, and this one saturates the gate.


class Gate(NamedTuple):
    raw: Tensor  # [B,T,HV,K], or [B,T,HV] with one gate a head
    a_log: Tensor  # [HV]
    dt_bias: Tensor | None  # like one token of `raw`
    bounded: bool  # picks the formula with a lower bound
    lower_bound: float


class Results(NamedTuple):
    g: Tensor  # float32, like `raw`


class BackwardCall(NamedTuple):
    forward: Gate
    grad_g: Tensor


class Gradients(NamedTuple):
    grad_raw: Tensor
    grad_a_log: Tensor  # float32
    grad_dt_bias: Tensor  # float32
