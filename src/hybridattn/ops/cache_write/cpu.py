"""Launches the CPU kernel that writes cache rows."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.cache_write.call import Call, Results

_WRITE = Kernel("hybridattn.ops.cache_write.cpu_kernel:write", Call)


def write_cache(call: Call, _: Results) -> None:
    _WRITE(call, size=call.rows.numel())
