"""Gated MLPs: `down_proj(activation(gate_proj(x), up_proj(x)))`. Others still get fast projections."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.activation import CURVES, SETTINGS, Form, find_form
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.blocks.projection import matrix_of
from hybridattn.ops.activation.api import Activation, gated_activation
from hybridattn.ops.feed_forward.api import Matrices, mlp
from hybridattn.ops.linear.api import product_dtype, suits_size

# The first two projections are apart, or joined in one.
_FIRSTS = ("gate_proj", "up_proj"), ("gate_up_proj",)


class Fused(NamedTuple):
    """What one kernel needs to do all that an MLP would."""

    matrices: Matrices
    activation: Activation
    dtype: torch.dtype  # of the products


def are_fit(matrices: Matrices, x: Tensor) -> bool:
    shape = matrices.gate.shape
    return (
        shape == matrices.up.shape
        and shape[-1] == x.shape[-1] > 0
        and shape[-2] == matrices.down.shape[-1] > 0
        and suits_size(x)
    )


def _firsts_of(module: Any) -> tuple[str, ...] | None:
    if module._parameters or module._buffers:  # A layer of experts has weights of these names.
        return None
    parts = module._modules.keys() - CURVES
    return next((firsts for firsts in _FIRSTS if parts == {*firsts, "down_proj"}), None)


def _constants(names: tuple[str, ...], results: list[Tensor]) -> dict[str, Any]:
    """Stand-ins for projections, which give these results."""
    return {name: lambda _, result=result: result for name, result in zip(names, results)}


def _find_form(module: Any, firsts: tuple[str, ...]) -> Form | None:
    def run(gate: Tensor, up: Tensor, attributes: dict[str, Any]) -> Tensor:
        x, results = torch.ones_like(gate), [gate, up] if len(firsts) == 2 else [torch.cat([gate, up], -1)]
        # Each projection's input shows in the result, and so does whatever follows the last one.
        parts = {name: lambda x, y=y: y * x[..., :1] / 2 for name, y in zip(firsts, results)}
        twin = probes.stand_in(module, **parts, **attributes, down_proj=torch.neg)
        return -type(module).forward(twin, 2 * x)

    return find_form(type(module).forward, run)


class GatedMlp(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "MLP" if _firsts_of(module) else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return None if probes.reads_only(module, SETTINGS) else "it is an unknown variant of the gated MLP"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.firsts, self.parts = _firsts_of(module) or (), probes.parts_of(module)
        self.form: Any = _find_form(module, self.firsts)
        self.fits = self.form is not None

    def obstacle(self, module: Any) -> str | None:
        is_plain = self._activation(module) and self._matrices(module._modules)
        return None if is_plain else "its parts are not plain projections and a known activation"

    def _activation(self, module: Any) -> Activation | None:
        return self.form.activation_of(module) if module._modules.keys() == self.parts else None

    def _matrices(self, parts: Any) -> Matrices | None:
        found: list[Any] = [matrix_of(parts[name]) for name in (*self.firsts, "down_proj")]
        if any(matrix is None for matrix in found):
            return None
        return Matrices._make(found if len(found) == 3 else (*found[0].chunk(2), found[1]))

    def fused_for(self, module: Any, x: Tensor) -> Fused | None:
        unfit = torch.compiler.is_compiling() or not 2 <= x.ndim <= 3 or inference_dtype(x) is None
        activation = None if unfit else self._activation(module)
        if activation is None or (matrices := self._matrices(module._modules)) is None:
            return None
        dtype = inference_dtype(x, *matrices)
        return Fused(matrices, activation, dtype) if dtype and are_fit(matrices, x) else None

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or kwargs:
            return None
        fused = self.fused_for(module, x)
        if fused is None:
            return self._around_projections(module, x)
        return mlp(x if x.dtype is fused.dtype else x.to(fused.dtype), fused.matrices, None, fused.activation)

    def _around_projections(self, module: Any, x: Tensor) -> Tensor | None:
        """In training, and where a projection is wrapped, only the activation is fused."""
        unfit = torch.compiler.is_compiling() or product_dtype(x) is None
        activation, parts = None if unfit else self._activation(module), module._modules
        if activation is None:
            return None
        results = [parts[name](x) for name in self.firsts]
        gate, up = results if len(results) == 2 else results[0].chunk(2, -1)
        if (
            product_dtype(gate, up)
            and gate.dtype is up.dtype
            and gate.shape == up.shape
            and 2 <= up.ndim <= 4
        ):
            return parts["down_proj"](gated_activation(gate, up, activation))
        # Stock code does the rest. A projection may have hooks, so none is called twice.
        rest = probes.stand_in(module, **parts | _constants(self.firsts, results))
        return type(module).forward(rest, x)
