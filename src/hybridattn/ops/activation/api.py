"""`gated_silu`. It has CPU kernels, and its caller checks the shapes."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like


class Call(NamedTuple):
    gate: Tensor  # of 2 to 4 axes
    up: Tensor  # of the same shape and dtype


class Results(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call
    grad_out: Tensor


class Gradients(NamedTuple):
    grad_gate: Tensor
    grad_up: Tensor


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _GATED_SILU("cpu", Call(gate, up)).out


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    return dict(zip(Call._fields, _BACKWARD(backend, BackwardCall(call, grads.out))))


_GATED_SILU = Operator(
    "gated_silu",
    Call,
    Results,
    module="activation.{}",
    allocate=lambda call: Results(dense_like(call.up)),
    gradient=_gradient,
    twice_differentiable=True,
)
_BACKWARD = Operator(
    "gated_silu_backward",
    BackwardCall,
    Gradients,
    module="activation.{}",
    allocate=lambda call: Gradients(*map(dense_like, call.forward)),
)
