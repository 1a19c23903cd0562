"""Layers and the serving cache on a GPU: against recomputation, and in a CUDA graph."""

import pytest
import torch
from support import assert_same_bits, device_of
from tiny_hybrid import TinyHybrid, kda_layer, mla_layer

from hybridattn.nn import IndexerConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = device_of("triton")
TEXT = [7 * token % 31 for token in range(200)]


def test_prefill_decode_rollback_and_prefix_reuse():
    with torch.device(DEVICE):
        model = TinyHybrid("kda", "mla", "sparse", dtype=torch.float32)
    cache = model.cache(pages=64, max_drafts=2, checkpoint_interval=8, device=DEVICE)
    a, b = cache.add(), cache.add()
    out = model.feed(cache, {a: TEXT[:40], b: TEXT[50:53]}, drafts={b: 2})
    model.expect_fresh(out[a], TEXT[:40])
    cache.rollback({b: 1})
    out = model.feed(cache, {a: TEXT[40:41], b: TEXT[:20]})
    model.expect_fresh(out[a], TEXT[:41])
    model.expect_fresh(out[b], TEXT[50:52] + TEXT[:20])
    assert model.serve(cache, TEXT[:45]) > 0


@pytest.mark.parametrize("fp8", [False, True])
def test_one_graph_serves_steps_of_any_lengths(fp8):
    widths = {"heads": 16, "latent_dim": 512, "nope_dim": 128, "rope_dim": 64, "value_dim": 128}
    indexer = IndexerConfig(heads=16, head_dim=128, topk=32)
    with torch.device(DEVICE):
        layers = kda_layer(head_dim=128), mla_layer(**widths), mla_layer(indexer=indexer, **widths)
        model = TinyHybrid(*layers, dtype=torch.bfloat16)
    graphed, eager = caches = [model.cache(page_size=64, fp8=fp8, device=DEVICE) for _ in range(2)]
    fixed, eager_buffers = (cache.buffers(tokens=128, sequences=3, max_length=256) for cache in caches)
    graph = torch.cuda.CUDAGraph()
    with graphed.step({}, buffers=fixed) as batch:
        model(batch.tokens, batch)
        with torch.cuda.graph(graph):
            replayed = model(batch.tokens, batch)[0]

    sequences = [[cache.add(), cache.add()] for cache in caches]
    for runs in (TEXT[:100], TEXT[5:8]), ([1], [2]), ([3], TEXT[:90]):
        with graphed.step(dict(zip(sequences[0], runs)), buffers=fixed):
            graph.replay()
        expected = torch.cat(
            [*model.feed(eager, dict(zip(sequences[1], runs)), buffers=eager_buffers).values()]
        )
        assert expected.isfinite().all()
        assert_same_bits(replayed[: len(expected)], expected)
