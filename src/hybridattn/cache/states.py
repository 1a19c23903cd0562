"""`HybridCache` as the mixers see it: one layer's state in one step."""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from hybridattn.backends.cpu.recording import is_recording
from hybridattn.cache.batch import Batch, LayerCache
from hybridattn.cache.parts import LayerSpec, PagedRows
from hybridattn.cache.storage import DeltaStore
from hybridattn.mixers.state import Pool, PooledState, RowState, StatePools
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


def only_slot(batch: Batch, slots: Tensor) -> int | None:
    """The slot of a step's only token. Copying one row directly is faster than `write_cache`'s checks."""
    if (
        torch.compiler.is_compiling()
        or batch.host_lengths is None
        or torch.is_grad_enabled()
        or is_recording()
    ):
        return None
    return int(slots) if slots.shape[0] == 1 and slots.is_cpu else None


class CachedRows(RowState):
    """An attention layer's pages."""

    def __init__(self, cache: LayerCache, window: int | None = None) -> None:
        batch = cache.batch
        # A compiled graph must not depend on the lengths.
        lengths = None if torch.compiler.is_compiling() else batch.host_lengths
        at = batch.layout(window=getattr(cache.store.spec, "window", window))
        layout = {"page_table": at.page_table, "seq_lens": at.seq_lens, "cu_seqlens": batch.cu_seqlens}
        super().__init__(layout, None if lengths is None else max(lengths[1], default=0), lengths)
        self._store: Any = cache.store
        self._slots, self._only_slot = at.row_slots, only_slot(batch, at.row_slots)

    def append_latents(self, latent: Tensor, k_rope: Tensor) -> Rows:
        pages = self._store.rows
        if pages.dtype is not torch.uint8:
            _expect_dtype(pages, latent)
            if self._only_slot is not None:
                pages[divmod(self._only_slot, pages.shape[1])] = torch.cat([latent, k_rope], 2)
                return pages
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
        if self._only_slot is None:
            store.write(self._slots, k, v)
        else:
            place = divmod(self._only_slot, store.keys.shape[1])
            store.keys[place], store.values[place] = k, v
        return store.keys, store.values


class CachedPart(CachedRows):
    """One `PagedRows` of a `LayerSpec`, with a row for each token."""

    def __init__(self, cache: LayerCache, name: str) -> None:
        super().__init__(cache, cache.store.spec.parts()[name].window)
        self._pages = cache.store.tensors[name]

    def append_rows(self, rows: Tensor) -> Tensor:
        pages = self._pages
        if self._only_slot is None:
            write_cache(pages, rows[0], self._slots)
        else:
            pages[divmod(self._only_slot, pages.shape[1])] = rows[0]
        return pages


class CachedGroups(PooledState):
    """The pages of a layer whose spec is `CachedGroups.spec`."""

    @staticmethod
    def spec(member_width: int, row_width: int, *, every: int, span: int) -> LayerSpec:
        """For a row that is pooled from the last `span` members after each `every` tokens."""
        return LayerSpec(
            members=PagedRows((member_width,), window=span), rows=PagedRows((row_width,), every=every)
        )

    def __init__(self, cache: LayerCache) -> None:
        batch, parts = cache.batch, cache.store.spec.parts()
        self._cache, self._span, self.every = cache, parts["members"].window, parts["rows"].every
        at = batch.layout(every=self.every)
        self.layout = {"page_table": at.page_table, "seq_lens": at.seq_lens, "cu_seqlens": batch.cu_seqlens}
        self.seen = batch.positions + 1
        assert batch.host_lengths is not None  # The number of groups varies, so no graph can hold this.
        self.earlier = max((length - new for new, length in zip(*batch.host_lengths)), default=0)

    def append(self, rows: Tensor, pool: Pool) -> Tensor:
        pages = self._cache.store.tensors["rows"]
        groups = finished_groups(self._cache, "members", rows[0], every=self.every, span=self._span)
        if len(groups.slots):
            starts = groups.positions + 1 - self.every
            write_cache(pages, pool(groups.members[None], starts[None])[0], groups.slots)
        return pages


class Groups(NamedTuple):
    """The F groups of tokens that a step finishes."""

    members: Tensor  # [F,span,D], oldest first; zeros before a sequence's start
    positions: Tensor  # [F]: of each group's last token
    slots: Tensor  # [F]: where `write_cache` puts each group's own row


def finished_groups(cache: LayerCache, part: str, rows: Tensor, *, every: int, span: int) -> Groups:
    """Keeps the step's `rows` [T,D], and returns the last `span` of them at each multiple of `every` tokens.

    `part` names a `PagedRows((D,), window=span)`. Unlike a state, a window is rolled back without a replay.
    """
    batch, pages = cache.batch, cache.store.tensors[part]
    at, page_size = batch.layout(window=span), pages.shape[1]
    write_cache(pages, rows, at.row_slots)
    assert batch.host_lengths is not None  # The number of groups varies, so no graph can hold this.
    counts, ends = map(np.array, batch.host_lengths)
    owners = np.arange(len(counts)).repeat(counts)
    positions = np.arange(len(owners)) + (ends - counts.cumsum())[owners]
    tokens = ((positions + 1) % every == 0).nonzero()[0]
    found = torch.from_numpy(np.stack([tokens, owners[tokens], positions[tokens]])).to(pages.device)
    places = found[2, :, None] + torch.arange(1 - span, 1, device=pages.device)
    held = places.clamp(min=0)
    members = pages[at.page_table[found[1, :, None], held // page_size], held % page_size]
    if span > every:
        members.masked_fill_((places < 0)[..., None], 0)
    return Groups(members, found[2], batch.layout(every=every).row_slots[found[0]])


def _expect_dtype(pages: Tensor, rows: Tensor) -> None:
    if pages.dtype is not rows.dtype:
        raise TypeError(f"the cache's pages are {pages.dtype}; make it with dtype={rows.dtype}")
