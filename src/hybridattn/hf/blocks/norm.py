"""RMS norms, whose weight is a factor or what a factor exceeds 1 by."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block
from hybridattn.ops.linear.api import product_dtype
from hybridattn.ops.rms_norm.api import Norm, rms_norm

_EPSILONS = words("eps variance_epsilon")


def _find_offset(module: Any) -> float | None:
    (eps_name,), width = _EPSILONS & vars(module).keys(), len(module.weight)
    with probes.probing() as random:
        x, weight = probes.at_every_scale(random, width), random(width)
        forward, settings = type(module).forward, {eps_name: 0.01}
        found = probes.result_of(forward, probes.stand_in(module, weight=weight, **settings), x)
        narrow = probes.stand_in(module, weight=weight.bfloat16(), **settings)
        if getattr(probes.result_of(forward, narrow, x.bfloat16()), "dtype", None) is not torch.bfloat16:
            return None
        unit = torch.rms_norm(x, [width], eps=0.01)
        return next((offset for offset in (0.0, 1.0) if probes.agree(found, unit * (weight + offset))), None)


class RmsNorm(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        fits = probes.parts_of(module) == {"weight"} and len(_EPSILONS & vars(module).keys()) == 1
        return "norm" if fits and getattr(module.weight, "ndim", 0) == 1 else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return None if probes.reads_only(module, _EPSILONS) else "it is not a plain RMS norm"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        (self.eps_name,), offset = _EPSILONS & vars(module).keys(), _find_offset(module)
        self.fits, self.offset = offset is not None, offset or 0.0

    def norm_for(self, module: Any, x: Tensor) -> Norm | None:
        """What the module would do to `x`, if a kernel can do it. `torch.compile` fuses norms itself."""
        weight = module._parameters.get("weight")
        if weight is None or torch.compiler.is_compiling() or weight.dtype is not x.dtype:
            return None
        if product_dtype(x, weight) is None or not 2 <= x.ndim <= 4 or x.shape[-1:] != weight.shape:
            return None
        return Norm(weight, self.offset, module.__dict__[self.eps_name])

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        norm = None if args or kwargs else self.norm_for(module, x)
        return None if norm is None else rms_norm(x, norm)
