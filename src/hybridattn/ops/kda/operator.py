"""The delta rule's operators: what they allocate and check, and their gradient."""

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.pool import check_pool_values
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.gate.api import GATE, gate_gradients
from hybridattn.ops.kda.call import (
    BackwardCall,
    Call,
    Gradients,
    Results,
    Tokens,
    UpdateCall,
    UpdateResults,
    state_shape,
)


def beta_from(logits: Tensor, limit: float) -> Tensor:
    beta = logits.to(checks.accumulator_dtype(logits)).sigmoid()
    return beta if limit == 1 else limit * beta


def _with_g_and_beta(backend: Backend, tokens: Tokens) -> Tokens:
    """Computes them from a raw gate and from logits, for the backward kernels."""
    if tokens.gate is not None:
        tokens = tokens._replace(g=GATE(backend, tokens.gate).g, gate=None)
    if tokens.beta_logits is not None:
        tokens = tokens._replace(beta=beta_from(tokens.beta_logits, tokens.beta_limit), beta_logits=None)
    return tokens


def _allocate(call: Call) -> Results:
    tokens, v = call.tokens, call.tokens.v
    out = v.new_empty(0) if tokens.q is None else dense_like(v)
    return Results(out, v.new_empty(state_shape(tokens), dtype=torch.float32))


def _allocate_gradients(call: BackwardCall) -> Gradients:
    tokens = call.forward.tokens
    k, v = tokens.k, tokens.v
    assert tokens.g is not None and tokens.beta is not None
    shape = (*v.shape[:3], k.shape[3])
    dtype = k.dtype if k.shape[2] == v.shape[2] else torch.float32  # Terms of a sum stay in float32.
    return Gradients(
        k.new_empty(0 if tokens.q is None else shape, dtype=dtype),
        k.new_empty(shape, dtype=dtype),
        dense_like(v),
        dense_like(tokens.g),
        dense_like(tokens.beta),
        v.new_empty(state_shape(tokens) if call.finds_state else 0, dtype=torch.float32),
    )


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    tokens = call.tokens
    computed = Call(_with_g_and_beta(backend, tokens), call.initial_state)
    # With many short sequences, the states' gradients would be larger than all the others.
    grad_out, grad_state = grads
    if grad_out is None:
        grad_out = tokens.v.new_zeros(0 if tokens.q is None else tokens.v.shape)
    if grad_state is None:
        grad_state = tokens.v.new_zeros(0, dtype=torch.float32)
    finds_state = call.initial_state is not None
    found = _BACKWARD(backend, BackwardCall(computed, grad_out, grad_state, finds_state))
    heads = tokens.k.shape[2]

    def sum_groups(grad: Tensor) -> Tensor:
        return grad if grad.shape[2] == heads else grad.unflatten(2, (heads, -1)).sum(3)

    gradients = {
        "k": sum_groups(found.grad_k),
        "v": found.grad_v,
        "g": found.grad_g,
        "beta": found.grad_beta,
        "initial_state": found.grad_initial_state,
    }
    if tokens.q is not None:
        gradients["q"] = sum_groups(found.grad_q)
    if tokens.gate is not None:
        gradients |= gate_gradients(backend, tokens.gate, found.grad_g)
    if tokens.beta_logits is not None:
        logits = tokens.beta_logits.float()
        gradients["beta_logits"] = (
            found.grad_beta * tokens.beta_limit * logits.sigmoid() * (-logits).sigmoid()
        )
    return gradients


KDA = Operator(
    "kda",
    Call,
    Results,
    module="kda.{}",
    allocate=_allocate,
    check_values=lambda call: checks.check_packing(call.tokens.v, call.tokens.cu_seqlens),
    gradient=_gradient,
    makes_zeros=False,
)
_BACKWARD = Operator("kda_backward", BackwardCall, Gradients, module="kda.{}", allocate=_allocate_gradients)
UPDATE = Operator(
    "kda_update",
    UpdateCall,
    UpdateResults,
    module="kda.{}",
    allocate=lambda call: UpdateResults(dense_like(call.tokens.v)),
    check_values=lambda call: check_pool_values(call.pool, call.tokens.v, call.tokens.cu_seqlens),
    writes="states",
)
