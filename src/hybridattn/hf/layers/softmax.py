"""What latent and grouped-query layers share. The stock forward runs, and only the attention is ours.

It runs on a stand-in for the layer, whose config names an attention function that is registered here. So
RoPE, norms, gates and the cache's update are the model's own, and the layer itself is never changed.
"""

import inspect
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import build_attention_mask_from_topk

from hybridattn.hf import allowed
from hybridattn.hf.allowed import STEP
from hybridattn.hf.batch import masks
from hybridattn.hf.batch.masks import Visibility
from hybridattn.hf.batch.packing import is_continuous_batch
from hybridattn.hf.batch.step import Step, step_of
from hybridattn.hf.blocks.rotary import with_fused_rotation
from hybridattn.hf.decoding import Decoding, prepare_first_token, served_rows, stored_rows
from hybridattn.hf.growing import let_grow
from hybridattn.hf.patches import Patch, patch_of
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import assigns_to_self, family_of, names_in, only_appends_to_cache, parameters_of

# transformers builds no dense mask from a selection for an implementation with "flash" in its name.
_IMPLEMENTATION = "hybridattn_flash"
_TENSOR = frozenset([Tensor])


class _Config:
    """The layer's live config, except that it names our attention function."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


class _StandIn:
    """The layer, for the length of one call."""

    def __init__(self, module: Any, patch: "SoftmaxLayer", *, as_stock: bool) -> None:
        if not torch.compiler.is_compiling():  # This only saves going through two `__getattr__`s.
            self.__dict__.update(module.__dict__)
            self.__dict__.update(module._modules)
        self.config = _Config(module.config)
        self._layer, self._patch, self._as_stock = module, patch, as_stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def expand_kv(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rope


class SoftmaxLayer(Patch):
    tells = True
    serves_gpus: ClassVar[bool] = True

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        forward = type(module).forward
        if family_of(forward) is None:
            return "its forward is not transformers' own"
        names = names_in(forward)
        if not names >= {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} or "super" in names:
            return "it calls its attention in an unknown way"
        return "its forward changes the layer" if assigns_to_self(forward) else None

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.file = inspect.unwrap(self.stock_forward).__module__
        # Reading `layer_idx` in a call would make `torch.compile` compile each layer on its own.
        types = getattr(module.config, "layer_types", None) or ()
        self.layer_type = types[module.layer_idx] if module.layer_idx in range(len(types)) else None
        # Empty keys and values, shaped like those of the last one-token prompt.
        self.no_rows: tuple[Tensor, Tensor] | None = None

    def attend(
        self,
        module: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Visibility,
        keywords: dict[str, Any],
    ) -> Tensor:
        """query [B,T,H,K] over the cache's two tensors, [B,S,G,...], to the output [B,T,H,V]."""
        raise NotImplementedError

    def expand(self, module: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The cache's two tensors as stock attention takes them."""
        return keys, values

    def input_obstacle(
        self, query: Tensor, keys: Tensor, values: Tensor, keywords: dict[str, Any]
    ) -> str | None:
        return (
            allowed.tensor_obstacle(query)
            or allowed.tensor_obstacle(keys)
            or allowed.keyword_obstacle(keywords)
        )

    def obstacle(self, module: Any) -> str | None:
        if module.training and (getattr(module, "attention_dropout", 0) or 0) > 0:
            return "it is training with attention dropout"
        if module.__dict__.get("attn_logit_softcapping") is not None:
            return "it caps its logits"
        if getattr(module, "is_causal", True) is not True:
            return "it is not causal"
        return allowed.attention_obstacle(self.file, module.config._attn_implementation)

    def may_replay(self, module: Any) -> bool:
        dense = getattr(module, "indexer", None) is None and "prev_topk_indices" not in parameters_of(
            self.stock_forward
        )
        return dense and self.why_stock(module) is None and only_appends_to_cache(self.stock_forward)

    def decoding(self, module: Any, hidden: Tensor, step: Step, keywords: dict[str, Any]) -> Decoding | None:
        """The state of this call, if it has one token for each sequence and would read no mask."""
        cache, tables = keywords["cache"], keywords.get("position_embeddings")
        tables = () if tables is None else tables
        if type(tables) is not tuple or not _TENSOR.issuperset(map(type, tables)):
            return None
        if type(cache) is ServedCache:
            return served_rows(cache, module, step.window_of(self.layer_type), tables)
        if step.tokens != 1 or not _is_stand_in(step, keywords.get("attention_mask")):
            return None
        if step.keys == 1 and self.no_rows is not None and self.no_rows[0].shape[0] == step.batch:
            prepare_first_token(cache, module.layer_idx, self.no_rows)
        return stored_rows(cache, module.layer_idx, step, step.window_of(self.layer_type), tables)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if type(cache) is ServedCache:
            kwargs[STEP] = cache.step
        elif cache is not None:
            let_grow(cache, module.layer_idx)
        forward = (
            self.stock_forward if torch.compiler.is_compiling() else with_fused_rotation(self.stock_forward)
        )
        return forward(_StandIn(module, self, as_stock=False), *args, **kwargs)

    def stock(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = kwargs.get(STEP)
        if step is not None and step.mask_skipped:
            return self.stock_forward(_StandIn(module, self, as_stock=True), *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)


def _attention(
    layer: _StandIn, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """query [B,H,T,K] and the cache's tensors [B,G,S,...] -> the output [B,T,H,V], and no weights."""
    module, patch, mask = layer._layer, layer._patch, attention_mask
    batch, _, tokens, _ = query.shape
    step = step_of(keywords, batch, tokens)
    seen = None
    if mask is not None and is_continuous_batch(keywords):
        keywords.pop("is_causal", None)  # It is False there, only to say that a causal mask is given.
    if not layer._as_stock:
        reason = patch.input_obstacle(query, keys, values, keywords) or _output_obstacle(
            module, patch, keywords
        )
        if reason is None:
            seen = _visibility(module, step, query, keys.shape[2], mask, keywords)
        if seen is None:
            if step.served is not None:
                raise step.served.refusal(module, reason)
            patch.tell(reason or "the kernels cannot express its attention mask")
    if seen is None:
        return _attend_as_stock(module, patch, step, query, keys, values, mask, keywords)

    if not torch.compiler.is_compiling() and step.keys == 1 and keys.is_cpu and not torch.is_grad_enabled():
        patch.no_rows = _without_rows(keys), _without_rows(values)
    tensors = [query.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)]
    dtype = attention_dtype(query)
    tensors = [x if x.dtype is dtype else x.to(dtype) for x in tensors]
    if seen.packed:
        tensors = [x.flatten(0, 1)[None] for x in tensors]
    out = patch.attend(module, tensors[0], tensors[1], tensors[2], seen, keywords)
    return out.reshape(batch, tokens, *out.shape[2:]) if seen.packed else out, None


def _without_rows(rows: Tensor) -> Tensor:
    batch, heads, _, width = rows.shape
    return rows.new_empty(batch, heads, 0, width)


def attention_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _output_obstacle(module: Any, patch: SoftmaxLayer, keywords: dict[str, Any]) -> str | None:
    config = module.config
    if keywords.get("output_attentions", config.output_attentions):
        return "it was called with output_attentions=True"
    has_sinks = "sinks" in module._parameters and module.sinks is not None
    if has_sinks or keywords.get("s_aux") is not None:
        used = allowed.attention_takes_sinks(patch.file, config._attn_implementation)
        if not used or keywords.get("s_aux") is None:
            return "it applies its attention sinks in an unknown way"
    return None


def _is_stand_in(step: Step, mask: Any) -> bool:
    return step.mask_skipped and isinstance(mask, Tensor) and mask.shape[-1] == 0


def _visibility(
    module: Any, step: Step, query: Tensor, keys: int, mask: Any, keywords: dict[str, Any]
) -> Visibility | None:
    if step.served is not None:
        window, indices = step.window_of(patch_of(module).layer_type), keywords.get("indices")
        return Visibility(
            {}, window=window, indices=indices, dense_below=step.dense_below, served=step.served
        )
    if _is_stand_in(step, mask):
        return step.visibility(query.device, keys, step.window_of(patch_of(module).layer_type))
    # SDPA and eager attention obey the mask alone, so this window is only what to look for in it.
    window, indices = keywords.get("sliding_window"), keywords.get("indices")
    if is_continuous_batch(keywords):
        plain = indices is None and window is None and getattr(module.config, "sliding_window", None) is None
        return _continuous_batch(step.tokens, keys, keywords) if plain else None
    if indices is not None:
        return _selection(step, query.device, keys, indices)
    if mask is not None:
        return step.read(mask, keys, window)
    if step.bounds is not None and keys == step.tokens:
        return step.visibility(query.device, keys, window)
    if module.config._attn_implementation != "sdpa" or not getattr(module.config, "is_causal", True):
        return None
    # To SDPA, no mask means that one query sees all keys, and that several queries are the first tokens.
    if step.tokens == 1 or step.tokens == keys:
        return masks.CAUSAL
    lengths = torch.full((step.batch,), step.tokens, device=query.device)
    return Visibility({"seq_lens": lengths}, step.tokens)


def _selection(step: Step, device: torch.device, keys: int, indices: Tensor) -> Visibility:
    """A selection already leaves out padding, later tokens and other sequences."""
    simple = step.keys == keys and (step.real is None or step.left_padded)
    causal = step.visibility(device, keys) if simple else None
    if causal is None or (causal.packed and (causal.max_seq_len or 0) > step.dense_below):
        return Visibility({}, indices=indices)
    if causal.packed:
        return causal
    return causal._replace(indices=indices, dense_below=step.dense_below)


def _continuous_batch(tokens: int, keys: int, keywords: dict[str, Any]) -> Visibility | None:
    queries, rows = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    # CUDA graphs pad the batch past its last boundary, and looking for that would break their capture.
    if not isinstance(rows, Tensor) or not rows.is_cpu or (int(queries[-1]), int(rows[-1])) != (tokens, keys):
        return None
    return Visibility({"cu_seqlens": queries, "cu_seqlens_k": rows}, int(rows.diff().max()))


def _attend_as_stock(
    module: Any,
    patch: SoftmaxLayer,
    step: Step,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Does what the stock forward left undone: the expansion, the mask and its own attention."""
    config, modeling = module.config, sys.modules[patch.file]
    implementation = config._attn_implementation
    keys, values = patch.expand(module, keys, values)
    keywords.pop(STEP, None)
    if keywords.get("indices") is not None:
        mask = build_attention_mask_from_topk(config, keywords["indices"], query, keys.shape[2])
    elif _is_stand_in(step, mask):
        mask = step.skipped_mask(
            query, keys.shape[2], step.window_of(patch_of(module).layer_type), implementation
        )
    attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, modeling.eager_attention_forward)
    return attend(module, query, keys, values, mask, **keywords)


AttentionInterface.register(_IMPLEMENTATION, _attention)
