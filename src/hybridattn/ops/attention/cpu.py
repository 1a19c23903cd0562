"""Launches the CPU's attention kernel."""

from typing import Any

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.attention.cpu_kernel:forward")


def attend(*args: Any) -> None:
    operands, indices, layout, sinks, rest = args[:5], args[5], args[6:12], args[12], args[13:]
    units, chosen = (indices, None) if operands[4] is None else (None, indices)
    _FORWARD(*operands, units, *layout, *rest, sinks, chosen)
