"""Small checkpoints with random weights and the published models' head widths, but without experts."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 256
LINEAR, FULL = "linear_attention", "full_attention"
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,  # The default leaves attention nearly uniform, which hides faults.
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK = {**MLA, "q_lora_rank": 96, "first_k_dense_replace": 99}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
INDEXER = {"index_topk": 24, "index_head_dim": 128, "index_n_heads": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]}
GDN = {
    "layer_types": [LINEAR, FULL],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
FAMILIES = {
    "deepseek_v3": "DeepseekV3",
    "deepseek_v32": "DeepseekV32",
    "glm_moe_dsa": "GlmMoeDsa",
    "kimi_linear": "KimiLinear",
    "qwen3_5": "Qwen3_5",
    "qwen3_next": "Qwen3Next",
}
FIELDS = {
    "deepseek_v3": {**DEEPSEEK, "rope_parameters": YARN, "attention_bias": True},
    "deepseek_v32": {**DEEPSEEK, **INDEXER, "rope_parameters": YARN, "mlp_layer_types": ["dense"] * 2},
    "glm_moe_dsa": {
        **DEEPSEEK,
        **INDEXER,
        "num_hidden_layers": 3,
        "mlp_layer_types": ["dense"] * 3,
        "indexer_types": ["full", "shared", "full"],
    },
    "kimi_linear": {
        **MLA,
        "q_lora_rank": None,
        "layer_types": [LINEAR, FULL],
        "mlp_layer_types": ["dense"] * 2,
        "linear_head_dim": 128,
        "linear_num_heads": 4,
    },
    "qwen3_5": {**GDN, "rope_parameters": MROPE},
    "qwen3_next": {**GDN, "linear_value_head_dim": 64, "mlp_only_layers": [0, 1]},
}
# The publishers' fields, which vLLM reads and transformers does not write.
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
PUBLISHED = {
    "deepseek_v3": ROUTING,
    "deepseek_v32": ROUTING,
    "glm_moe_dsa": {**ROUTING, "indexer_rope_interleave": True, "index_topk_pattern": "FSF"},
    "kimi_linear": {"mla_use_nope": True, "first_k_dense_replace": 99},
}


def save(name, folder, **overrides):
    """Writes the checkpoint, and returns the model as transformers runs it."""
    torch.manual_seed(0)
    fields = json.loads(json.dumps({**COMMON, **FIELDS[name], **overrides}))
    # Not through the Auto classes, where vLLM registers configs of its own.
    model_class = getattr(transformers, f"{FAMILIES[name]}ForCausalLM")
    config = model_class.config_class(**fields)
    model = model_class(config).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # a memory long enough to outlast a chunk and a cached prefix
                parameter.uniform_(-6, -2)
            elif parameter.ndim == 1:  # Norms and biases start out constant, so ignoring one would pass.
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    path = folder / "config.json"
    published = {**json.loads(path.read_text()), **PUBLISHED.get(name, {})}
    if name == "kimi_linear":
        # transformers saves even a dense MLP under the name that the publisher keeps for experts.
        weights = load_file(folder / "model.safetensors")
        renamed = {key.replace("block_sparse_moe", "mlp"): weight.clone() for key, weight in weights.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
        published["linear_attn_config"] = {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "head_dim": config.linear_head_dim,
            "num_heads": config.linear_num_heads,
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
        }
    path.write_text(json.dumps(published))
    return model
