"""Plain linear layers, the head among them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.patches import is_bypassable, patch_of
from hybridattn.ops.linear.api import joined_linear, linear, suits_size

# Longer prompts gain nothing from one call, and free their projections one by one.
_MOST_JOINED_TOKENS = 1024


class Projection(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "linear" if type(module) is nn.Linear else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        is_pytorchs = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
        return None if is_pytorchs else "nn.Linear's forward has been replaced"

    def attempt(self, module: Any, x: Tensor, /) -> Tensor | None:
        parameters = module._parameters
        if F.linear is not torch._C._nn.linear or "weight" not in parameters or "bias" not in parameters:
            return None
        return linear(x, parameters["weight"], parameters["bias"])


def matrix_of(module: Any) -> Tensor | None:
    """The weight, if calling `module` would multiply by it and do nothing else."""
    patch, parameters = patch_of(module), module._parameters
    if type(patch) is not Projection or type(module).forward is not patch.stock_forward:
        return None
    if parameters.get("bias", False) is not None or F.linear is not torch._C._nn.linear:
        return None
    return parameters.get("weight") if is_bypassable(module) else None


def project_together(modules: Sequence[Any], x: Tensor, joined: int) -> list[Tensor]:
    """`[module(x) for module in modules]`, in one call where it can.

    Then the first `joined` results come as one tensor, side by side.
    """
    if x.is_cpu and not torch.compiler.is_compiling() and x.shape[0] * x.shape[1] <= _MOST_JOINED_TOKENS:
        weights: list[Any] = [matrix_of(module) for module in modules]
        if inference_dtype(x, *weights) is x.dtype and suits_size(x):
            widths, inputs = zip(*[weight.shape for weight in weights])
            if inputs.count(x.shape[2]) == len(inputs):
                return list(
                    joined_linear(x, weights).split_with_sizes((sum(widths[:joined]), *widths[joined:]), 2)
                )
    return [module(x) for module in modules]
