"""A decoder layer replays its decode step, for any cache, and only for as long as nothing has changed."""

import copy
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from hf_models import VOCAB, assert_same, build, build_pair, padding, prompts
from support import assert_same_bits
from test_hf_blocks import CHANGES, double

import hybridattn
from hybridattn.backends.cpu import saved
from hybridattn.hf.batch import queue
from hybridattn.hf.blocks import replay
from hybridattn.ops.common import tape

MORE_CHANGES = {
    "new weights": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight * 2),
    "edited weights": lambda layer: layer.linear_attn.conv1d.weight.mul_(2),
    "a new parameter": lambda layer: setattr(
        layer.mlp.up_proj, "weight", torch.nn.Parameter(layer.mlp.up_proj.weight * 2)
    ),
    "other strides at the same address": lambda layer: setattr(
        layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.view(64, 96).T
    ),
    "a hook on the mixer": lambda layer: layer.linear_attn.register_forward_hook(double),
    "a hook on the layer": lambda layer: layer.register_forward_hook(double),
    "a hook that edits in place": lambda layer: layer.linear_attn.out_proj.register_forward_hook(
        lambda _module, _inputs, output: output.mul_(2)
    ),
    "a module that edits in place": lambda layer: setattr(
        layer.linear_attn, "out_proj", torch.nn.Sequential(layer.linear_attn.out_proj, torch.nn.ReLU(True))
    ),
    "the mixer's activation": lambda layer: setattr(layer.linear_attn, "activation", "relu"),
    "the gated norm's epsilon": lambda layer: setattr(layer.linear_attn.norm, "variance_epsilon", 0.5),
}
# Of Kimi Linear's second layer, which has latent attention and experts.
LATER_CHANGES = {
    "a hook before the layer": lambda layer: layer.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "a wrapper around the layer": lambda layer: setattr(
        layer, "forward", lambda x, inner=layer.forward, **keywords: inner(2 * x, **keywords)
    ),
    "a hook on the up-projection": lambda layer: layer.self_attn.kv_b_proj.register_forward_hook(double),
    "the softmax's scale": lambda layer: setattr(layer.self_attn, "scaling", 2.0),
    "the router's scale": lambda layer: setattr(layer.mlp.gate, "routed_scaling_factor", 9.0),
    "fewer experts a token": lambda layer: setattr(layer.mlp.gate, "top_k", 1),
    "moved experts": lambda layer: setattr(
        layer.mlp.experts.down_proj, "data", layer.mlp.experts.down_proj * 2
    ),
}
WITH_EXPERTS = {
    "kimi_linear": {"mlp_layer_types": ["sparse"] * 2},
    "deepseek_v3": {"first_k_dense_replace": 1},
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    """The tape of each replay."""
    tapes, run = [], queue.run_tapes
    monkeypatch.setattr(queue, "run_tapes", lambda bound: tapes.extend(x for x, _ in bound) or run(bound))
    return tapes


def pair_of(name, **overrides):
    return build_pair(name, **WITH_EXPERTS.get(name, {}), **overrides)


def decode(model, ids, before_step=lambda _: None, mask=None, first=8):
    """The logits of one token at a time after the first few, and the cache."""

    def run(start, end, cache):
        return model(ids[:, start:end], attention_mask=None if mask is None else mask[:, :end], cache=cache)

    cache, logits = run(0, first, None).cache, []
    for step, token in enumerate(range(first, ids.shape[1])):
        before_step(step)
        logits.append(run(token, token + 1, cache).logits)
    return torch.cat(logits, 1), cache


def contents(cache):
    names = "keys", "values", "recurrent_states", "conv_states", "cumulative_length_linear"
    return [getattr(layer, name) for layer in cache.layers for name in names if hasattr(layer, name)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "kimi_linear", "deepseek_v3", "llama", "mistral"])
