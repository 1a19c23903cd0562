"""Every model type that `patch` lists, against stock `generate` run alone."""

import pytest
from engine_support import assert_idle, assert_like_stock, random_prompts
from hf_models import ALL, shared_pair

from hybridattn import Engine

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
