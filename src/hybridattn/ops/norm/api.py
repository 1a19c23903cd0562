"""`gated_rms_norm`: the norm behind the delta rule."""

from typing import Literal

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend, planned
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.norm.call import BackwardCall, Call, Gradients, Results


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["sigmoid", "silu"] = "sigmoid",
    backend: Backend | None = None,
) -> Tensor:
    """Computes `x / sqrt(mean(x * x) + eps) * weight * activation(gate)` over the last axis.

    Args:
        x, gate: [...,V], of one shape.
        weight: [V].
        activation: Kimi Delta Attention uses "sigmoid", Gated DeltaNet "silu".
    """
    shape = checks.leading("x", x, "...,V")
    gate = checks.side_input("gate", gate, shape, x)
    if weight is not None:
        weight = checks.side_input("weight", weight, (shape[-1],), x)
    eps, silu = _plan(shape[-1], eps, activation)
    backend = choose_backend(backend, x)
    if len(shape) == 4:
        return _NORM(backend, Call(x, gate, weight, eps, silu)).out
    as_tokens = (1, shape[:-1].numel(), 1, shape[-1])
    call = Call(x.reshape(*as_tokens), gate.reshape(*as_tokens), weight, eps, silu)
    return _NORM(backend, call).out.view_as(x)


@planned
def _plan(width: int, eps: float, activation: str) -> tuple[float, bool]:
    """Checks the width, and returns `eps` as a float and whether the activation is SiLU."""
    checks.countable("x", width)
    if activation not in ("sigmoid", "silu"):
        raise ValueError(f"activation must be 'sigmoid' or 'silu', not {activation!r}")
    if (eps := checks.finite("eps", eps)) < 0:
        raise ValueError(f"eps cannot be negative, but is {eps}")
    return eps, activation == "silu"


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    found = _BACKWARD(backend, BackwardCall(call, grads.out))
    return {"x": found.grad_x, "gate": found.grad_gate, "weight": found.grad_weight}


def _allocate_gradients(call: BackwardCall) -> Gradients:
    x, gate = call.forward.x, call.forward.gate
    return Gradients(dense_like(x), dense_like(gate), x.new_empty(x.shape[3], dtype=torch.float32))


_NORM = Operator(
    "gated_rms_norm",
    Call,
    Results,
    module="norm.{}",
    allocate=lambda call: Results(dense_like(call.x)),
    gradient=_gradient,
)
_BACKWARD = Operator(
    "gated_rms_norm_backward", BackwardCall, Gradients, module="norm.{}", allocate=_allocate_gradients
)
