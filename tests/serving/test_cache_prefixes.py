import pytest
import torch
from serving.tiny_hybrid import TinyHybrid

TEXT = [(7 * i + i // 5) % 32 for i in range(64)]


@pytest.fixture
def model():
    return TinyHybrid("kda", "mla")


def test_a_second_turn_resumes_at_the_last_full_page_of_the_first(model):
    cache = model.cache()
    sequence = cache.add(TEXT[:10])
    model.feed(cache, {sequence: TEXT[:10]})
    for token in TEXT[10:21]:
        model.feed(cache, {sequence: [token]})
    cache.free(sequence)
    assert model.serve(cache, TEXT[:26]) == 20
    # Chat templates often drop part of the answer.
    assert model.serve(cache, [*TEXT[:10], 31, 31]) == 8


@pytest.mark.parametrize(("length", "reused"), [(4, 0), (5, 4), (12, 8), (13, 12)])
def test_a_repeated_prompt_keeps_a_token_to_compute(model, length, reused):
    cache = model.cache()
    assert model.serve(cache, TEXT[:length]) == 0
    assert model.serve(cache, TEXT[:length]) == reused


def test_one_prefill_call_leaves_checkpoints_along_the_prompt(model):
    cache = model.cache(pages=32, checkpoint_interval=8)
    model.serve(cache, TEXT[:39])
    assert model.serve(cache, [*TEXT[:23], 0, 0]) == 16
    assert all(store.dtype is torch.float32 for store in model.float().cache().layers[0][1:3])


def test_a_prompt_that_leaves_the_tree_takes_a_checkpoint_at_the_fork(model):
    cache = model.cache(pages=32)
    # The questions are so long that no bet on a dropped opener lies at the fork.
    assert [model.serve(cache, TEXT[:12] + [question] * 21) for question in range(3)] == [0, 0, 12]


def test_a_model_of_pages_alone_resumes_at_any_page():
    model = TinyHybrid("sparse")
    cache = model.cache()
    assert [model.serve(cache, TEXT[:13] + [question] * 9) for question in range(2)] == [0, 12]


def test_a_model_of_states_alone_reuses_prefixes():
    model = TinyHybrid("kda")
    cache = model.cache()
    assert [model.serve(cache, TEXT[:length]) for length in (9, 14)] == [0, 8]


def test_equal_hashes_are_no_hit(model):
    first, second = [-1, 1, 2, 3, 4], [-2, 1, 2, 3, 4]
    assert hash(tuple(first)) == hash(tuple(second))
    cache = model.cache()
    assert [model.serve(cache, prompt) for prompt in (first, second, first)] == [0, 0, 4]


def test_an_equal_page_behind_other_tokens_is_no_hit(model):
    cache = model.cache()
    model.serve(cache, TEXT[:9])
    model.serve(cache, [0] * 5)
    assert model.serve(cache, [0] * 4 + TEXT[4:9]) == 4


def test_namespaces_share_nothing(model):
    cache = model.cache()
    assert [model.serve(cache, TEXT[:9], namespace=name) for name in ("a", "b", None, "a")] == [0, 0, 0, 8]


def test_tokens_that_were_never_run_are_no_hit(model):
    cache = model.cache()
    cache.add(TEXT[:9])
    assert model.serve(cache, TEXT[:9]) == 0


@pytest.mark.parametrize("room", [{"pages": 3}, {"checkpoints": 2}], ids=["pages", "checkpoints"])
def test_the_least_recently_used_prefix_goes_first(model, room):
    cache = model.cache(**room)
    a, b, c = ([token] * 5 for token in range(3))
    assert [model.serve(cache, prompt) for prompt in (a, b, a, c, a, c, b)] == [0, 0, 4, 0, 4, 4, 0]


def test_eviction_shortens_a_prefix_from_its_end(model):
    cache = model.cache(checkpoint_interval=4)
    model.serve(cache, TEXT[:17])
    assert cache.evict(2) == 2
    assert model.serve(cache, TEXT[:17]) == 8


def test_long_prompts_and_answers_do_not_flush_other_conversations(model):
    cache = model.cache(pages=32, checkpoints=3, checkpoint_interval=4)
    model.serve(cache, [0] * 5)
    sequence = cache.add(TEXT[:30])
    model.feed(cache, {sequence: TEXT[:30]})
    for start in range(30, 62, 2):
        model.feed(cache, {sequence: TEXT[start : start + 2]})
    assert cache.length(cache.add([0] * 5)) == 4
    assert cache.length(cache.add(TEXT)) == 60


def test_equal_prompts_in_one_batch_end_up_sharing_their_pages(model):
    cache = model.cache()
    twins = [cache.add(TEXT[:9]) for _ in range(2)]
    model.feed(cache, dict.fromkeys(twins, TEXT[:9]))
    assert cache.usage.held_pages == 2 + 2
    for out in model.feed(cache, dict.fromkeys(twins, TEXT[9:11])).values():
        model.expect_fresh(out, TEXT[:11])


def test_without_checkpoints_a_hybrid_reuses_nothing(model):
    cache = model.cache(checkpoints=0)
    assert [model.serve(cache, TEXT[:9]) for _ in range(2)] == [0, 0]
