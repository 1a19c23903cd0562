"""The cross entropy in plain PyTorch, for second derivatives."""

import torch.nn.functional as F
from torch import Tensor

from hybridattn.ops.cross_entropy.api import Call


def cross_entropy(call: Call) -> tuple[Tensor, Tensor]:
    losses = F.cross_entropy(call.logits.float(), call.labels, ignore_index=call.ignored, reduction="none")
    return losses, losses.new_empty(0)
