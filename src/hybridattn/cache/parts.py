"""The parts from which a layer's cache is built: paged rows, state slots and draft logs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from hybridattn.ops.common import checks


class Spacing(NamedTuple):
    """How often a row is written, and how long it is kept. Rows of one spacing share a page table."""

    every: int = 1
    window: int | None = None


@dataclass(frozen=True)
class PagedRows:
    """A row for every `every` tokens, as [pages, page_size // every, *shape] in the cache's dtype.

    Attributes:
        every: row `j` stands for tokens `j * every` to `(j + 1) * every - 1`, and the last of them writes it.
        window: keep only what a query needs to see the last `window` tokens, its own among them.
        fp8_latent: a cache made with `fp8=True` keeps FP8 rows, and quantises this many leading channels.
        expanded: the numbers that a row counts for in `Footprint.expanded_per_token`, if not its own.
    """

    shape: tuple[int, ...]
    every: int = 1
    window: int | None = None
    fp8_latent: int = 0
    expanded: int | None = None

    def __post_init__(self) -> None:
        _check_shape(self.shape)
        checks.positive("every", self.every)
        if self.window is not None:
            checks.positive("window", self.window)
        if self.fp8_latent and (len(self.shape) != 1 or not 0 < self.fp8_latent <= self.shape[0]):
            raise ValueError(f"fp8_latent is {self.fp8_latent}, no part of a flat row of shape {self.shape}")

    @property
    def spacing(self) -> Spacing:
        return Spacing(self.every, self.window)


@dataclass(frozen=True)
class Slot:
    """A state for each sequence, as [slots, *shape] in float32, or float64 in a float64 cache."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        _check_shape(self.shape)


@dataclass(frozen=True)
class DraftLog:
    """What `rollback` needs to advance a slot over a draft, as [sequences, max_drafts, width] like a slot."""

    width: int

    def __post_init__(self) -> None:
        checks.positive("width", self.width)


Part = PagedRows | Slot | DraftLog


@runtime_checkable
class Spec(Protocol):
    """A layer's `cache_spec`."""

    def parts(self) -> Mapping[str, Part]:
        """What the layer keeps, by name. It writes the first part in every step."""

    def store(self, tensors: Mapping[str, Tensor]) -> Any:
        """The layer's view of its parts' tensors. With a `Slot`, it has `DeltaStore`'s `replay_drafts`."""


class LayerSpec:
    """Describes any layer by its parts: `LayerSpec(entries=PagedRows((512,), every=4), ...)`.

    Args:
        replay: `replay(store, drafts, slots, fresh, cu_seqlens)` advances the layer's `Slot`s over the rows
            `drafts` of its flattened `DraftLog`s. Only a layer with a `Slot` needs it, and only for drafts.
    """

    def __init__(self, *, replay: Callable[..., None] | None = None, **parts: Part) -> None:
        self.named_parts, self.replay = parts, replay

    def parts(self) -> Mapping[str, Part]:
        return self.named_parts

    def store(self, tensors: Mapping[str, Tensor]) -> "LayerStore":
        return LayerStore(self, dict(tensors))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self.named_parts.items()))

    def __repr__(self) -> str:
        return f"LayerSpec({', '.join(f'{name}={part}' for name, part in self.named_parts.items())})"


class LayerStore(NamedTuple):
    """The tensors of a `LayerSpec`, by the names of its parts."""

    spec: LayerSpec
    tensors: dict[str, Tensor]

    def replay_drafts(self, drafts: Tensor, slots: Tensor, fresh: Tensor, cu_seqlens: Tensor) -> None:
        assert self.spec.replay is not None  # A cache with drafts refuses such a spec.
        self.spec.replay(self, drafts, slots, fresh, cu_seqlens)


def _check_shape(shape: tuple[int, ...]) -> None:
    if not isinstance(shape, tuple):
        raise TypeError(f"shape must be a tuple of sizes, not {type(shape).__name__}")
    for size in shape:
        check_count("each size in shape", size)


def check_count(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return value
