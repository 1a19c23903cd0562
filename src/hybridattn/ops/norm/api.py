"""`gated_rms_norm`: the norm behind the delta rule."""

from typing import Any, Literal

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend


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
    shape = checks.leading("x", x, ",".join(["..."] * (getattr(x, "ndim", 1) - 1) + ["V"]))
    gate = checks.side_input("gate", gate, shape, x)
    if weight is not None:
        weight = checks.side_input("weight", weight, shape[-1:], x)
    if activation not in ("sigmoid", "silu"):
        raise ValueError(f"activation must be 'sigmoid' or 'silu', not {activation!r}")
    if (eps := checks.finite("eps", eps)) < 0:
        raise ValueError(f"eps cannot be negative, but is {eps}")
    backend, silu = choose_backend(backend, x), activation == "silu"
    if len(shape) == 4:
        return _NORM(backend, x, gate, weight, eps, silu)
    as_tokens = (1, shape[:-1].numel(), 1, shape[-1])
    return _NORM(backend, x.reshape(as_tokens), gate.reshape(as_tokens), weight, eps, silu).view(shape)


def _allocate_gradients(_grad: Tensor, x: Tensor, gate: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(*x.shape), gate.new_empty(*x.shape), x.new_empty(x.shape[3], dtype=torch.float32)


# Launchers always see [B,T,H,V].
_ARGUMENTS = "Tensor x, Tensor gate, Tensor? weight, float eps, bool silu"
_NORM = Operator(
    "gated_rms_norm",
    _ARGUMENTS,
    results=1,
    module="norm.{}",
    allocate=lambda x, *_: (x.new_empty(*x.shape),),
    gradient=lambda run, args, _, grad: run(_BACKWARD, grad, *args),
)
_BACKWARD: Operator = Operator(
    "gated_rms_norm_backward",
    f"Tensor grad, {_ARGUMENTS}",
    results=3,
    module="norm.{}",
    allocate=_allocate_gradients,
)
