"""Both gate formulas in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype
from hybridattn.ops.gate.call import Gate


def log_decay(gate: Gate) -> Tensor:
    z = gate.raw.double() if gate.dt_bias is None else gate.raw.double() + gate.dt_bias.double()
    rate = gate.a_log.double().exp()
    if z.ndim == 4:
        rate = rate[:, None]
    if gate.bounded:
        return gate.lower_bound * torch.sigmoid(rate * z)
    return -rate * torch.logaddexp(z, z.new_zeros(()))


def kda_gate(call: Gate) -> Tensor:
    return log_decay(call).to(accumulator_dtype(call.raw))
