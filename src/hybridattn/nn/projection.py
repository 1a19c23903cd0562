"""The layers' projections."""

from torch import Tensor, nn

from hybridattn.ops.linear.api import linear


class Projection(nn.Linear):
    """A linear layer that takes the projection kernel where it is faster."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_plain(module: nn.Module) -> bool:
    """Whether `module` multiplies by its `weight`, with no adapter around it and no quantisation."""
    return type(module) in (Projection, nn.Linear)
