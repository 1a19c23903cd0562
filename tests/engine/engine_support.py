"""What the engine's tests share: prompts, and stock `generate` run alone as the oracle."""

import random

import torch
from hf_models import VOCAB, assert_same, shared_pair

from hybridattn import Engine

SMALL = {"page_size": 8, "pages": 64, "max_sequences": 4, "step_tokens": 16}


def random_prompts(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(2, VOCAB) for _ in range(length)] for length in lengths]


def small_engine(name="qwen3_5", **sizes):
    """A stock model, and an engine on its twin."""
    stock, patched = shared_pair(name)
    return stock, Engine(patched, **SMALL | sizes)


def generate_alone(stock, prompt, **options):
    """The new ids, and the logits of each."""
    ids = torch.tensor([prompt], device=stock.device)
    options |= {"return_dict_in_generate": True, "output_logits": True}
    output = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def assert_like_stock(stock, request, **options):
    tokens, logits = generate_alone(
        stock, request.prompt, **{"max_new_tokens": len(request.tokens)} | options
    )
    assert request.tokens == tokens
    if request.logits:
        assert_same(torch.stack(request.logits), logits)


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def assert_idle(engine):
    usage = engine.cache.usage
    assert (engine.busy, usage.sequences, usage.held_pages) == (False, 0, 0)
