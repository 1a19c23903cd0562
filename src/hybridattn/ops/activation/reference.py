"""The gated activation in plain PyTorch, for second derivatives."""

from torch import Tensor

from hybridattn.ops.activation.api import Call


def gated_activation(call: Call) -> Tensor:
    sharpness, cubic, gate_limit, curve_limit, up_limit, up_shift = call.activation
    gate = call.gate.double().clamp(max=gate_limit)
    curve = (gate * (sharpness * gate + cubic * gate**3).sigmoid()).clamp(max=curve_limit)
    return (curve * (call.up.double().clamp(-up_limit, up_limit) + up_shift)).to(call.up.dtype)
