"""`kda_gate`: a projection's raw output to log-decay."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend, planned
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.gate.call import BackwardCall, Gate, Gradients, Results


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
    call = checked_gate(raw, shape[2:], a_log, dt_bias, lower_bound)
    return GATE(choose_backend(backend, raw), call).g


def checked_gate(
    raw: Tensor,
    token_shape: tuple[int, ...],
    a_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> Gate:
    """Checks the parameters that go with `raw`, which has been checked."""
    a_log = checks.side_input("a_log", a_log, (token_shape[0],), raw)
    if dt_bias is not None:
        dt_bias = checks.side_input("dt_bias", dt_bias, token_shape, raw)
    return Gate(raw, a_log, dt_bias, lower_bound is not None, _plan(lower_bound, *token_shape))


@planned
def _plan(lower_bound: float | None, heads: int, key_dim: int = 1) -> float:
    """Checks the widths, and returns the lower bound as a float."""
    checks.countable("raw", heads * key_dim)
    if lower_bound is None:
        return 0.0
    if (lower_bound := checks.finite("lower_bound", lower_bound)) > 0:
        raise ValueError(f"lower_bound bounds a log-decay, so it cannot be positive, but is {lower_bound}")
    return lower_bound


def gate_gradients(backend: Backend, call: Gate, grad_g: Tensor) -> dict[str, Tensor]:
    found = _BACKWARD(backend, BackwardCall(call, grad_g))
    return {"raw": found.grad_raw, "a_log": found.grad_a_log, "dt_bias": found.grad_dt_bias}


def _allocate_gradients(call: BackwardCall) -> Gradients:
    raw, grad_g = call.forward.raw, call.grad_g
    return Gradients(dense_like(raw), grad_g.new_empty(raw.shape[2]), grad_g.new_empty(raw.shape[2:]))


GATE = Operator(
    "kda_gate",
    Gate,
    Results,
    module="gate.{}",
    allocate=lambda call: Results(dense_like(call.raw, dtype=torch.float32)),
    gradient=lambda backend, call, _, grads: gate_gradients(backend, call, grads.g),
)
_BACKWARD = Operator(
    "kda_gate_backward", BackwardCall, Gradients, module="gate.{}", allocate=_allocate_gradients
)
