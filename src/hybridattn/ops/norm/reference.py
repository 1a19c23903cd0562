"""The gated RMS norm in float64."""

from torch import Tensor

from hybridattn.ops.norm.call import Call


def gated_rms_norm(call: Call) -> Tensor:
    x, weight = call.x, call.weight
    wide, gate = x.double(), call.gate.double()
    y = wide / (wide.square().mean(-1, keepdim=True) + call.eps).sqrt() * gate.sigmoid()
    if call.silu:
        y = y * gate
    return (y if weight is None else y * weight.double()).to(x.dtype)
