"""Launches the delta rule's CPU kernel, which serves the call with a pool and the one without."""

from typing import Any

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_BACKWARD = Kernel("hybridattn.ops.kda.cpu.backward:backward")
_FORWARD = Kernel("hybridattn.ops.kda.cpu.forward:forward")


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
    out: Tensor,
    final_state: Tensor,
) -> None:
    size = final_state.numel() + 16 * v.numel()
    arguments = (q, k, v, g, beta, initial_state, cu_seqlens, scale, qk_l2norm)
    _FORWARD(*arguments, out, final_state, None, None, None, size=size)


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
    out: Tensor,
) -> None:
    size = 64 * v.numel()
    _FORWARD(
        q,
        k,
        v,
        g,
        beta,
        states,
        cu_seqlens,
        scale,
        qk_l2norm,
        out,
        states,
        slots,
        fresh,
        save_slots,
        size=size,
    )


def kda_backward(grad_out: Tensor, grad_state: Tensor, *rest: Any) -> None:
    _BACKWARD(*rest, grad_out, grad_state)
