"""Global memory, which is the process's own, and a block's shared memory. Both check each access."""

import ctypes
from collections import Counter

import numpy as np

from simulator.formats import BITS

SHARED_START = 1024
_LOWEST_ADDRESS = 4096
_EVERYTHING = (ctypes.c_char * (2**47 - _LOWEST_ADDRESS)).from_address(_LOWEST_ADDRESS)
_PROCESS = {size: np.frombuffer(_EVERYTHING, dtype) for size, dtype in BITS.items()}


def _extent(x):
    """The bytes from a tensor's first element to the end of its last."""
    steps = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (steps + 1) * x.itemsize if x.numel() else 0


class GlobalMemory:
    """The storages of `tensors`, a dict by name. It counts the bytes read from and written to each."""

    def __init__(self, tensors, keeps_writes=True):
        named = sorted(tensors.items(), key=lambda pair: pair[1].data_ptr())
        storages = sorted((x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for _, x in named)
        self.starts = np.array([0, *(start for start, _ in storages)])
        self.ends = np.maximum.accumulate([0, *(start + size for start, size in storages)])
        # An address counts toward the last tensor that starts at or before it.
        self.names, self.firsts = [name for name, _ in named], np.array([x.data_ptr() for _, x in named])
        lasts = np.maximum.accumulate([x.data_ptr() + _extent(x) for _, x in named])
        lasts[:-1] = np.minimum(lasts[:-1], self.firsts[1:])
        self.sizes = dict(zip(self.names, (lasts - self.firsts).tolist()))
        self.keeps_writes, self.read, self.written = keeps_writes, Counter(), Counter()

    def access(self, addresses, size, count, _warps=None, writes=False):
        """The array of `size`-byte items, and the index of each access's first of `count`."""
        distinct = np.sort(addresses, None)
        distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])[: len(distinct)]]
        ends = self.ends[np.searchsorted(self.starts, distinct, "right") - 1]
        assert ((distinct > 0) & (distinct + size * count <= ends)).all(), "outside every tensor"
        assert not (distinct % (size * count)).any(), "misaligned"
        owners = np.searchsorted(self.firsts[1:], distinct, "right")
        for name, accesses in zip(self.names, np.bincount(owners).tolist()):
            if accesses:
                (self.written if writes else self.read)[name] += accesses * size * count
        if writes and not self.keeps_writes:
            return np.zeros(count, BITS[size]), np.zeros_like(addresses)
        return _PROCESS[size], (addresses - _LOWEST_ADDRESS) // size


class SkippedStoreError(Exception):
    """A sampled block has read shared memory that the skipped instructions at `places` would have written."""

    def __init__(self, places):
        self.places = frozenset(places)


class SharedMemory:
    """Remembers for every two bytes which warps have used them since the last barrier.

    Warps that run different code meet at barriers of their own, so their races are not checked.
    """

    def __init__(self, size, checks_races):
        self.end, self.checks_races = SHARED_START + size, checks_races
        contents = np.full(self.end + -self.end % 8, 0xFF, np.uint8)  # NaN in every float format
        self.items = {size: contents.view(dtype) for size, dtype in BITS.items()}
        self.readers, self.writers, self.multiplying = np.zeros((3, len(contents) // 2), np.int64)
        self.in_flight, self.unfenced = np.zeros((2, len(contents) // 2), bool)
        self.skipped_stores = None  # In a sampled block: the place of the one that came last, or 0.

    def cells(self, addresses, size):
        assert ((addresses >= SHARED_START) & (addresses + size <= self.end)).all(), "outside shared memory"
        assert not (addresses % size).any(), "misaligned"
        return (addresses // 2)[..., None] + np.arange(max(size // 2, 1))

    def access(self, addresses, size, count, warps, writes=False):
        cells, own = self.cells(addresses, size * count), 1 << warps[:, None]
        if self.skipped_stores is not None:
            if writes:
                self.skipped_stores[cells] = 0
            elif (places := self.skipped_stores[cells]).any():
                raise SkippedStoreError(places[places > 0].tolist())
        if self.checks_races and size * count > 1:
            if writes:
                assert not (self.readers[cells] & ~own).any(), "another warp may not have read this yet"
                assert not self.multiplying[cells].any(), "tensor cores are still reading this"
            else:
                written = self.writers[cells]
                assert ((written == 0) | (written & own != 0)).all(), "another warp may not have written this"
                assert not self.in_flight[cells].any(), "a copy to this is in flight"
            np.bitwise_or.at(self.writers if writes else self.readers, cells, own)
            self.unfenced[cells] |= writes
        return self.items[size], addresses // size

    def skip_store(self, addresses, size, place):
        if self.skipped_stores is None:
            self.skipped_stores = np.zeros_like(self.writers)
        self.skipped_stores[self.cells(addresses, size)] = place

    def pass_barrier(self):
        self.readers[:] = self.writers[:] = 0


def swizzled(addresses, width):
    """Where bytes lie in a tile whose rows are permuted within `width` bytes."""
    return addresses ^ ((addresses >> 7 & width // 16 - 1) << 4)
