"""In 16 bits, `hybridattn compare` passes a right model however deep, and fails a wrong one."""

import copy

import hf_models
import numpy as np
import pytest
import torch
from command_support import measure_here

import hybridattn
from hybridattn.cli import comparison, loading, measurement
from hybridattn.cli.job import Job
from hybridattn.cli.judgement import TOLERANCES, Exact, judge
from hybridattn.cli.presets import PRESETS

NARROW = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 256, "head_dim": 32}
NARROW |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
JOB = Job("qwen3.5-0.8b", tokens=24, steps=3, dtype="bfloat16")


def set_depth(monkeypatch, layers):
    preset = PRESETS[JOB.model]
    config = preset.config | NARROW | {"num_hidden_layers": layers}
    monkeypatch.setitem(PRESETS, JOB.model, preset._replace(config=config))
    monkeypatch.setattr(measurement, "_MOST_PREFILLS", 1)


def largest_difference(result):
    return max(phase["relative_error"] for phase in result["logits"].values())


def test_a_deep_model_agrees_though_it_drifts_past_any_fixed_tolerance(monkeypatch):
    set_depth(monkeypatch, 96)
    result = comparison.summarise(JOB, measure_here(JOB, False), measure_here(JOB, True))
    assert (result["agree"], result["judged_against"]) == (True, "float32")
    assert largest_difference(result) > TOLERANCES["bfloat16"]


def test_a_broken_model_disagrees_though_it_stays_within_the_fixed_tolerance(monkeypatch):
    set_depth(monkeypatch, 4)
    stock, patch = measure_here(JOB, False), measurement.patch
    assert comparison.summarise(JOB, stock, measure_here(JOB, True))["agree"]

    def patch_with_a_wrong_scale(model):
        patch(model).model.layers[0].linear_attn.out_proj.weight.mul_(1.2)

    monkeypatch.setattr(measurement, "patch", patch_with_a_wrong_scale)
    result = comparison.summarise(JOB, stock, measure_here(JOB, True))
    assert result["agree"] is False and largest_difference(result) < TOLERANCES["bfloat16"]


@torch.no_grad()
def test_the_reference_is_the_same_weights_in_float32_and_leaves_the_model_as_it_was(monkeypatch):
    set_depth(monkeypatch, 4)
    model = loading.load_model(JOB.model, torch.bfloat16, torch.device("cpu"))
    ids = torch.randint(256, (2, 10))
    before = model(ids).logits
    found = measurement.run_in_float32(model, measurement.Tokens(ids[:, :7], ids[:, 7:])).logits
    assert torch.equal(model(ids).logits, before)
    expected = model.float()(ids).logits.numpy()
    np.testing.assert_allclose(found["prefill"], expected[:, :7], atol=1e-5)
    np.testing.assert_allclose(found["decode"], expected[:, 7:], atol=1e-5)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "glm5_next", "minimax_m3_vl", "qwen4"])
@torch.no_grad()
def test_the_reference_gives_an_indexer_part_of_the_prompt_at_a_time(name, monkeypatch):
    monkeypatch.setattr(measurement, "_INDEXED_AT_ONCE", 37)
    model, ids, lengths = hf_models.build(name, torch.bfloat16), hf_models.prompts(1, 90), []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    found = measurement.run_in_float32(model, measurement.Tokens(ids[:, :87], ids[:, 87:])).logits
    assert lengths == [16, 37, 37]
    expected = model.float()(ids).logits.numpy()
    np.testing.assert_allclose(found["prefill"], expected[:, 55:87], atol=5e-5)
    np.testing.assert_allclose(found["decode"], expected[:, 87:], atol=5e-5)


def test_a_model_with_experts_agrees_across_near_ties_and_disagrees_when_broken(monkeypatch):
    preset = PRESETS["kimi-linear-moe"]
    narrow = {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 256, "linear_num_heads": 1}
    narrow |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = loading.build_preset(preset._replace(config=preset.config | narrow), torch.bfloat16).eval()
    patched = hybridattn.patch(copy.deepcopy(model))

    @torch.no_grad()
    def verdict():
        tokens = measurement.Tokens(*torch.randint(256, (4, 40)).split(32, 1))
        runs = (measurement.logits_of(each, tokens) for each in (patched, model))
        return judge(*runs, measurement.run_in_float32(model, tokens), TOLERANCES["bfloat16"])["agree"]

    assert all(verdict() for _ in range(3))
    patched.model.layers[0].mlp.experts.down_proj.data.neg_()
    assert not verdict()


@pytest.mark.parametrize(
    ("one_token", "makes_choices", "stock_error", "agree"),
    [
        (1.35, True, 0.01, True),
        (1.35, False, 0.01, False),
        (3.0, True, 0.01, False),
        (np.nan, True, 0.01, False),
        (1.0, False, np.nan, True),
        (2.0, False, np.nan, False),
    ],
)
def test_one_token_may_be_rerouted_but_not_ruined(one_token, makes_choices, stock_error, agree):
    exact = np.random.default_rng(0).standard_normal((1, 16, 50))
    exact[..., 0] = -np.inf
    patched, stock = exact * 1.01, exact * (1 + stock_error)
    patched[0, 3] *= one_token
    verdict = judge({"decode": patched}, {"decode": stock}, Exact({"decode": exact}, makes_choices), 5e-2)
    assert verdict["agree"] is agree
