"""`patch`, `unpatch` and `patch_report`."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hybridattn.hf.delta import DeltaLayer
from hybridattn.hf.indexer import Indexer
from hybridattn.hf.latent import LatentAttention
from hybridattn.hf.layer import PatchedLayer, has_own_forward, install, uninstall
from hybridattn.hf.projection import patch_projections, unpatch_projections
from hybridattn.hf.stack import StackHook

Model = TypeVar("Model", bound=nn.Module)

_MIXINS = (DeltaLayer, LatentAttention, Indexer)


class LayerStatus(NamedTuple):
    name: str  # as in `model.named_modules()`
    kind: str  # "KDA", "Gated DeltaNet", "MLA", "DSA" or "indexer"
    patched: bool  # whether it runs on hybridattn's kernels
    reason: str | None  # why not


class PatchReport(tuple[LayerStatus, ...]):
    """One `LayerStatus` for each layer. It prints as a table."""

    def __str__(self) -> str:
        names = max((len(layer.name) for layer in self), default=0)
        kinds = max((len(layer.kind) for layer in self), default=0)
        return "\n".join(
            f"{name:{names}}  {kind:{kinds}}  {'patched' if patched else f'stock: {reason}'}"
            for name, kind, patched, reason in self
        )


def patch(model: Model) -> Model:
    """Moves `model`'s KDA, Gated DeltaNet, MLA and DSA layers to hybridattn's kernels, and returns it.

    Weights, the config and other instances are untouched. A layer or a call that the kernels cannot
    serve exactly keeps the stock path; `patch_report` says which and why.

    Raises:
        ValueError: if the model has no layer that can be patched.
    """
    layers = list(_layers(model))
    refusals = {name: _refusal(module, mixin) for name, module, mixin in layers}
    if all(refusals.values()):
        why = "it has no KDA, Gated DeltaNet, MLA or DSA layer"
        if layers:
            why = f"{layers[0][0] or 'the layer'} is left alone because {refusals[layers[0][0]]}"
        raise ValueError(f"{type(model).__name__} has nothing to patch: {why}")
    _remove_hooks(model)
    stacks = set()
    for name, module, mixin in layers:
        if refusals[name] is None:
            if not isinstance(module, PatchedLayer):
                install(module, mixin)
            patch_projections(module)
            stacks.add(_stack_around(model, name))
    for stack in stacks - {None}:
        stack.register_forward_pre_hook(StackHook(stack), with_kwargs=True)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was called, and returns the model. Caches stay usable."""
    for _, module, _ in _layers(model):
        if isinstance(module, PatchedLayer):
            uninstall(module)
    unpatch_projections(model)
    _remove_hooks(model)
    return model


def patch_report(model: nn.Module) -> PatchReport:
    """Says for each KDA, Gated DeltaNet, MLA and DSA layer whether it now runs on the kernels, or why not."""
    statuses = []
    for name, module, mixin in _layers(model):
        reason = _refusal(module, mixin)
        if reason is None:
            reason = module.obstacle() if isinstance(module, PatchedLayer) else "patch has not been called"
        statuses.append(LayerStatus(name, mixin.kind_of(module) or "", reason is None, reason))
    return PatchReport(statuses)


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, type[PatchedLayer]]]:
    if not isinstance(model, nn.Module):
        hint = "; for a pipeline, pass its .model" if hasattr(model, "model") else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    for name, module in model.named_modules():
        for mixin in _MIXINS:
            if mixin.kind_of(module):
                yield name, module, mixin


def _refusal(module: nn.Module, mixin: type[PatchedLayer]) -> str | None:
    if has_own_forward(module):
        return "something else has replaced its forward"
    return None if isinstance(module, PatchedLayer) else mixin.unrecognised(module)


def _stack_around(model: nn.Module, name: str) -> Any:
    """The innermost transformers model that holds the layer called `name`."""
    while name:
        name = name.rpartition(".")[0]
        if isinstance(owner := model.get_submodule(name), PreTrainedModel):
            return owner
    return None


def _remove_hooks(model: nn.Module) -> None:
    # Hooks are found by type, because a handle would not follow the model through deepcopy or pickle.
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, StackHook)]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
