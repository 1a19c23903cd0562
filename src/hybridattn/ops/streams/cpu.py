"""Launches the CPU kernels of hyper-connections."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.streams.api import Call, GatedCall, Mean, Merged

_MERGE = Kernel("hybridattn.ops.streams.cpu_merge:merge", Call, Merged)
_MEAN = Kernel("hybridattn.ops.streams.cpu_mean:mean", GatedCall, Mean)


def merge_streams(call: Call, results: Merged) -> None:
    _MERGE(call, results, size=call.streams.numel())


def gated_mean(call: GatedCall, results: Mean) -> None:
    _MEAN(call, results, size=call.streams.numel())
