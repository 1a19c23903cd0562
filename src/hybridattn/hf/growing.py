"""Layers of transformers' cache that are written in place, and look like the stock ones from outside.

Rows lie at the start of roomier buffers, and a convolution's inputs lie as its kernel reads them. Whoever
reads such an attribute gets a contiguous tensor, which the layer goes on from, so edits to it count.
"""

import ctypes
import weakref
from abc import ABC
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowCompressedLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from hybridattn.backends.cpu.pages import prefer_huge_pages
from hybridattn.backends.cpu.recording import is_recording
from hybridattn.mixers import StatePools
from hybridattn.ops.common.elementwise import append_rows
from hybridattn.ops.common.modes import unfollowed_mode

_FEWEST_SPARE_ROWS = 256


class _Buffer:
    """Room behind some rows [...,S,D]."""

    def __init__(self, rows: Tensor, length: int) -> None:
        capacity, kept = length + max(length // 4, _FEWEST_SPARE_ROWS), rows.shape[-2]
        self.rows = rows.new_empty(*rows.shape[:-2], capacity, rows.shape[-1])
        prefer_huge_pages((self.rows,))
        if kept:
            self.rows.narrow(-2, 0, kept).copy_(rows)
        self.rows.narrow(-2, kept, capacity - kept).zero_()
        self.capacity, self.end = capacity, kept
        self.views: list[tuple[weakref.ref[Tensor], int]] = []  # each with its end

    def start_of(self, rows: Tensor, length: int) -> int | None:
        """Where `rows` begin in the buffer, if they lie in it and may be extended to `length`."""
        own = self.rows
        if not self.end and not rows.shape[-2]:  # Empty tensors have no address.
            start, alike = 0, rows.shape[-1] == own.shape[-1] and rows.dtype is own.dtype
        else:
            start, rest = divmod(rows.data_ptr() - own.data_ptr(), own.shape[-1] * own.itemsize or 1)
            alike = not rest and rows.stride() == own.stride()
        if not (alike and 0 <= start <= self.capacity - length):
            return None
        if rows.shape[:-2] != own.shape[:-2] or (
            own.is_inference() and not torch.is_inference_mode_enabled()
        ):
            return None
        # After a crop, whoever still holds a longer view must not see it overwritten.
        end = start + rows.shape[-2]
        if end < self.end and any(held() is not None and last > end for held, last in self.views):
            return None
        return start

    def lend(self, view: Tensor, start: int) -> Tensor:
        """Notes that a view of the rows from `start` on is in use, and returns it."""
        self.end = start + view.shape[-2]
        self.views = [entry for entry in self.views if entry[0]() is not None]
        self.views.append((weakref.ref(view), self.end))
        return view


def _contiguous(name: str) -> property:
    """An attribute, a tensor or a dict of them, that is made contiguous when outside code reads it."""
    stored = f"_{name}"

    def read(layer: Any) -> Any:
        value = getattr(layer, stored)
        if layer._in_own_method or torch.compiler.is_compiling() or value is None:
            return value
        if isinstance(value, dict):
            value.update({key: layer._compacted(key, x) for key, x in value.items() if x is not None})
        else:
            setattr(layer, stored, value := layer._compacted(name, value))
        return value

    return property(read, lambda layer, value: setattr(layer, stored, value))


def _without_copies(name: str) -> Callable[..., Any]:
    """A stock method that works on the tensors as they lie."""

    def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        before, layer._in_own_method = layer._in_own_method, True
        try:
            return getattr(layer.stock_class, name)(layer, *args, **kwargs)
        finally:
            layer._in_own_method = before

    return method


class _InPlace(ABC):
    stock_class: ClassVar[Any]
    tensors: ClassVar[tuple[str, ...]]  # the attributes that are `_contiguous`
    _in_own_method = False
    _buffers: dict[Any, Any]  # what is derived from the tensors, and dropped with them

    crop = _without_copies("crop")
    reorder_cache = _without_copies("reorder_cache")

    def _compacted(self, name: Any, rows: Tensor) -> Tensor:
        if rows.is_contiguous():
            return rows
        self._buffers.pop(name, None)
        with torch.inference_mode(rows.is_inference()):
            return rows.contiguous()

    def reset(self) -> None:
        self._buffers.clear()
        self.stock_class.reset(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are stock layers."""
        own = {"_buffers", "_in_own_method", *(f"_{name}" for name in self.tensors)}
        state = {name: x for name, x in vars(self).items() if name not in own}
        state.update({name: getattr(self, name) for name in self.tensors})
        self._buffers.clear()  # A shallow copy shares the rows, so nothing may write behind them again.
        return object.__new__, (self.stock_class,), state


class GrowingLayer(_InPlace, DynamicLayer):
    stock_class = DynamicLayer
    tensors: ClassVar[tuple[str, ...]] = ("keys", "values")
    keys, values = _contiguous("keys"), _contiguous("values")
    _keys: Tensor
    _values: Tensor
    _stock_update = _without_copies("update")

    def _extended(self, name: str, rows: Tensor, length: int) -> Tensor:
        """`rows`, followed by unused ones up to `length`."""
        buffer = self._buffers.get(name)
        start = None if buffer is None else buffer.start_of(rows, length)
        if buffer is None or start is None:
            buffer = self._buffers[name] = _Buffer(rows, length)
            start = 0
        return buffer.lend(buffer.rows.narrow(-2, start, length), start)

    def _appended(self, name: str, rows: Tensor, new: Tensor) -> Tensor:
        if rows.ndim < new.ndim or not rows.shape[-2]:
            rows = new[..., :0, :]
        shape, new_shape = rows.shape, new.shape
        if (
            shape[:-2] != new_shape[:-2]
            or shape[-1] != new_shape[-1]
            or rows.dtype != new.dtype
            or type(new) is not Tensor
        ):
            # This promotes or refuses, where a copy would round or broadcast.
            return torch.cat([rows, new], -2)
        rows = self._extended(name, rows, shape[-2] + new_shape[-2])
        if is_recording() and new.ndim == 4:
            append_rows(rows, new)
        else:
            rows.narrow(-2, shape[-2], new_shape[-2]).copy_(new)
        return rows

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not may_write_in_place():
            return self._stock_update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys = self._appended("keys", self._keys, key_states)
        values = self._appended("values", self._values, value_states)
        self._keep(keys, values, key_states.shape[-2])
        return keys, values

    def _keep(self, keys: Tensor, values: Tensor, new: int) -> None:
        self._keys, self._values = keys, values

    def make_room(self, keys: Tensor, values: Tensor) -> None:
        """Gives a layer that has never been written its buffers. The arguments have no rows."""
        self.lazy_initialization(keys, values)
        self._keys, self._values = keys, values
        self._buffers.update(keys=_Buffer(keys, 1), values=_Buffer(values, 1))

    def next_rows(self) -> tuple[Tensor, Tensor, Callable[[], None]] | None:
        """What `update` would return for one token, if the buffers have room. The last rows are unwritten.

        Nothing changes until the third result is called, which does all else that `update` would.
        """
        key_buffer, value_buffer = self._buffers.get("keys"), self._buffers.get("values")
        if key_buffer is None or value_buffer is None:
            return None
        cached = self._keys.shape[-2]
        key_start = key_buffer.start_of(self._keys, cached + 1)
        value_start = value_buffer.start_of(self._values, cached + 1)
        if key_start is None or value_start is None or self._values.shape[-2] != cached:
            return None
        keys = key_buffer.rows.narrow(-2, key_start, cached + 1)
        values = value_buffer.rows.narrow(-2, value_start, cached + 1)

        def keep() -> None:
            self._keep(key_buffer.lend(keys, key_start), value_buffer.lend(values, value_start), 1)

        return keys, values, keep

    def get_seq_length(self) -> int:
        return self._keys.shape[-2] if self.is_initialized and self._keys.numel() else 0


class GrowingWindowLayer(GrowingLayer, DynamicSlidingWindowLayer):
    """The window slides along its buffer, and moves to a new one at the end."""

    stock_class = DynamicSlidingWindowLayer
    get_seq_length = DynamicSlidingWindowLayer.get_seq_length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.record_past or key_states.shape[-2] > _FEWEST_SPARE_ROWS or not may_write_in_place():
            return self._stock_update(key_states, value_states, *args, **kwargs)
        return super().update(key_states, value_states)

    def _keep(self, keys: Tensor, values: Tensor, new: int) -> None:
        self.cumulative_length += new
        first = 1 - self.sliding_window
        self._keys, self._values = keys[:, :, first:], values[:, :, first:]

    def next_rows(self) -> tuple[Tensor, Tensor, Callable[[], None]] | None:
        return None if self.record_past else super().next_rows()


class GrowingCompressedLayer(GrowingLayer, DynamicCompressedLayer):
    stock_class = DynamicCompressedLayer
    tensors = ("keys", "values", "compressed_states")
    compressed_states = _contiguous("compressed_states")
    _compressed_states: dict[str, Tensor]
    _stock_update_compressed = _without_copies("update_compressed_states")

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
        stored = self._compressed_states.get(name)
        groups = -(-(attention_mask.shape[-1] - 1) // group_size)
        if stored is not None and groups > stored.shape[1] and may_write_in_place():
            self._compressed_states[name] = self._extended(name, stored, groups)
        return self._stock_update_compressed(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )


class ChannelsLastLayer(_InPlace, LinearAttentionLayer):
    """Keeps the convolution's inputs [B,C,W] with channels side by side, as the CPU kernel reads them."""

    stock_class = LinearAttentionLayer
    tensors = ("conv_states",)
    conv_states = _contiguous("conv_states")
    _conv_states: dict[int, Tensor]

    def count_token(self) -> None:
        """`increase_count`, whose PyTorch call would take as long as all else that a replayed layer does."""
        count = self.cumulative_length_linear
        if torch.compiler.is_compiling() or not (count.is_cpu and count.dtype is torch.int64):
            self.increase_count(0)
        else:
            ctypes.c_int64.from_address(count.data_ptr()).value += 1

    def pools(self, state: Tensor, taps: int) -> StatePools:
        """`pools_of` this layer's tensors. It is kept for as long as they stay the same."""
        stored = self._conv_states[0]
        if torch.compiler.is_compiling():
            return pools_of(stored, state, taps)
        known = self._buffers.get("pools")
        if known is not None and known[0] is stored and known[1].states is state:
            return known[1]
        if stored.stride(1) != 1 and may_write_in_place():
            with torch.inference_mode(stored.is_inference()):
                stored = self._conv_states[0] = stored.mT.contiguous().mT
        self._buffers["pools"] = known = stored, pools_of(stored, state, taps)
        return known[1]


def pools_of(inputs: Tensor, state: Tensor, taps: int) -> StatePools:
    """A delta layer's cached `inputs` [B,C,W] and `state`, as pools with a slot for each row of the batch."""
    # transformers keeps one input more than the convolution reads.
    histories = inputs.mT[:, inputs.shape[2] + 1 - taps :]
    return StatePools(histories, state, torch.arange(len(state), device=state.device))


_IN_PLACE = {
    x.stock_class: x for x in (GrowingLayer, GrowingWindowLayer, GrowingCompressedLayer, ChannelsLastLayer)
}
_COUNTED = (*_IN_PLACE, *_IN_PLACE.values(), DynamicSlidingWindowCompressedLayer)


def may_write_in_place() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or unfollowed_mode())


def let_grow(cache: Any, index: int) -> None:
    """Makes a stock layer of `cache` be written in place from now on. Other layers stay as they are."""
    layers = getattr(cache, "layers", ())
    if index < len(layers) and may_write_in_place():
        layer = layers[index]
        in_place = _IN_PLACE.get(type(layer))
        if in_place is not None and not cache.offloading:
            vars(layer).update({f"_{name}": vars(layer).pop(name) for name in in_place.tensors}, _buffers={})
            layer.__class__ = in_place


def cached_tokens(cache: Any) -> int | None:
    """None for a static cache, which counts on the device, and for a cache of an unknown kind."""
    if type(cache) is not DynamicCache or not all(type(layer) in _COUNTED for layer in cache.layers):
        return None
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            return layer.get_seq_length()
    return None if cache.layers else 0
