"""fla's gated RMS norm. Its defaults are not ours: SiLU, and in the module an epsilon of 1e-5."""

from typing import Any

import torch
from torch import Tensor, nn

from hybridattn.compat.options import refuse
from hybridattn.ops.norm.api import gated_rms_norm

_ACTIVATIONS: dict[str, Any] = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    """`hybridattn.gated_rms_norm` of `x + residual`. With `prenorm`, that sum is a second result."""
    if bias is not None:
        refuse("a bias in the gated norm", "pass bias=None")
    activation = _checked_activation(activation)
    if g.shape != x.shape and g.shape[-1:] == x.shape[-1:] and g.numel() == x.numel():
        g = g.reshape_as(x)
    if residual is None:
        out = gated_rms_norm(x, g, weight, eps=eps, activation=_ACTIVATIONS[activation])
        return (out, x.float() if residual_in_fp32 else x) if prenorm else out
    if residual.shape != x.shape:
        raise ValueError(f"residual must have shape {list(x.shape)}, not {list(residual.shape)}")
    total = x.to(torch.promote_types(x.dtype, torch.float32)) + residual
    out = gated_rms_norm(total, g, weight, eps=eps, activation=_ACTIVATIONS[activation]).to(x.dtype)
    return (out, total.to(residual.dtype)) if prenorm else out


def _checked_activation(activation: str) -> str:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', not {activation!r}")
    return activation


class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated` with its weight."""

    weight: Tensor | None
    bias: None

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.activation = _checked_activation(activation)
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.register_parameter("weight", nn.Parameter(ones) if elementwise_affine else None)
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation}"

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_gated(
            x, g, self.weight, self.bias, self.activation, residual, prenorm, residual_in_fp32, self.eps
        )


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """`FusedRMSNormGated` under its older name, which has no choice of activation."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)
