"""The C functions that kernels call, from the libraries that PyTorch has loaded."""

import ctypes
import os
from typing import Any

import torch

SYMBOLS = (
    "GOMP_parallel",
    "GOMP_barrier",
    "omp_get_thread_num",
    "omp_get_num_threads",
    "aoti_torch_get_storage_size",
    "aoti_torch_get_storage_offset",
)
_PAUSE_SOFTLY = 1


def function(name: str) -> Any:
    """Found as the dynamic linker finds it for PyTorch, so a preloaded OpenMP runtime serves both."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(torch._C.__file__), name)


def tensor_reader() -> int:
    """PyTorch's C function that describes a tensor in DLPack's terms, far faster than Python could."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    functions = open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    return functions[5]  # dltensor_from_py_object_no_sync


# A forked child would inherit the OpenMP pool without its threads, and wait for them for ever.
# Once the pool is released, parent and child each start a new one when they need it.
os.register_at_fork(before=lambda: function("omp_pause_resource_all")(_PAUSE_SOFTLY))
