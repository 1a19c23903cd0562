"""Launches the convolution's CPU kernel, which serves the call with a pool and the one without."""

from typing import Any

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_BACKWARD = Kernel("hybridattn.ops.conv.cpu.backward:backward")
_FORWARD = Kernel("hybridattn.ops.conv.cpu.forward:forward")


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    y: Tensor,
    final: Tensor,
) -> None:
    _FORWARD(x, weight, bias, history, cu_seqlens, silu, y, final, None, None, None, size=4 * x.numel())


def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    histories: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    cu_seqlens: Tensor | None,
    save_slots: Tensor | None,
    silu: bool,
    y: Tensor,
) -> None:
    pool = (histories, slots, fresh, save_slots)
    _FORWARD(x, weight, bias, histories, cu_seqlens, silu, y, *pool, size=4 * x.numel())


def causal_conv1d_backward(grad_out: Tensor, grad_final: Tensor, *rest: Any) -> None:
    _BACKWARD(*rest, grad_out, grad_final, size=4 * grad_out.numel())