def test_a_replay_has_the_bits_of_the_step_itself(name, dtype, replays, monkeypatch):
    model, ids = pair_of(name, dtype=dtype)[1], prompts(2, 15)
    logits, cache = decode(model, ids)
    assert len(replays) == 2 * 5  # The first step is only noted, and the second is recorded.
    monkeypatch.setattr(replay, "_MOST_TOKENS", 0)
    expected, expected_cache = decode(model, ids)
    assert len(replays) == 2 * 5
    assert_same_bits(logits, expected)
    assert cache.get_seq_length() == 15
    for found, wanted in zip(contents(cache), contents(expected_cache), strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.filterwarnings("ignore:hybridattn")
@pytest.mark.parametrize("change", [*CHANGES, *MORE_CHANGES, *LATER_CHANGES])
def test_a_change_between_two_steps_is_honoured(change, replays):
    ids, found = prompts(1, 24), []
    name, index = ("kimi_linear", 1) if change in LATER_CHANGES else ("qwen3_5", 0)
    for model in pair_of(name):
        layer, apply = model.model.layers[index], (CHANGES | MORE_CHANGES | LATER_CHANGES)[change]
        found.append(decode(model, ids, lambda step, layer=layer, apply=apply: step == 4 and apply(layer))[0])
    assert replays
    assert_same(found[1], found[0])


def test_an_mlp_with_joined_projections_and_gelu_replays(replays):
    stock, ids = build("llama"), prompts(2, 15)
    for layer in stock.model.layers:
        layer.mlp = build("glm", hidden_act="gelu_pytorch_tanh").model.layers[0].mlp
    assert_same(decode(hybridattn.patch(copy.deepcopy(stock)), ids)[0], decode(stock, ids)[0])
    assert len(replays) == 2 * 5


def test_a_new_limit_of_the_activation_is_honoured(replays):
    ids, found = prompts(1, 16), []
    limits = {"swiglu_limits": [0.4] * 2, "swiglu_limits_shared": [0.4] * 2}
    for model in build_pair("bailing_hybrid", mlp_layer_types=["sparse"] * 2, **limits):
        experts = model.model.layers[0].mlp.experts
        found.append(decode(model, ids, lambda step, x=experts: step == 4 and setattr(x, "limit", 0.1))[0])
    assert replays
    assert_same(found[1], found[0])


@pytest.mark.filterwarnings("ignore:hybridattn")
@pytest.mark.parametrize("what", ["F.linear", "a rotary function", "a class's forward", "the cache's update"])
def test_replaced_code_is_honoured(what, replays):
    ids, found = prompts(1, 16), []
    for model in pair_of("llama"):
        mlp, cache = type(model.model.layers[0].mlp), type(model(ids).cache)
        owner, name, changed = {
            "F.linear": (F, "linear", lambda out: 2 * out),
            "a rotary function": (
                sys.modules[mlp.__module__],
                "apply_rotary_pos_emb",
                lambda x: (-x[0], x[1]),
            ),
            "a class's forward": (mlp, "forward", lambda out: 2 * out),
            "the cache's update": (cache, "update", lambda rows: (rows[0], 2 * rows[1])),
        }[what]

        def other(*args, stock=getattr(owner, name), changed=changed, **keywords):  # noqa: B008
            return changed(stock(*args, **keywords))

        with pytest.MonkeyPatch.context() as patch:
            found.append(decode(model, ids, lambda step: step == 4 and patch.setattr(owner, name, other))[0])  # noqa: B023
    assert replays
    assert_same(found[1], found[0])


def test_an_adapter_that_is_added_and_taken_out_between_steps_is_honoured(replays):
    peft = pytest.importorskip("peft")
    ids, found = prompts(1, 34), []
    for model in pair_of("qwen3_5"):
        wrapped = []

        def change(step, model=model, wrapped=wrapped):
            if step == 4:
                torch.manual_seed(0)
                config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
                wrapped.append(peft.get_peft_model(model, config).eval())
            elif step == 6:
                wrapped[0].merge_and_unload()
                replays.clear()

        found.append(decode(model, ids, change)[0])
    assert replays
    assert_same(found[1], found[0])


def each_adapter(change):
    return lambda model: [change(x) for x in model.modules() if hasattr(x, "lora_A")]


ADAPTER_CHANGES = {
    "switched": lambda model: model.set_adapter("other"),
    "both": each_adapter(lambda x: x.active_adapters.append("other")),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "scaled": each_adapter(lambda x: x.scale_layer(3.0)),
    "trained unseen": each_adapter(lambda x: x.lora_B["default"].weight.data.mul_(-2)),
    "hooked": each_adapter(lambda x: x.lora_A["default"].register_forward_hook(double)),
}


@pytest.mark.parametrize("change", ADAPTER_CHANGES)
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_lora_is_replayed_until_it_changes(name, change, replays, monkeypatch):
    peft = pytest.importorskip("peft")
    ids, plain = prompts(1, 28), build(name, first_k_dense_replace=2)
    linear = [path for path, x in plain.model.named_modules() if type(x) is torch.nn.Linear]
    config = peft.LoraConfig(target_modules=linear, init_lora_weights=False, lora_dropout=0.1)
    stock = peft.get_peft_model(plain, copy.deepcopy(config))
    stock.add_adapter("other", config)
    replayed = []

    def logits():
        wrapped = copy.deepcopy(stock).eval()

        def before(step):
            if step == 6:
                replayed.append(len(replays))
                ADAPTER_CHANGES[change](wrapped)

        return decode(hybridattn.patch(wrapped), ids, before)[0]

    found = logits()
    assert replayed[0] >= 2 * 3
    monkeypatch.setattr(replay, "_MOST_TOKENS", 0)
    assert_same_bits(found, logits())


def test_a_model_whose_dtype_changes_records_anew(replays):
    model, ids = pair_of("kimi_linear")[1], prompts(1, 20)
    decode(model, ids)
    old = weakref.ref(model.model.layers[1].mlp.experts.down_proj.untyped_storage())
    model.bfloat16()
    assert old() is None
    replays.clear()
    logits = decode(model, ids)[0]
    assert replays
    assert_same_bits(logits, decode(copy.deepcopy(model), ids)[0])


def test_freed_weights_are_refused(replays):
    model = pair_of("llama")[1]
    weight = model.model.layers[1].mlp.up_proj.weight
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        decode(model, prompts(1, 14), lambda step: step == 4 and weight.untyped_storage().resize_(0))
    assert replays


def test_experts_that_do_not_exist_are_refused_in_a_replay_too(replays):
    model = hybridattn.patch(build("kimi_linear", num_local_experts=4, mlp_layer_types=["sparse"] * 2))
    block = model.model.layers[0].mlp
    for weight in block.experts.parameters():
        weight.data = weight[:2].clone()
    bias = block.gate.e_score_correction_bias.copy_(torch.tensor([9, 9, 0, 0]))
    with pytest.raises(ValueError, match="but there are 2"):
        decode(model, prompts(1, 14), lambda step: step == 4 and bias.neg_())
    assert replays


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_one_tape_serves_caches_that_take_turns_or_are_reordered(name, replays):
    stock, patched = pair_of(name)
    ids = torch.randint(2, VOCAB, (2, 2, 26))
    caches = {(model, n): model(ids[n, :, : 8 + 9 * n]).cache for model in (stock, patched) for n in range(2)}
    for step in range(17, 26):
        for n in range(2):
            if step == 22:
                for model in (stock, patched):
                    caches[model, n].reorder_cache(torch.tensor([1, 0]))
            theirs, ours = (m(ids[n, :, step, None], cache=caches[m, n]).logits for m in (stock, patched))
            assert_same(ours, theirs)
    assert len(replays) > 20 and len(set(replays)) == 2


@pytest.mark.filterwarnings("ignore:hybridattn")
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mistral"])
def test_batch_sizes_and_padding_may_change_from_run_to_run(name, replays):
    stock, patched = pair_of(name)
    for batch, hidden in [(2, 3), (2, 0), (3, 5), (2, 6), (1, 0), (3, 1)]:
        ids = prompts(batch, 20)
        mask = padding(ids, slice(hidden))
        replays.clear()
        assert_same(decode(patched, ids, mask=mask)[0], decode(stock, ids, mask=mask)[0])
        assert replays
    mask = padding(ids, slice(5, 8))  # padding between real tokens
    assert_same(decode(patched, ids, mask=mask)[0], decode(stock, ids, mask=mask)[0])


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_replays_go_on_when_the_rows_outgrow_their_buffer(name, replays):
    stock, patched = pair_of(name)
    ids = prompts(1, 280)
    assert_same(decode(patched, ids)[0], stock(ids).logits[:, 8:])
    assert len(replays) > 2 * 260


def test_a_replay_overwrites_no_rows_that_were_cropped_but_are_still_held(replays):
    stock, patched = pair_of("deepseek_v3")
    ids = prompts(1, 14)
    cache = decode(patched, ids)[1]
    held = cache.layers[0].keys
    expected = held.clone()
    cache.crop(-3)
    logits = [patched(token, cache=cache).logits for token in ids[:, :3].split(1, 1)]
    assert replays and torch.equal(held, expected)
    assert_same(torch.cat(logits, 1), stock(torch.cat([ids[:, :11], ids[:, :3]], 1)).logits[:, 11:])


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_beam_search_finds_the_stock_beams(name, replays):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 8, "do_sample": False}
    expected, found = (model.generate(prompts(2, 8), **options) for model in pair_of(name))
    assert replays and torch.equal(found, expected)


