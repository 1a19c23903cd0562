"""Both gate formulas in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype


def kda_gate(raw: Tensor, a_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    z = raw.double() if dt_bias is None else raw.double() + dt_bias.double()
    rate = a_log.double().exp()
    if raw.ndim == 4:
        rate = rate[:, None]
    if lower_bound is None:
        g = -rate * torch.logaddexp(z, z.new_zeros(()))
    else:
        g = lower_bound * torch.sigmoid(rate * z)
    return g.to(accumulator_dtype(raw))
