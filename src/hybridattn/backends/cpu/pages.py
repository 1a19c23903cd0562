"""Huge pages for large results and caches."""

import ctypes
import mmap

from torch import Tensor

PAGE, HUGE_PAGE = 4096, 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def prefer_huge_pages(fresh: tuple[Tensor, ...]) -> None:
    """With 4 KB pages, page faults can take as long as the kernel, and scattered rows miss the TLB."""
    for tensor in fresh:
        if tensor.nbytes >= 2 * HUGE_PAGE and tensor.is_cpu:
            start = tensor.data_ptr() + -tensor.data_ptr() % HUGE_PAGE
            _madvise(start, (tensor.data_ptr() + tensor.nbytes - start) & -HUGE_PAGE, _ADVICE)
