"""The delta rule as its definition: a token at a time, in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype, sequence_spans, zero_from
from hybridattn.ops.common.pool import advance_pool


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, qk_l2norm: bool
) -> list[Tensor]:
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if qk_l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return [q * scale, k, v, (g if g.ndim == 4 else g[..., None]).exp(), beta[..., None]]


def _step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = decay[:, :, None] * state
    update = beta * (v - (k[:, None] @ state)[:, 0])
    state = state + k[:, :, None] * update[:, None]
    return (q[:, None] @ state)[:, 0], state


def kda(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    qk_l2norm: bool,
) -> tuple[Tensor, Tensor]:
    inputs = _prepare(k if q is None else q, k, v, g, beta, scale, qk_l2norm)
    spans = sequence_spans(v, cu_seqlens)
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


def kda_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    cu_seqlens: Tensor | None,
    save_slots: Tensor | None,
    scale: float,
    qk_l2norm: bool,
) -> Tensor:
    inputs = _prepare(q, k, v, g, beta, scale, qk_l2norm)

    def step(row: int, token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        return _step(state, *(x[row, token] for x in inputs))

    return advance_pool(step, v, states, slots, fresh, cu_seqlens, save_slots)
