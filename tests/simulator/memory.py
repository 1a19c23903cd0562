"""Global memory, which is the process's own, and a block's shared memory. Both check each access."""

import ctypes

import numpy as np

from simulator.formats import BITS

SHARED_START = 1024
_LOWEST_ADDRESS = 4096
_EVERYTHING = (ctypes.c_char * (2**47 - _LOWEST_ADDRESS)).from_address(_LOWEST_ADDRESS)
_PROCESS = {size: np.frombuffer(_EVERYTHING, dtype) for size, dtype in BITS.items()}


class GlobalMemory:
    def __init__(self, tensors):
        storages = sorted((x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors)
        self.starts = np.array([0, *(start for start, _ in storages)])
        self.ends = np.maximum.accumulate([0, *(start + size for start, size in storages)])

    def access(self, addresses, size, count, _warps=None, writes=False):
        """The array of `size`-byte items, and the index of each access's first of `count`."""
        ends = self.ends[np.searchsorted(self.starts, addresses, "right") - 1]
        assert ((addresses > 0) & (addresses + size * count <= ends)).all(), "outside every tensor"
        assert not (addresses % (size * count)).any(), "misaligned"
        return _PROCESS[size], (addresses - _LOWEST_ADDRESS) // size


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

    def cells(self, addresses, size):
        assert ((addresses >= SHARED_START) & (addresses + size <= self.end)).all(), "outside shared memory"
        assert not (addresses % size).any(), "misaligned"
        return (addresses // 2)[..., None] + np.arange(max(size // 2, 1))

    def access(self, addresses, size, count, warps, writes=False):
        cells, own = self.cells(addresses, size * count), 1 << warps[:, None]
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

    def pass_barrier(self):
        self.readers[:] = self.writers[:] = 0


def swizzled(addresses, width):
    """Where bytes lie in a tile whose rows are permuted within `width` bytes."""
    return addresses ^ ((addresses >> 7 & width // 16 - 1) << 4)
