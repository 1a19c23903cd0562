"""Launches the CPU kernels that write cache rows."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.cache_write.call import Call, Results


class _Appended(NamedTuple):
    rows: Tensor
    new: Tensor


_WRITE = Kernel("hybridattn.ops.cache_write.cpu_kernel:write", Call)
_APPEND = Kernel("hybridattn.ops.cache_write.append_kernel:append", _Appended)


def write_cache(call: Call, _: Results) -> None:
    _WRITE(call, size=call.rows.numel())


def append_rows(rows: Tensor, new: Tensor) -> None:
    """Writes `new` [B,G,T,D] over the last T of `rows` [B,G,S,D]. On a tape, it serves any S."""
    _APPEND(_Appended(rows, new), size=new.numel())
