"""A sequence of any length goes on in another cache, and a file of version 1 stays readable."""

from pathlib import Path

import pytest
import torch

from hybridattn.cache import HybridCache, OutOfPagesError, SavedSequence, SavedSequenceError
from hybridattn.nn import GroupedQueryAttention, KimiDeltaAttention, MultiHeadLatentAttention

STORED = Path(__file__).parents[1] / "stored" / "sequence_v1.safetensors"
TOKENS = list(range(3, 26))


def make_layers():
    """The weights follow a formula, so that they do not depend on a version's random numbers."""
    layers = [
        KimiDeltaAttention(8, heads=1, head_dim=4),
        MultiHeadLatentAttention(8, heads=2, latent_dim=6, nope_dim=4, rope_dim=2, value_dim=3),
        GroupedQueryAttention(8, heads=2, key_heads=1, head_dim=4, window=6),
    ]
    for layer in layers:
        for weight in layer.parameters():
            weight.data = torch.arange(weight.numel()).square().double().sin().view_as(weight).float() / 2
    return layers


def make_cache(layers, **sizes):
    return HybridCache([layer.cache_spec for layer in layers], **{"pages": 8, "max_sequences": 2} | sizes)


@torch.inference_mode()
def run(layers, cache, sequence, tokens):
    with cache.step({sequence: tokens}) as batch:
        x = (batch.tokens[..., None] * torch.arange(1, 9)).sin()
        for index, layer in enumerate(layers):
            x = x + layer(x, cache=batch.layer(index))
    return x


def exported(layers, length):
    cache = make_cache(layers, page_size=4)
    sequence = cache.add()
    run(layers, cache, sequence, TOKENS[:length])
    return cache.export(sequence)


def assert_goes_on(layers, saved):
    cache, length = make_cache(layers, page_size=8), len(saved.tokens)
    expected = run(layers, cache, cache.add(namespace="apart"), TOKENS)[:, length:]
    torch.testing.assert_close(run(layers, cache, cache.restore(saved), TOKENS[length:]), expected)


@pytest.mark.parametrize("length", [1, 5, 8, 19])
def test_a_restored_sequence_goes_on_as_the_original(length):
    layers = make_layers()
    assert_goes_on(layers, exported(layers, length))


def test_a_file_of_version_1_opens():
    assert_goes_on(make_layers(), SavedSequence.load(STORED, model="formula"))


def test_a_refused_sequence_leaves_nothing():
    layers = make_layers()
    saved = exported(layers, 19)
    for cache, error in [
        (make_cache(layers, pages=2, page_size=8), OutOfPagesError),
        (make_cache(layers[:2]), SavedSequenceError),
        (make_cache(layers, dtype=torch.bfloat16), SavedSequenceError),
    ]:
        before = cache.usage
        with pytest.raises(error):
            cache.restore(saved)
        assert cache.usage == before
