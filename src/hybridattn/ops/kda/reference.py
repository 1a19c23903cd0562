"""The delta rule as its definition: a token at a time, in float64."""

from typing import cast

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.common.pool import advance_pool
from hybridattn.ops.gate.reference import log_decay
from hybridattn.ops.kda.call import Call, Tokens, UpdateCall


def _prepare(tokens: Tokens) -> list[Tensor]:
    q, k, v = (x.double() for x in (tokens.k if tokens.q is None else tokens.q, tokens.k, tokens.v))
    g = cast(Tensor, tokens.g).double() if tokens.gate is None else log_decay(tokens.gate)
    if tokens.beta_logits is None:
        beta = cast(Tensor, tokens.beta).double()
    else:
        beta = tokens.beta_limit * tokens.beta_logits.double().sigmoid()
    if tokens.qk_l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return [q * tokens.scale, k, v, (g if g.ndim == 4 else g[..., None]).exp(), beta[..., None]]


def _step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = decay[:, :, None] * state
    update = beta * (v - (k[:, None] @ state)[:, 0])
    state = state + k[:, :, None] * update[:, None]
    return (q[:, None] @ state)[:, 0], state


def kda(call: Call) -> tuple[Tensor, Tensor]:
    k, v, initial_state, inputs = call.tokens.k, call.tokens.v, call.initial_state, _prepare(call.tokens)
    spans = sequence_spans(v, call.tokens.cu_seqlens)
    if initial_state is None:
        initial_state = v.new_zeros(len(spans), v.shape[2], k.shape[3], v.shape[3])
    # Empty slices lead both lists, so that batches without tokens or sequences keep their shapes.
    outputs, final_states = [inputs[2].flatten(0, 1)[:0]], [initial_state[:0].double()]
    for span, state in zip(spans, initial_state.double()):
        for token in zip(*(x[span] for x in inputs)):
            output, state = _step(state, *token)
            outputs.append(output[None])
        final_states.append(state[None])
    zero = zero_from(*inputs, initial_state)
    out, final_state = torch.cat(outputs).view(v.shape) + zero, torch.cat(final_states) + zero
    return out.to(v.dtype), final_state.to(accumulator_dtype(v))


def kda_update(call: UpdateCall) -> Tensor:
    inputs = _prepare(call.tokens)

    def step(row: int, token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        return _step(state, *(x[row, token] for x in inputs))

    return advance_pool(step, call.tokens.v, call.pool, call.tokens.cu_seqlens)
