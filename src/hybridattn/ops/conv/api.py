"""The short depthwise causal convolution in front of the delta rule."""

from typing import Any, Literal

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend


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
    weight, bias, history_shape = check_filter(x, weight, bias, cu_seqlens)
    if history is not None:
        history = checks.side_input("history", history, history_shape, x)
    return _CONV(choose_backend(backend, x), x, weight, bias, history, cu_seqlens, is_silu(activation))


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
    _check_update(x, weight, bias, histories, slots, fresh, cu_seqlens, save_slots)
    checks.writable("histories", histories)
    weight, bias = checks.narrowed(weight, x), None if bias is None else checks.narrowed(bias, x)
    backend, silu = choose_backend(backend, x), is_silu(activation)
    return _UPDATE(backend, x, weight, bias, histories, slots, fresh, cu_seqlens, save_slots, silu)


@checks.once_per_layout
def _check_update(x: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor, *rest: Any) -> None:
    slots, fresh, cu_seqlens, save_slots = rest
    sequences, *slot_shape = check_filter(x, weight, bias, cu_seqlens)[2]
    pool_size = checks.leading("histories", histories, "slots,W-1,C")[0]
    checks.expect("histories", histories, (pool_size, *slot_shape), (x.dtype, torch.float32), x.device)
    checks.expect_slots(sequences, x, slots, fresh, save_slots)


def is_silu(activation: str | None) -> bool:
    if activation not in ("silu", None):
        raise ValueError(f"activation must be 'silu' or None, not {activation!r}")
    return activation is not None


def check_filter(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None, tuple[int, int, int]]:
    batch, _, channels = checks.leading("x", x, "B,T,C")
    taps = checks.leading("weight", weight, "C,W")[1]
    weight = checks.side_input("weight", weight, (channels, max(taps, 1)), x)
    if bias is not None:
        bias = checks.side_input("bias", bias, (channels,), x)
    return weight, bias, (checks.count_sequences(batch, cu_seqlens, x.device), taps - 1, channels)


def _allocate(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _bias, _history, cu_seqlens, _silu = rest
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return x.new_empty(*x.shape), x.new_empty(sequences, weight.shape[1] - 1, x.shape[2])


def _check_values(x: Tensor, *rest: Any) -> None:
    _weight, _bias, _history, cu_seqlens, _silu = rest
    if cu_seqlens is not None:
        checks.range_lengths("cu_seqlens", cu_seqlens, x.shape[1])


def _check_update_values(x: Tensor, *rest: Any) -> None:
    _weight, _bias, histories, slots, _fresh, cu_seqlens, save_slots, _silu = rest
    checks.check_pool_values(x, histories, slots, cu_seqlens, save_slots)


def _allocate_gradients(_: Tensor, grad_final: Tensor, x: Tensor, weight: Tensor, *_rest: Any) -> Any:
    sums = (weight.shape, weight.shape[:1], grad_final.shape)  # weight, bias, history
    return x.new_empty(*x.shape), *(x.new_empty(shape, dtype=torch.float32) for shape in sums)


_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? history, Tensor? cu_seqlens, bool silu"
_CONV = Operator(
    "causal_conv1d",
    _ARGUMENTS,
    results=2,
    module="conv.{}",
    allocate=_allocate,
    check_values=_check_values,
    gradient=lambda run, args, _, *gradients: run(_BACKWARD, *gradients, *args),
)
_BACKWARD: Operator = Operator(
    "causal_conv1d_backward",
    f"Tensor grad_out, Tensor grad_final, {_ARGUMENTS}",
    results=4,
    module="conv.{}",
    allocate=_allocate_gradients,
)
_UPDATE = Operator(
    "causal_conv1d_update",
    "Tensor x, Tensor weight, Tensor? bias, Tensor(a!) histories, Tensor slots, Tensor? fresh, "
    "Tensor? cu_seqlens, Tensor? save_slots, bool silu",
    results=1,
    module="conv.{}",
    allocate=lambda x, *_: (torch.empty_like(x, memory_format=torch.contiguous_format),),
    check_values=_check_update_values,
)
