"""From the cache's options and its layers' parts to the shapes and bytes of its tensors."""

from collections.abc import Iterable, Mapping
from math import lcm, prod
from typing import NamedTuple

import torch

from hybridattn.cache.checkpoints import default_count
from hybridattn.cache.parts import DraftLog, LayerSpec, PagedRows, Part, Slot, Spacing, Spec, check_count
from hybridattn.cache.windows import Rings
from hybridattn.ops.common import checks
from hybridattn.ops.rows.fp8 import fp8_row_bytes

_PAGE_SIZE, _INTERVAL_PAGES, _STEP_PAGES = 64, 16, 32


class Footprint(NamedTuple):
    """Bytes over all layers."""

    per_token: int  # rows without a window
    expanded_per_token: int  # the same with keys and values for each head of an MLA layer, and without FP8
    per_sequence: int  # states and windows, and with `max_drafts` all that rollback needs
    per_checkpoint: int
    total: int  # all tensors

    def __str__(self) -> str:
        return (
            f"{self.per_token:,} B a token (expanded: {self.expanded_per_token:,} B), "
            f"{self.per_sequence:,} B a sequence, {self.per_checkpoint:,} B a checkpoint, "
            f"{self.total:,} B in all"
        )


class Sizes:
    """`HybridCache`'s options, checked and with their defaults filled in."""

    def __init__(
        self,
        specs: Iterable[Spec],
        *,
        pages: int,
        sequences: int,
        page_size: int | None,
        checkpoints: int | None,
        checkpoint_interval: int | None,
        max_drafts: int,
        step_tokens: int | None,
        dtype: torch.dtype,
        fp8: bool,
    ) -> None:
        checks.positive("pages", pages)
        checks.positive("max_sequences", sequences)
        self.pages, self.sequences, self.max_drafts = pages, sequences, check_count("max_drafts", max_drafts)
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be that of the model's activations, not {dtype}; FP8 is fp8=True")
        self.dtype, self.fp8 = dtype, fp8
        self.layers = [(spec, _parts_of(spec, max_drafts)) for spec in specs]
        if not self.layers:
            raise ValueError("layers must hold at least one layer's cache_spec")
        self._parts = [part for _, parts in self.layers for part in parts.values()]
        spacings = dict.fromkeys(part.spacing for part in self._parts if isinstance(part, PagedRows))
        self.spacings = tuple(spacing for spacing in spacings if spacing != Spacing())

        self.page_size = page_size = _page_size(page_size, lcm(*(every for every, _ in spacings)))
        if pages * page_size >= 2**31:
            raise ValueError(f"pages * page_size is {pages * page_size}, but must be below 2**31")
        self.interval = _INTERVAL_PAGES * page_size if checkpoint_interval is None else checkpoint_interval
        checks.positive("checkpoint_interval", self.interval)
        if self.interval % page_size:
            raise ValueError(
                f"checkpoint_interval is {self.interval}, no multiple of the page_size {page_size}"
            )
        self.step_tokens = _STEP_PAGES * page_size if step_tokens is None else step_tokens
        checks.positive("step_tokens", self.step_tokens)
        spare = min(self.step_tokens // page_size, pages * sequences)
        self.rings = {
            window: Rings(min(window, pages * page_size), page_size, max_drafts, sequences, spare)
            for _, window in spacings
            if window is not None
        }

        self.recurrent = any(isinstance(part, Slot) for part in self._parts)
        self.forgets = self.recurrent or bool(self.rings)  # States and windows cannot be cut at any token.
        self.own_slots = 2 if max_drafts else 1
        self.first_checkpoint = self.own_slots * sequences
        if checkpoints is None:
            checkpoints = default_count(sequences, pages, self._bytes(0, 0, 1) - self._bytes(0, 0, 0))
        self.checkpoints = check_count("checkpoints", checkpoints) * self.forgets
        for window, rings in self.rings.items():
            if (rows := rings.page_count(self.checkpoints) * page_size) >= 2**31:
                raise ValueError(f"window {window} takes {rows} rows in all, but they must be below 2**31")

    def entry(self, part: Part) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of one page or slot of a part."""
        wide = torch.promote_types(self.dtype, torch.float32)
        if isinstance(part, Slot):
            return part.shape, wide
        if isinstance(part, DraftLog):
            return (self.max_drafts, part.width), wide
        rows = self.page_size // part.every
        if self.fp8 and part.fp8_latent:
            return (rows, fp8_row_bytes(part.fp8_latent, part.shape[0] - part.fp8_latent)), torch.uint8
        return (rows, *part.shape), self.dtype

    def entries(self, part: Part) -> int:
        """How many pages or slots a part has."""
        return self._entries(part, self.pages, self.sequences, self.checkpoints)

    def footprint(self) -> Footprint:
        paged = [part for part in self._parts if isinstance(part, PagedRows) and part.window is None]
        expanded = sum(
            self.page_size // part.every * (prod(part.shape) if part.expanded is None else part.expanded)
            for part in paged
        )
        fixed = self._bytes(0, 0, 0)
        return Footprint(
            per_token=(self._bytes(1, 0, 0) - fixed) // self.page_size,
            expanded_per_token=expanded * self.dtype.itemsize // self.page_size,
            per_sequence=self._bytes(0, 1, 0) - fixed,
            per_checkpoint=self._bytes(0, 0, 1) - fixed,
            total=self._bytes(self.pages, self.sequences, self.checkpoints),
        )

    def _entries(self, part: Part, pages: int, sequences: int, checkpoints: int) -> int:
        if isinstance(part, Slot):
            return self.own_slots * sequences + checkpoints
        if isinstance(part, DraftLog):
            return sequences
        if part.window is None:
            return pages
        rings = self.rings[part.window]
        return sequences * rings.ring + rings.spare + checkpoints * rings.saved

    def _bytes(self, pages: int, sequences: int, checkpoints: int) -> int:
        return sum(
            self._entries(part, pages, sequences, checkpoints) * prod(shape) * dtype.itemsize
            for part, (shape, dtype) in zip(self._parts, map(self.entry, self._parts))
        )


def _parts_of(spec: Spec, max_drafts: int) -> Mapping[str, Part]:
    if not isinstance(spec, Spec):
        raise TypeError(f"layers must hold each layer's cache_spec, not a {type(spec).__name__}")
    parts = spec.parts()
    if not parts:
        raise ValueError(f"{spec} keeps nothing; leave its layer out of the cache")
    for name, part in parts.items():
        if not isinstance(part, Part):
            raise TypeError(f"{name} must be PagedRows, a Slot or a DraftLog, not {type(part).__name__}")
        if max_drafts and isinstance(part, Slot) and isinstance(spec, LayerSpec) and spec.replay is None:
            raise ValueError(f"max_drafts is {max_drafts}, but {spec} has no replay to roll {name} back with")
    return parts


def _page_size(given: int | None, every: int) -> int:
    """A page holds whole rows of every kind, so that one page table serves them all."""
    if given is None:
        return lcm(_PAGE_SIZE, every)
    checks.positive("page_size", given)
    if given % every:
        raise ValueError(f"page_size is {given}, but these layers' rows need a multiple of {every}")
    return given
