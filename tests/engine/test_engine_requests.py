"""Sampling, options, streaming and bad requests."""

import copy
import math
from collections import Counter

import pytest
import tokenizers
import torch
import transformers
from engine_support import SMALL, assert_idle, assert_like_stock, drain, random_prompts, small_engine
from hf_models import VOCAB, build

from hybridattn import Engine
from hybridattn.engine import PromptTooLongError, RequestError, api
from hybridattn.engine.lookup import Lookup
from hybridattn.engine.options import read_options
from hybridattn.engine.sampling import Sampler, best_tokens

PROMPT, OTHER = random_prompts(11, 19)
SAMPLED = {"do_sample": True, "max_new_tokens": 8, "top_p": 0.9}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 15},
        {"max_new_tokens": 6, "repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 6, "sequence_bias": [[[5], 50.0]], "eos_token_id": [5, 9], "min_new_tokens": 3},
        {"max_new_tokens": 4, "forced_eos_token_id": 7, "suppress_tokens": list(range(20, VOCAB))},
    ],
)
def test_options_mean_what_they_do_in_generate(options):
    stock, engine = small_engine()
    request, _ = engine.generate([PROMPT, OTHER[:5]], **options)
    assert_like_stock(stock, request, **{"max_new_tokens": None} | options)
    assert request.finish_reason == ("stop" if "eos_token_id" in options else "length")


def test_the_generation_config_is_the_default_and_stays_as_it_is():
    stock = build("qwen3_5")
    stock.generation_config.update(repetition_penalty=0.2, max_new_tokens=5)
    model = copy.deepcopy(stock)
    engine = Engine(model, **SMALL)
    (default,), (overridden,) = engine.generate([PROMPT]), engine.generate([PROMPT], repetition_penalty=1)
    assert_like_stock(stock, default, max_new_tokens=5)
    assert_like_stock(stock, overridden, repetition_penalty=1.0)
    assert default.tokens != overridden.tokens
    assert vars(model.generation_config) == vars(stock.generation_config)


def test_a_seed_decides_the_answer_whatever_else_runs():
    _, engine = small_engine()
    (alone,) = engine.generate([PROMPT], seed=3, **SAMPLED)
    _, same, different = engine.generate([OTHER, PROMPT, PROMPT], seed=[1, 3, 4], **SAMPLED)
    assert alone.tokens == same.tokens != different.tokens
    assert list(engine.stream(PROMPT, seed=3, prompt_lookup_num_tokens=3, **SAMPLED)) == alone.tokens
    unseeded = []
    for _ in range(2):
        torch.manual_seed(0)
        unseeded.append([x.tokens for x in engine.generate([PROMPT, PROMPT], **SAMPLED)])
    assert unseeded[0] == unseeded[1] and unseeded[0][0] != unseeded[0][1]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 6, "temperature": 2.0},
        {"top_k": 9, "top_p": 0.8},
        {"top_k": 0, "top_p": 0.7, "min_p": 0.1},
        {"top_k": 0, "top_p": 0.0},
    ],
)
def test_samples_follow_the_distribution_of_transformers_processors(options):
    stock, _ = small_engine()
    config = read_options(stock, {"do_sample": True, **options}, 1, VOCAB)
    sampler = Sampler(
        stock, config, [2], device=torch.device("cpu"), seed=0, processors=(), criteria=(), tokenizer=None
    )
    logits, draws = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)), 1000
    expected = stock._get_logits_processor(config, 1)(torch.tensor([[2]]), logits[None]).softmax(1)[0]
    counts = Counter(sampler.choose(logits, [2]) for _ in range(draws))
    for token, share in enumerate(expected.tolist()):
        allowed = 4 * math.sqrt(draws * share * (1 - share)) + (share > 0)
        assert abs(counts[token] - draws * share) <= allowed


def test_logprobs_and_stopping_criteria():
    _, engine = small_engine()
    enough = [lambda ids, _: ids.shape[1] == len(PROMPT) + 3]
    (request,) = engine.generate([PROMPT], logprobs=2, output_logits=True, stopping_criteria=enough)
    assert (len(request.tokens), request.finish_reason) == (3, "stop")
    for token, found, logits in zip(request.tokens, request.logprobs, request.logits, strict=True):
        assert found.chosen == pytest.approx(float(logits[token] - logits.logsumexp(0)), abs=1e-5)
        assert found.top[0] == (token, found.chosen) and len(found.top) == 2


