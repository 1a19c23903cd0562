"""The gated activation in plain PyTorch, for second derivatives."""

import torch.nn.functional as F
from torch import Tensor

from hybridattn.ops.activation.api import Call


def gated_silu(call: Call) -> Tensor:
    return (F.silu(call.gate.double()) * call.up).to(call.up.dtype)
