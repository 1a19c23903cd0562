"""The norms inside the layers."""

from typing import Literal, Unpack, cast

import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.nn.parameters import Factory
from hybridattn.ops.norm.api import gated_rms_norm


class RMSNorm(nn.RMSNorm):
    """Keeps the dtype of its input under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


class GatedNorm(nn.RMSNorm):
    """The delta layers' output norm."""

    def __init__(
        self, width: int, eps: float, activation: Literal["sigmoid", "silu"], **factory: Unpack[Factory]
    ) -> None:
        super().__init__(width, eps, **factory)
        self.activation: Literal["sigmoid", "silu"] = activation

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return gated_rms_norm(x, gate, self.weight, eps=cast(float, self.eps), activation=self.activation)
