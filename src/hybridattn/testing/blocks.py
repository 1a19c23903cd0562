"""The CPU's kernels for the rest of a model, as their definitions in float64. They take the same records."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Routing(NamedTuple):
    shares: Tensor
    experts: Tensor


def rms_norm(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x.double(), x.shape[-1:], eps=norm.eps) * (norm.weight.double() + norm.offset)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate.double()) * up


def gated_mean(streams: Tensor, gates: Tensor) -> Tensor:
    return (streams * gates.double().sigmoid()).mean(2)


def add_low_rank(base: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return base + scale * x.double() @ down.double().T @ up.double().T


def mlp(x: Tensor, matrices: Any, residual: Any = None) -> Tensor:
    x, (gate, up, down) = x.double(), (matrix.double() for matrix in matrices)
    if residual is not None:
        x = x + residual.branch
        return x + mlp(rms_norm(x, residual.norm), matrices)
    return gated_silu(x @ gate.T, x @ up.T) @ down.T


def mix_experts(x: Tensor, matrices: Any, routing: Any) -> Tensor:
    out = x.new_zeros(len(x), matrices.down.shape[1], dtype=torch.float64)
    for expert in routing.experts[routing.experts < len(matrices.down)].unique():
        share = (routing.shares.double() * (routing.experts == expert)).sum(1, keepdim=True)
        out = out + share * mlp(x, [matrix[expert] for matrix in matrices])
    return out


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> list[Tensor]:
    turned = cos.shape[-1]
    if interleaved:
        cos, sin = (table[..., : turned // 2].repeat(1, 1, 2) for table in (cos, sin))

    def turn(x: Tensor) -> Tensor:
        a, b = (x[..., :turned:2], x[..., 1:turned:2]) if interleaved else x[..., :turned].chunk(2, -1)
        rotated = torch.cat([a, b], -1) * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]
        return torch.cat([rotated, x[..., turned:]], -1)

    return [turn(q.double()), turn(k.double())]


def route(logits: Tensor, rule: Any) -> Routing:
    scores = logits.double().softmax(1) if rule.softmax else logits.double().sigmoid()
    merits = (scores if rule.bias is None else scores + rule.bias).unflatten(1, (rule.groups, -1))
    ranks = merits.topk(2).values.sum(2).argsort(1, descending=True).argsort(1)
    merits = merits.masked_fill(ranks[..., None] >= rule.top_groups, -torch.inf).flatten(1)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : rule.top_k]
    shares = scores.gather(1, chosen)
    return Routing(rule.scale * (shares / shares.sum(1, keepdim=True) if rule.normalise else shares), chosen)
