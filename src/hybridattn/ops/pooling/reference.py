"""Pooling as its definition, in float64."""

import torch
from torch import Tensor

from hybridattn.ops.pooling.members import halves_of_members, list_members, result_shape, row_width
from hybridattn.ops.pooling.records import Pooling
from hybridattn.ops.rows.softmax import softmax_with_sink


def pool_tokens(call: Pooling) -> Tensor:
    tokens, members = call.tokens, list_members(call)
    width, half, absent = row_width(tokens), halves_of_members(tokens, members), (members < 0)[..., None]

    def gather(rows: Tensor, at: Tensor) -> Tensor:
        rows = rows.double().unflatten(1, (-1, width))
        return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[at, half]  # Member -1 is the zeros.

    x = gather(tokens.x.flatten(0, 1), members)
    logits = torch.zeros_like(x) if tokens.logits is None else gather(tokens.logits.flatten(0, 1), members)
    if tokens.bias is not None:
        logits = logits + gather(tokens.bias, torch.arange(len(half), device=x.device) % tokens.every)
    weights, _ = softmax_with_sink(logits.masked_fill(absent, -torch.inf).mT, None)
    return (weights.mT * x).sum(1).view(result_shape(call)).to(tokens.x.dtype)
