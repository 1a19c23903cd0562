"""The RMS norm in plain PyTorch, for second derivatives."""

import torch
from torch import Tensor

from hybridattn.ops.rms_norm.api import Call


def rms_norm(call: Call) -> Tensor:
    x, (weight, offset, eps) = call
    return (torch.rms_norm(x.double(), x.shape[-1:], eps=eps) * (weight.double() + offset)).to(x.dtype)
