"""What version 0.1.0 stored still opens, and means the same. `write_files.py` wrote the files."""

import copy
import gzip
import io
import pickle
import pickletools

import pytest
import torch
from support import ops_called
from write_files import FOLDER, LAYERS, MODELS, PROMPT

import hybridattn


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def load(name):
    return torch.load(
        io.BytesIO(gzip.decompress((FOLDER / f"{name}.pt.gz").read_bytes())), weights_only=False
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def uses_kernels(model, ids):
    return any(name.startswith("hybridattn::") for name in ops_called(lambda: model(ids)))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_loads_its_old_state_dict(name):
    stored, layer = load("layers")[name], LAYERS[name]()
    layer.load_state_dict(stored["state_dict"], strict=True)
    assert_same(layer(stored["x"]), stored["output"])


def test_fp8_rows_are_written_and_read_as_before():
    stored = load("fp8_rows")
    cache = torch.zeros_like(stored["cache"])
    hybridattn.write_cache(cache, (stored["latent"], stored["rope"]), torch.arange(8))
    assert torch.equal(cache, stored["cache"])
    torch.testing.assert_close(
        hybridattn.mla(stored["q"], stored["cache"], **stored["layout"]), stored["output"]
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_patched_model_and_its_cache_go_on(name):
    stored = load(name)
    model, ids, logits = stored["model"], stored["ids"], stored["logits"]
    assert all(type(x).__module__.startswith(("torch.", "transformers.")) for x in model.modules())
    assert all(x.patched for x in hybridattn.patch_report(model) if x.kind != "grouped-query")
    assert_same(model(ids[:, PROMPT:], cache=stored["cache"]).logits, logits[:, PROMPT:])
    assert uses_kernels(model, ids)
    packed = model(ids[:1, :5].repeat(1, 2), position_ids=torch.arange(5).repeat(1, 2)).logits
    # Not the stored logits: one model's first token magnifies the order of a CPU's sums a hundredfold.
    assert_same(packed[:, 5:], packed[:, :5])
    assert not uses_kernels(hybridattn.unpatch(model), ids)
    assert_same(model(ids).logits, logits)


@pytest.mark.parametrize("first", [hybridattn.patch, hybridattn.unpatch, copy.deepcopy])
def test_an_old_model_needs_no_call_before_anything_else(first):
    stored = load("kimi_linear")
    model = first(stored["model"])
    assert_same(model(stored["ids"]).logits, stored["logits"])
    assert uses_kernels(model, stored["ids"]) == (first is not hybridattn.unpatch)


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_a_new_pickle_names_one_function_of_ours(name):
    stored = load(name)
    model = hybridattn.patch(stored["model"])
    cache = model(stored["ids"]).cache
    model(stored["ids"][:, :1], cache=cache)
    globals_named = {
        x for op, x, _ in pickletools.genops(pickle.dumps((model, cache), 2)) if op.name == "GLOBAL"
    }
    assert {x for x in globals_named if "hybridattn" in x} == {"hybridattn.hf.pickles blank"}
