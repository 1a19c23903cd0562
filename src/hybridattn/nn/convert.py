"""`from_transformers`: a transformers attention layer as one of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hybridattn.nn.delta import GatedDeltaNet, KimiDeltaAttention
from hybridattn.nn.grouped import GroupedQueryAttention
from hybridattn.nn.indexer import IndexerConfig
from hybridattn.nn.latent import MultiHeadLatentAttention
from hybridattn.nn.rotary import Llama3Scaling, Pairing, Rope, Yarn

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
_GATED_DELTA_NETS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_QWEN3_NEXT = {"qk_norm": "offset", "output_gate": True, "window": None}
# The value holds the options that the layer's attributes do not show.
_GROUPED_LAYERS: dict[str, dict[str, Any]] = {
    "GptOssAttention": {"sinks": True},
    "LlamaAttention": {"window": None},
    "MistralAttention": {},
    "Qwen2Attention": {},
    "Qwen3Attention": {"qk_norm": "rms"},
    "Qwen3MoeAttention": {"qk_norm": "rms"},
    "Qwen3NextAttention": _QWEN3_NEXT,
    "Qwen3_5Attention": _QWEN3_NEXT,
    "Qwen3_5MoeAttention": _QWEN3_NEXT,
}

Converted = GatedDeltaNet | GroupedQueryAttention | KimiDeltaAttention | MultiHeadLatentAttention


def from_transformers(layer: nn.Module) -> Converted:
    """Builds the equal of a transformers attention layer. The two share their weights."""
    name = type(layer).__name__
    if name not in _BUILDERS:
        raise TypeError(f"layer is a {name}, but only these can be converted: {', '.join(sorted(_BUILDERS))}")
    if layer.training and getattr(layer, "attention_dropout", 0) > 0:
        raise ValueError("layer trains with attention_dropout, which is not supported; call .eval() first")
    if getattr(layer, "activation", "silu") not in ("silu", "swish"):
        raise ValueError(f"layer's convolution uses {layer.activation!r}, but only SiLU is supported")
    with torch.device("meta"):
        ours = _BUILDERS[name](layer, name)
    ours.load_state_dict(layer.state_dict(), assign=True)
    for key, parameter in layer.named_parameters():
        ours.get_parameter(key).requires_grad_(parameter.requires_grad)
    return ours.train(layer.training)


def _delta(layer: Any, name: str) -> KimiDeltaAttention:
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


def _gated_delta_net(layer: Any, _name: str) -> GatedDeltaNet:
    return GatedDeltaNet(
        layer.hidden_size,
        heads=layer.num_v_heads,
        key_heads=layer.num_k_heads,
        key_dim=layer.head_k_dim,
        value_dim=layer.head_v_dim,
        conv_size=layer.conv_kernel_size,
        fused_projections=hasattr(layer, "in_proj_qkvz"),
        norm_eps=layer.norm.variance_epsilon,
    )


def _grouped(layer: Any, name: str) -> GroupedQueryAttention:
    config = layer.config
    if not getattr(config, "is_causal", True):
        raise ValueError("layer's config has is_causal=False, but only causal attention is supported")
    window = getattr(layer, "sliding_window", getattr(config, "sliding_window", None))
    return GroupedQueryAttention(
        config.hidden_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_dim=layer.head_dim,
        rope=_rope(config, "halves"),
        rope_dim=_rope_dim(layer, name),
        bias=layer.q_proj.bias is not None,
        output_bias=layer.o_proj.bias is not None,
        scale=layer.scaling,
        norm_eps=config.rms_norm_eps,
        **{"window": window, **_GROUPED_LAYERS[name]},
    )


def _rope_dim(layer: Any, name: str) -> int:
    """The other classes turn whole heads, whatever their config says."""
    partial = _GROUPED_LAYERS[name] is _QWEN3_NEXT
    return int(
        layer.head_dim * (layer.config.rope_parameters.get("partial_rotary_factor", 1) if partial else 1)
    )


def _latent(layer: Any, name: str) -> MultiHeadLatentAttention:
    config = layer.config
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
    kind, yarn, llama3 = fields.get("rope_type", "default"), None, None
    if kind == "yarn":
        length = fields["original_max_position_embeddings"]
        names = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
        options = {name: fields[name] for name in names if fields.get(name) is not None}
        factor = fields["factor"] or config.max_position_embeddings / length
        yarn = Yarn(factor=factor, original_length=length, **options)
    elif kind == "llama3":
        llama3 = Llama3Scaling(
            factor=fields["factor"],
            original_length=fields["original_max_position_embeddings"],
            low_turns=fields["low_freq_factor"],
            high_turns=fields["high_freq_factor"],
        )
    elif kind != "default":
        raise ValueError(
            f"layer has the rope_type {kind!r}, but only 'default', 'yarn' and 'llama3' are supported"
        )
    return Rope(theta=fields["rope_theta"], pairing=pairing, yarn=yarn, llama3=llama3)


_BUILDERS: dict[str, Callable[[Any, str], Converted]] = {
    **dict.fromkeys(_DELTA_LAYERS, _delta),
    **dict.fromkeys(_GATED_DELTA_NETS, _gated_delta_net),
    **dict.fromkeys(_GROUPED_LAYERS, _grouped),
    **dict.fromkeys(_LATENT_LAYERS, _latent),
}