def test_stop_strings_end_an_answer_where_generate_does():
    stock, engine = small_engine()
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(VOCAB)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    (whole,) = engine.generate([PROMPT], max_new_tokens=8)
    options = {
        "max_new_tokens": 8,
        "tokenizer": tokenizer,
        "stop_strings": [tokenizer.decode(whole.tokens[2:4])],
    }
    (request,) = engine.generate([PROMPT], **options)
    assert (len(request.tokens), request.finish_reason) == (4, "stop")
    assert_like_stock(stock, request, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "culprit"),
    [
        ([], {}, "prompt"),
        ("text", {}, "prompt"),
        (5, {}, "prompt"),
        ([[1, 2]], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ([VOCAB], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([2**40], {}, "prompt"),
        (PROMPT, {"max_tokens": 5}, "max_tokens"),
        (PROMPT, {"num_beams": 2}, "num_beams"),
        (PROMPT, {"max_new_tokens": 0}, "max_new_tokens"),
        (PROMPT, {"max_length": 11}, "max_length"),
        (PROMPT, {"temperature": math.nan}, "temperature"),
        (PROMPT, {"top_p": 1.5}, "top_p"),
        (PROMPT, {"do_sample": "no"}, "do_sample"),
        (PROMPT, {"suppress_tokens": [VOCAB]}, "suppress_tokens"),
        (PROMPT, {"sequence_bias": [[[VOCAB], 1.0]]}, "sequence_bias"),
        (PROMPT, {"seed": "a"}, "seed"),
        (PROMPT, {"namespace": []}, "namespace"),
        (PROMPT, {"stop_strings": ["a"]}, "stop_strings"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_queues_nothing(prompt, options, culprit):
    _, engine = small_engine()
    with pytest.raises(RequestError, match=culprit) as refusal:
        engine.generate([PROMPT, prompt], **options)
    assert refusal.value.option == culprit
    assert_idle(engine)


def test_the_context_bounds_prompts_and_answers():
    _, engine = small_engine(pages=2)
    with pytest.raises(PromptTooLongError, match=r"19 tokens.*16"):
        engine.submit(OTHER)
    (request,) = engine.generate([PROMPT], max_new_tokens=100, prompt_lookup_num_tokens=5)
    assert (len(request.tokens), request.finish_reason) == (5, "length")


def test_updates_carry_every_token_and_one_ending():
    _, engine = small_engine(max_sequences=2)
    requests = [engine.submit(prompt, max_new_tokens=6) for prompt in random_prompts(3, 4, 5, 6)]
    updates = engine.step()
    for request in requests[0], requests[3], requests[0]:
        engine.cancel(request)
    engine.generate([PROMPT], max_new_tokens=2)  # It must leave the others' news to `step`.
    updates += drain(engine)
    assert [x.finish_reason for x in requests] == ["cancelled", "length", "length", "cancelled"]
    assert [len(x.tokens) for x in requests] == [1, 6, 6, 0]
    for request in requests:
        own = [update for update in updates if update.request is request]
        assert [token for update in own for token in update.tokens] == request.tokens
        assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + [request.finish_reason]
    assert_idle(engine)


def test_closing_a_stream_frees_its_pages():
    _, engine = small_engine()
    stream = engine.stream(PROMPT)
    next(stream)
    assert engine.stats.held_pages == 2
    stream.close()
    assert engine.stats.held_pages == 0
    assert_idle(engine)


def test_a_long_batch_shows_its_progress(monkeypatch, capsys):
    _, engine = small_engine()
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    monkeypatch.setattr(api, "_PROGRESS_DELAY", 0)
    engine.generate([PROMPT, OTHER], max_new_tokens=1, progress=False)
    assert capsys.readouterr().err == ""
    engine.generate([PROMPT, OTHER], max_new_tokens=1)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], [3, 4, 5]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 3], []),
        ([256, 0, 1], []),  # The bytes of 1 occur across the first two tokens.
    ],
)
def test_lookup_continues_the_longest_match(tokens, guess):
    assert Lookup(drafts=3, longest_match=2).guess(tokens, 10) == guess


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shift", [0, -100])
def test_the_best_tokens_are_the_first_largest_logits_of_either_sign(dtype, shift):
    logits = (torch.randn(5, 3000, generator=torch.Generator().manual_seed(0)) + shift).to(dtype)
    logits[1, 7], logits[2, :9], logits[3, 2900] = torch.inf, -torch.inf, logits[3].max()
    assert best_tokens(logits) == logits.argmax(1).tolist()
