"""The layers against the transformers layers whose weights they load, on random weights."""

from importlib import import_module

import pytest
import torch
from support import assert_close

from hybridattn.cache import HybridCache
from hybridattn.nn import GatedDeltaNet, GroupedQueryAttention, KimiDeltaAttention, from_transformers

transformers = pytest.importorskip("transformers")

LINEAR, FULL = "linear_attention", "full_attention"
# All widths differ, so that a swapped axis fails. With few index heads, scores would tie at zero.
COMMON = {
    "vocab_size": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "max_position_embeddings": 256,
    "kv_lora_rank": 20,
    "q_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
}
DENSE = {"first_k_dense_replace": 2}
MLPS = {"mlp_layer_types": ["dense", "dense"]}
SPARSE = {**MLPS, "index_topk": 5, "index_head_dim": 12, "index_n_heads": 16}
DELTA = {**MLPS, "linear_head_dim": 6, "linear_num_heads": 2}
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
SLIDING = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention", FULL]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
GATED = {
    **GROUPED,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}


def yarn(**fields):
    stretch = {"factor": 4.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **stretch, **fields}}


CASES = {
    "kimi_linear": ("kimi_linear", {**DELTA, "q_lora_rank": None, "layer_types": [LINEAR, FULL]}),
    "bailing_hybrid": ("bailing_hybrid", {**MLPS, "head_dim": 6, "layer_group_size": 2}),
    "bailing_hybrid softplus": ("bailing_hybrid", {**MLPS, "head_dim": 6, "kda_safe_gate": False}),
    "deepseek_v2": ("deepseek_v2", {**DENSE, "q_lora_rank": None, **yarn(truncate=False, beta_fast=4.0)}),
    "deepseek_v3": ("deepseek_v3", {**DENSE, **yarn(mscale=1.0, mscale_all_dim=0.707)}),
    "deepseek_v3 halves": ("deepseek_v3", {**DENSE, "rope_interleave": False, "attention_bias": True}),
    "deepseek_v32": ("deepseek_v32", {**SPARSE, **yarn(mscale=1.0, mscale_all_dim=1.0)}),
    "glm_moe_dsa": ("glm_moe_dsa", {**SPARSE, "indexer_types": ["full", "shared"]}),
    "glm4_moe_lite": ("glm4_moe_lite", {**MLPS, **yarn(attention_factor=1.5)}),
    "minicpm3": ("minicpm3", {}),
    "youtu": ("youtu", {}),
    "axk1": ("axk1", DENSE),
    "llama": ("llama", {**GROUPED, "attention_bias": True}),
    "llama 3": (
        "llama",
        {**GROUPED, "rope_parameters": {**LLAMA3, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 5}),
    "qwen2": ("qwen2", {**SLIDING, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**SLIDING, "use_sliding_window": True, **yarn()}),
    "qwen3_moe": ("qwen3_moe", {**GROUPED, **EXPERTS}),
    "gpt_oss": (
        "gpt_oss",
        {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 1, **yarn(truncate=False)},
    ),
    "qwen3_next": ("qwen3_next", {**GATED, **EXPERTS}),
    "qwen3_5": ("qwen3_5_text", GATED),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**GATED, **EXPERTS, "linear_value_head_dim": 6}),
}


def build(model_type, fields):
    return randomised(
        transformers.AutoModel.from_config(transformers.CONFIG_MAPPING[model_type](**COMMON | fields))
    )


def randomised(module):
    """Norms and gates start out constant, so ignoring them would pass."""
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    return module.eval()


def recorded_calls(model, positions):
    """(layer, input, output) of each attention layer."""
    calls = []

    def record(layer, args, keywords, out):
        calls.append(
            (layer, args[0] if args else keywords["hidden_states"], out[0] if isinstance(out, tuple) else out)
        )

    for module in model.modules():
        if type(module).__name__.endswith(("Attention", "DeltaNet")):
            module.register_forward_hook(record, with_kwargs=True)
    model(inputs_embeds=torch.randn(2, positions.shape[1], 24), position_ids=positions, use_cache=False)
    return calls


def run(layer, x, selection, positions, cache=None):
    if isinstance(layer, KimiDeltaAttention | GatedDeltaNet):
        return layer(x, cache=cache), selection
    if isinstance(layer, GroupedQueryAttention):
        return layer(x, cache=cache, positions=positions), selection
    return layer(x, cache=cache, positions=positions, selection=selection, return_selection=True)


@pytest.mark.parametrize("case", CASES)
def test_layers_reproduce_transformers_whole_and_through_the_cache(case):
    positions = torch.arange(7, 30)[None]
    calls = recorded_calls(build(*CASES[case]), positions)
    layers = [from_transformers(layer) for layer, _, _ in calls]
    assert len(layers) == 2
    selection = None
    for layer, (_, x, expected) in zip(layers, calls):
        out, selection = run(layer, x, selection, positions)
        assert_close(out, expected)

    cache = HybridCache([layer.cache_spec for layer in layers], pages=8, page_size=4, max_sequences=1)
    sequence = cache.add()
    for span in slice(0, 13), slice(13, 14), slice(14, 23):
        with cache.step({sequence: range(span.start, span.stop)}) as batch:
            for index, (layer, (_, x, expected)) in enumerate(zip(layers, calls)):
                out, selection = run(layer, x[:1, span], selection, positions[:, span], batch.layer(index))
                assert_close(out, expected[:1, span])


@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_glm5_next_delta_layer(lower_bound):
    modeling = import_module("transformers.models.glm5_next.modeling_glm5_next")
    fields = {**COMMON, **DELTA, "qk_rope_head_dim": 0, "layer_types": [LINEAR] * 2}
    config = transformers.Glm5NextTextConfig(**fields, linear_lower_bound=lower_bound)
    theirs, x = randomised(modeling.Glm5NextTextLinearAttention(config, 0)), torch.randn(2, 70, 24)
    assert_close(from_transformers(theirs)(x), theirs(x))


def test_a_state_dict_loads_into_a_layer_made_by_hand_and_conversion_copies_nothing():
    theirs, x, expected = recorded_calls(build(*CASES["kimi_linear"]), torch.arange(9)[None])[0]
    ours = KimiDeltaAttention(24, heads=2, head_dim=6)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), expected)
    converted = from_transformers(theirs)
    assert converted.q_proj.weight.data_ptr() == theirs.q_proj.weight.data_ptr()
    assert not converted.q_proj.weight.requires_grad


def test_layers_that_compute_something_else_are_refused():
    with pytest.raises(TypeError, match="is a Linear, but only these"):
        from_transformers(torch.nn.Linear(2, 2))
    linear_rope = {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}
    with pytest.raises(ValueError, match="rope_type 'linear'"):
        from_transformers(build("youtu", linear_rope).layers[0].self_attn)
