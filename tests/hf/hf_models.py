"""Tiny transformers models with random weights, and the prompts that the tests give them."""

import copy
from functools import cache

import torch
import transformers
from support import ops_called

import hybridattn
from hybridattn.hf.api import LAYER_KINDS

VOCAB = 128
LINEAR, FULL, INDEXED = "linear_attention", "full_attention", "indexed_attention"

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,  # The default leaves attention nearly uniform, which hides faults.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# No two widths are equal, so that a swapped axis fails.
MLA = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
# Every token uses both experts, so that rounding cannot flip a routing decision.
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GROUPS = {**EXPERTS, "n_group": 1, "topk_group": 1}
DEEPSEEK = {**MLA, **GROUPS, "n_routed_experts": 2}
# With few index heads, many scores tie at the ReLU's zero, and stock breaks ties at random.
DSA = {**DEEPSEEK, "index_topk": 8, "index_head_dim": 16, "index_n_heads": 24}
SHARED_DSA = {**DSA, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
KDA = {"linear_head_dim": 16, "linear_num_heads": 4}
KDA_MLA = {**MLA, **GROUPS, "q_lora_rank": None, "num_local_experts": 2}
GDN = {
    "layer_types": [LINEAR, FULL],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN = {**GDN, "num_key_value_heads": 2, "head_dim": 32}
GROUPED = {"num_key_value_heads": 2, "head_dim": 24}
WINDOWS = {"layer_types": ["sliding_attention", FULL], "sliding_window": 6}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 2, "shared_expert_intermediate_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
QWEN4 = {
    **QWEN,
    "rope_parameters": MROPE,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
YARN = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 1024,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "max_position_embeddings": 4096,
}

MINICPM = ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")

FIELDS = {
    "axk1": DEEPSEEK,
    "axk2": DSA,
    "bailing_hybrid": {**KDA_MLA, "head_dim": 16, "layer_group_size": 2},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": {**DEEPSEEK, **YARN},
    "deepseek_v32": {**DSA, **YARN},
    "glm4_moe_lite": DEEPSEEK,
    "glm5_next": {**DSA, **KDA, "qk_rope_head_dim": 0, "index_kpool": 4, "layer_types": [LINEAR, INDEXED]},
    "glm_moe_dsa": SHARED_DSA,
    "hy_v4": SHARED_DSA,
    "kimi_k25": DEEPSEEK,
    "kimi_linear": {**KDA_MLA, **KDA, "layer_types": [LINEAR, FULL]},
    "longcat_flash": {
        **MLA,
        "num_layers": 1,
        "head_dim": 8,
        "ffn_hidden_size": 96,
        "expert_ffn_hidden_size": 32,
        "n_routed_experts": 2,
        "zero_expert_num": 1,
        "moe_topk": 3,
    },
    "minicpm3": MLA,
    "mistral4": DEEPSEEK,
    "olmo_hybrid": GDN,
    "qwen3_5": {**QWEN, "rope_parameters": MROPE},
    "qwen3_5_moe": {**QWEN, **QWEN_EXPERTS, "rope_parameters": MROPE},
    "qwen3_next": {**QWEN, **QWEN_EXPERTS},
    "youtu": MLA,
    "sarvam_mla": {**DEEPSEEK, "q_lora_rank": None},
    "hy_v4_vl": {**SHARED_DSA, "rope_parameters": {**MROPE, "partial_rotary_factor": 1.0}},
    **dict.fromkeys(MINICPM, QWEN | {"model_type": "qwen3_5_text", "rope_parameters": MROPE}),
    "qwen4": QWEN4,
    "qwen4_moe": {**QWEN4, **QWEN_EXPERTS},
    "qwen4_exp": {**QWEN4, **QWEN_EXPERTS},
    "minimax_m3_vl": {
        **GROUPED,
        "layer_types": [FULL, INDEXED],
        "mlp_layer_types": ["dense", "sparse"],
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 32,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "partial_rotary_factor": 0.5,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 3,
        "index_topk_blocks": 3,
    },
    "deepseek_v4": {
        **EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", CSA, HCA],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {CSA: 4, HCA: 8},
        "n_routed_experts": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 12,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "sliding_window": 6,
        "index_topk": 2,
        "index_head_dim": 16,
        "index_n_heads": 24,
    },
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 6},
    "gemma3": {**GROUPED, **WINDOWS},
    "glm": GROUPED,
    "gpt_oss": {**GROUPED, **WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 2},
    "lara_mini": {**QWEN, **QWEN_EXPERTS},
    "mistral_large4": {**SHARED_DSA, "head_dim": 8, "no_rope_layers": [1, 1, 0]},
    "dots3_note": {**DSA, "head_dim": 8, "layer_types": [INDEXED, "sliding_attention"], "sliding_window": 6},
}
ALL = tuple(FIELDS)
# One of each mix of layers.
MAIN = ("kimi_linear", "qwen3_5", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm5_next")

TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {
    **dict.fromkeys(MINICPM, TOWER),
    "hy_v4_vl": {**TOWER, "out_hidden_size": 64, "max_image_size": 32},
    "glm5_next": {
        "depth": 1,
        "hidden_size": 16,
        "num_heads": 2,
        "intermediate_size": 16,
        "projection_intermediate_size": 16,
        "out_hidden_size": 64,
        "image_size": 28,
    },
    "mistral_large4": TOWER,
    "kimi_k25": TOWER,
}


def build(name, dtype=torch.float32, **overrides):
    fields = copy.deepcopy({**COMMON, **FIELDS[name], **overrides})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if name in VISION:
            config = transformers.CONFIG_MAPPING[name](text_config=fields, vision_config=dict(VISION[name]))
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        else:
            text = f"{name}_text"
            config = transformers.CONFIG_MAPPING[text if text in transformers.CONFIG_MAPPING else name](
                **fields
            )
            prefix = type(config).__name__.removesuffix("Config").removesuffix("Text")
            # A model type may have no classes of its own.
            own = getattr(transformers, f"{prefix}ForCausalLM", None)
            model = (own or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])._from_config(
                config, dtype=dtype
            )
        with torch.no_grad():
            # These start out constant, which hides faults; a zero embedding also makes all index scores tie.
            for key, parameter in model.named_parameters():
                if key.endswith(
                    (
                        "sinks",
                        "position_bias",
                        "compress_ape",
                        "compress_gate",
                        "norm.weight",
                        "dt_bias",
                        "tokens.weight",
                    )
                ):
                    parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model.eval()


def build_pair(name, **overrides):
    """A stock model and a patched one with the same weights."""
    stock = build(name, **overrides)
    return stock, hybridattn.patch(copy.deepcopy(stock))


shared_pair = cache(build_pair)  # For tests that change neither model.


def prompts(batch=2, tokens=22):
    return torch.randint(2, VOCAB, (batch, tokens), generator=torch.Generator().manual_seed(1))


def padding(ids, *hidden):
    """A mask that hides these slices of the last row."""
    mask = torch.ones_like(ids)
    for span in hidden:
        mask[-1, span] = 0
    return mask


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)


def kernels_used(model, **inputs):
    called = ops_called(lambda: model(prompts(), **inputs))
    return {name.removeprefix("hybridattn::") for name in called if name.startswith("hybridattn::")}


def reasons(model):
    """Why each kind of attention layer runs as stock."""
    return {x.kind: x.reason for x in hybridattn.patch_report(model) if x.kind in LAYER_KINDS}


def assert_same_text(actual, expected):
    ids = prompts()
    options = {"attention_mask": padding(ids, slice(5)), "max_new_tokens": 3, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    assert_same(*(model.generate(input_ids=ids, **options).logits for model in (actual, expected)))
