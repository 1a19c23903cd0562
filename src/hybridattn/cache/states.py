"""`HybridCache` as the mixers see it: one layer's state in one step."""

from typing import Any, cast

import torch
from torch import Tensor

from hybridattn.cache.batch import LayerCache
from hybridattn.cache.storage import DeltaStore
from hybridattn.mixers.state import RowState, StatePools
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.common.checks import accumulator_dtype
from hybridattn.ops.rows.operands import Rows


def state_pools(cache: LayerCache, x: Tensor) -> StatePools:
    """A delta layer's slots, for activations like `x`."""
    batch, store = cache.batch, cast(DeltaStore, cache.store)
    if store.states.dtype is not accumulator_dtype(x):
        raise TypeError(f"the cache's states are {store.states.dtype}; make it with dtype={x.dtype}")
    drafts = batch.draft_slots
    record = None if drafts is None else lambda *inputs: store.record_drafts(drafts, *inputs)
    return StatePools(
        store.histories,
        store.states,
        batch.state_slots,
        batch.fresh,
        batch.cu_seqlens,
        batch.save_slots,
        record,
    )


class CachedRows(RowState):
    """An attention layer's pages."""

    def __init__(self, cache: LayerCache) -> None:
        batch = cache.batch
        # A compiled graph must not depend on the lengths.
        lengths = None if torch.compiler.is_compiling() else batch.host_lengths
        at = batch.layout(window=getattr(cache.store.spec, "window", None))
        layout = {"page_table": at.page_table, "seq_lens": at.seq_lens, "cu_seqlens": batch.cu_seqlens}
        super().__init__(layout, None if lengths is None else max(lengths[1], default=0), lengths)
        self._store: Any = cache.store
        self._slots = at.row_slots

    def append_latents(self, latent: Tensor, k_rope: Tensor) -> Rows:
        pages = self._store.rows
        if pages.dtype is not torch.uint8:
            _expect_dtype(pages, latent)
        write_cache(pages, (latent[0], k_rope[0]), self._slots)
        return pages

    def append_index_keys(self, k: Tensor) -> Tensor:
        pages = self._store.index_keys
        _expect_dtype(pages, k)
        write_cache(pages, k[0], self._slots)
        return pages

    def append_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        store = self._store
        _expect_dtype(store.keys, k)
        store.write(self._slots, k, v)
        return store.keys, store.values


def _expect_dtype(pages: Tensor, rows: Tensor) -> None:
    if pages.dtype is not rows.dtype:
        raise TypeError(f"the cache's pages are {pages.dtype}; make it with dtype={rows.dtype}")
