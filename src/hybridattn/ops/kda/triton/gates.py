"""Log-decays and betas, which the kernels either read or compute from raw gates and logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import sigmoid_and_slope
from hybridattn.backends.triton.views import View, aligned, at, constant, repeated, view
from hybridattn.ops.gate.triton import log_decay_of, rate_of
from hybridattn.ops.kda.call import Tokens


class Gates(NamedTuple):
    stored: View  # [B,T,HV,K]: raw gates if there is an `a_log`, and otherwise log-decays
    a_log: View | None  # [HV]
    dt_bias: View | None  # [HV,K]
    lower_bound: float | None
    per_head: Any  # a constant: whether a head has one gate, which the views repeat along K


class Betas(NamedTuple):
    stored: View  # [B,T,HV]
    limit: float
    are_logits: Any  # a constant


def gates_of(tokens: Tokens) -> Gates:
    gate = tokens.gate
    stored = tokens.g if gate is None else gate.raw
    assert stored is not None
    per_head = bool(stored.ndim == 3)
    described = repeated(stored) if per_head else view(aligned(stored))
    if gate is None:
        return Gates(described, None, None, None, constant(per_head))
    bias = None
    if gate.dt_bias is not None:
        bias = repeated(gate.dt_bias) if per_head else view(aligned(gate.dt_bias))
    lower_bound = gate.lower_bound if gate.bounded else None
    return Gates(described, view(gate.a_log, vectorize=False), bias, lower_bound, constant(per_head))


def betas_of(tokens: Tokens) -> Betas:
    stored = tokens.beta if tokens.beta_logits is None else tokens.beta_logits
    assert stored is not None
    return Betas(view(stored, vectorize=False), tokens.beta_limit, constant(tokens.beta_logits is not None))


@triton.jit
def log_decays(
    gates: Gates, stored: tl.tensor, head: tl.tensor, channel: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """The float32 log-decays for numbers loaded from `gates.stored`, with which `channel` broadcasts.

    A raw gate of zero is no log-decay of zero, so the caller masks the tokens past a sequence's end.
    """
    result = stored.to(tl.float32)
    if gates.a_log is not None:
        if gates.dt_bias is not None:
            result += tl.load(at(gates.dt_bias, (head, channel)), channel < width, 0.0).to(tl.float32)
        result = log_decay_of(result, rate_of(tl.load(at(gates.a_log, (head,)))), gates.lower_bound)
    return result


@triton.jit
def load_betas(betas: Betas, index: tl.tuple, present: tl.tensor) -> tl.tensor:
    """The float32 betas at `index`, which is (batch row, tokens, head). They are zero where not `present`."""
    result = tl.load(at(betas.stored, index), present, 0.0).to(tl.float32)
    if betas.are_logits:
        result = tl.where(present, betas.limit * sigmoid_and_slope(result)[0], 0.0)
    return result
