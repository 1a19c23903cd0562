"""`from_transformers`: a transformers attention layer as one of ours."""

from typing import Any

import torch
from torch import nn

from hybridattn.nn.delta import KimiDeltaAttention
from hybridattn.nn.indexer import IndexerConfig
from hybridattn.nn.latent import MultiHeadLatentAttention
from hybridattn.nn.rotary import Pairing, Rope, Yarn

# Classes are listed by name, because layers with the same weights can differ in what they compute.
# The value is the attribute of the forget gate that holds its lower bound.
_DELTA_LAYERS = {
    "KimiLinearDeltaAttention": None,
    "Glm5NextTextLinearAttention": "safe_gate_lower_bound",
    "BailingHybridDeltaAttention": "lower_bound",
}
_LATENT_LAYERS = {
    "AXK1Attention": "configured",
    "BailingHybridAttention": "neighbours",
    "DeepseekV2Attention": "neighbours",
    "DeepseekV3Attention": "configured",
    "DeepseekV32Attention": "neighbours",
    "Glm4MoeLiteAttention": "configured",
    "GlmMoeDsaAttention": "neighbours",
    "KimiLinearAttention": None,
    "MiniCPM3Attention": "halves",
    "YoutuAttention": "configured",
}
_INDEXER_PAIRINGS: dict[str, Pairing] = {"DeepseekV32Attention": "halves", "GlmMoeDsaAttention": "neighbours"}


def from_transformers(layer: nn.Module) -> KimiDeltaAttention | MultiHeadLatentAttention:
    """Builds the equal of a transformers attention layer. The two share their weights."""
    name = type(layer).__name__
    if name not in _DELTA_LAYERS and name not in _LATENT_LAYERS:
        known = ", ".join(sorted([*_DELTA_LAYERS, *_LATENT_LAYERS]))
        raise TypeError(f"layer is a {name}, but only these can be converted: {known}")
    with torch.device("meta"):
        ours = _delta(layer, name) if name in _DELTA_LAYERS else _latent(layer, name)
    ours.load_state_dict(layer.state_dict(), assign=True)
    for key, parameter in layer.named_parameters():
        ours.get_parameter(key).requires_grad_(parameter.requires_grad)
    return ours.train(layer.training)


def _delta(layer: Any, name: str) -> KimiDeltaAttention:
    if layer.activation not in ("silu", "swish"):
        raise ValueError(f"layer's convolution uses {layer.activation!r}, but only SiLU is supported")
    gate, bound = layer.forget_gate, _DELTA_LAYERS[name]
    return KimiDeltaAttention(
        layer.hidden_size,
        heads=layer.num_heads,
        head_dim=layer.head_dim,
        conv_size=layer.conv_kernel_size,
        lower_bound=getattr(gate, bound) if bound and getattr(gate, "safe_gate", True) else None,
        low_rank_gates=hasattr(gate, "f_a_proj"),
        norm_eps=layer.o_norm.variance_epsilon,
    )


def _latent(layer: Any, name: str) -> MultiHeadLatentAttention:
    config = layer.config
    if config.attention_dropout and layer.training:
        raise ValueError("layer trains with attention_dropout, which is not supported; call .eval() first")
    indexer: Any = None
    if name in _INDEXER_PAIRINGS:
        sizes = {"heads": config.index_n_heads, "head_dim": config.index_head_dim, "topk": config.index_topk}
        indexer = (
            "shared" if layer.indexer is None else IndexerConfig(**sizes, pairing=_INDEXER_PAIRINGS[name])
        )
    pairing: Any = _LATENT_LAYERS[name]
    if pairing == "configured":
        pairing = "neighbours" if config.rope_interleave else "halves"
    return MultiHeadLatentAttention(
        config.hidden_size,
        heads=layer.num_heads,
        latent_dim=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        query_rank=config.q_lora_rank,
        rope=pairing and _rope(config, pairing),
        indexer=indexer,
        bias=layer.o_proj.bias is not None,
        output_gate=hasattr(layer, "g_proj"),
        norm_eps=layer.kv_a_layernorm.variance_epsilon,
    )


def _rope(config: Any, pairing: Pairing) -> Rope:
    fields = config.rope_parameters
    kind, yarn = fields.get("rope_type", "default"), None
    if kind == "yarn":
        length = fields["original_max_position_embeddings"]
        names = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
        options = {name: fields[name] for name in names if fields.get(name) is not None}
        factor = fields["factor"] or config.max_position_embeddings / length
        yarn = Yarn(factor=factor, original_length=length, **options)
    elif kind != "default":
        raise ValueError(f"layer has the rope_type {kind!r}, but only 'default' and 'yarn' are supported")
    return Rope(theta=fields["rope_theta"], pairing=pairing, yarn=yarn)
