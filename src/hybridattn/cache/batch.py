"""The description of one step, which every layer reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

HostLengths = tuple[tuple[int, ...], tuple[int, ...]]


class Lease:
    """The layers' tensors, lent to a batch until its step ends."""

    def __init__(self, stores: tuple[Any, ...]) -> None:
        self.stores: tuple[Any, ...] | None = stores

    def end(self) -> None:
        self.stores = None


class RowLayout(NamedTuple):
    """Where a step finds the rows of one spacing."""

    row_slots: Tensor  # [T]: where `write_cache` puts each token's row; -1 if the token finishes none
    seq_lens: Tensor  # [N]: finished rows, cached and new together
    page_table: Tensor  # [N,max_pages]. With a window, the entries before it name pages of other rows.


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """T new tokens of N sequences, packed in the order given to `HybridCache.step`.

    The tensors are int32, on the cache's device, and named after the ops' arguments that take them.
    """

    tokens: Tensor  # [1,T]
    positions: Tensor  # [1,T]: each token's row in its sequence
    row_slots: Tensor  # [T]: where `write_cache` puts it
    cu_seqlens: Tensor  # [N+1]
    seq_lens: Tensor  # [N]: cached and new tokens together
    last_tokens: Tensor  # [N]: where in T each sequence ends
    state_slots: Tensor  # [N]
    fresh: Tensor  # [N]
    page_table: Tensor  # [N,max_pages]
    save_slots: Tensor | None  # [1,T]: None if the step takes no checkpoint
    draft_slots: Tensor | None  # [T]: None if the step has no drafts
    _layouts: dict[tuple[int, int | None], RowLayout]
    # Each sequence's new tokens, and its seq_lens. None with buffers, where a graph must not depend on them.
    host_lengths: HostLengths | None
    _lease: Lease

    def layout(self, *, every: int = 1, window: int | None = None) -> RowLayout:
        """The layout of the `PagedRows` that have this `every` and `window`."""
        if every == 1 and window is None:
            return RowLayout(self.row_slots, self.seq_lens, self.page_table)
        if (every, window) not in self._layouts:
            raise ValueError(f"no layer of this cache keeps rows with every={every} and window={window}")
        return self._layouts[every, window]

    def layer(self, index: int) -> "LayerCache":
        """The `cache` argument of the layer that was `layers[index]` when the cache was made."""
        stores = self._lease.stores
        if stores is None:
            raise RuntimeError("this batch's step has ended; run the model inside `with cache.step(...)`")
        if not 0 <= index < len(stores):
            raise IndexError(f"index is {index}, but the cache has {len(stores)} layers")
        return LayerCache(self, stores[index])


class LayerCache(NamedTuple):
    """What one layer needs for one step."""

    batch: Batch
    store: Any  # what the layer's spec made of its tensors
