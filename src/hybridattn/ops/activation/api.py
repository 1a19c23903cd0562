"""The activation of a gated MLP. It has CPU kernels, and its caller checks the shapes."""

import math
from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like


class Activation(NamedTuple):
    """SwiGLU, GeGLU and their clamped forms:

    g     = min(gate, gate_limit)
    curve = min(g sigmoid(sharpness g + cubic g^3), curve_limit)
    out   = curve (clamp(up, -up_limit, up_limit) + up_shift)
    """

    sharpness: float = 1.0
    cubic: float = 0.0
    gate_limit: float = math.inf
    curve_limit: float = math.inf
    up_limit: float = math.inf
    up_shift: float = 0.0


SILU = Activation()
TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Call(NamedTuple):
    gate: Tensor  # of 2 to 4 axes
    up: Tensor  # of the same shape and dtype
    activation: Activation


class Results(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call
    grad_out: Tensor


class Gradients(NamedTuple):
    grad_gate: Tensor
    grad_up: Tensor


def gated_activation(gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
    return _FORWARD("cpu", Call(gate, up, activation)).out


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    return dict(zip(Call._fields, _BACKWARD(backend, BackwardCall(call, grads.out))))


_FORWARD = Operator(
    "gated_activation",
    Call,
    Results,
    module="activation.{}",
    allocate=lambda call: Results(dense_like(call.up)),
    gradient=_gradient,
    twice_differentiable=True,
)
_BACKWARD = Operator(
    "gated_activation_backward",
    BackwardCall,
    Gradients,
    module="activation.{}",
    allocate=lambda call: Gradients(dense_like(call.forward.gate), dense_like(call.forward.up)),
)
