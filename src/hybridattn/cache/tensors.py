"""Every layer's tensors, and the copies that run across all layers."""

import mmap
from collections.abc import Mapping, Sequence
from math import prod
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from hybridattn.backends.cpu.pages import HUGE_PAGE, prefer_huge_pages
from hybridattn.cache.parts import DraftLog, Part, Slot
from hybridattn.cache.sizes import Sizes
from hybridattn.cache.windows import Copies

_VERSION = attrgetter("_version")
_LARGE_ENTRY = 1 << 18  # bytes. Copying these one by one beats gathering them first, on a CPU.


class Layers:
    """The stores that a step lends out. Their tensors' version counters show which layers have run."""

    def __init__(self, sizes: Sizes, tensors: Sequence[Mapping[str, Tensor]]) -> None:
        self.tensors = tensors
        self.stores = tuple(spec.store(own) for (spec, _), own in zip(sizes.layers, tensors))
        # Each layer's first tensor shows that it ran. A write to a slot or a draft log cannot be undone.
        lasting = (Slot, DraftLog) if sizes.max_drafts else Slot
        firsts, rest = [], []
        for (_, parts), own in zip(sizes.layers, tensors):
            first, *others = [(own[name], isinstance(part, lasting)) for name, part in parts.items()]
            firsts.append(first)
            rest += [(tensor, lasts) for tensor, lasts in others if lasts]
        self._watched, self._lasts = zip(*firsts, *rest)

    def versions(self) -> list[int]:
        return list(map(_VERSION, self._watched))

    def first_unwritten(self, versions: Sequence[int]) -> int | None:
        for index in range(len(self.stores)):
            if self._watched[index]._version == versions[index]:
                return index
        return None

    def states_changed(self, versions: Sequence[int]) -> bool:
        return any(lasts and old != new for lasts, old, new in zip(self._lasts, versions, self.versions()))


class Tensors:
    """Every part's tensor, by layer and by kind.

    Layers never share an allocation: `torch.compile` would copy aliased tensors that are written in place.
    """

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.paged: list[Tensor] = []
        self.slotted: list[Tensor] = []
        self.logs: list[Tensor] = []
        self.windowed: dict[int, list[Tensor]] = {window: [] for window in sizes.rings}
        named = [{name: self._allocate(part) for name, part in parts.items()} for _, parts in sizes.layers]
        self.layers = Layers(sizes, named)
        self._recurrent = [
            store
            for store, (_, parts) in zip(self.layers.stores, sizes.layers)
            if any(isinstance(part, Slot) for part in parts.values())
        ]

    def _allocate(self, part: Part) -> Tensor:
        shape, dtype = self.sizes.entry(part)
        tensor = _zeros((self.sizes.entries(part), *shape), dtype, self.device)
        if isinstance(part, Slot):
            self.slotted.append(tensor)
        elif isinstance(part, DraftLog):
            self.logs.append(tensor)
        else:
            (self.paged if part.window is None else self.windowed[part.window]).append(tensor)
        return tensor

    def borrow(self, window: int, pages: int) -> list[Tensor]:
        """Tensors like a window's own, for one step."""
        return [_zeros((pages, *like.shape[1:]), like.dtype, self.device) for like in self.windowed[window]]

    def layers_with(self, borrowed: Mapping[int, list[Tensor]]) -> Layers:
        """The layers, with borrowed tensors in the place of some windows' own."""
        swaps = {
            id(own): other for w, others in borrowed.items() for own, other in zip(self.windowed[w], others)
        }
        named = [{name: swaps.get(id(x), x) for name, x in own.items()} for own in self.layers.tensors]
        return Layers(self.sizes, named)

    def copy(self, tensors: list[Tensor], copies: Copies, *, source: list[Tensor] | None = None) -> None:
        """Copies entries within each of `tensors`, or to it from its counterpart in `source`."""
        if not (tensors and copies.sources):
            return
        indices = self._indices(copies, np.int64) if len(copies.sources) > 1 else None
        for target, origin in zip(tensors, source or tensors):
            if indices is None or (target.is_cpu and target.nbytes >= _LARGE_ENTRY * len(target)):
                for old, new in zip(*copies):
                    target[new] = origin[old]
            else:
                target[indices[1]] = origin[indices[0]]

    def copy_windows(self, source: int, target: int, length: int) -> None:
        """Copies the windows of the sequence in row `source`."""
        for window, rings in self.sizes.rings.items():
            pages = rings.visible(length, length)
            self.copy(self.windowed[window], Copies(rings.home(source, pages), rings.home(target, pages)))

    def restore(self, checkpoint: int, length: int, row: int, slot: int) -> None:
        """Gives a sequence the states and windows of the checkpoint in slot `checkpoint`."""
        self.copy(self.slotted, Copies([checkpoint], [slot]))
        for window, rings in self.sizes.rings.items():
            pages, saved = rings.checkpoint(checkpoint - self.sizes.first_checkpoint, length)
            self.copy(self.windowed[window], Copies(saved, rings.home(row, pages)))

    def replay_drafts(self, rows: np.ndarray, kept: np.ndarray, slots: Copies, fresh: np.ndarray) -> None:
        """Advances copies of the states before the drafts over the first `kept` drafts of each of `rows`.

        The originals stay as they are, so a replay that was interrupted can start again.
        """
        self.copy(self.slotted, slots)
        bounds = np.append(0, kept.cumsum())
        drafts = np.arange(bounds[-1]) + (rows * self.sizes.max_drafts - bounds[:-1]).repeat(kept)
        indices = self._indices((drafts, slots.targets, fresh, bounds), np.int32)
        for store in self._recurrent:
            store.replay_drafts(*indices)

    def _indices(self, arrays: Sequence[Sequence[int] | np.ndarray], dtype: type) -> list[Tensor]:
        return [torch.from_numpy(np.array(x, dtype)).to(self.device, non_blocking=True) for x in arrays]


# Inference tensors have no version counter, and could not be written outside inference mode.
@torch.inference_mode(False)
def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    # An anonymous mapping reads as zeros, and takes up memory only where it has been written.
    memory = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype)
    tensor = memory.new_empty(0).set_(memory.untyped_storage()).resize_(shape)
    prefer_huge_pages((tensor,))
    return tensor
