"""Launches the CPU's attention kernel."""

from typing import Any

from hybridattn.backends.cpu.launch import Kernel

_FORWARD = Kernel("hybridattn.ops.attention.cpu_kernel:forward")


def attend(*args: Any) -> None:
    tensors, sinks, rest = args[:12], args[12], args[13:]
    _FORWARD(*tensors, *rest, sinks)
