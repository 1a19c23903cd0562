"""LoRA's wrapper around a projection: `base_layer(x) + scaling * lora_B(lora_A(dropout(x)))`.

Only the update is fused. The base layer is called as a module, so it may be quantised, hooked or wrapped.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks.block import Block
from hybridattn.hf.blocks.projection import Projection
from hybridattn.hf.patches import is_bypassable, patch_of
from hybridattn.hf.source import names_in
from hybridattn.ops.linear.api import product_dtype
from hybridattn.ops.low_rank.api import add_low_rank

_FILE = "peft.tuners.lora.layer"
# All that its forward may mention. A release that reads another setting runs as stock.
_KNOWN_NAMES = words(
    "_check_forward_args pop adapter_names VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer "
    "_mixed_batch_forward dtype lora_A lora_B keys active_adapters lora_dropout scaling _cast_input_dtype "
    "weight lora_variant forward active_adapter x result to"
)
# The kernel multiplies in float32. At higher ranks, PyTorch's own products repay their passes.
_MOST_RANK = {4: 128, 2: 64}  # by the size of the numbers in PyTorch's product


def _weight_of(factor: Any) -> Tensor | None:
    """The weight, if calling `factor` would multiply by it and do nothing else."""
    is_pytorchs = type(factor) is nn.Linear and Projection.unrecognised(factor) is None
    if not (is_pytorchs and is_bypassable(factor) and "_hf_hook" not in vars(factor)):
        return None
    return factor._parameters.get("weight") if factor._parameters.get("bias", False) is None else None


class Adapter(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        return (
            "adapter"
            if module._modules.keys() >= {"base_layer", "lora_A", "lora_B", "lora_dropout"}
            else None
        )

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        forward = type(module).forward
        known = getattr(forward, "__globals__", {}).get("__name__") == _FILE
        known = known and forward.__qualname__ == "Linear.forward"
        return None if known and names_in(forward) <= _KNOWN_NAMES else "it is an unknown variant of LoRA"

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or kwargs or torch.compiler.is_compiling() or not 2 <= x.ndim <= 4:
            return None
        parts = module._modules
        names = [name for name in module.active_adapters if name in parts["lora_A"]]
        if len(names) != 1 or module.disable_adapters or module.merged or names[0] in module.lora_variant:
            return None
        down, up = _weight_of(parts["lora_A"][names[0]]), _weight_of(parts["lora_B"][names[0]])
        scale, dropout = module.scaling[names[0]], parts["lora_dropout"][names[0]]
        if down is None or up is None or type(scale) not in (int, float) or not _are_fit(module, x, down, up):
            return None
        base = parts["base_layer"](x)
        if not _does_nothing(dropout):
            x = dropout(x.to(down.dtype))
        if (
            product_dtype(base) is None
            or base.shape != (*x.shape[:-1], up.shape[0])
            or x.shape[-1] != down.shape[1]
        ):
            return (base + F.linear(F.linear(x.to(down.dtype), down), up) * scale).to(base.dtype)
        return add_low_rank(base, x, down, up, float(scale))


def is_plain_lora(module: Any) -> bool:
    """Whether calling `module` runs only its children and code that `Adapter` knows."""
    patch = patch_of(module)
    return type(patch) is Adapter and type(module).forward is patch.stock_forward and not module.lora_variant


def settings_of(module: Any) -> list[Any]:
    """The dicts and lists that say which adapters act, and how strongly. PEFT edits them in place."""
    return [module.scaling, module.lora_variant, module.merged_adapters, module.active_adapters]


def _are_fit(module: Any, x: Tensor, down: Tensor, up: Tensor) -> bool:
    dtype = product_dtype(down, up)
    return (
        dtype is not None
        and product_dtype(x) is not None
        and (x.dtype is down.dtype or getattr(module, "cast_input_dtype_enabled", True))
        and F.linear is torch._C._nn.linear
        and down.ndim == up.ndim == 2
        and 0 < down.shape[0] == up.shape[1] <= _MOST_RANK[dtype.itemsize]
        and down.shape[1] > 0
    )


def _does_nothing(dropout: Any) -> bool:
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    return idle and is_bypassable(dropout)
