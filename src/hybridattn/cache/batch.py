"""The description of one step, which every layer reads."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridattn.cache.parts import Spacing

HostLengths = tuple[tuple[int, ...], tuple[int, ...]]


class Lease:
    """The layers' tensors, lent to a batch until its step ends."""

    def __init__(self, stores: tuple[Any, ...]) -> None:
        self.stores: tuple[Any, ...] | None = stores

    def end(self) -> None:
        self.stores = None


class RowLayout(NamedTuple):
    """Where a step finds the rows of one spacing."""

    row_slots: Any  # [T]: where `write_cache` puts each token's row; -1 if the token finishes none
    seq_lens: Any  # [N]: finished rows, cached and new together
    page_table: Any  # [N,max_pages]. With a window, the entries before it name pages of other rows.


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


class BatchShape(NamedTuple):
    tokens: int
    sequences: int
    pages: int
    saves: bool
    drafts: bool
    spacings: tuple[Spacing, ...]  # those besides a row for each token


@lru_cache(maxsize=256)
def _spans(shape: BatchShape) -> list[slice]:
    """Where each of `Batch`'s tensors lies in one array."""
    tokens, sequences, pages, saves, drafts, spacings = shape
    sizes = [
        *[tokens] * 3,
        sequences + 1,
        *[sequences] * 4,
        sequences * pages,
        *[tokens, sequences, sequences * pages] * len(spacings),
        tokens * saves,
        tokens * drafts,
    ]
    # Each starts on a 16-byte boundary, because Triton compiles anew for other alignments.
    starts = accumulate((size + -size % 4 for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes)]


def _split(flat: np.ndarray | Tensor, shape: BatchShape) -> list[Any]:
    """`Batch`'s tensors, in its order."""
    parts: list[Any] = [flat[span] for span in _spans(shape)]
    tokens, positions, *vectors, table = parts[:9]
    saves, drafts = parts[-2:]
    table_shape = shape.sequences, shape.pages
    layouts = {
        tuple(spacing): RowLayout(parts[at], parts[at + 1], parts[at + 2].reshape(table_shape))
        for spacing, at in zip(shape.spacings, range(9, len(parts), 3))
    }
    optional = saves[None] if shape.saves else None, drafts if shape.drafts else None
    return [tokens[None], positions[None], *vectors, table.reshape(table_shape), *optional, layouts]


class HostBatch:
    """A batch being written. Its arrays are parts of one, so that a single copy takes them to a GPU."""

    def __init__(self, shape: BatchShape) -> None:
        self.shape = shape
        *_, saves, drafts = _spans(shape)
        self.flat = np.zeros(drafts.stop, np.int32)
        self._arrays = _split(self.flat, shape)
        self.tokens, self.positions, self.row_slots, self.cu_seqlens, self.seq_lens = self._arrays[:5]
        self.last_tokens, self.state_slots, self.fresh, self.page_table = self._arrays[5:9]
        self.save_slots, self.draft_slots, self.layouts = self._arrays[9:]
        # What the cache does not overwrite is padding: sequences without keys or a slot own the spare tokens.
        self.flat[saves.start :] = self.row_slots[:] = self.state_slots[:] = -1
        self.cu_seqlens[1:] = shape.tokens
        for layout in self.layouts.values():
            layout.row_slots[:] = -1

    def finish(
        self, device: torch.device, buffers: "BatchBuffers | None", lengths: HostLengths, lease: Lease
    ) -> Batch:
        if buffers is not None:
            buffers.flat.copy_(torch.from_numpy(self.flat), non_blocking=True)
            tensors = buffers.tensors
        elif device.type == "cpu":
            tensors = [None if array is None else torch.from_numpy(array) for array in self._arrays[:-1]]
            tensors.append({key: RowLayout(*map(torch.from_numpy, x)) for key, x in self.layouts.items()})
        else:
            tensors = _split(torch.from_numpy(self.flat).to(device, non_blocking=True), self.shape)
        return Batch(*tensors, lengths if buffers is None else None, lease)  # type: ignore[call-arg]


class BatchBuffers:
    """Tensors of fixed shapes and addresses, refilled for graph replay. See `HybridCache.buffers`."""

    @torch.inference_mode(False)
    def __init__(self, owner: object, shape: BatchShape, device: torch.device) -> None:
        self.owner = owner
        self.shape = shape
        self.flat = torch.tensor(HostBatch(shape).flat, device=device)
        self.tensors = _split(self.flat, shape)

    def check_room(self, owner: object, tokens: int, sequences: int, pages: int) -> None:
        if owner is not self.owner:
            raise ValueError("buffers were made by another cache")
        # The last sequence is always padding.
        room = self.shape.tokens, self.shape.sequences - 1, self.shape.pages
        for name, needed, limit in zip(("tokens", "sequences", "pages"), (tokens, sequences, pages), room):
            if needed > limit:
                raise ValueError(f"the step needs room for {needed} {name}, but buffers have it for {limit}")
