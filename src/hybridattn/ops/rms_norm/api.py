"""`rms_norm`. It has CPU kernels, and its caller checks the shapes."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like


class Norm(NamedTuple):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis."""

    weight: Tensor  # [W]. `rms_norm` also takes [G,W], for an `x` that ends in those axes.
    offset: float
    eps: float


class Call(NamedTuple):
    x: Tensor  # of 2 to 4 axes
    norm: Norm


class Results(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call
    grad_out: Tensor
    trains_weight: bool


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_weight: Tensor  # empty unless it is trained


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return _RMS_NORM("cpu", Call(x, norm)).out


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    found = _BACKWARD(backend, BackwardCall(call, grads.out, call.norm.weight.requires_grad))
    return {"x": found.grad_x, "weight": found.grad_weight}


def _allocate_gradients(call: BackwardCall) -> Gradients:
    x, weight = call.forward.x, call.forward.norm.weight
    return Gradients(dense_like(x), weight.new_empty(weight.shape if call.trains_weight else 0))


_RMS_NORM = Operator(
    "rms_norm",
    Call,
    Results,
    module="rms_norm.{}",
    allocate=lambda call: Results(call.x.new_empty(*call.x.shape)),
    gradient=_gradient,
    twice_differentiable=True,
)
_BACKWARD = Operator(
    "rms_norm_backward", BackwardCall, Gradients, module="rms_norm.{}", allocate=_allocate_gradients
)
