"""The short depthwise causal convolution in front of the delta rule."""

from typing import Literal

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend, planned
from hybridattn.ops.common.pool import Pool, check_pool, check_pool_values
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.conv.call import BackwardCall, Call, Gradients, Inputs, Results, UpdateCall, UpdateResults


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    history: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `y[t] = activation(bias + sum_w weight[:, w] * x[t - (W - 1) + w])` for each channel.

    Args:
        x: [B,T,C].
        weight: [C,W], the current token's tap last.
        bias: [C].
        history: [N,W-1,C], the inputs before each sequence, oldest first; zeros if omitted.
        cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1.

    Returns:
        `y` [B,T,C] and the history [N,W-1,C] for the next call, both in the dtype of `x`.
    """
    inputs, history_shape = checked_inputs(x, weight, bias, cu_seqlens, activation)
    if history is not None:
        history = checks.side_input("history", history, history_shape, x)
    out, final_history = _CONV(choose_backend(backend, x), Call(inputs, history))
    return out, final_history


def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    histories: Tensor,
    slots: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    fresh: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    save_slots: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Like `causal_conv1d`, but advances a pool of histories in place and returns only `y`.

    Args:
        histories: [slots,W-1,C], in float32 or the dtype of `x`.
        slots, fresh, save_slots: as in `kda_update`.
    """
    inputs, history_shape = checked_inputs(x, weight, bias, cu_seqlens, activation)
    pool = Pool(histories, slots, fresh, save_slots)
    dtypes = (torch.float32,) if x.dtype is torch.float32 else (x.dtype, torch.float32)
    check_pool("histories", "slots,W-1,C", pool, history_shape, dtypes, x)
    return _UPDATE(choose_backend(backend, x), UpdateCall(inputs, pool)).out


def checked_inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, activation: str | None
) -> tuple[Inputs, tuple[int, int, int]]:
    """The inputs' record, and the shape [N,W-1,C] of their sequences' histories."""
    batch, _, channels = checks.leading("x", x, "B,T,C")
    taps = checks.leading("weight", weight, "C,W")[1]
    weight = checks.side_input("weight", weight, (channels, max(taps, 1)), x)
    if bias is not None:
        bias = checks.side_input("bias", bias, (channels,), x)
    inputs = Inputs(x, weight, bias, cu_seqlens, _plan(channels, activation))
    return inputs, (checks.count_sequences(batch, cu_seqlens, x.device), taps - 1, channels)


@planned
def _plan(channels: int, activation: str | None) -> bool:
    """Checks the width, and returns whether the activation is SiLU."""
    checks.countable("x", channels)
    if activation not in ("silu", None):
        raise ValueError(f"activation must be 'silu' or None, not {activation!r}")
    return activation is not None


def _allocate(call: Call) -> Results:
    x, weight, cu_seqlens = call.inputs.x, call.inputs.weight, call.inputs.cu_seqlens
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return Results(dense_like(x), x.new_empty(sequences, weight.shape[1] - 1, x.shape[2]))


def _allocate_gradients(call: BackwardCall) -> Gradients:
    x, weight = call.forward.inputs.x, call.forward.inputs.weight
    shapes = (weight.shape, weight.shape[:1], call.grad_final_history.shape)
    return Gradients(dense_like(x), *(x.new_empty(shape, dtype=torch.float32) for shape in shapes))


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    found = _BACKWARD(backend, BackwardCall(call, grads.out, grads.final_history))
    return {
        "x": found.grad_x,
        "weight": found.grad_weight,
        "bias": found.grad_bias,
        "history": found.grad_history,
    }


_CONV = Operator(
    "causal_conv1d",
    Call,
    Results,
    module="conv.{}",
    allocate=_allocate,
    check_values=lambda call: checks.check_packing(call.inputs.x, call.inputs.cu_seqlens),
    gradient=_gradient,
)
_BACKWARD = Operator(
    "causal_conv1d_backward", BackwardCall, Gradients, module="conv.{}", allocate=_allocate_gradients
)
_UPDATE = Operator(
    "causal_conv1d_update",
    UpdateCall,
    UpdateResults,
    module="conv.{}",
    allocate=lambda call: UpdateResults(dense_like(call.inputs.x)),
    check_values=lambda call: check_pool_values(call.pool, call.inputs.x, call.inputs.cu_seqlens),
    writes="states",
)
