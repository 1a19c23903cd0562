"""Layers that keep windows, pooled rows and slots of their own."""

import pytest
import torch
from serving.own_layers import PooledRows
from serving.tiny_hybrid import TinyHybrid, gqa_layer, tensors_of

from hybridattn.cache import DeltaSpec, HybridCache, LayerSpec, PagedRows, Slot

TEXT = [(7 * i + i // 5) % 32 for i in range(120)]


@pytest.mark.parametrize("step_tokens", [4, 128], ids=["borrowed", "spare pages"])
@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_a_sequence_goes_round_its_ring_many_times(step_tokens, chunk):
    model = TinyHybrid(PooledRows(every=4, window=6, pooled_window=13), "kda")
    cache = model.cache(pages=64, step_tokens=step_tokens, checkpoint_interval=8)
    assert cache.footprint.total == sum(x.nbytes for x in tensors_of(cache))
    long, short = cache.add(TEXT[:100]), cache.add()
    for n, start in enumerate(range(0, 100, chunk)):
        out = model.feed(cache, {short: [n % 5], long: TEXT[start : start + chunk]})
        model.expect_fresh(out[long], TEXT[: start + chunk])
        model.expect_fresh(out[short], [token % 5 for token in range(n + 1)])
    assert model.serve(cache, [*TEXT[:90], 0]) == 88


def test_a_window_can_take_back_only_drafts():
    model = TinyHybrid("pooled")
    cache = model.cache(max_drafts=9)
    sequence = cache.add()
    model.feed(cache, {sequence: TEXT[:40]}, drafts={sequence: 9})
    with pytest.raises(ValueError, match="it has 9 drafts"):
        cache.rollback({sequence: 10})
    cache.rollback({sequence: 9})
    model.expect_fresh(model.feed(cache, {sequence: [1]})[sequence], [*TEXT[:31], 1])


@pytest.mark.parametrize("fixed", [False, True], ids=["new tensors", "buffers"])
def test_compiled_layers_write_the_cache_in_place(fixed):
    model = TinyHybrid("pooled", gqa_layer(window=5), "gdn", dtype=torch.float32)
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend="aot_eager")
    cache = model.cache(step_tokens=20 if fixed else 4)
    buffers = cache.buffers(tokens=20, sequences=1, max_length=64) if fixed else None
    sequence = cache.add()
    for start, end in (0, 20), (20, 39):
        with cache.step({sequence: TEXT[start:end]}, buffers=buffers) as batch:
            model.expect_fresh(compiled(batch.tokens, batch)[0, : end - start], TEXT[:end])


def test_pages_hold_whole_rows():
    specs = [LayerSpec(rows=PagedRows((2,), every=every)) for every in (4, 128)]
    assert HybridCache(specs, pages=1, max_sequences=1).page_size == 128
    with pytest.raises(ValueError, match="page_size is 64, but these layers' rows need a multiple of 128"):
        HybridCache(specs, pages=1, max_sequences=1, page_size=64)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: LayerSpec(), ValueError, "keeps nothing"),
        (lambda: LayerSpec(rows=(3,)), TypeError, "rows must be PagedRows"),
        (lambda: LayerSpec(rows=PagedRows(3)), TypeError, "shape must be a tuple"),
        (lambda: LayerSpec(rows=PagedRows((3,), every=0)), ValueError, "every must be at least 1"),
        (lambda: LayerSpec(rows=PagedRows((3,), window=0)), ValueError, "window must be at least 1"),
        (lambda: LayerSpec(rows=PagedRows((2, 16), fp8_latent=16)), ValueError, "no part of a flat row"),
        (lambda: LayerSpec(sums=Slot((3,))), ValueError, "no replay to roll sums back"),
        (lambda: DeltaSpec(heads=4, key_heads=3, key_dim=2, value_dim=2), ValueError, "does not divide"),
        (lambda: torch.nn.Identity(), TypeError, "each layer's cache_spec"),
    ],
)
def test_a_bad_description_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        HybridCache([make()], pages=1, max_sequences=1, max_drafts=1)


def test_a_window_refuses_what_it_has_no_room_or_layout_for():
    model = TinyHybrid("pooled")
    cache = model.cache(step_tokens=8)
    with pytest.raises(ValueError, match="make the cache with step_tokens=9"):
        cache.buffers(tokens=9, sequences=1, max_length=64)
    with pytest.raises(ValueError, match="every=1 and window=4"), cache.step({}) as batch:
        batch.layout(window=4)
