"""Models with real widths and random weights, which need no download: whole ones, and slices of attention."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    title: str
    model_type: str
    config: dict[str, Any]  # Fields that differ from the model type's defaults, which are its real sizes.
    tokens: int  # Short, because the stock model needs gigabytes for it.


_NO_SPECIAL_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


def _slice(*layer_types: str) -> dict[str, Any]:
    """Small dense MLPs and a small vocabulary leave the time and the memory to the attention layers."""
    return {
        "num_hidden_layers": len(layer_types),
        "layer_types": list(layer_types),
        "mlp_layer_types": ["dense"] * len(layer_types),
        "intermediate_size": 1024,
        "vocab_size": 1024,
        **_NO_SPECIAL_TOKENS,
    }


_DELTA, _FULL, _SPARSE = "linear_attention", "full_attention", "indexed_attention"
_NARROW_DEEPSEEK = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 32}

DEFAULT_PRESET = "kda-mla"
PRESETS = {
    "kda-mla": Preset(
        "Kimi Linear, 3 KDA layers and 1 MLA layer",
        "kimi_linear",
        _slice(_DELTA, _DELTA, _DELTA, _FULL),
        1024,
    ),
    "gated-deltanet": Preset(
        "Qwen3.5, 2 Gated DeltaNet layers and 1 grouped-query layer",
        "qwen3_5_text",
        _slice(_DELTA, _DELTA, _FULL),
        1024,
    ),
    "mla": Preset(
        "DeepSeek-V3, 2 MLA layers with hidden size 2,048 and 32 heads",
        "deepseek_v3",
        _slice(_FULL, _FULL) | _NARROW_DEEPSEEK,
        2048,
    ),
    "dsa": Preset(
        "DeepSeek-V3.2, 1 DSA layer with hidden size 2,048, 32 heads and the full indexer",
        "deepseek_v32",
        _slice(_SPARSE) | _NARROW_DEEPSEEK,
        2560,
    ),
    "kda-dsa": Preset("GLM-5-Next, 1 KDA layer and 1 DSA layer", "glm5_next", _slice(_DELTA, _SPARSE), 512),
    "qwen4": Preset(
        "Qwen4, 1 Gated DeltaNet layer and 1 sparse grouped-query layer",
        "qwen4_text",
        _slice(_DELTA, _SPARSE)
        | {
            "num_attention_heads": 24,
            "indexer_n_heads": 4,
            "indexer_head_dim": 128,
            "partial_rotary_factor": 0.25,
        },
        3072,
    ),
    "minimax-m3": Preset(
        "MiniMax-M3, 1 sparse grouped-query layer",
        "minimax_m3_vl_text",
        _slice(_SPARSE) | {"dense_intermediate_size": 1024, "partial_rotary_factor": 0.5},
        2560,
    ),
    "deepseek-v4": Preset(
        "DeepSeek-V4-Flash, 1 CSA layer and 1 HCA layer",
        "deepseek_v4",
        _slice("compressed_sparse_attention", "heavily_compressed_attention")
        | {
            "mlp_layer_types": ["moe"] * 2,
            "intermediate_size": 256,
            "n_routed_experts": 2,
            "num_experts_per_tok": 2,
        },
        1024,
    ),
    "qwen3.5-0.8b": Preset(
        "Qwen3.5-0.8B, all of it",
        "qwen3_5_text",
        {
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
        384,
    ),
    "kimi-linear-moe": Preset(
        "Kimi Linear with experts: 4 of its 27 layers, 32 of its 256 experts, and 4/27 of its vocabulary",
        "kimi_linear",
        {
            "num_hidden_layers": 4,
            "layer_types": [_DELTA, _DELTA, _DELTA, _FULL],
            "mlp_layer_types": ["sparse"] * 4,
            "num_local_experts": 32,  # A token still uses 8.
            "vocab_size": 24320,  # The head keeps its share of the time.
            **_NO_SPECIAL_TOKENS,
        },
        384,
    ),
}
