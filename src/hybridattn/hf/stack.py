"""The hook in front of a stack of decoder layers. It makes the `Step`, and saves building a T x S mask."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hybridattn.hf.delta import DeltaLayer
from hybridattn.hf.indexer import Indexer
from hybridattn.hf.latent import LatentAttention, wants_stock_attention
from hybridattn.hf.layer import family_of, has_own_forward, names_in
from hybridattn.hf.step import STEP, Step, is_continuous_batch, position_bounds, stated_bounds

# A stack that mentions any other mask may lay something over the causal one, so its masks are read.
_CAUSAL_MASK_NAMES = {
    "attention_mask",
    "create_causal_mask",
    "create_compression_mask",
    "create_recurrent_attention_mask",
    "create_sliding_window_causal_mask",
}


class StackHook:
    """A forward pre-hook. It keeps nothing between calls, so threads and checkpointing need no care."""

    def __init__(self, stack: nn.Module) -> None:
        forward = type(stack).forward
        mask_names = {name for name in names_in(forward) if "mask" in name or name == "block_sequence_ids"}
        self.parameter_names = list(inspect.signature(forward).parameters)[1:]
        self.is_causal = family_of(forward) is not None and mask_names <= _CAUSAL_MASK_NAMES
        self.softmax_layers = [module for module in stack.modules() if hasattr(module, "is_causal")]
        self.indexers = [x.indexer for x in self.softmax_layers if getattr(x, "indexer", None) is not None]
        self.delta_layers = [module for module in stack.modules() if DeltaLayer.kind_of(module)]
        self.is_hybrid = "create_recurrent_attention_mask" in mask_names
        self.can_skip_mask = bool(self.softmax_layers) and not (
            mask_names & {"create_compression_mask", "create_sliding_window_causal_mask"}
        )

    def __call__(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {**dict(zip(self.parameter_names[1:], args[1:])), **kwargs}
        inputs = args[0] if args else kwargs.get("input_ids")
        if inputs is None:
            inputs = kwargs.get("inputs_embeds")
        if (
            not isinstance(inputs, Tensor)
            or inputs.ndim < 2
            or not inputs.numel()
            or is_continuous_batch(kwargs)
        ):
            return None
        step = kwargs[STEP] = Step(*inputs.shape[:2])
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        self._find_packing(stack, step, cache, kwargs, inputs.device)
        if step.bounds is not None and not self._recurrent_layers_follow_step(stack):
            raise ValueError("packed sequences would leak through a recurrent layer that is not patched")
        if self.is_causal and getattr(stack.config, "is_causal", True):
            _find_padding(step, cache, kwargs.get("attention_mask"))
        if self.indexers:
            step.dense_below = min(x.dense_below() if isinstance(x, Indexer) else 0 for x in self.indexers)
        if step.keys is not None and self.can_skip_mask and self._needs_no_mask(stack, kwargs):
            # transformers passes a 4-D mask on untouched. With no columns, it cannot be used by mistake.
            kwargs["attention_mask"] = inputs.new_empty(step.batch, 1, step.tokens, 0, dtype=torch.bool)
            step.mask_skipped = True
        elif step.bounds is not None:
            self._separate_stock_layers(step, kwargs, inputs.device)
        return args[:1], kwargs

    def _needs_no_mask(self, stack: Any, kwargs: dict[str, Any]) -> bool:
        return (
            not wants_stock_attention(stack.config, kwargs)
            and all(isinstance(x, LatentAttention) and x.obstacle() is None for x in self.softmax_layers)
            and self._recurrent_layers_follow_step(stack)
        )

    def _recurrent_layers_follow_step(self, stack: Any) -> bool:
        if not self.is_hybrid:
            return True
        patched = [x for x in self.delta_layers if isinstance(x, DeltaLayer) and not has_own_forward(x)]
        return len(patched) >= stack.config.layer_types.count("linear_attention")

    def _find_packing(
        self, stack: Any, step: Step, cache: Any, kwargs: dict[str, Any], device: torch.device
    ) -> None:
        mask, positions = kwargs.get("attention_mask"), _text_positions(kwargs)
        step.bounds = stated_bounds(kwargs, step.batch, step.tokens)
        if step.bounds is not None:
            if cache is not None:
                raise ValueError("packed sequences (cu_seq_lens_q) cannot share a cache; pass no cache")
            if isinstance(mask, Tensor) and mask.ndim == 2:
                if not mask.all():
                    raise ValueError("packed sequences (cu_seq_lens_q) cannot have padding in attention_mask")
                kwargs["attention_mask"] = None
            if kwargs.get("position_ids") is None:
                ranges = [torch.arange(end - start, device=device) for _, start, end in step.spans()]
                kwargs["position_ids"] = torch.cat(ranges).view(step.batch, step.tokens)
        elif mask is None and cache is None and positions is not None and step.tokens > 1:
            caching = kwargs.get("use_cache")
            caching = getattr(stack.config, "use_cache", False) if caching is None else caching
            # With a cache, transformers reads a jump as a gap within one sequence. A fall cannot be that.
            if not caching or (positions.diff(dim=1) <= 0).any():
                step.bounds = position_bounds(positions, step.batch)
        if step.bounds is not None:
            kwargs["use_cache"] = False  # A cache would join the sequences again.

    def _separate_stock_layers(self, step: Step, kwargs: dict[str, Any], device: torch.device) -> None:
        """Makes sure that layers on the stock path see the same boundaries as the patched ones."""
        if not all(isinstance(x, Indexer) and x.obstacle() is None for x in self.indexers):
            if step.batch > 1:
                raise ValueError("a stock indexer separates packed sequences only in a batch of 1")
            kwargs["cu_seq_lens_q"] = torch.tensor(step.bounds, device=device)
        positions = _text_positions(kwargs)
        if (
            self.softmax_layers
            and kwargs.get("attention_mask") is None
            and (positions is None or position_bounds(positions, step.batch) != step.bounds)
        ):
            raise ValueError("position_ids must restart at each boundary in cu_seq_lens_q, and nowhere else")


def _text_positions(kwargs: dict[str, Any]) -> Tensor | None:
    positions = kwargs.get("position_ids")
    if positions is None or positions.ndim == 2:
        return positions
    # Multimodal positions have three axes of their own, which a row of text positions may precede.
    return positions[0] if positions.ndim == 3 and positions.shape[0] == 4 else None


def _find_padding(step: Step, cache: Any, mask: Any) -> None:
    cached = 0 if cache is None else _cached_tokens(cache)
    if cached is None:
        return
    keys = cached + step.tokens
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (step.batch, keys):
            return
        real = mask.bool()
        if torch.compiler.is_compiling():
            step.real = real
        elif not real.all():
            step.real, step.left_padded = real, bool((real[:, 1:] >= real[:, :-1]).all())
    step.keys = keys


def _cached_tokens(cache: Any) -> int | None:
    """None for a static cache, which counts on the device, and for a cache of an unknown kind."""
    if not isinstance(cache, Cache):
        return None
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            return None if hasattr(layer, "max_cache_len") else layer.get_seq_length()
    return None if cache.layers else 0
