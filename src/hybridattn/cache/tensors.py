"""Every layer's tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.cache.parts import DraftLog, PagedRows, Part, Slot, Spacing, Spec
from hybridattn.ops.common import checks
from hybridattn.ops.rows.fp8 import fp8_row_bytes


class Footprint(NamedTuple):
    """Bytes over all layers."""

    per_token: int  # latent rows and indexer keys
    expanded_per_token: int  # the same with keys and values for each head, in the cache's dtype
    per_sequence: int  # recurrent and convolution state, and with `max_drafts` all that rollback needs
    per_checkpoint: int
    total: int  # everything allocated

    def __str__(self) -> str:
        return (
            f"{self.per_token:,} B a token (expanded: {self.expanded_per_token:,} B), "
            f"{self.per_sequence:,} B a sequence, {self.per_checkpoint:,} B a checkpoint, "
            f"{self.total:,} B in all"
        )


class Storage:
    """Every layer's tensors, and the copies that run across all layers.

    Layers never share an allocation: `torch.compile` would copy aliased tensors that are written in place.
    """

    # Inference tensors have no version counter, and could not be written outside inference mode.
    @torch.inference_mode(False)
    def __init__(
        self,
        specs: Iterable[Spec],
        *,
        pages: int,
        page_size: int,
        sequences: int,
        checkpoints: int,
        max_drafts: int,
        dtype: torch.dtype,
        fp8: bool,
        device: torch.device,
    ) -> None:
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be that of the model's activations, not {dtype}; FP8 is fp8=True")
        own_slots = 2 if max_drafts else 1
        self.first_checkpoint = own_slots * sequences

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=device)
            prefer_huge_pages((tensor,))
            return tensor.zero_()

        def allocate(part: Part) -> Tensor:
            wide = torch.promote_types(dtype, torch.float32)
            if isinstance(part, Slot):
                return zeros((self.first_checkpoint + checkpoints, *part.shape), wide)
            if isinstance(part, DraftLog):
                return zeros((sequences, max_drafts, part.width), wide)
            if page_size % part.every:
                raise ValueError(f"page_size is {page_size}, but a row stands for {part.every} tokens")
            rows = pages, page_size // part.every
            if fp8 and part.fp8_latent:
                width = fp8_row_bytes(part.fp8_latent, part.shape[0] - part.fp8_latent)
                return zeros((*rows, width), torch.uint8)
            return zeros((*rows, *part.shape), dtype)

        self.device, self.max_drafts = device, max_drafts
        layers, self.delta, self._main, self._recurrent = [], [], [], []
        self._paged, self._slotted, self._logs = [], [], []
        self.spacings: list[Spacing] = []
        expanded = 0
        for spec in specs:
            if not isinstance(spec, Spec):
                raise TypeError(f"layers must hold each layer's cache_spec, not a {type(spec).__name__}")
            parts = spec.parts()
            tensors = {name: allocate(part) for name, part in parts.items()}
            layers.append(spec.store(tensors))
            self._main.append(next(iter(tensors.values())))
            self._recurrent.append(any(isinstance(part, Slot) for part in parts.values()))
            self.delta += layers[-1:] * self._recurrent[-1]
            for name, part in parts.items():
                {PagedRows: self._paged, Slot: self._slotted, DraftLog: self._logs}[type(part)].append(
                    tensors[name]
                )
                if isinstance(part, PagedRows) and part.spacing not in (Spacing(), *self.spacings):
                    self.spacings.append(part.spacing)
            expanded += getattr(spec, "expanded_dim", 0) + getattr(spec, "index_dim", 0)
        self.layers = tuple(layers)
        self.footprint = Footprint(
            per_token=_entry_bytes(self._paged) // page_size,
            expanded_per_token=expanded * dtype.itemsize,
            per_sequence=own_slots * _entry_bytes(self._slotted) + _entry_bytes(self._logs),
            per_checkpoint=_entry_bytes(self._slotted),
            total=sum(tensor.nbytes for tensor in (*self._paged, *self._slotted, *self._logs)),
        )

    def copy_page(self, source: int, target: int) -> None:
        for tensor in self._paged:
            tensor[target] = tensor[source]

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in self._slotted:
            tensor[target] = tensor[source]

    def copy_drafts(self, source: int, target: int) -> None:
        for tensor in self._logs:
            tensor[target] = tensor[source]

    def replay_drafts(self, rows: np.ndarray, kept: np.ndarray, slots: np.ndarray, fresh: np.ndarray) -> None:
        """Advances `slots` over the first `kept` drafts of the sequences in `rows`."""
        bounds = np.append(0, kept.cumsum())
        drafts = np.arange(bounds[-1]) + (rows * self.max_drafts - bounds[:-1]).repeat(kept)
        arrays = (drafts, slots, fresh, bounds)
        indices = [torch.from_numpy(x.astype(np.int32)).to(self.device, non_blocking=True) for x in arrays]
        for layer in self.delta:
            layer.replay_drafts(*indices)

    def versions(self) -> list[int]:
        """A number for each layer, which changes when the layer runs."""
        return [tensor._version for tensor in self._main]

    def expect_written(self, versions: Sequence[int]) -> None:
        # PagedRows and slots that a layer skipped would still hold their last owner's data.
        for index, (tensor, old) in enumerate(zip(self._main, versions)):
            if tensor._version == old:
                raise RuntimeError(f"the step ended, but no layer ran with cache=batch.layer({index})")

    def states_changed(self, versions: Sequence[int]) -> bool:
        return any(slot and old != new for slot, old, new in zip(self._recurrent, versions, self.versions()))


def _entry_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes // len(tensor) for tensor in tensors)
