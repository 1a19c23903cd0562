"""Hyper-connections in plain float64 PyTorch."""

import torch
from torch import Tensor

from hybridattn.ops.streams.api import Call, Merged, part_sizes


def merge_streams(call: Call) -> Merged:
    x, (weight, bias, scales, norm_eps, floor, write_gain, write_floor, rounds) = call
    joined, count = x.double().flatten(2), x.shape[2]
    sizes = part_sizes(count, len(scales))
    products = torch.rms_norm(joined, joined.shape[2:], eps=norm_eps) @ weight.double().T
    logits = [
        part * scale.double() + shift
        for part, scale, shift in zip(products.split(sizes, 2), scales, bias.split(sizes))
    ]
    out = ((logits[0].sigmoid() + floor)[..., None] * x).sum(2)
    writes, mixing = out[..., :0], x[..., :0]
    if len(logits) > 1:
        writes = write_gain * logits[1].sigmoid() + write_floor
    if len(logits) > 2:
        mixing = _balanced(logits[2].unflatten(2, (count, count)).softmax(3) + floor, floor, rounds)
    return Merged(out, writes, mixing)


def _balanced(matrices: Tensor, floor: float, rounds: int) -> Tensor:
    """Sinkhorn's algorithm, on rows that a softmax has just normalised: columns and rows in turn."""
    for axis in (2, *(3, 2) * (rounds - 1)):
        matrices = matrices / (matrices.sum(axis, keepdim=True) + floor)
    return matrices
