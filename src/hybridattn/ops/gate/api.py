"""`kda_gate`: a projection's raw output to log-decay."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend


class RawGate(NamedTuple):
    """The arguments of `kda_gate`. The delta rule takes them in place of `g`, and applies the gate itself."""

    raw: Tensor
    a_log: Tensor
    dt_bias: Tensor | None = None
    lower_bound: float | None = None


def kda_gate(
    raw: Tensor,
    a_log: Tensor,
    dt_bias: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Computes the float32 log-decay `g` of `kda`. With `z = raw + dt_bias`:

        g = -exp(a_log) * softplus(z)                 without a lower bound
        g = lower_bound * sigmoid(exp(a_log) * z)     with one

    Args:
        raw: [B,T,HV,K] or [B,T,HV].
        a_log: [HV].
        dt_bias: shaped like one token of `raw`.
        lower_bound: a negative number.
    """
    shape = checks.leading("raw", raw, "B,T,HV" if getattr(raw, "ndim", 0) == 3 else "B,T,HV,K")
    a_log = checks.side_input("a_log", a_log, shape[2:3], raw)
    if dt_bias is not None:
        dt_bias = checks.side_input("dt_bias", dt_bias, shape[2:], raw)
    if lower_bound is not None and (lower_bound := checks.finite("lower_bound", lower_bound)) > 0:
        raise ValueError(f"lower_bound bounds a log-decay, so it cannot be positive, but is {lower_bound}")
    return _GATE(choose_backend(backend, raw), raw, a_log, dt_bias, lower_bound)


def _allocate_gradients(grad: Tensor, raw: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return raw.new_empty(*raw.shape), grad.new_empty(raw.shape[2]), grad.new_empty(raw.shape[2:])


_ARGUMENTS = "Tensor raw, Tensor a_log, Tensor? dt_bias, float? lower_bound"
_GATE = Operator(
    "kda_gate",
    _ARGUMENTS,
    results=1,
    module="gate.{}",
    allocate=lambda raw, *_: (raw.new_empty(*raw.shape, dtype=torch.float32),),
    gradient=lambda run, args, _, grad: run(_BACKWARD, grad, *args),
)
_BACKWARD: Operator = Operator(
    "kda_gate_backward",
    f"Tensor grad, {_ARGUMENTS}",
    results=3,
    module="gate.{}",
    allocate=_allocate_gradients,
)