@pytest.mark.parametrize("name", ["llama", "mistral", "deepseek_v3"])
def test_a_prompt_of_one_token_is_replayed_into_an_empty_cache(name, replays):
    stock, patched = pair_of(name)
    for batch in 1, 1, 1, 1, 2, 1:
        ids = torch.randint(2, VOCAB, (batch, 4))
        replays.clear()
        first = patched(ids[:, :1])
        later = patched(ids[:, 1:], cache=first.cache)
        assert_same(torch.cat([first.logits, later.logits], 1), stock(ids).logits)
    replays.clear()
    patched(ids[:, :1])
    assert len(replays) == 2


def test_every_layers_hidden_states_can_be_asked_for(replays):
    found = []
    for model in pair_of("qwen3_5"):
        cache = decode(model, prompts(1, 14))[1]
        found.append(model(prompts(1, 1), cache=cache, output_hidden_states=True).hidden_states)
    assert replays
    assert_same(found[1], found[0])


def test_threads_that_share_a_model_do_not_share_intermediate_results(replays):
    model, ids = pair_of("kimi_linear")[1], torch.randint(2, VOCAB, (4, 1, 30))
    expected, found = [decode(model, own)[0] for own in ids], {}
    start, interval = threading.Barrier(len(ids)), sys.getswitchinterval()

    def work(n):
        start.wait()
        with torch.no_grad():
            found[n] = decode(model, ids[n])[0]

    replays.clear()
    threads = [threading.Thread(target=work, args=[n]) for n in range(len(ids))]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert replays
    for n, logits in enumerate(expected):
        assert_same_bits(found[n], logits)


