"""Batching, prefix reuse, preemption, speculation, failures and leaks."""

import gc
import random
import sys
import threading
import weakref
from contextlib import contextmanager

import psutil
import pytest
import torch
from engine_support import assert_idle, assert_like_stock, drain, random_prompts, small_engine
from hf_models import VOCAB, shared_pair

from hybridattn import Engine
from hybridattn.engine import sizing

CHECKED = {"output_logits": True}


@contextmanager
def inputs_of(module):
    """Lists how many tokens each call of `module` gets."""
    counts = []
    with module.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1])):
        yield counts


def test_chunks_run_beside_decoding_and_only_sampled_tokens_reach_the_head():
    _, engine = small_engine()
    short, long = random_prompts(3, 40)
    engine.submit(short, max_new_tokens=5)
    engine.step()
    engine.submit(long, max_new_tokens=2)
    with inputs_of(engine.model.model.embed_tokens) as steps, inputs_of(engine.model.lm_head) as heads:
        drain(engine)
    assert (steps, heads) == ([16, 16, 11, 2], [1, 1, 2, 2])


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_a_second_turn_finds_its_prefix_though_the_opener_is_dropped(name):
    stock, engine = small_engine(name)
    history, opener, more = random_prompts(45, 6, 9)
    (first,) = engine.generate([history + opener], max_new_tokens=9)
    turn = history + first.tokens + more + opener
    (second,) = engine.generate([turn], max_new_tokens=2, **CHECKED)
    (stranger,) = engine.generate([turn], max_new_tokens=1, namespace="another tenant")
    assert (first.reused, second.reused, stranger.reused) == (0, 40, 0)
    assert_like_stock(stock, second)


@pytest.mark.parametrize(("name", "first_to_reuse"), [("qwen3_5", 2), ("deepseek_v3", 1)])
def test_requests_that_arrive_together_share_their_system_prompt(name, first_to_reuse):
    stock, engine = small_engine(name, step_tokens=512)
    system, *questions = random_prompts(33, 40, 41, 42, 43)
    requests = engine.generate([system + x for x in questions], max_new_tokens=2, **CHECKED)
    assert [x.reused for x in requests[first_to_reuse:]] == [32] * (4 - first_to_reuse)
    assert_like_stock(stock, requests[-1])


@pytest.mark.parametrize("name", ["kimi_linear", "dots3_note"])
def test_preempted_requests_give_the_same_answers(name):
    stock, engine = small_engine(name, pages=5)
    requests = engine.generate(random_prompts(7, 6, 7), max_new_tokens=14, **CHECKED)
    assert engine.stats.preemptions > 0
    for request in requests:
        assert_like_stock(stock, request)
    assert_idle(engine)


@pytest.mark.parametrize("name", ["kimi_linear", "glm5_next", "dots3_note"])
def test_speculation_saves_steps_and_changes_no_logit(name):
    stock, engine = small_engine(name)
    options = {
        "max_new_tokens": 20,
        "suppress_tokens": list(range(4, VOCAB)),
    }  # So the answer repeats itself.
    requests = engine.generate(random_prompts(5, 9), prompt_lookup_num_tokens=4, **CHECKED, **options)
    stats = engine.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.steps < 20
    for request in requests:
        assert_like_stock(stock, request, **options)


def fail_when(engine, condition, error=RuntimeError):
    """Fails a step at its end, when the recurrent states have already advanced."""

    def check(_, args, kwargs, output):
        if condition(kwargs["input_ids"][0].tolist()):
            raise error("broken step")

    return engine.model.register_forward_hook(check, with_kwargs=True)


def test_only_the_request_that_breaks_a_step_is_lost():
    stock, engine = small_engine()
    prompts = random_prompts(4, 5, 30, 6)
    prompts[2][20] = 1
    with fail_when(engine, lambda ids: 1 in ids), pytest.warns(RuntimeWarning, match="1 of 4"):
        requests = engine.generate(prompts, max_new_tokens=5, suppress_tokens=[1], **CHECKED)
    culprit = requests.pop(2)
    assert (culprit.finish_reason, str(culprit.error)) == ("error", "broken step")
    for request in requests:
        assert_like_stock(stock, request, max_new_tokens=5, suppress_tokens=[1])
    with fail_when(engine, bool), pytest.raises(RuntimeError, match="broken step"):
        engine.generate(prompts[:2])
    assert_idle(engine)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("count", [1, 2])
