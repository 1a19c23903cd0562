"""A kernel's working memory: a header, then each worker's private bytes, then shared bytes."""

import numpy as np

from hybridattn.backends.cpu import runtime
from hybridattn.backends.cpu.pages import HUGE_PAGE, PAGE

HEADER_BYTES = 8192
# Each worker's private bytes begin with its counter, its records and its prefetch queue.
CONTROL_BYTES = 64 * 1024

_CDATA = "_cdata"  # the attribute that holds the address of a tensor's C++ object


class Scratch:
    """A buffer of fixed size. Growing makes a new one, so an interrupted growth leaves this one whole."""

    def __init__(self, threads: int, private: int = CONTROL_BYTES, shared: int = 0) -> None:
        self.threads, self.private, self.shared = threads, private, shared
        # NumPy asks for huge pages for an array this large. They spread the scratch evenly over the L2 cache.
        self.buffer = np.empty(2 * HUGE_PAGE + HEADER_BYTES + threads * private + shared, np.uint8)
        start = -self.buffer.ctypes.data % HUGE_PAGE
        self.header = self.buffer[start : start + HEADER_BYTES].view(np.int64)
        # The fields of `team.Header`.
        self.header[:8] = 0, 0, private, shared, threads, id(None), id(_CDATA), runtime.tensor_reader()
        self.address = self.header.ctypes.data

    def grown(self, threads: int) -> "Scratch":
        """A new buffer for `threads` workers, with room for what the last kernel asked for."""
        private, shared = self.header[:2].tolist()
        # A quarter to spare, so that a growing sequence does not reallocate at every step.
        private = (private * 5 // 4 // PAGE + 1) * PAGE if private > self.private else self.private
        shared = shared * 5 // 4 if shared > self.shared else self.shared
        self.header[:2] = 0
        return Scratch(max(threads, self.threads), private, shared)