def test_a_replay_of_large_jobs_has_the_same_bits_at_any_thread_count(replays, monkeypatch):
    model, ids = pair_of("qwen3_5", hidden_size=256, head_dim=256, rope_parameters=None)[1], prompts(4, 140)
    threads = torch.get_num_threads()
    try:
        logits = decode(model, ids, lambda step: torch.set_num_threads(1 + step % 3), first=132)[0]
    finally:
        torch.set_num_threads(threads)
    assert replays
    monkeypatch.setattr(replay, "_MOST_TOKENS", 0)
    assert_same_bits(logits, decode(model, ids, first=132)[0])


def test_a_thread_with_too_little_scratch_runs_each_kernel_once(replays):
    model, ids = pair_of("qwen3_5")[1], prompts(1, 14)
    expected, cache = decode(model, ids)[0], decode(model, ids[:, :-1])[1]
    found, before = [], len(replays)
    thread = threading.Thread(target=torch.no_grad()(lambda: found.append(model(ids[:, -1:], cache=cache))))
    thread.start()
    thread.join()
    assert len(replays) == before + 2
    assert_same_bits(found[0].logits, expected[:, -1:])


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mistral"])
def test_the_engine_replays_too(name, replays):
    stock, patched = pair_of(name)
    asked = [torch.randint(2, VOCAB, [length]).tolist() for length in (5, 60, 9)]
    answers = hybridattn.Engine(patched).generate(asked, max_new_tokens=24, do_sample=False)
    assert len(replays) > 2 * 12
    for prompt, answer in zip(asked, answers):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert answer.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("name", "native_calls"), [("llama", 1), ("qwen3_5", 2), ("kimi_linear", 3)])
def test_a_step_returns_to_python_only_for_a_sigmoid_or_a_check(name, native_calls, monkeypatch):
    model, calls = pair_of(name)[1], []
    cache = decode(model, prompts(1, 11))[1]
    monkeypatch.setattr(tape, "joined", lambda jobs: calls.append(None) or saved.joined(jobs))
    model(prompts(1, 1), cache=cache)
    assert len(calls) == native_calls


def test_a_replay_keeps_neither_its_cache_nor_its_model_alive(replays):
    model, ids = pair_of("qwen3_5")[1], prompts(1, 14)
    (_, first), (logits, second) = decode(model, ids), decode(model, ids)
    assert_same_bits(decode(copy.deepcopy(model), ids)[0], logits)
    kept = (
        first.layers[0].recurrent_states[0],
        first.layers[1]._keys,
        model.model.layers[0].mlp.up_proj.weight,
    )
    state, rows, weight = (weakref.ref(x.untyped_storage()) for x in kept)
    del first, kept
    assert replays and state() is None and rows() is None
    del model
    gc.collect()
    assert weight() is None and second.get_seq_length() == 14
