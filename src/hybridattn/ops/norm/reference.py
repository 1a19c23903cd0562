"""The gated RMS norm in float64."""

from torch import Tensor


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, silu: bool) -> Tensor:
    wide, gate = x.double(), gate.double()
    y = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * gate.sigmoid()
    if silu:
        y = y * gate
    return (y if weight is None else y * weight.double()).to(x.dtype)
