"""The rest of a patched model: projections, norms, RoPE, MLPs, experts, routers and residuals."""

import copy
import sys

import pytest
import torch
import transformers
from hf_models import ALL, VOCAB, build, build_pair
from support import assert_close, ops_called, relative_error
from torch import nn
from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward

import hybridattn

ROUTED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def prompt(tokens=9):
    return torch.randint(2, VOCAB, (2, tokens))


def kernels_of(model, ids):
    names = ops_called(lambda: model(ids))
    return {name.removeprefix("hybridattn::") for name in names if name.startswith("hybridattn::")}, names


def assert_like_stock(stock, patched, ids):
    torch.testing.assert_close(patched(ids).logits, stock(ids).logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("tokens", [1, 15])
def test_inference_equals_stock(name, tokens):
    assert_like_stock(*build_pair(name), prompt(tokens))


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("qwen3_5", {}, {"mlp"}),
        ("deepseek_v3", ROUTED, {"mlp", "rotate", "route", "mix_experts"}),
        ("deepseek_v3", {**ROUTED, "rope_interleave": False, "norm_topk_prob": False}, {"rotate", "route"}),
        ("qwen3_next", {"num_experts": 8}, {"mlp", "route", "mix_experts"}),
        ("kimi_linear", {"num_local_experts": 8}, {"mlp", "route", "mix_experts"}),
    ],
)
def test_kernels_run_the_whole_model(name, fields, expected):
    stock, patched = build_pair(name, **fields)
    assert_like_stock(stock, patched, ids := prompt())
    ours, names = kernels_of(patched, ids)
    assert ours >= expected | {"linear", "rms_norm"}
    assert not names & {"aten::linear", "aten::silu", "aten::topk", "aten::rsqrt"}


LOW_LIMIT = {"swiglu_limit": 0.4}  # The usual ones are never reached by such small weights.
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}


@pytest.mark.parametrize(
    ("name", "fields", "kernels"),
    [
        ("gemma3", {}, {"mlp"}),
        ("glm", {}, {"mlp"}),  # Its gate and up are one projection.
        ("deepseek_v4", LOW_LIMIT, {"mlp", "mix_experts"}),
        ("minimax_m3_vl", LOW_LIMIT | SPARSE, {"mlp", "mix_experts"}),
        ("glm5_next", LOW_LIMIT | SPARSE, {"mlp", "mix_experts"}),
        ("hy_v4", LOW_LIMIT, {"mlp", "mix_experts"}),
        (
            "bailing_hybrid",
            {"swiglu_limits": [0.4] * 2, "swiglu_limits_shared": [0, 0.4]} | SPARSE,
            {"mlp", "mix_experts"},
        ),
    ],
)
def test_other_activations_run_on_the_kernels(name, fields, kernels):
    (stock, patched), ids = build_pair(name, **fields), prompt()
    assert_like_stock(stock, patched, ids)
    assert kernels_of(patched, ids)[0] >= kernels
    with torch.enable_grad():
        for model in (stock, patched):
            model(ids, labels=ids).loss.backward()
    theirs, ours = ([x.grad for x in model.parameters() if x.grad is not None] for model in (stock, patched))
    assert_close(torch.cat([x.flatten() for x in ours]), torch.cat([x.flatten() for x in theirs]), 1e-4)


@pytest.mark.parametrize(
    ("setting", "value"), [("swiglu_limit", 0.2), ("swiglu_limit", torch.tensor(0.2)), ("swiglu_alpha", 3)]
)
def test_an_activations_settings_are_read_on_every_call(setting, value):
    (stock, patched), ids = build_pair("minimax_m3_vl", **SPARSE), prompt()
    before = patched(ids).logits
    for module in (*stock.modules(), *patched.modules()):
        if setting in vars(module):
            setattr(module, setting, value)
    assert relative_error(stock(ids).logits, before) > 1e-3
    assert_like_stock(stock, patched, ids)


def test_an_mlp_calls_each_projection_once_where_no_kernel_fits():
    stock, patched = (model.model.layers[0].mlp for model in build_pair("llama"))
    x, calls = torch.randn(64), []
    patched.up_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_close(patched(x), stock(x))
    assert len(calls) == 1


