"""Layers in plain PyTorch that describe themselves with `LayerSpec`, as a user's would."""

import torch

from hybridattn.cache import DraftLog, LayerSpec, PagedRows, Slot
from hybridattn.ops.cache_write.api import write_cache

WIDTH = 12


def weighted_sum(rows, visible):
    """[T,S,D] rows to [T,D]. Each row's number has its own weight, so a misplaced row shows."""
    weights = (torch.arange(rows.shape[1]) + 1).to(rows).sin()
    return (torch.where(visible[..., None], rows, 0) * weights[:, None]).sum(1) / 4


class PooledRows(torch.nn.Module):
    """Mixes the last `window` tokens, the sums of all groups of `every`, and the latest sums again."""

    def __init__(self, every=2, window=3, pooled_window=5):
        super().__init__()
        self.every, self.window, self.pooled_window = every, window, pooled_window
        self.cache_spec = LayerSpec(
            recent=PagedRows((WIDTH,), window=window),  # It also holds the unfinished group.
            pooled=PagedRows((WIDTH,), every=every),
            recently_pooled=PagedRows((WIDTH,), every=every, window=pooled_window),
        )

    def forward(self, x, *, cache=None):
        x, every = x[0].tanh(), self.every
        position = (torch.arange(len(x)) if cache is None else cache.batch.positions[0])[:, None]

        def all_rows(name, new):
            """Each token's view of its sequence's rows, [T,S,D]."""
            part = self.cache_spec.parts()[name]
            if cache is None:
                return new[part.every - 1 :: part.every].expand(len(x), -1, -1)
            batch, pages = cache.batch, cache.store.tensors[name]
            layout = batch.layout(every=part.every, window=part.window)
            write_cache(pages, new, layout.row_slots)
            owners = (torch.arange(len(x))[:, None] >= batch.cu_seqlens[1:]).sum(1)
            return pages[layout.page_table[owners]].flatten(1, 2)

        recent = all_rows("recent", x)
        age = position - torch.arange(recent.shape[1])
        sums = torch.where(((age >= 0) & (age < every))[..., None], recent, 0).sum(1)
        out = weighted_sum(recent, (age >= 0) & (age < self.window))
        for name, window in ("pooled", 2**30), ("recently_pooled", self.pooled_window):
            rows = all_rows(name, sums)
            age = position - (torch.arange(rows.shape[1]) * every + every - 1)
            out = out + weighted_sum(rows, (age >= 0) & (age < window))
        return out[None]


def advance(states, x, slots, fresh, cu_seqlens, save_slots=None):
    out, bounds = torch.zeros_like(x), cu_seqlens.tolist()
    for slot, new, start, end in zip(slots.tolist(), fresh.tolist(), bounds, bounds[1:]):
        for t in range(start, end) if slot >= 0 else ():
            out[t] = states[slot] = x[t] if new and t == start else 0.9 * states[slot] + x[t]
            if save_slots is not None and save_slots[0, t] >= 0:
                states[save_slots[0, t]] = out[t]
    return out


def replay(store, drafts, slots, fresh, cu_seqlens):
    advance(store.tensors["sums"], store.tensors["inputs"].flatten(0, 1)[drafts], slots, fresh, cu_seqlens)


class DecayingSum(torch.nn.Module):
    cache_spec = LayerSpec(sums=Slot((WIDTH,)), inputs=DraftLog(WIDTH), replay=replay)

    def forward(self, x, *, cache=None):
        x = x[0].tanh()
        if cache is None:
            age = (torch.arange(len(x))[:, None] - torch.arange(len(x))).to(x)
            return ((0.9**age).tril() @ x)[None]
        batch, tensors = cache.batch, cache.store.tensors
        if batch.draft_slots is not None:
            write_cache(tensors["inputs"], x, batch.draft_slots)
        return advance(
            tensors["sums"], x, batch.state_slots, batch.fresh, batch.cu_seqlens, batch.save_slots
        )[None]
