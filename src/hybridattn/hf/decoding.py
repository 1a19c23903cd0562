"""A mixer's state in one decode step, as a replay needs it: tensors to point a tape at, and bookkeeping."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hybridattn.cache import KeyValueStore, LayerCache
from hybridattn.cache.states import state_pools
from hybridattn.hf.batch.step import Step
from hybridattn.hf.growing import ChannelsLastLayer, GrowingLayer, GrowingWindowLayer, let_grow
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import is_stock_code
from hybridattn.hf.states import decoding_pools

_FEW_KEYS = 128
_FIXED: dict[int, int] = {}
_GROWING_ROWS = {0: 2, 1: 2}  # keys and values, [B,G,S,D]
_GROWING_TABLE = {0: 1}  # a page table, [N,max_pages]


class Decoding(NamedTuple):
    kind: Hashable  # Steps of one kind launch the same kernels.
    tensors: tuple[Tensor, ...]  # all that the mixer reads or writes, other than its input and its weights
    written: tuple[Tensor, ...]  # those whose version counters must show the write
    growing: dict[int, int]  # for some of those, by index, the axis whose size changes from step to step
    finish: Callable[[], None]  # does to the cache whatever the kernels do not


def _magnitude(keys: int) -> int:
    """A tape keeps its choice between one thread and all, so it is renewed when many keys have quadrupled."""
    return max(keys, _FEW_KEYS).bit_length() // 2


def stored_states(cache: Any, index: int, hidden: Tensor, taps: int) -> Decoding | None:
    """A delta layer's state in transformers' cache."""
    pools, stored = decoding_pools(cache, index, hidden, taps), cache.layers[index]
    if pools is None or type(stored) is not ChannelsLastLayer:
        return None
    return Decoding(None, pools[:3], pools[:2], _FIXED, stored.count_token)


def prepare_first_token(cache: Any, index: int, no_rows: tuple[Tensor, Tensor]) -> None:
    """Lets `stored_rows` serve an empty cache, given keys and values of the layer's shapes without rows."""
    let_grow(cache, index)
    stored: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(stored) in (GrowingLayer, GrowingWindowLayer) and not stored.is_initialized:
        stored.make_room(*no_rows)


def stored_rows(
    cache: Any, index: int, step: Step, window: int | None, tables: tuple[Tensor, ...]
) -> Decoding | None:
    """An attention layer's rows in transformers' cache, and the rotary `tables` that it is given."""
    stored: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(stored) not in (GrowingLayer, GrowingWindowLayer) or cache.offloading:
        return None
    if "update" in vars(cache) or "update" in vars(stored) or not is_stock_code(type(cache).update):
        return None
    if (found := stored.next_rows()) is None or found[0].ndim != 4:
        return None
    keys, values, keep = found
    length = keys.shape[2]
    seen = step.visibility(keys.device, length, window)
    if seen is None or seen.order is not None:
        return None
    # A view of a single row does not show which of its axes will grow, so a first token has its own tape.
    size, growing = (_magnitude(length), _GROWING_ROWS) if length > 1 else (0, _FIXED)
    kind = window, size, len(tables), *seen.layout
    return Decoding(kind, (keys, values, *tables, *seen.layout.values()), (), growing, keep)


def _decoding_layer(cache: ServedCache, module: Any) -> LayerCache | None:
    """The module's part of a `HybridCache`, if each sequence of the step has one token."""
    if cache.placed is None:
        return None
    layer = cache.placed(module)
    lengths = layer.batch.host_lengths
    return layer if lengths is not None and set(lengths[0]) == {1} else None


def served_states(cache: ServedCache, module: Any, hidden: Tensor) -> Decoding | None:
    """A delta layer's slots in a `HybridCache`."""
    layer = _decoding_layer(cache, module)
    if layer is None or (pools := state_pools(layer, hidden)).record is not None:
        return None
    tensors: Any = pools[:5] if pools.save_slots is None else pools[:6]
    kind = pools.states.shape, len(tensors)
    return Decoding(kind, tensors, pools[:2], _FIXED, partial(cache.asked.append, module))


def served_rows(
    cache: ServedCache, module: Any, window: int | None, tables: tuple[Tensor, ...]
) -> Decoding | None:
    """An attention layer's pages in a `HybridCache`."""
    if (layer := _decoding_layer(cache, module)) is None:
        return None
    batch, store = layer
    slots, lengths, table = batch.layout(window=store.spec.window)
    pages = (store.keys, store.values) if type(store) is KeyValueStore else (store.rows,)
    kind = window, _magnitude(table.shape[1] * pages[0].shape[1]), len(tables), pages[0].shape
    tensors = table, slots, lengths, batch.cu_seqlens, *pages, *tables
    return Decoding(kind, tensors, pages, _GROWING_TABLE, partial(cache.asked.append, module))
