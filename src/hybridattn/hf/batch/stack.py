"""The hook in front of a stack of decoder layers. It makes the `Step`, and saves building a T x S mask."""

import inspect
from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor, nn

from hybridattn.hf import allowed
from hybridattn.hf.allowed import STEP
from hybridattn.hf.batch import packing
from hybridattn.hf.batch.masks import LINEAR
from hybridattn.hf.batch.step import Step, stand_in_mask
from hybridattn.hf.batch.survey import Survey
from hybridattn.hf.blocks.adapter import Adapter
from hybridattn.hf.blocks.decoder import DecoderLayer
from hybridattn.hf.blocks.replay import may_replay
from hybridattn.hf.growing import cached_tokens
from hybridattn.hf.kinds import patch_module
from hybridattn.hf.layers.latent import LatentAttention
from hybridattn.hf.patches import Patch, has_own_forward, patch_of
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import chains_its_layers, parameters_of
from hybridattn.ops.common.modes import unfollowed_mode

_HOOK = "hybridattn"  # its key among the stack's hooks


class Stack(Patch):
    """Runs as a hook, since others may replace the forward, and as the forward, since PEFT calls no hooks."""

    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "stack"

    def __init__(self, stack: Any) -> None:
        super().__init__(stack)
        self.parameter_names = parameters_of(type(stack).forward)
        self.takes_keywords = inspect.getfullargspec(inspect.unwrap(type(stack).forward)).varkw is not None
        self.survey = Survey(stack)

    def attach(self, attributes: dict[str, Any]) -> None:
        if not has_own_forward(cast(nn.Module, self.module())):
            super().attach(attributes)
        attributes["_forward_pre_hooks"][_HOOK] = prepare_step
        attributes["_forward_pre_hooks_with_kwargs"][_HOOK] = True

    def detach(self, attributes: dict[str, Any]) -> None:
        super().detach(attributes)
        for hooks in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
            attributes[hooks].pop(_HOOK, None)

    def why_stock(self, module: Any) -> str | None:
        return None  # Packed samples must be found under any mode.

    def forward(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        if STEP not in kwargs and patch_of(stack) is self:
            args, kwargs = prepare_step(stack, args, kwargs) or (args, kwargs)
        step = kwargs.get(STEP)
        if step is None or not may_replay(step.batch * step.tokens):
            return self.stock(stack, *args, **kwargs)
        step.queue.last_layer = _last_chained_layer(stack)
        try:
            return self.stock(stack, *args, **kwargs)
        finally:
            step.queue.finish()


def _last_chained_layer(stack: Any) -> Any:
    """The last decoder layer, if nothing but the next layer's patch can see any layer's result."""
    layers = stack._modules.get("layers")
    if type(layers) is not nn.ModuleList or not chains_its_layers(type(stack).forward):
        return None
    layers = list(layers._modules.values())
    whole = layers and len(layers) == stack.config.num_hidden_layers
    return layers[-1] if whole and all(map(DecoderLayer.is_reached_directly, layers)) else None


def prepare_step(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    patch = patch_of(stack)
    kwargs = {**dict(zip(patch.parameter_names[1:], args[1:])), **kwargs}
    inputs = args[0] if args else kwargs.get("input_ids")
    if inputs is None:
        inputs = kwargs.get("inputs_embeds")
    if (
        not isinstance(inputs, Tensor)
        or inputs.ndim < 2
        or 0 in inputs.shape
        or packing.is_continuous_batch(kwargs)
    ):
        return None
    if not torch.compiler.is_compiling() and not patch.survey.is_current():
        patch.survey = Survey(stack)
        for adapter in filter(Adapter.kind_of, stack.modules()):  # They are often added after `patch`.
            patch_module(adapter)
    survey, config, in_mode = patch.survey, stack.config, unfollowed_mode() is not None
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    step = Step(*inputs.shape[:2])
    if type(cache) is ServedCache:
        return args[:1], kwargs | _served_keywords(stack, survey, step, cache)
    if step.tokens > 1:
        _find_packing(survey, config, step, cache, kwargs, inputs.device)
    if in_mode and step.bounds is None:
        return None
    if patch.takes_keywords:
        kwargs[STEP] = step

    causal = kwargs.get("is_causal", getattr(config, "is_causal", True)) is not False
    if survey.is_causal and causal and survey.masks_are_private() and not inputs.is_meta:
        _find_padding(step, cache, kwargs.get("attention_mask"))
    if survey.indexers:
        step.dense_below = min(_dense_below(x) for x in survey.indexers)
    if step.keys is not None and survey.can_skip_mask and _needs_no_mask(survey, step, config, inputs):
        kwargs["attention_mask"], step.mask_skipped = (
            stand_in_mask(step.batch, step.tokens, inputs.device),
            True,
        )
        _find_windows(survey, config, step)
    elif step.keys is not None and survey.whole_layers and _takes_ready_masks(survey, step, config, inputs):
        kwargs["attention_mask"], step.mask_skipped = (
            step.ready_masks(config.layer_types, inputs.device),
            True,
        )
        if step.bounds is not None and kwargs.get("position_ids") is None:
            kwargs["position_ids"] = step.positions(inputs.device)
    elif step.bounds is not None:
        if not causal and kwargs.get("attention_mask") is None:
            raise ValueError("packed sequences would leak through attention that is not causal")
        _separate_stock_layers(survey, step, kwargs, inputs.device)
    return args[:1], kwargs


def _find_windows(survey: Survey, config: Any, step: Step) -> None:
    if survey.has_windows:
        step.window, step.windows_by_type = config.sliding_window, survey.windows_by_type


def _served_keywords(stack: Any, survey: Survey, step: Step, cache: ServedCache) -> dict[str, Any]:
    """A `HybridCache` keeps its sequences apart by itself, so no mask is made."""
    step.served, cache.step = cache, step
    step.dense_below = min(map(_dense_below, survey.indexers), default=0)
    _find_windows(survey, stack.config, step)
    # A stack that takes a dict of ready-made masks might not pass the caller's stand-in on untouched.
    return {STEP: step, "attention_mask": defaultdict(type(None))} if "dict" in survey.names else {STEP: step}


def _is_patched(module: Any) -> bool:
    return patch_of(module) is not None and not has_own_forward(module)


def _dense_below(indexer: Any) -> int:
    return patch_of(indexer).dense_below(indexer) if _is_patched(indexer) else 0


def _needs_no_mask(survey: Survey, step: Step, config: Any, inputs: Tensor) -> bool:
    implementation = config._attn_implementation
    if not allowed.masks_are_stock(implementation) or not all(map(_is_patched, survey.delta_layers)):
        return False
    # For packed samples a patched layer builds the mask itself, since transformers' may miss boundaries.
    makes_its_own = step.bounds is not None and implementation in ("sdpa", "eager")
    for layer in survey.softmax_layers:
        patch = patch_of(layer)
        if patch is None or type(layer).forward is not patch.stock_forward:
            return False
        if not makes_its_own and (patch.obstacle(layer) or not (inputs.is_cpu or patch.serves_gpus)):
            return False
    return windows_are_known(survey, config)


def _takes_ready_masks(survey: Survey, step: Step, config: Any, inputs: Tensor) -> bool:
    known = config._attn_implementation in ("sdpa", "eager") and "dict" in survey.names
    return known and _needs_no_mask(survey, step, config, inputs)


def windows_are_known(survey: Survey, config: Any) -> bool:
    """Whether each patched layer knows which of the stack's masks it would be given."""
    if not survey.windows_by_type:
        return not survey.has_windows or "sliding_window" in survey.names
    types = [x for x in config.layer_types if x != LINEAR]
    return types == [patch_of(layer).layer_type for layer in survey.softmax_layers]


def _find_packing(
    survey: Survey, config: Any, step: Step, cache: Any, kwargs: dict[str, Any], device: torch.device
) -> None:
    mask: Any = kwargs.get("attention_mask")
    shape = step.batch, step.tokens
    flat = isinstance(mask, Tensor) and mask.ndim == 2
    step.bounds = packing.stated_bounds(kwargs, *shape)
    if step.bounds is not None:
        if flat and not mask.all():
            raise ValueError("packed sequences (cu_seq_lens_q) cannot have padding in attention_mask")
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = step.positions(device)
        elif any(not LatentAttention.kind_of(x) for x in survey.softmax_layers) and (mask is None or flat):
            _expect_restarts(step, packing.text_positions(kwargs["position_ids"]))
    elif mask is None or (flat and mask.shape[0] == step.batch and mask.shape[1] >= step.tokens):
        caching = kwargs.get("use_cache")
        caching = getattr(config, "use_cache", False) if caching is None else caching
        step.bounds = packing.implied_bounds(
            {**kwargs, "use_cache": caching}, *shape, cached=cache is not None
        )
    elif (
        isinstance(mask, Tensor)
        and mask.ndim == 4
        and cache is None
        and survey.delta_layers + survey.other_mixers
    ):
        step.bounds = packing.block_bounds(mask, *shape)  # Attention layers read the mask themselves.
    if step.bounds is None:
        return
    if cache is not None:
        raise ValueError("packed sequences cannot share a cache; pass no cache")
    if survey.other_mixers:
        raise ValueError(
            f"packed sequences would leak through {survey.other_mixers[0]}, which is not patched"
        )
    if not all(map(_is_patched, survey.delta_layers)):
        raise ValueError("packed sequences would leak through a recurrent layer that is not patched")
    if not all(map(_is_patched, survey.whole_layers)):
        raise ValueError(
            "packed sequences would leak through a sparse or compressed layer that is not patched"
        )
    kwargs["use_cache"] = False  # A cache would join the sequences again.
    if flat:
        kwargs["attention_mask"] = None


def _expect_restarts(step: Step, positions: Tensor | None) -> None:
    if positions is not None and packing.position_bounds(positions, step.batch) != step.bounds:
        raise ValueError(
            "position_ids must restart at each boundary of the packed sequences, and nowhere else"
        )


def _separate_stock_layers(survey: Survey, step: Step, kwargs: dict[str, Any], device: torch.device) -> None:
    """Makes sure that the masks that transformers builds have the same boundaries as the patched layers."""
    if not all(_is_patched(x) and patch_of(x).status(x) is None for x in survey.indexers):
        if step.batch > 1:
            raise ValueError("a stock indexer separates packed sequences only in a batch of 1")
        kwargs["cu_seq_lens_q"] = torch.tensor(step.bounds, device=device)
    if kwargs.get("attention_mask") is not None or survey.only_selects:
        return
    positions = kwargs.get("position_ids")
    if positions is None:
        positions = step.positions(device)
    elif packing.text_positions(positions) is None:
        positions = torch.cat([step.positions(device)[None], positions.expand(-1, step.batch, -1)])
    kwargs["position_ids"] = positions
    _expect_restarts(step, packing.text_positions(positions))
    if not survey.masks_follow_positions:
        raise ValueError("packed sequences would leak through this model's attention masks")


def _find_padding(step: Step, cache: Any, mask: Any) -> None:
    cached = 0 if cache is None else cached_tokens(cache)
    if cached is None:
        return
    keys = cached + step.tokens
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (step.batch, keys):
            return
        step.find_padding(mask)
    step.keys = keys
