"""The whole-model benchmarks' own logic, rehearsed on tiny shapes. Their times mean nothing here."""

import importlib
from pathlib import Path

import pytest
import torch

import hybridattn
from hybridattn.cli import loading
from hybridattn.cli.presets import PRESETS

NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "num_hidden_layers": 4}
NARROW |= {"head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 1}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def model():
    preset = PRESETS["qwen3.5-0.8b"]
    return loading.build_preset(preset._replace(config=preset.config | NARROW), torch.bfloat16).eval()


@torch.no_grad()
def test_a_whole_model_is_checked_before_it_is_timed(load, model, monkeypatch):
    whole_models, patch = load("whole_models"), hybridattn.patch
    monkeypatch.setattr(whole_models, "build_model", lambda _: model)
    monkeypatch.setattr(whole_models, "machine_limits", lambda: {"flops": 1e9, "bandwidth": 1e6})
    monkeypatch.setattr(whole_models, "FILLED_AT_ONCE", 4)
    case = whole_models.Case("Tiny", "", prompt=5, cached=8, steps=2, repeats=1)
    row = whole_models.measure(case, ["stock", "patched"], None, patience=float("inf"))
    assert all(rates["prompt"] > 0 and rates["decode"] > 0 for rates in row["rates"].values())
    # A dense model with a tied head reads each weight once in a step.
    assert row["rates"]["limit"]["decode"] == pytest.approx(1e6 / (2 * model.num_parameters()), rel=1e-3)
    assert load("report").whole_models([row]).count("not run") == 6

    def patch_wrongly(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, out: -8 * out)
        return patch(model)

    monkeypatch.setattr(hybridattn, "patch", patch_wrongly)
    with pytest.raises(SystemExit, match="the patched model is wrong"):
        whole_models.measure(case, ["patched"], None, patience=0)


def test_the_engine_is_checked_before_it_is_timed(load, model):
    benchmark = load("engine")
    sizes = benchmark.Sizes(prompt=3, answer=3, history=200, requests=20)
    engine = hybridattn.Engine(model, pages=256, max_sequences=benchmark.CHATS)
    benchmark.check(engine)
    assert all(rate > 0 for rate in benchmark.one_and_many(engine, sizes).values())
    assert benchmark.second_turn(engine, sizes)["reused"] == 192
    assert benchmark.leaks(engine, sizes)["leaked"] == 0

    def spoil(_module, _inputs, keywords, out):
        return -8 * out if type(keywords.get("cache")).__name__ == "ServedCache" else out

    model.model.layers[0].linear_attn.register_forward_hook(spoil, with_kwargs=True)
    with pytest.raises(SystemExit, match="the engine is wrong"):
        benchmark.check(engine)


@pytest.mark.parametrize("sizes", [{"cached": 5}, {"batch": 2, "training": True}])
def test_the_sweep_times_only_right_results(load, model, monkeypatch, sizes):
    sweep = load("model_sweep")
    monkeypatch.setattr(sweep, "MOST_TURNS", 1)
    models, shape = sweep.versions_of(model), sweep.Shape(3, **sizes)
    right = sweep.compare_shape(models, shape, "bfloat16")
    models["patched"].lm_head.register_forward_hook(lambda _module, _inputs, logits: -logits)
    wrong = sweep.compare_shape(models, shape, "bfloat16")
    assert "patched_s" in right and "patched_s" not in wrong
    rows = [
        {"model": "tiny", "precision": "bfloat16", "shape": str(shape), **found} for found in (right, wrong)
    ]
    assert load("report").model_shapes({"machine": "", "threads": 1, "rows": rows}).count("WRONG") == 1
