"""Grouped-query layers: windows, sinks, their cache, and a trained model that has no other kind."""

import copy

import pytest
import torch
import transformers
from hf_models import (
    COMMON,
    assert_same,
    assert_same_text,
    build_pair,
    kernels_used,
    padding,
    prompts,
    reasons,
    shared_pair,
)
from support import ops_called

import hybridattn

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss", "qwen3_5", "lara_mini"])
@pytest.mark.parametrize("hidden", [slice(0), slice(5), slice(17, None)])
def test_no_stock_attention_runs(name, hidden):
    _, patched = shared_pair(name)
    ids = prompts()
    called = ops_called(lambda: patched(ids, attention_mask=padding(ids, hidden)))
    assert reasons(patched)["grouped-query"] is None
    assert "hybridattn::attend" in called and "aten::scaled_dot_product_attention" not in called


@pytest.mark.filterwarnings("ignore:hybridattn. this")
@pytest.mark.parametrize("hidden", [[slice(15, None)], [slice(2), slice(9, 13)]])
@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_a_window_counts_padding_as_stock_does(name, hidden):
    ids, results = prompts(), []
    mask = padding(ids, *hidden)
    for model in shared_pair(name):
        cache = transformers.DynamicCache(config=model.config)
        pieces = [(0, 12), (12, 13), (13, 14), (14, 21), (21, 22)]
        logits = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in pieces]
        results.append(torch.cat(logits, 1)[mask.bool()])
    assert_same(results[1], results[0])


def test_a_window_slides_off_the_end_of_its_buffer():
    stock, patched = shared_pair("mistral")
    ids, cache = prompts(2, 600), None
    pieces = []
    for piece in ids.split([3, 1, 250, 1, 1, 1, 20, 300, 1, 22], 1):
        output = patched(piece, cache=cache)
        cache = output.cache
        pieces.append(output.logits)
    assert_same(torch.cat(pieces, 1), stock(ids).logits)
    assert cache.layers[0].keys.shape[2] == 5


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_layer_that_falls_back_makes_the_mask_that_was_skipped(implementation):
    stock, patched = build_pair("gemma3", attn_implementation=implementation)
    ids = prompts()
    inputs = {"attention_mask": padding(ids, slice(5)), "unknown": 1}
    with pytest.warns(UserWarning, match="called with unknown"):
        assert_same(patched(ids, **inputs).logits, stock(ids, **inputs).logits)
    assert "attend" not in kernels_used(patched, **inputs)


def test_soft_capped_attention_stays_stock():
    fields = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.Gemma2Config(
        **fields, head_dim=8, attn_logit_softcapping=0.1, initializer_range=0.5
    )
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with pytest.warns(UserWarning, match="caps its logits"):
        assert_same(hybridattn.patch(copy.deepcopy(stock))(prompts()).logits, stock(prompts()).logits)


@pytest.mark.parametrize("config_class", [transformers.StableLmConfig, transformers.NemotronConfig])
def test_a_model_that_hands_on_no_keywords_keeps_its_masks(config_class):
    stock = transformers.AutoModelForCausalLM.from_config(config_class(**COMMON)).eval()
    assert_same_text(hybridattn.patch(copy.deepcopy(stock)), stock)


def test_a_trained_model_chats_like_stock():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED, padding_side="left")
    except OSError as error:
        pytest.skip(f"{TRAINED} could not be downloaded: {str(error).splitlines()[0]}")
    questions = ["What is the capital of France?", "Which planet is known as the red planet, and why?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = model.generate(**inputs, **options)
    actual = hybridattn.patch(model).generate(**inputs, **options)
    assert reasons(model) == {"grouped-query": None}
    assert torch.equal(actual.sequences, expected.sequences)
    assert "Paris" in tokenizer.decode(actual.sequences[0])
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=5e-4)
