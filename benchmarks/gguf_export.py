"""Writes the whole-model presets as GGUF files, so that llama.cpp runs the very shapes that we do."""

import re

import gguf
import torch

# transformers' name inside a layer, less ".weight" -> llama.cpp's
_QWEN_NAMES = {
    "input_layernorm": "attn_norm.weight",
    "post_attention_layernorm": "post_attention_norm.weight",
    **{f"mlp.{part}_proj": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm.weight" for part in "qk"},
    "self_attn.o_proj": "attn_output.weight",
    "linear_attn.in_proj_qkv": "attn_qkv.weight",
    "linear_attn.in_proj_z": "attn_gate.weight",
    "linear_attn.in_proj_a": "ssm_alpha.weight",
    "linear_attn.in_proj_b": "ssm_beta.weight",
    "linear_attn.conv1d": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm.weight",
    "linear_attn.out_proj": "ssm_out.weight",
}
_KIMI_NAMES = {
    "input_layernorm": "attn_norm.weight",
    "post_attention_layernorm": "ffn_norm.weight",
    "mlp.gate": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp.weight" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj": f"attn_{part}.weight" for part in "qkv"},
    "self_attn.o_proj": "attn_output.weight",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa.weight",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm.weight",
    **{f"self_attn.forget_gate.f_{part}_proj": f"ssm_f_{part}.weight" for part in "ab"},
    **{f"self_attn.g_{part}_proj": f"ssm_g_{part}.weight" for part in "ab"},
    "self_attn.b_proj": "ssm_beta.weight",
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm.weight",
}
_OUTER_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
# llama.cpp wants these in float32, like every vector.
_FLOAT32 = re.compile(r"conv1d|ssm_a$|ffn_gate_inp")


def _qwen_settings(config):
    rotary = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    return {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": rotary,
        "rope.dimension_sections": [len(range(axis, rotary // 2, 3)) for axis in range(3)] + [0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _kimi_settings(config):
    return {
        "attention.head_count_kv": [int(kind == "full_attention") for kind in config.layer_types],
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "kda.head_dim": config.linear_head_dim,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }


def _qwen_tensors(name, weight, _config):
    return {_QWEN_NAMES[name]: weight.squeeze(1) if name.endswith("conv1d") else weight}


def _kimi_tensors(name, weight, config):
    if name == "mlp.experts.gate_up_proj":
        return dict(zip(("ffn_gate_exps.weight", "ffn_up_exps.weight"), weight.chunk(2, 1)))
    if name == "self_attn.conv1d":
        return {f"ssm_conv1d_{part}.weight": taps[None] for part, taps in zip("qkv", weight.chunk(3))}
    if name == "self_attn.kv_b_proj":  # llama.cpp uses the absorbed form only if it gets the two halves.
        by_head = weight.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    return {_KIMI_NAMES[name]: weight}


_ARCHITECTURES = {
    "qwen3_5_text": ("qwen35", _qwen_settings, _qwen_tensors),
    "kimi_linear": ("kimi-linear", _kimi_settings, _kimi_tensors),
}


def _tensors(model, convert):
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if name.endswith("A_log"):
            weight = -weight.float().exp()
        elif type(owner).__name__ == "Qwen3_5RMSNorm":  # It stores its scale less one.
            weight = weight.float() + 1
        yield from _renamed(name, weight, convert, model.config)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            yield from _renamed(name, bias, convert, model.config)


def _renamed(name, weight, convert, config):
    if name in _OUTER_NAMES:
        return [(_OUTER_NAMES[name], weight)]
    _, _, layer, inner = name.removesuffix(".weight").split(".", 3)
    return [(f"blk.{layer}.{new}", part) for new, part in convert(inner, weight, config).items()]


@torch.no_grad()
def export(model, path):
    """Writes a bfloat16 model, without a tokenizer."""
    config = model.config
    architecture, own_settings, convert = _ARCHITECTURES[config.model_type]
    settings = own_settings(config) | {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](f"{architecture}.{key}", value)
    for name, weight in _tensors(model, convert):
        if weight.ndim == 1 or _FLOAT32.search(name):
            writer.add_tensor(name, weight.detach().float().contiguous().numpy())
        else:
            bits = weight.detach().contiguous().view(torch.uint16).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
