"""RMS norms, whose weight is a factor or what a factor exceeds 1 by, over a row or each of its groups."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block
from hybridattn.ops.linear.api import product_dtype
from hybridattn.ops.rms_norm.api import Norm, rms_norm

_EPSILONS = words("eps variance_epsilon")
_GROUP_SIZE = "group_size"


def _find_offset(module: Any, groups: int) -> float | None:
    (eps_name,), width = _EPSILONS & vars(module).keys(), len(module.weight)
    with probes.probing() as random:
        x, weight = probes.at_every_scale(random, width), random(width)
        forward, settings = (
            type(module).forward,
            {eps_name: 0.01, _GROUP_SIZE: width // groups if groups > 1 else None},
        )
        found = probes.result_of(forward, probes.stand_in(module, weight=weight, **settings), x)
        narrow = probes.stand_in(module, weight=weight.bfloat16(), **settings)
        if getattr(probes.result_of(forward, narrow, x.bfloat16()), "dtype", None) is not torch.bfloat16:
            return None
        unit = torch.rms_norm(x.unflatten(2, (groups, -1)), [width // groups], eps=0.01).flatten(2)
        return next((offset for offset in (0.0, 1.0) if probes.agree(found, unit * (weight + offset))), None)


class RmsNorm(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        fits = probes.parts_of(module) == {"weight"} and len(_EPSILONS & vars(module).keys()) == 1
        return "norm" if fits and getattr(module.weight, "ndim", 0) == 1 else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return None if probes.reads_only(module, _EPSILONS | {_GROUP_SIZE}) else "it is not a plain RMS norm"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        (self.eps_name,), self.group_size = _EPSILONS & vars(module).keys(), vars(module).get(_GROUP_SIZE)
        self.groups, left = divmod(len(module.weight), self.group_size or len(module.weight) or 1)
        offset = None if left or not self.groups else _find_offset(module, self.groups)
        self.fits, self.offset = offset is not None, offset or 0.0

    def norm_for(self, module: Any, x: Tensor) -> Norm | None:
        """What the module would do to `x`, if another kernel can do it on the way."""
        return self._whole_norm(module, x) if self.groups == 1 else None

    def _whole_norm(self, module: Any, x: Tensor) -> Norm | None:
        """With the weights of all groups in one row. `torch.compile` fuses norms itself."""
        weight = module._parameters.get("weight")
        if weight is None or torch.compiler.is_compiling() or weight.dtype is not x.dtype:
            return None
        if module.__dict__.get(_GROUP_SIZE) != self.group_size:
            return None
        if product_dtype(x, weight) is None or not 2 <= x.ndim <= 4 or x.shape[-1:] != weight.shape:
            return None
        return Norm(weight, self.offset, module.__dict__[self.eps_name])

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        norm = None if args or kwargs else self._whole_norm(module, x)
        if norm is None or self.groups == 1:
            return None if norm is None else rms_norm(x, norm)
        weight = norm.weight.unflatten(0, (-1, self.group_size))
        return rms_norm(x.reshape(-1, *weight.shape), norm._replace(weight=weight)).view(x.shape)
