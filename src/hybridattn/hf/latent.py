"""MLA and DSA layers. The stock forward runs, with its RoPE, scales and gates; only the attention is ours.

`expand_kv` hands the cached latents, unexpanded, to an attention function registered with transformers.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import build_attention_mask_from_topk
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hybridattn.hf import masks
from hybridattn.hf.caches import let_grow
from hybridattn.hf.layer import PatchedLayer, family_of, names_in, weight_obstacle
from hybridattn.hf.masks import Visibility
from hybridattn.hf.step import STEP, is_continuous_batch, step_of
from hybridattn.ops.latent_attention.api import latent_attention

# transformers builds no dense mask from a selection for an implementation with "flash" in its name.
_IMPLEMENTATION = "hybridattn_flash_latent"

_EXPANSION_ATTRIBUTES = {"kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}


class _LayerConfig:
    """The model's live config, except that it names our attention function."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, stock: Any) -> None:
        self.__dict__["stock"] = stock

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)


class LatentAttention(PatchedLayer):
    config: Any
    kv_b_proj: nn.Linear
    layer_idx: int
    training: bool

    @staticmethod
    def kind_of(module: Any) -> str | None:
        if not hasattr(module, "kv_b_proj"):
            return None
        sparse = getattr(module, "indexer", None) is not None or "prev_topk_indices" in _parameters(module)
        return "DSA" if sparse else "MLA"

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        forward, expand = type(module).forward, getattr(type(module), "expand_kv", None)
        if expand is None or "expand_kv" in vars(module) or None in (family_of(forward), family_of(expand)):
            return "its forward or expand_kv is not transformers' own"
        read = {name for name in names_in(expand) if hasattr(module, name)}
        if not read <= _EXPANSION_ATTRIBUTES or not {"expand_kv", "ALL_ATTENTION_FUNCTIONS"} <= names_in(
            forward
        ):
            return "it expands its latents in an unknown way"
        return None

    def obstacle(self) -> str | None:
        if self.training and getattr(self, "attention_dropout", 0) > 0:
            return "it is training with attention dropout"
        projection = self.kv_b_proj
        return weight_obstacle("kv_b_proj", projection, nn.Linear) or (
            None if projection.bias is None else "kv_b_proj has a bias"
        )

    def on_patch(self) -> None:
        self.config = _LayerConfig(self.config)

    def on_unpatch(self) -> None:
        self.config = self.config.stock

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        let_grow(kwargs.get("cache"), self.layer_idx)
        return self.stock_class.forward(self, *args, **kwargs)

    def expand_kv(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rope


def _parameters(module: Any) -> Any:
    return inspect.signature(getattr(module, "stock_class", type(module)).forward).parameters


def wants_stock_attention(config: Any, keywords: dict[str, Any]) -> bool:
    """Whether a call asks for something that the kernels do not do."""
    return bool(
        keywords.get("output_attentions", config.output_attentions)
        or keywords.get("is_causal") is False
        or keywords.get("softcap") is not None
        or keywords.get("position_bias") is not None
    )


def _attend(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """query [B,H,T,Kn+P], latent [B,1,S,R] and rope [B,1,S,P] -> the output [B,T,H,V] and no weights."""
    visibility = None
    if not (
        layer.obstacle() or keywords.get("dropout") or wants_stock_attention(layer.config.stock, keywords)
    ):
        visibility = _visibility(layer, query, latent.shape[2], mask, keywords)
    if visibility is None:
        return _attend_as_stock(layer, query, latent, rope, mask, keywords)

    weight, nope_dim = layer.kv_b_proj.weight, layer.qk_nope_head_dim
    batch, heads, tokens, width = query.shape
    tensors = [query.transpose(1, 2), latent.squeeze(1), rope.squeeze(1)]
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    tensors = [x if x.dtype is dtype else x.to(dtype) for x in tensors]
    if visibility.order is not None:
        tensors[1:] = [rows.gather(1, visibility.order[..., None].expand_as(rows)) for rows in tensors[1:]]
    if visibility.packed:
        tensors = [x.flatten(0, 1)[None] for x in tensors]
    query, latent, rope = tensors
    q_nope, q_rope = query.split_with_sizes([nope_dim, width - nope_dim], 3)
    key_up, value_up = weight.view(heads, -1, weight.shape[1]).split_with_sizes(
        [nope_dim, layer.v_head_dim], 1
    )
    out = latent_attention(
        q_nope,
        q_rope if width > nope_dim else None,
        (latent, rope),
        key_up,
        value_up,
        scale=keywords["scaling"],
        sinks=keywords.get("s_aux"),
        **visibility.keywords,
    )
    return out.reshape(batch, tokens, heads, -1) if visibility.packed else out, None


def _visibility(
    layer: Any, query: Tensor, keys: int, mask: Any, keywords: dict[str, Any]
) -> Visibility | None:
    batch, _, tokens, _ = query.shape
    window, indices = keywords.get("sliding_window"), keywords.get("indices")
    if is_continuous_batch(keywords):
        return _continuous_batch(tokens, keys, window, keywords) if indices is None else None
    step = step_of(keywords, batch, tokens)
    causal = step.visibility(query.device) if step.keys == keys and window is None else None
    if indices is not None:
        # A selection already leaves out padding, later tokens and other sequences.
        if causal is not None and causal.packed and causal.keywords["max_seq_len"] <= step.dense_below:
            return causal
        if causal is None or causal.packed or not (step.real is None or step.left_padded):
            return Visibility({"indices": indices})
        return Visibility({**causal.keywords, "indices": indices, "dense_below": step.dense_below})
    if causal is not None:
        return causal
    if mask is not None:
        return step.read(mask, keys, window)
    if step.bounds is not None and keys == tokens:
        packed = step.visibility(query.device)
        return packed._replace(keywords={**packed.keywords, "window": window})
    config = layer.config.stock
    if config._attn_implementation != "sdpa" or not getattr(config, "is_causal", True):
        return None
    # To sdpa, no mask means that one query sees all keys, and that several queries are the first tokens.
    if tokens == 1:
        return masks.CAUSAL
    return Visibility({"seq_lens": torch.full((batch,), tokens, device=query.device), "max_seq_len": tokens})


def _continuous_batch(
    tokens: int, keys: int, window: int | None, keywords: dict[str, Any]
) -> Visibility | None:
    queries, rows = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    # CUDA graphs pad the batch past its last boundary, and looking for that would break their capture.
    if window is not None or not queries.is_cpu or (int(queries[-1]), int(rows[-1])) != (tokens, keys):
        return None
    return Visibility({"cu_seqlens": queries, "cu_seqlens_k": rows, "max_seq_len": int(rows.diff().max())})


def _attend_as_stock(
    layer: Any, query: Tensor, latent: Tensor, rope: Tensor, mask: Any, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Does what the stock forward left undone: the expansion, the selection's mask and its own attention."""
    config, stock = layer.config.stock, layer.stock_class
    keys, values = stock.expand_kv(layer, latent, rope)
    keywords.pop(STEP, None)
    if keywords.get("indices") is not None:
        mask = build_attention_mask_from_topk(config, keywords["indices"], query, keys.shape[2])
    eager = sys.modules[stock.forward.__module__].eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
    return attend(layer, query, keys, values, mask, **keywords)


AttentionInterface.register(_IMPLEMENTATION, _attend)
