"""A small model of the public layers, and ways to run it with and without a cache."""

import torch
from serving.own_layers import DecayingSum, PooledRows

from hybridattn.cache import HybridCache
from hybridattn.nn import (
    GatedDeltaNet,
    GroupedQueryAttention,
    IndexerConfig,
    KimiDeltaAttention,
    MultiHeadLatentAttention,
)

HIDDEN = 12


def kda_layer(**options):
    return KimiDeltaAttention(HIDDEN, **{"heads": 2, "head_dim": 5, **options})


def gdn_layer(**options):
    return GatedDeltaNet(HIDDEN, **{"heads": 4, "key_heads": 2, "key_dim": 5, "value_dim": 3, **options})


def gqa_layer(**options):
    return GroupedQueryAttention(HIDDEN, **{"heads": 6, "key_heads": 2, "head_dim": 8, **options})


def mla_layer(**options):
    sizes = {"heads": 3, "latent_dim": 7, "nope_dim": 5, "rope_dim": 6, "value_dim": 3}
    return MultiHeadLatentAttention(HIDDEN, **{**sizes, **options})


def sparse_layer(*, topk=3, block_size=1, **options):
    # With few index heads, many scores would tie at the ReLU's zero.
    return mla_layer(indexer=IndexerConfig(heads=16, head_dim=8, topk=topk, block_size=block_size), **options)


LAYERS = {
    "kda": kda_layer,
    "gdn": gdn_layer,
    "gqa": gqa_layer,
    "mla": mla_layer,
    "sparse": sparse_layer,
    "pooled": PooledRows,
    "sum": DecayingSum,
}


class TinyHybrid(torch.nn.Module):
    def __init__(self, *layers, dtype=torch.float64):
        super().__init__()
        self.embedding = torch.nn.Embedding(32, HIDDEN)
        self.layers = torch.nn.ModuleList(LAYERS[x]() if isinstance(x, str) else x for x in layers)
        self.to(dtype).requires_grad_(False)

    def forward(self, tokens, batch=None):
        x = self.embedding(tokens % 32)
        for index, layer in enumerate(self.layers):
            x = x + layer(x, cache=None if batch is None else batch.layer(index))
        return x

    def cache(self, **options):
        defaults = {"pages": 16, "page_size": 4, "max_sequences": 4, "dtype": self.embedding.weight.dtype}
        return HybridCache([layer.cache_spec for layer in self.layers], **{**defaults, **options})

    def alone(self, tokens):
        return self(torch.tensor([tokens], device=self.embedding.weight.device))[0]

    def feed(self, cache, tokens, **options):
        """Runs one step, and returns each sequence's outputs."""
        with cache.step(tokens, **options) as batch:
            out = self(batch.tokens, batch)[0]
        counts = [len(run) for run in tokens.values()]
        return dict(zip(tokens, out[: sum(counts)].split(counts)))

    def expect_fresh(self, out, tokens):
        """Checks the outputs of the last of `tokens` against recomputing all of them without a cache."""
        tolerance = 1e-10 if out.dtype is torch.float64 else 2e-5
        torch.testing.assert_close(out, self.alone(tokens)[-len(out) :], rtol=0, atol=tolerance)

    def serve(self, cache, prompt, **options):
        """Runs and checks a whole request, and returns how many tokens it reused."""
        sequence = cache.add(prompt, **options)
        reused = cache.length(sequence)
        self.expect_fresh(self.feed(cache, {sequence: prompt[reused:]})[sequence], prompt)
        cache.free(sequence)
        return reused


def tensors_of(cache):
    return [x for store in cache.layers for x in named_tensors(store).values()]


def named_tensors(store):
    return getattr(store, "tensors", None) or {name: getattr(store, name) for name in store.spec.parts()}