def test_the_report_names_what_else_was_taken():
    report = hybridattn.patch_report(hybridattn.patch(build("deepseek_v3", **ROUTED)))
    kinds = {"MLA", "linear", "norm", "MLP", "experts", "router", "residuals"}
    assert {row.kind for row in report} == kinds
    assert all(row.patched for row in report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_16_bits_keep_stocks_dtypes_and_accuracy(name, autocast, dtype):
    exact, ids = build(name).to(dtype).float(), prompt(40)
    stock = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).to(dtype)
    patched, expected = hybridattn.patch(copy.deepcopy(stock)), exact(ids).logits
    with torch.autocast("cpu", dtype, enabled=autocast):
        theirs, ours = (model(ids, output_hidden_states=True) for model in (stock, patched))
    assert [x.dtype for x in (ours.logits, *ours.hidden_states)] == [
        x.dtype for x in (theirs.logits, *theirs.hidden_states)
    ]
    assert relative_error(ours.logits, expected) < 1.05 * relative_error(theirs.logits, expected)


def double(_module, _inputs, output):
    return 2 * output


CHANGES = {
    "hook on a projection": lambda layer: layer.mlp.up_proj.register_forward_hook(double),
    "hook on the activation": lambda layer: layer.mlp.act_fn.register_forward_hook(double),
    "hook on the MLP": lambda layer: layer.mlp.register_forward_hook(double),
    "hook on the norm": lambda layer: layer.post_attention_layernorm.register_forward_hook(double),
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "a bias": lambda layer: setattr(layer.mlp.down_proj, "bias", nn.Parameter(torch.ones(64))),
    "another norm": lambda layer: setattr(layer, "post_attention_layernorm", nn.LayerNorm(64)),
    "another epsilon": lambda layer: setattr(layer.post_attention_layernorm, "eps", 0.5),
    "a wrapper": lambda layer: setattr(layer.mlp, "gate_proj", nn.Sequential(layer.mlp.gate_proj, nn.Tanh())),
    "a forward": lambda layer: setattr(layer.mlp.down_proj, "forward", lambda x: x[..., :64]),
    "a parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.mlp.up_proj, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("after_patch", [False, True])
def test_a_change_inside_a_fused_call_is_honoured(change, after_patch):
    stock, patched, ids = build("qwen3_5"), build("qwen3_5"), prompt()
    before = stock(ids).logits
    if after_patch:
        hybridattn.patch(patched)(ids)
    for model in (stock, patched):
        CHANGES[change](model.model.layers[0])
    if not after_patch:
        hybridattn.patch(patched)
    assert relative_error(stock(ids).logits, before) > 1e-3
    assert_like_stock(stock, patched, ids)


def test_a_routers_settings_and_hooks_are_read_on_every_call():
    stock, patched = build_pair("qwen3_next", num_experts=8)
    assert_like_stock(stock, patched, ids := prompt())
    for model in (stock, patched):
        router = model.model.layers[0].mlp.gate
        router.top_k, router.norm_topk_prob = 3, False
    assert_like_stock(stock, patched, ids)
    theirs, ours = (model(ids, output_router_logits=True).router_logits for model in (stock, patched))
    assert_close(ours, theirs)


def test_replaced_functions_are_called(monkeypatch):
    stock, patched = build_pair("deepseek_v3", **ROUTED, rope_interleave=False)
    ids, modeling = prompt(), sys.modules[type(stock).__module__]
    linear = torch.nn.functional.linear
    ExpertsInterface.register("halved", lambda *args: batched_mm_experts_forward(*args) / 2)
    for replace in (
        lambda: monkeypatch.setattr(modeling, "rotate_half", lambda x: x),
        lambda: monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k)),
        lambda: monkeypatch.setattr(modeling.DeepseekV3RMSNorm, "forward", lambda self, x: x.tanh()),
        lambda: [model.set_experts_implementation("halved") for model in (stock, patched)],
    ):
        before = patched(ids).logits
        replace()
        assert relative_error(stock(ids).logits, before) > 1e-3
        assert_like_stock(stock, patched, ids)
    mlps, x = [model.model.layers[0].mlp for model in (stock, patched)], torch.randn(1, 3, 64)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: 2 * linear(*args))
    assert_close(mlps[1](x), mlps[0](x))


def test_our_experts_can_be_chosen_without_patch():
    model, ids = build("qwen3_next", num_experts=8), prompt()
    expected = model(ids).logits
    hybridattn.patch_report(model)  # The first use of `hybridattn.hf` registers the name.
    model.set_experts_implementation("hybridattn")
    assert kernels_of(model, ids)[0] == {"mix_experts"}
    torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=5e-5)


def test_patching_draws_no_random_number_and_works_on_the_meta_device():
    config = build("qwen3_5").config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        state = torch.get_rng_state()
        report = hybridattn.patch_report(hybridattn.patch(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert {"norm", "MLP", "residuals"} <= {row.kind for row in report}
