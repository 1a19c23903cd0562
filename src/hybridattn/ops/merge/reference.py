"""Merging by log-sum-exp in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import accumulator_dtype
from hybridattn.ops.merge.records import Merge
from hybridattn.ops.rows.softmax import softmax_with_sink


def merge_attention(call: Merge) -> tuple[Tensor, Tensor]:
    outputs, lses, sinks = call
    weights, lse = softmax_with_sink(lses.double().movedim(0, -1), sinks)
    values = outputs.double().masked_fill((lses == -torch.inf)[..., None], 0)
    out = torch.einsum("rhp,prhv->rhv", weights, values)
    return out.to(outputs.dtype), lse.to(accumulator_dtype(outputs))
