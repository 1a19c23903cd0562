"""Patched models against stock ones, on logits and under everything that `generate` does."""

import copy

import pytest
import torch
import transformers
from hf_models import ALL, FIELDS, MAIN, VOCAB, assert_same, build, build_pair, padding, prompts, shared_pair
from tokenizers import Tokenizer, models, pre_tokenizers

import hybridattn
from hybridattn.hf.layers import indexer


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logits_in_pieces(model, ids, mask, ends, cache=None):
    pieces, start = [], 0
    for end in ends:
        seen = None if mask is None else mask[:, :end]
        output = model(ids[:, start:end], attention_mask=seen, cache=cache, use_cache=True)
        pieces.append(output.logits)
        cache, start = output.cache, end
    return torch.cat(pieces, 1)


@pytest.mark.parametrize("name", ALL)
def test_every_layer_is_patched_and_logits_match(name):
    stock, patched = build_pair(name)  # A multimodal model remembers the positions of its last `generate`.
    report = hybridattn.patch_report(patched)
    assert report and all(layer.patched for layer in report), str(report)
    ids = prompts()
    assert_same(patched(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)
    # The pieces start shorter than the convolution, and cross the top-k both in a chunk and token by token.
    for mask, ends in [(None, (2, 7, 8, 9, 10, 21, 22)), (padding(ids, slice(5)), (3, 20, 21, 22))]:
        real = slice(None) if mask is None else mask.bool()
        assert_same(*(logits_in_pieces(model, ids, mask, ends)[real] for model in (patched, stock)))


@pytest.mark.parametrize("hidden", [[slice(7)], [slice(15, None)], [slice(2), slice(9, 13)], [slice(None)]])
@pytest.mark.parametrize("name", MAIN)
def test_any_padding_matches_even_at_the_padded_positions(name, hidden):
    ids = prompts()
    mask = padding(ids, *hidden)
    stock, patched = shared_pair(name)
    assert_same(*(logits_in_pieces(model, ids, mask, (12, 20, 21, 22)) for model in (patched, stock)))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm5_next"])
def test_long_prompts_are_indexed_in_tiles(name, monkeypatch):
    monkeypatch.setattr(indexer, "_QUERY_TILE", 16)
    stock, patched = shared_pair(name)
    ids = prompts(tokens=90)
    for mask in (None, padding(ids, slice(30))):
        assert_same(patched(ids, attention_mask=mask).logits, stock(ids, attention_mask=mask).logits)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("glm5_next", {"linear_lower_bound": None, "index_kpool_always_select_tail": False}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("kimi_linear", {"linear_conv_kernel_dim": 2}),
        ("deepseek_v3", {"rope_interleave": False, "attn_implementation": "eager"}),
    ],
)
def test_config_options(name, overrides):
    stock, patched = build_pair(name, **overrides)
    assert_same(*(logits_in_pieces(model, prompts(), None, (20, 21, 22)) for model in (patched, stock)))


def generate(model, rows=2, **options):
    ids = prompts()
    ids[0, 14:] = ids[0, 2:10]  # Prompt lookup needs a repeat.
    options = {"attention_mask": padding(ids, slice(5))[:rows], "max_new_tokens": 5, **options}
    return model.generate(
        ids[:rows], do_sample=False, return_dict_in_generate=True, output_logits=True, **options
    )


def second_turn(model):
    first = generate(model)
    ids = torch.cat([first.sequences, prompts(tokens=3)], 1)
    options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    return model.generate(ids, attention_mask=padding(ids, slice(5)), cache=first.cache, **options)


WAYS = {
    "left padding": generate,
    "beam search": lambda model: generate(model, num_beams=3),
    "prompt lookup": lambda model: generate(model, 1, prompt_lookup_num_tokens=3),
    "assistant": lambda model: generate(model, 1, assistant_model=shared_pair("youtu")[1]),
    "static cache": lambda model: generate(model, cache_implementation="static"),
    "unpadded static cache": lambda model: generate(model, 1, cache_implementation="static"),
    "chunked prefill": lambda model: generate(model, prefill_chunk_size=7),
    "second turn": second_turn,
    "inference mode": torch.inference_mode()(generate),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [*MAIN, "gpt_oss", "mistral"])