def test_a_passing_failure_or_an_interrupt_loses_nothing(error, count):
    stock, engine = small_engine()
    requests = [engine.submit(x, max_new_tokens=4, **CHECKED) for x in random_prompts(9, 5)[:count]]
    engine.step()
    with fail_when(engine, bool, error):
        if error is KeyboardInterrupt:
            with pytest.raises(error):
                engine.step()
        else:
            assert engine.step() == []
    drain(engine)
    for request in requests:
        assert_like_stock(stock, request, max_new_tokens=4)
    assert_idle(engine)


def test_a_failing_processor_ends_its_own_request_alone():
    stock, engine = small_engine()
    first, second = random_prompts(5, 6)
    bad = engine.submit(first, do_sample=True, logits_processor=[lambda _, scores: scores * torch.nan])
    good = engine.submit(second, max_new_tokens=3)
    drain(engine)
    assert isinstance(bad.error, FloatingPointError) and engine.stats.failed_steps == 0
    assert_like_stock(stock, good, max_new_tokens=3)


def test_other_threads_may_submit_and_cancel():
    _, engine = small_engine()
    requests = []

    def client():
        for number, prompt in enumerate(random_prompts(*[5] * 20)):
            requests.append(engine.submit(prompt, max_new_tokens=2))
            if number % 2:
                engine.cancel(requests[-1])

    thread, updates = threading.Thread(target=client), []
    thread.start()
    while thread.is_alive() or engine.busy:
        updates += engine.step()
    assert sorted(id(x.request) for x in updates if x.finish_reason) == sorted(map(id, requests))
    assert all(len(x.tokens) == 2 for x in requests[::2])
    assert_idle(engine)


def test_a_thousand_requests_with_cancellations_leak_nothing():
    _, engine = small_engine(pages=24, max_sequences=16, step_tokens=128, checkpoints=12)
    draw, systems, live, made = random.Random(0), random_prompts(0, 9, 17), [], []
    empty, objects = engine.cache.usage, []
    for number in range(1000):
        prompt = draw.choice(systems) + random_prompts(draw.randint(1, 12), seed=number)[0]
        options = {"max_new_tokens": draw.randint(1, 10), "prompt_lookup_num_tokens": draw.choice([0, 2])}
        live.append(engine.submit(prompt, namespace=number % 2, do_sample=number % 5 == 0, **options))
        made.append(weakref.ref(live[-1]))
        if draw.random() < 0.4:
            engine.cancel(draw.choice(live))
        while engine.stats.waiting > 4:
            engine.step()
        live = [request for request in live if request.finish_reason is None]
        if number in (399, 999):
            drain(engine)
            live.clear()
            gc.collect()
            objects.append(sys.getallocatedblocks())
    assert not any(request() for request in made)
    assert engine.stats.preemptions > 0 and engine.stats.reused_tokens > 0
    assert objects[1] - objects[0] < 1500  # `made` itself has grown by 600.
    assert_idle(engine)
    engine.cache.evict()
    assert engine.cache.usage == empty


def test_pages_that_no_prompt_can_resume_from_do_not_pile_up():
    _, engine = small_engine(pages=4096, checkpoints=4, step_tokens=256)
    engine.generate(random_prompts(*[64] * 40), max_new_tokens=1)
    assert engine.stats.evictable_pages < 128  # of the 320 that were filled


def test_default_sizes_follow_the_free_memory_and_take_none_of_it(monkeypatch):
    _, model = shared_pair("qwen3_5")
    assert 0 < sizing.free_memory(torch.device("cpu")) <= psutil.virtual_memory().total
    monkeypatch.setattr(sizing, "free_memory", lambda _: 2**31)
    Engine(model, pages=4).generate([[2, 3]], max_new_tokens=2)
    before = psutil.Process().memory_info().rss
    engine = Engine(model)
    engine.generate([[2, 3]], max_new_tokens=2)
    assert 0.99 * 2**30 < engine.cache.footprint.total <= 2**30
    assert psutil.Process().memory_info().rss - before < 2**25
    monkeypatch.setattr(sizing, "free_memory", lambda _: 2**10)
    with pytest.raises(MemoryError, match="pass pages"):
        Engine(model)


def calls_in(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "deepseek_v32"])
def test_a_decode_step_takes_no_more_python_than_patched_generate(name):
    model = shared_pair(name)[1]
    engine, prompts = Engine(model, pages=64), random_prompts(*[12] * 16)

    def eight_steps(generate):
        generate(10)
        return calls_in(lambda: generate(10)) - calls_in(lambda: generate(2))

    patched = eight_steps(lambda count: model.generate(torch.tensor(prompts[:1]), max_new_tokens=count))
    one = eight_steps(lambda count: engine.generate(prompts[:1], max_new_tokens=count))
    sixteen = eight_steps(lambda count: engine.generate(prompts, max_new_tokens=count, progress=False))
    assert one <= patched
    assert sixteen < 1.5 * one
