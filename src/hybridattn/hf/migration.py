"""Reads pickles of version 0.1.0, whose patched modules and caches were of private classes.

The modules that those pickles name are gone. Stand-ins for them turn what is loaded into stock objects, which
are then patched as any others.
"""

import sys
from types import ModuleType
from typing import Any

from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer

from hybridattn.hf import pickles
from hybridattn.hf.api import share_notices
from hybridattn.hf.batch.stack import Stack, prepare_step
from hybridattn.hf.patches import install, patch_of


class _Discarded:
    """Any object that the old patch kept. Only a wrapped config, `stock`, is of use."""

    def __new__(cls, *fields: Any) -> "_Discarded":
        return super().__new__(cls)


class _StackHook:
    """Replaces itself with the current hook on the first call, when it can first reach its stack."""

    softmax_layers: list[Any]
    delta_layers: list[Any]

    def __call__(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = next(key for key, hook in stack._forward_pre_hooks.items() if hook is self)
        del stack._forward_pre_hooks[key], stack._forward_pre_hooks_with_kwargs[key]
        if patch_of(stack) or not any(map(patch_of, self.softmax_layers + self.delta_layers)):
            return None
        install(stack, Stack)
        share_notices(stack)
        return prepare_step(stack, args, kwargs)


def _blank(mixin: Any, stock_class: Any) -> Any:
    module = pickles.blank(stock_class)
    load = vars(module)["__setstate__"]

    def load_old(state: dict[str, Any]) -> None:
        state = {name: x for name, x in state.items() if name not in ("wiring", "fusable", "variant")}
        if isinstance(state.get("config"), _Discarded):
            state["config"] = state["config"].stock
        load(state)

    vars(module)["__setstate__"] = load_old
    return module


def _discarded(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _Discarded)


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "layer": {"_blank": _blank},
    "stack": {"StackHook": _StackHook},
    "caches": {"GrowingLayer": DynamicLayer, "GrowingCompressedLayer": DynamicCompressedLayer},
    "delta": _discarded(
        "DeltaLayer _Wiring _project_kda _project_apart _project_joined _project_interleaved"
    ),
    "latent": _discarded("LatentAttention _LayerConfig"),
    "indexer": _discarded("Indexer _Variant"),
    "projection": _discarded("Projection"),
}


def register_old_modules() -> None:
    for name, members in _OLD_MODULES.items():
        module = sys.modules[f"hybridattn.hf.{name}"] = ModuleType(f"hybridattn.hf.{name}")
        vars(module).update(members)
