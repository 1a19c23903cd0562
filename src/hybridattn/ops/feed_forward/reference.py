"""The experts in plain PyTorch, for second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.ops.activation.api import Call
from hybridattn.ops.activation.reference import gated_activation
from hybridattn.ops.feed_forward.api import TrainingCall


def train_experts(call: TrainingCall) -> tuple[Tensor, Tensor]:
    x, (shares, chosen) = call.x.double(), call.routing
    out = torch.zeros_like(x[:, :1]).expand(-1, call.down.shape[1])
    for expert, (gate_up, down) in enumerate(zip(call.gate_up, call.down)):
        tokens, ranks = (chosen == expert).nonzero().T
        gate, up = F.linear(x[tokens], gate_up.double()).chunk(2, 1)
        hidden = gated_activation(Call(gate, up, call.activation))
        out = out.index_add(0, tokens, F.linear(hidden, down.double()) * shares[tokens, ranks, None])
    return out.to(call.x.dtype), x.new_empty(0)
