"""Plain linear layers, which take the projection kernel where it is faster."""

from typing import Any

from torch import Tensor, nn

from hybridattn.hf.patches import Patch
from hybridattn.ops.linear.api import linear


class Projection(Patch):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "linear" if type(module) is nn.Linear else None

    def forward(self, module: Any, input: Tensor) -> Tensor:
        return linear(input, module.weight, module.bias)
