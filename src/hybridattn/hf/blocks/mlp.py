"""Gated MLPs: `down_proj(silu(gate_proj(x)) * up_proj(x))`. Any other MLP still gets fast projections."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.blocks.projection import matrix_of
from hybridattn.hf.patches import is_bypassable
from hybridattn.ops.activation.api import gated_silu
from hybridattn.ops.feed_forward.api import Matrices, mlp
from hybridattn.ops.linear.api import product_dtype, suits_size

_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def is_silu(activation: Any) -> bool:
    return type(activation) in (SiLUActivation, nn.SiLU) and is_bypassable(activation)


def are_fit(matrices: Matrices, x: Tensor) -> bool:
    shape = matrices.gate.shape
    return (
        shape == matrices.up.shape
        and shape[-1] == x.shape[-1] > 0
        and shape[-2] == matrices.down.shape[-1] > 0
        and suits_size(x)
    )


class GatedMlp(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "MLP" if probes.parts_of(module) == _PARTS else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        if not probes.reads_only(module, frozenset()):
            return "it is an unknown variant of the gated MLP"
        with probes.probing() as random:
            x, (gate, up, down) = probes.at_every_scale(random, 8), random(3, 8)
            parts = {"gate_proj": gate.mul, "up_proj": up.mul, "down_proj": down.mul, "act_fn": torch.asinh}
            found = probes.result_of(type(module).forward, probes.stand_in(module, **parts), x)
            known = probes.agree(found, down * ((gate * x).asinh() * (up * x)))
        return None if known else "it is an unknown variant of the gated MLP"

    def obstacle(self, module: Any) -> str | None:
        return None if self._matrices(module) else "its parts are not three plain projections and SiLU"

    @staticmethod
    def _matrices(module: Any) -> Matrices | None:
        parts = module._modules
        if not (parts.keys() == _PARTS and is_silu(parts["act_fn"])):
            return None
        gate, up, down = (
            matrix_of(parts["gate_proj"]),
            matrix_of(parts["up_proj"]),
            matrix_of(parts["down_proj"]),
        )
        return None if gate is None or up is None or down is None else Matrices(gate, up, down)

    def matrices_for(self, module: Any, x: Tensor) -> tuple[Matrices, torch.dtype] | None:
        """The weights and the dtype of their products, if one kernel can do all that the module would."""
        unfit = torch.compiler.is_compiling() or not 2 <= x.ndim <= 3 or inference_dtype(x) is None
        matrices = None if unfit else self._matrices(module)
        dtype = None if matrices is None else inference_dtype(x, *matrices)
        return None if matrices is None or dtype is None or not are_fit(matrices, x) else (matrices, dtype)

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or kwargs:
            return None
        found = self.matrices_for(module, x)
        if found is None:
            return self._around_projections(module._modules, x)
        matrices, dtype = found
        return mlp(x if x.dtype is dtype else x.to(dtype), matrices)

    @staticmethod
    def _around_projections(parts: Any, x: Tensor) -> Tensor | None:
        """In training, and where a projection is wrapped, only the activation is fused."""
        if torch.compiler.is_compiling() or product_dtype(x) is None:
            return None
        if not (parts.keys() == _PARTS and is_silu(parts["act_fn"])):
            return None
        gate, up = parts["gate_proj"](x), parts["up_proj"](x)
        fits = product_dtype(gate, up) and gate.dtype is up.dtype and gate.shape == up.shape
        hidden = gated_silu(gate, up) if fits and 2 <= up.ndim <= 4 else parts["act_fn"](gate) * up
        return parts["down_proj"](hidden)
