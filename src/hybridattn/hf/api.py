"""`patch`, `unpatch` and `patch_report`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hybridattn.hf.batch.stack import Stack
from hybridattn.hf.kinds import LAYERS, kind_for, patch_module, refusal
from hybridattn.hf.loss import fuse_loss, restore_loss
from hybridattn.hf.patches import Patch, install, patch_of, uninstall

Model = TypeVar("Model", bound=nn.Module)

LAYER_KINDS = (
    "KDA",
    "Gated DeltaNet",
    "MLA",
    "DSA",
    "indexer",
    "grouped-query",
    "sparse grouped-query",
    "CSA",
    "HCA",
    "shared-row window",
)


class LayerStatus(NamedTuple):
    name: str  # as in `model.named_modules()`
    kind: str  # one of `LAYER_KINDS`, or that of another module that was taken, such as "linear"
    patched: bool  # whether it runs on hybridattn's kernels
    reason: str | None  # why not


class PatchReport(tuple[LayerStatus, ...]):
    """One `LayerStatus` for each layer, and for each other patched module. It prints as a table."""

    def __str__(self) -> str:
        rows = [(x.name, x.kind, x.reason) for x in self if x.kind in LAYER_KINDS]
        others = Counter(x.kind for x in self if x.kind not in LAYER_KINDS)
        rows += [(f"{count} more", kind, None) for kind, count in others.items()]
        names, kinds = (max((len(row[n] or "") for row in rows), default=0) for n in (0, 1))
        return "\n".join(
            f"{name:{names}}  {kind:{kinds}}  {'patched' if reason is None else f'stock: {reason}'}"
            for name, kind, reason in rows
        )


def patch(model: Model) -> Model:
    """Moves `model`'s attention layers, and the modules around them, to hybridattn's kernels, and returns it.

    Classes, weights, the config and other instances are untouched. A layer or a call that the kernels cannot
    serve exactly keeps the stock path, with one warning; `patch_report` says which and why.

    Raises:
        ValueError: if the model has no layer that can be patched.
    """
    refusals = {name: refusal(module, kind) for name, module, kind in _layers(model)}
    if all(refusals.values()):
        why = "it has no KDA, Gated DeltaNet, MLA, DSA, compressed or grouped-query layer"
        if refusals:
            name, reason = next(iter(refusals.items()))
            why = f"{name or 'the layer'} is left alone because {reason}"
        raise ValueError(f"{type(model).__name__} has nothing to patch: {why}")
    _patch_modules(model)
    for stack in {_stack_around(model, name) for name, reason in refusals.items() if reason is None} - {None}:
        if patch_of(stack) is None:
            install(stack, Stack)
    share_notices(model)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was called, and returns the model. Caches stay usable."""
    for _, module in _modules(model):
        if patch_of(module) is not None:
            uninstall(module)
        restore_loss(module)
    return model


def patch_report(model: nn.Module) -> PatchReport:
    """Says for each attention layer whether it runs on the kernels now, or why not; then what else does."""
    statuses = []
    for name, module, kind in _layers(model):
        own = patch_of(module)
        reason = refusal(module, kind) or (own.status(module) if own else "patch has not been called")
        statuses.append(LayerStatus(name, kind.kind_of(module) or "", reason is None, reason))
    for name, module in _modules(model):
        own = patch_of(module)
        if (
            own
            and not isinstance(own, (Stack, *LAYERS))
            and not (refusal(module, type(own)) or own.status(module))
        ):
            statuses.append(LayerStatus(name, own.kind, True, None))
    return PatchReport(statuses)


def share_notices(model: nn.Module) -> None:
    """Makes the model tell of each reason once, and not once for each layer."""
    patches = [own for module in model.modules() if (own := patch_of(module))]
    told = set().union(*(own.told for own in patches))
    for own in patches:
        own.told = told


def _patch_modules(module: nn.Module) -> None:
    if not type(module).__module__.startswith("hybridattn.nn"):  # Those layers call the kernels themselves.
        patch_module(module)
        fuse_loss(module)
        for child in module.children():
            _patch_modules(child)


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        hint = "; for a pipeline, pass its .model" if hasattr(model, "model") else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return model.named_modules()


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, type[Patch]]]:
    for name, module in _modules(model):
        if kind := kind_for(module, LAYERS):
            yield name, module, kind


def _stack_around(model: nn.Module, name: str) -> Any:
    """The innermost transformers model that holds the layer called `name`."""
    while name:
        name = name.rpartition(".")[0]
        if isinstance(owner := model.get_submodule(name), PreTrainedModel):
            return owner
    return None