def test_generate(name, way):
    expected, actual = (WAYS[way](model) for model in shared_pair(name))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["hy_v4", "dots3_note"])
def test_static_cache_with_sinks_or_a_window(name):
    expected, actual = (WAYS["static cache"](model) for model in shared_pair(name))
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("name", MAIN)
def test_cropping_a_recording_cache_forgets_the_cropped_tokens(name):
    stock, patched = shared_pair(name)
    ids = prompts()
    cache = transformers.DynamicCache(config=patched.config)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    logits_in_pieces(patched, torch.cat([ids[:, :15], ids[:, :3]], 1), None, (2, 14, 18), cache)
    cache.crop(-3)
    assert_same(patched(ids[:, 15:], cache=cache).logits, stock(ids).logits[:, 15:])


@pytest.mark.parametrize("name", MAIN)
def test_stock_and_patched_models_continue_each_others_cache(name):
    stock, patched = shared_pair(name)
    ids, cache, pieces = prompts(), None, []
    for n, piece in enumerate(ids.split([10, 1, 1, 1, 4, 1, 4], 1)):
        output = (stock if n % 2 else patched)(piece, cache=cache, use_cache=True)
        cache = output.cache
        pieces.append(output.logits)
    assert_same(torch.cat(pieces, 1), stock(ids).logits)


def test_pipeline():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", padding_side="left"
    )
    expected, actual = (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
            ["w5 w9 w77 w3 w8", "w4 w6"], batch_size=2, max_new_tokens=5, do_sample=False
        )
        for model in build_pair("kimi_linear")
    )
    assert actual == expected


@pytest.mark.filterwarnings("error:hybridattn")
@pytest.mark.parametrize("name", ["deepseek_v3", "llama"])
def test_generate_batch(name):
    requests = [prompts(1, tokens)[0].tolist() for tokens in (21, 3, 9)]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)

    def run(model):
        batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, page_size=8)
        results = model.generate_batch(requests, config, batching, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    expected, actual = map(run, build_pair(name))
    assert [len(tokens) for tokens in actual] == [5, 5, 5]
    assert actual == expected


@pytest.mark.parametrize("name", MAIN)
def test_bfloat16_is_no_further_from_float32_than_stock(name):
    # A top-k above the length keeps rounding from flipping a selection, which would swamp the comparison.
    stock = build(name, **({"index_topk": 64} if "index_topk" in FIELDS[name] else {})).bfloat16()
    exact, patched = copy.deepcopy(stock).float(), hybridattn.patch(copy.deepcopy(stock))
    ids = prompts(16, 48)
    truth, ours, theirs = (
        logits_in_pieces(x, ids, None, (46, 47, 48)).float() for x in (exact, patched, stock)
    )
    # MLA rounds as often as stock does, so on its own it ties: by prompt, the ratio is 1 +- 0.005.
    tie = 1 if "layer_types" in FIELDS[name] else 1.01
    assert (ours - truth).norm() <= tie * (theirs - truth).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["bailing_hybrid", "glm5_next", "hy_v4", "olmo_hybrid", "qwen3_next"])
def test_sixteen_bit_models_that_keep_some_weights_in_float32(name, dtype):
    stock, patched = build_pair(name, dtype=dtype)
    exact, ids = copy.deepcopy(stock).float(), prompts(8, 8)
    truth, ours, theirs = (logits_in_pieces(x, ids, None, (6, 7, 8)).float() for x in (exact, patched, stock))
    # So few tokens make a noisy sample of the rounding; a wrong dtype or a lost weight is off by far more.
    assert (ours - truth).norm() < 1.25 * (theirs - truth).norm()
