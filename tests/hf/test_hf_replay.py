"""A recurrent decoder layer replays its decode step, and only for as long as nothing has changed."""

import copy
import gc
import weakref

import pytest
import torch
from hf_models import VOCAB, build_pair
from support import assert_same_bits
from test_hf_blocks import CHANGES, double

import hybridattn
from hybridattn.hf.blocks import decoder
from hybridattn.ops.common.tape import Tape

MORE_CHANGES = {
    "new weights": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight * 2),
    "edited weights": lambda layer: layer.linear_attn.conv1d.weight.mul_(2),
    "a hook on the mixer": lambda layer: layer.linear_attn.register_forward_hook(double),
    "a hook that edits in place": lambda layer: layer.linear_attn.out_proj.register_forward_hook(
        lambda _module, _inputs, output: output.mul_(2)
    ),
    "a module that edits in place": lambda layer: setattr(
        layer.linear_attn, "out_proj", torch.nn.Sequential(layer.linear_attn.out_proj, torch.nn.ReLU(True))
    ),
    "the mixer's activation": lambda layer: setattr(layer.linear_attn, "activation", "relu"),
    "the gated norm's epsilon": lambda layer: setattr(layer.linear_attn.norm, "variance_epsilon", 0.5),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: calls.append(None) or replay(*args))
    return calls


def decode(model, ids, before_step=lambda _: None):
    """The logits of one token at a time after the first three, and the cache."""
    cache, logits = model(ids[:, :3]).cache, []
    for step, token in enumerate(ids[:, 3:].split(1, 1)):
        before_step(step)
        logits.append(model(token, cache=cache).logits)
    return torch.cat(logits, 1), cache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_a_replay_has_the_bits_of_the_step_itself(name, dtype, replays, monkeypatch):
    model, ids = build_pair(name, dtype=dtype)[1], torch.randint(2, VOCAB, (2, 10))
    logits, cache = decode(model, ids)
    assert len(replays) == 5
    monkeypatch.setattr(decoder, "_MOST_REPLAYED_TOKENS", 0)
    expected, expected_cache = decode(model, ids)
    assert len(replays) == 5
    assert_same_bits(logits, expected)
    for kept in ("recurrent_states", "conv_states", "cumulative_length_linear"):
        assert_same_bits(getattr(cache.layers[0], kept), getattr(expected_cache.layers[0], kept))


@pytest.mark.filterwarnings("ignore:hybridattn")
@pytest.mark.parametrize("change", [*CHANGES, *MORE_CHANGES])
def test_a_change_between_two_steps_is_honoured(change, replays):
    ids, found = torch.randint(2, VOCAB, (1, 12)), []
    for model in build_pair("qwen3_5"):
        layer, apply = model.model.layers[0], (CHANGES | MORE_CHANGES)[change]
        found.append(decode(model, ids, lambda step, layer=layer, apply=apply: step == 4 and apply(layer))[0])
    assert replays
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=5e-5)


def test_caches_that_take_turns_or_are_reordered_stay_apart(replays):
    stock, patched = build_pair("qwen3_5")
    ids = torch.randint(2, VOCAB, (2, 2, 12))
    caches = {(model, n): model(ids[n, :, :3]).cache for model in (stock, patched) for n in range(2)}
    for step in range(3, 12):
        for n in range(2):
            if step == 8:
                for model in (stock, patched):
                    caches[model, n].reorder_cache(torch.tensor([1, 0]))
            theirs, ours = (m(ids[n, :, step, None], cache=caches[m, n]).logits for m in (stock, patched))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-5)
    assert replays


def test_the_engine_replays_too(replays):
    stock, patched = build_pair("qwen3_5")
    prompts = torch.randint(2, VOCAB, (3, 5))
    answers = hybridattn.Engine(patched).generate(prompts.tolist(), max_new_tokens=8, do_sample=False)
    assert replays
    expected = stock.generate(prompts, max_new_tokens=8, do_sample=False)[:, 5:]
    assert [answer.tokens for answer in answers] == expected.tolist()


def test_a_replay_keeps_neither_its_cache_nor_its_model_alive(replays):
    model, ids = build_pair("qwen3_5")[1], torch.randint(2, VOCAB, (1, 8))
    (_, first), (logits, second) = decode(model, ids), decode(model, ids)
    assert_same_bits(decode(copy.deepcopy(model), ids)[0], logits)
    state = weakref.ref(first.layers[0].recurrent_states[0].untyped_storage())
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    del first
    assert replays and state() is None
    del model
    gc.collect()
    assert weight() is None and second.get_seq_length() == 8
