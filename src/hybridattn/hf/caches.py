"""Dynamic cache layers that grow in place. They hold the stock tensors, as views of roomier buffers."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer

from hybridattn.backends.cpu.pages import prefer_huge_pages

_FEWEST_SPARE_ROWS = 256


class _Buffer:
    """Room behind some rows [...,S,D]."""

    def __init__(self, rows: Tensor, length: int) -> None:
        capacity, kept = length + max(length // 4, _FEWEST_SPARE_ROWS), rows.shape[-2]
        self.rows = rows.new_empty(*rows.shape[:-2], capacity, rows.shape[-1])
        prefer_huge_pages((self.rows,))
        self.rows[..., :kept, :] = rows
        self.rows[..., kept:, :] = 0
        self.views: list[weakref.ref[Tensor]] = []

    def can_extend(self, rows: Tensor, length: int) -> bool:
        own = self.rows
        if length > own.shape[-2] or (own.is_inference() and not torch.is_inference_mode_enabled()):
            return False
        if (
            rows.data_ptr() != own.data_ptr()
            or rows.stride() != own.stride()
            or rows.shape[0] != own.shape[0]
        ):
            return False
        # After a crop, whoever still holds a longer view must not see it overwritten.
        return all((view := held()) is None or view.shape[-2] <= rows.shape[-2] for held in self.views)

    def first(self, length: int) -> Tensor:
        view = self.rows.narrow(-2, 0, length)
        self.views = [held for held in self.views if held() is not None] + [weakref.ref(view)]
        return view


class GrowingLayer(DynamicLayer):
    def _extended(self, name: str, rows: Tensor, length: int) -> Tensor:
        """`rows`, followed by unused ones up to `length`."""
        buffers = self.__dict__.setdefault("_buffers", {})
        if name not in buffers or not buffers[name].can_extend(rows, length):
            buffers[name] = _Buffer(rows, length)
        return buffers[name].first(length)

    def _appended(self, name: str, rows: Tensor, new: Tensor) -> Tensor:
        if rows.ndim < new.ndim or not rows.shape[-2]:
            rows = new[..., :0, :]
        if rows.shape[:-2] != new.shape[:-2] or rows.dtype != new.dtype:
            return torch.cat(
                [rows, new], -2
            )  # It promotes or refuses, where a copy would round or broadcast.
        kept, added = rows.shape[-2], new.shape[-2]
        rows = self._extended(name, rows, kept + added)
        rows.narrow(-2, kept, added).copy_(new)
        return rows

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _may_write_in_place():
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys: Tensor = self._appended("keys", self.keys, key_states)
        self.values: Tensor = self._appended("values", self.values, value_states)
        return self.keys, self.values

    def reset(self) -> None:
        self.__dict__.pop("_buffers", None)
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy shares the rows, so from now on neither layer may write to their buffers.
        self.__dict__.pop("_buffers", None)
        return self.__dict__.copy()


class GrowingCompressedLayer(GrowingLayer, DynamicCompressedLayer):
    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        stored = self.compressed_states.get(name)
        groups = -(-(attention_mask.shape[-1] - 1) // group_size)
        if stored is not None and groups > stored.shape[1] and _may_write_in_place():
            self.compressed_states[name] = self._extended(name, stored, groups)
        return super().update_compressed_states(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )


_GROWING = {DynamicLayer: GrowingLayer, DynamicCompressedLayer: GrowingCompressedLayer}


def _may_write_in_place() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def let_grow(cache: Any, index: int) -> None:
    """Makes a stock dynamic layer of `cache` grow in place from now on. Other layers stay as they are."""
    layers = getattr(cache, "layers", ())
    if index < len(layers) and _may_write_in_place():
        growing = _GROWING.get(type(layers[index]))
        if growing is not None and not cache.offloading:
            layers[index].__class__ = growing
