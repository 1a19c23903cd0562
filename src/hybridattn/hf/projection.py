"""The plain linear layers inside a patched layer, which take the projection kernel where it is faster."""

from typing import Any

from torch import Tensor, nn

from hybridattn.hf.layer import PatchedLayer, has_own_forward, install, stock_type, uninstall
from hybridattn.ops.linear.api import linear


class Projection(PatchedLayer):
    def forward(self: Any, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def patch_projections(layer: nn.Module) -> None:
    for module in layer.modules():
        if type(module) is nn.Linear and not has_own_forward(module):
            install(module, Projection)


def unpatch_projections(model: nn.Module) -> None:
    for module in model.modules():
        # One that another library has subclassed since would lose that library's class.
        if isinstance(module, Projection) and stock_type(module) is nn.Linear:
            uninstall(module)
