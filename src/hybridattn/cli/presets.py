"""Slices of real models that need no download: a few layers with real attention widths and random weights."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    title: str
    model_type: str
    config: dict[
        str, Any
    ]  # Fields that differ from the defaults of the model type, which are its real sizes.
    tokens: int  # Short, because the stock model needs gigabytes for it.


def _slice(*layer_types: str) -> dict[str, Any]:
    """Small dense MLPs and a small vocabulary leave the time and the memory to the attention layers."""
    return {
        "num_hidden_layers": len(layer_types),
        "layer_types": list(layer_types),
        "mlp_layer_types": ["dense"] * len(layer_types),
        "intermediate_size": 1024,
        "vocab_size": 1024,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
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
}
