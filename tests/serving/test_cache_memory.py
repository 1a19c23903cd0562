"""What the cache takes, in its tensors and on the host."""

import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from hybridattn.cache import DeltaSpec, HybridCache, KeyValueSpec, LatentSpec, LayerSpec, PagedRows


@contextmanager
def host_bytes_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_host_memory_grows_with_the_pages_in_use():
    with host_bytes_below(2000 * 2000):
        cache = HybridCache([LatentSpec(latent_dim=1)], pages=180_000, max_sequences=2000, device="meta")
        tokens = {cache.add(): [1] for _ in range(2000)}
        with cache.step(tokens, buffers=cache.buffers(tokens=2000, sequences=2000, max_length=64)):
            pass
    assert cache.usage.held_pages == 2000


def test_planning_allocates_nearly_nothing():
    specs = [LatentSpec(latent_dim=512, rope_dim=64), DeltaSpec(heads=32, key_dim=128, value_dim=128)]
    specs.append(KeyValueSpec(key_heads=8, key_dim=128, value_dim=128, window=4096))
    HybridCache(specs, pages=1, max_sequences=1, device="meta")  # PyTorch loads modules on first use.
    with host_bytes_below(300_000):
        cache = HybridCache(specs, pages=30_000_000, max_sequences=4096, device="meta")
    assert cache.footprint.total > 10**12


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_a_page_takes_up_memory_only_once_it_is_used():
    def resident():
        return 4096 * int(Path("/proc/self/statm").read_text().split()[1])

    before = resident()
    cache = HybridCache([LatentSpec(latent_dim=512)], pages=4096, max_sequences=1, device="cpu")
    cache.layers[0].rows[5] = 1
    assert resident() - before < cache.footprint.total // 16
    assert cache.layers[0].rows[4:7, 0, 0].tolist() == [0, 1, 0]


def footprint(spec, **options):
    options = {"pages": 4096, "max_sequences": 2, "dtype": torch.bfloat16, "device": "meta", **options}
    return HybridCache([spec], **options).footprint


def test_rows_in_a_window_take_memory_for_the_window():
    sizes, row = {"key_heads": 8, "key_dim": 128, "value_dim": 64}, 2 * 8 * (128 + 64)
    assert footprint(KeyValueSpec(**sizes)) == (row, row, 0, 0, 4096 * 64 * row)
    windowed = KeyValueSpec(**sizes, window=128)
    assert footprint(windowed)[:4] == (0, 0, (128 + 2 * 64) * row, 128 * row)
    assert footprint(windowed, pages=2**20) == footprint(windowed)
    assert footprint(windowed, checkpoints=0, step_tokens=512).total == (2 * 256 + 512) * row


@pytest.mark.parametrize("every", [4, 128])
def test_a_row_for_several_tokens_takes_their_share(every):
    assert footprint(LayerSpec(rows=PagedRows((512,), every=every))).per_token == 1024 // every
    assert (
        footprint(LayerSpec(rows=PagedRows((512,), every, fp8_latent=512)), fp8=True).per_token
        == 528 // every
    )
