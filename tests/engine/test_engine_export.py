"""Sequences that leave one cache and enter another."""

import pytest
import torch
from engine_support import SMALL, assert_idle, assert_like_stock, random_prompts, small_engine
from hf_models import build
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hybridattn import Engine
from hybridattn.cache import SavedSequenceError
from hybridattn.engine import RequestError

(PROMPT,) = random_prompts(37)


@pytest.fixture
def path(tmp_path):
    """An exported sequence of the tiny DeepSeek-V3."""
    path = tmp_path / "sequence.safetensors"
    assert small_engine("deepseek_v3")[1].export_sequence(PROMPT, path) == 32
    return path


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "glm5_next", "dots3_note", "gemma3"])
def test_an_imported_sequence_is_reused_under_another_page_size(name, tmp_path):
    (stock, source), (_, target) = small_engine(name), small_engine(name, page_size=16)
    source.export_sequence(PROMPT, tmp_path / "file")
    target.generate(random_prompts(20, seed=5), max_new_tokens=1)  # So that it lands in other pages.
    assert target.import_sequence(tmp_path / "file", namespace="tenant") == PROMPT[:32]
    (request,) = target.generate([PROMPT], namespace="tenant", max_new_tokens=3, output_logits=True)
    assert request.reused == 32
    assert_like_stock(stock, request)
    assert_idle(source)
    assert_idle(target)
    assert [x.name for x in tmp_path.iterdir()] == ["file"]


def test_a_model_that_was_saved_and_loaded_is_the_same_model(path, tmp_path):
    stock = build("deepseek_v3")
    stock.save_pretrained(tmp_path / "model")
    engine = Engine(type(stock).from_pretrained(tmp_path / "model"), **SMALL)
    assert engine.import_sequence(path) == PROMPT[:32]


def test_another_model_or_cache_is_refused(path):
    tuned = build("deepseek_v3")
    tuned.model.layers[0].self_attn.o_proj.weight.data[3, 5] += 1e-3
    for model, options, reason in [
        (tuned, {}, "another model"),
        (build("deepseek_v3", rms_norm_eps=1e-3), {}, "another model"),
        (build("deepseek_v3"), {"fp8": True}, "another kind of cache"),
        (build("deepseek_v3"), {"page_size": 24}, "page_size"),
    ]:
        engine = Engine(model, **SMALL | options)
        with pytest.raises(SavedSequenceError, match=reason):
            engine.import_sequence(path)
        assert engine.cache.usage.free_pages == SMALL["pages"]


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    save_file({name: x.clone() for name, x in load_file(path).items()}, path, metadata)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_bit, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: rewrite(path, version="2"), "version 2"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "does not hold"),
    ],
)
def test_a_damaged_file_is_refused(path, damage, reason):
    _, engine = small_engine("deepseek_v3")
    damage(path)
    with pytest.raises(SavedSequenceError, match=reason):
        engine.import_sequence(path)
    assert engine.cache.usage.free_pages == SMALL["pages"]


def test_less_than_a_page_is_not_exported(tmp_path):
    with pytest.raises(RequestError, match="page of 8"):
        small_engine()[1].export_sequence(PROMPT[:8], tmp_path / "file")
