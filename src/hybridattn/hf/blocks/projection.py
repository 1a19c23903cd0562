"""Plain linear layers, the head among them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.hf.blocks.block import Block
from hybridattn.hf.patches import is_bypassable, patch_of
from hybridattn.ops.linear.api import linear


class Projection(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "linear" if type(module) is nn.Linear else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        is_pytorchs = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
        return None if is_pytorchs else "nn.Linear's forward has been replaced"

    def attempt(self, module: Any, x: Tensor, /) -> Tensor | None:  # type: ignore[override]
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
