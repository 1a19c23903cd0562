"""Every model type that `patch` lists, against stock `generate` run alone."""

import copy

import peft
import pytest
import torch
import transformers
from engine_support import SMALL, assert_idle, assert_like_stock, random_prompts
from hf_models import ALL, COMMON, MAIN, MROPE, build, shared_pair
from support import relative_error

import hybridattn
from hybridattn import Engine
from hybridattn.engine import UnsupportedModelError
from hybridattn.mixers import compressed

OPTIONS = {"max_new_tokens": 4, "output_logits": True}


@pytest.mark.parametrize("name", ALL)
def test_answers_are_those_of_stock_generate(name):
    """The steps mix chunks with decoding. The second turn resumes from the cache, and rolls back drafts."""
    stock, patched = shared_pair(name)
    engine = Engine(patched, page_size=8, pages=32, max_sequences=3, step_tokens=13)
    first, second = engine.generate(random_prompts(1, 27), **OPTIONS)
    turn = second.prompt + second.tokens + second.prompt[5:7]
    (third,) = engine.generate([turn], prompt_lookup_num_tokens=3, **OPTIONS)
    for request in first, second, third:
        assert_like_stock(stock, request)
    assert third.reused == 24
    assert engine.stats.drafted_tokens > engine.stats.accepted_tokens
    assert_idle(engine)


def assert_serves(stock, prompts, *, new=4, **sizes):
    """`stock` is copied for each oracle, since dynamic RoPE remembers its longest call."""
    engine = Engine(copy.deepcopy(stock), **SMALL | sizes)
    requests = engine.generate(prompts, max_new_tokens=new, output_logits=True, prompt_lookup_num_tokens=2)
    for request in requests:
        assert_like_stock(copy.deepcopy(stock), request)
    return engine, requests


def long_rope(pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 20,
        "short_factor": [1.0] * pairs,
        "long_factor": [3.0] * pairs,
    }


def phi3():
    """Its `generate` recomputes the cache when a sequence outgrows the original length."""
    torch.manual_seed(0)
    lengths = {"max_position_embeddings": 80, "original_max_position_embeddings": 20}
    return transformers.Phi3ForCausalLM(
        transformers.Phi3Config(**COMMON, **lengths, rope_parameters=long_rope(8))
    ).eval()


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("minicpm3", rope_parameters=long_rope(4), max_position_embeddings=80),
        lambda: build("deepseek_v2", rope_parameters=DYNAMIC, max_position_embeddings=20),
        lambda: build("qwen3_5", rope_parameters=MROPE | DYNAMIC, max_position_embeddings=20),
        phi3,
    ],
)
def test_rope_that_follows_the_length_sees_each_request_alone(make):
    """Prefixes of one text: far below the original length, crossing it, and past it twice."""
    (text,) = random_prompts(40)
    _, requests = assert_serves(make(), [text[:10], text[:18], text[:33], text], new=5)
    assert requests[1].reused == 8


def test_layers_that_share_their_rows_share_their_pages():
    fields = {"num_hidden_layers": 4, "no_rope_layers": [1] * 4, "indexer_types": ["full"] * 4}
    shared, _ = assert_serves(
        build("mistral_large4", kv_source_layers=[0, 0, 2, 2], **fields), random_prompts(3, 20)
    )
    assert len(shared.cache.layers) == 2 + 4  # latents, and index keys


def test_a_multimodal_model_serves_its_text():
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Gemma3Config(text_config=build("gemma3").config.to_dict(), vision_config=vision)
    torch.manual_seed(0)
    assert_serves(transformers.Gemma3ForConditionalGeneration(config).eval(), random_prompts(3, 20))


def test_decoder_layers_need_not_hand_on_their_keywords():
    torch.manual_seed(0)
    assert_serves(
        transformers.StableLmForCausalLM(transformers.StableLmConfig(**COMMON)).eval(), random_prompts(3, 20)
    )


@pytest.mark.parametrize("name", ["qwen3_5", "glm5_next", "dots3_note"])
def test_a_request_full_of_nan_changes_no_other_answer(name):
    """Later requests get its pages and its slot."""
    stock = build(name)
    stock.get_input_embeddings().weight.data[1] = torch.nan
    engine = Engine(copy.deepcopy(stock), **SMALL | {"pages": 6, "max_sequences": 2})
    options = {"max_new_tokens": 3, "suppress_tokens": [1]}
    poisoned, *others = engine.generate([[1] * 20, *random_prompts(9, 3, 18)], output_logits=True, **options)
    assert poisoned.logits[0].isnan().all()
    for request in others:
        assert_like_stock(stock, request, **options)


def test_an_adapter_is_served():
    settings = peft.LoraConfig(
        target_modules=["q_proj", "kv_b_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    torch.manual_seed(0)
    assert_serves(peft.get_peft_model(build("kimi_linear"), settings).eval(), random_prompts(3, 20))


@pytest.mark.parametrize(
    ("dtype", "fp8", "bound"), [(torch.bfloat16, False, 0.05), (torch.float32, True, 0.05)]
)
def test_narrow_caches_stay_close_to_the_float32_model(dtype, fp8, bound):
    exact, _ = shared_pair("kimi_linear")
    engine = Engine(copy.deepcopy(exact).to(dtype), fp8=fp8, **SMALL)
    assert engine.cache.layers[1].rows.dtype is (torch.uint8 if fp8 else dtype)
    for request in engine.generate(random_prompts(5, 30), **OPTIONS):
        expected = exact(torch.tensor([request.prompt + request.tokens[:-1]])).logits[0, -4:]
        assert relative_error(torch.stack(request.logits), expected) < bound


def replace_forward(model):
    layer = model.model.layers[1].self_attn
    layer.forward = lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs)
    return model


def lfm2():
    return transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**COMMON, layer_types=["conv", "full_attention"])
    )


def gemma2():
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**COMMON, head_dim=16))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: replace_forward(build("qwen3_5")), r"model.layers.1.self_attn.*replaced its forward"),
        (lambda: build("qwen3_5", torch.float64), "float64"),
        (lambda: build("qwen3_5").model, "language-model head"),
        (lambda: build("gemma3", use_bidirectional_attention=True), "gemma3"),
        (lfm2, r"lfm2.*model.layers.0.conv"),
        (gemma2, r"gemma2.*model.layers.0.self_attn.*caps its logits"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(make, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        Engine(make().eval(), **SMALL)


@pytest.mark.parametrize("spoil", [replace_forward, hybridattn.unpatch])
def test_a_model_that_goes_back_to_stock_later_is_never_served(spoil):
    engine = Engine(build("qwen3_5"), **SMALL)
    spoil(engine.model)
    with pytest.raises(UnsupportedModelError, match="stock code would run"):
        engine.generate(random_prompts(5, 6))
    assert_idle(engine)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [*MAIN, "gemma3"])
def test_a_model_on_a_gpu_is_served_there(name):
    engine, _ = assert_serves(build(name).cuda(), random_prompts(1, 27))
    assert all(x.is_cuda for x in engine.cache.layers[0] if isinstance(x, torch.Tensor))


def test_tiles_of_queries_may_end_anywhere_in_a_step(monkeypatch):
    monkeypatch.setattr(compressed, "_QUERY_TILE", 7)
    stock, patched = shared_pair("deepseek_v4")
    engine = Engine(patched, page_size=8, pages=32, max_sequences=3, step_tokens=24)
    for request in engine.generate(random_prompts(3, 9, 30), **OPTIONS):
        assert_like_stock(stock, request)
