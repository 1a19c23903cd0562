"""Launches the CPU kernel that writes cache rows."""

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel

_WRITE = Kernel("hybridattn.ops.cache_write.cpu_kernel:write")


def write_cache(cache: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    _WRITE(cache, rows, rope, slots, size=rows.numel())
