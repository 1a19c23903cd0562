"""Calls a kernel from Python, on PyTorch's own OpenMP threads."""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from hybridattn.backends.cpu.compiler import entry_address
from hybridattn.backends.cpu.pages import HUGE_PAGE, PAGE

# The scratch buffer: a header, then each worker's private bytes, then shared bytes.
HEADER_BYTES = 8192
# Each worker's private bytes begin with its counter, its records and its prefetch queue.
CONTROL_BYTES = 48 * 1024
# Below this many numbers, waking other threads takes longer than the work.
SMALL_JOB = 1 << 14

_forked = False


def _note_fork() -> None:
    # A forked child inherits an OpenMP pool without its threads, and would wait for them for ever.
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def thread_count() -> int:
    return 1 if _forked else torch.get_num_threads()


class _Scratch(threading.local):
    """One Python thread's working memory, which grows to the largest job and is then reused."""

    threads = 0
    private = CONTROL_BYTES
    shared = 0

    def grow(self, threads: int, private: int = 0, shared: int = 0) -> None:
        self.threads = max(self.threads, threads)
        # A quarter to spare, so that a growing sequence does not reallocate at every step.
        if private > self.private:
            self.private = (private * 5 // 4 // PAGE + 1) * PAGE
        if shared > self.shared:
            self.shared = shared * 5 // 4
        # NumPy asks for huge pages for an array this large. They spread the scratch evenly over the L2 cache.
        size = 2 * HUGE_PAGE + HEADER_BYTES + self.threads * self.private + self.shared
        self.buffer = np.empty(size, np.uint8)
        start = -self.buffer.ctypes.data % HUGE_PAGE
        self.header = self.buffer[start : start + HEADER_BYTES].view(np.int64)
        self.header[:7] = 0, 0, self.private, self.shared, self.threads, id(None), _tensor_reader()
        self.address = self.header.ctypes.data


_scratch = _Scratch()


@cache
def _tensor_reader() -> int:
    """PyTorch's C function that describes a tensor in DLPack's terms, far faster than Python could."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    functions = open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    return functions[5]  # dltensor_from_py_object_no_sync


@cache
def _bridge() -> Any:
    openmp = ctypes.CDLL(torch._C.__file__)
    for symbol in ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"):
        llvm.add_symbol(symbol, ctypes.cast(getattr(openmp, symbol), ctypes.c_void_p).value)
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, *[ctypes.c_void_p] * 3)
    return signature(entry_address("hybridattn.backends.cpu.bridge:launch"))


class Kernel:
    """A kernel named "module:function", compiled on first use.

    Its arguments are tensors, None, ints, bools and floats, in the order of its job record's fields.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._entry = 0

    def __call__(self, *args: Any, size: int = SMALL_JOB) -> None:
        if not self._entry:
            self._bridge, self._entry = _bridge(), entry_address(self.name)
        threads = 1 if size < SMALL_JOB else thread_count()
        if threads > _scratch.threads:
            _scratch.grow(threads)
        # A kernel that lacks memory says how much it wants, before it has written anything.
        while self._bridge(args, self._entry, threads, _scratch.address):
            _scratch.grow(threads, *_scratch.header[:2].tolist())
