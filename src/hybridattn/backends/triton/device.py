"""The two facts about a GPU from which tiles are chosen."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Device(NamedTuple):
    architecture: int  # 90 for sm_90
    shared_memory: int  # the most bytes that one block may use


# Used for CPU tensors, in the interpreter. It is the smallest card, so tests cover the most tiles.
STAND_IN = Device(89, 99 * 1024)


def describe(device: torch.device) -> Device:
    return _describe_gpu(device.index) if device.type == "cuda" else STAND_IN


@cache
def _describe_gpu(index: int) -> Device:
    major, minor = torch.cuda.get_device_capability(index)
    properties = triton.runtime.driver.active.utils.get_device_properties(index)
    return Device(10 * major + minor, properties["max_shared_mem"])
