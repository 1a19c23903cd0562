"""The norms inside the layers."""

from typing import Literal, Unpack, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.nn.parameters import Factory
from hybridattn.ops.norm.api import gated_rms_norm


class RMSNorm(nn.RMSNorm):
    """Keeps the dtype of its input under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


class OffsetNorm(nn.RMSNorm):
    """Multiplies by `1 + weight`. transformers would fill it with ones if its name held "RMSNorm"."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)  # In 16 bits, the sum would round the weight away.
        return F.rms_norm(x.to(wide), self.normalized_shape, 1 + self.weight.to(wide), self.eps).to(x.dtype)


class GatedNorm(nn.RMSNorm):
    """The delta layers' output norm."""

    def __init__(
        self, width: int, eps: float, activation: Literal["sigmoid", "silu"], **factory: Unpack[Factory]
    ) -> None:
        super().__init__(width, eps, **factory)
        self.activation: Literal["sigmoid", "silu"] = activation

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return gated_rms_norm(x, gate, self.weight, eps=cast(float, self.eps), activation=self.activation)
