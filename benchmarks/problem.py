"""What every CPU benchmark case returns, and the helpers that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from hybridattn.testing.inputs import normal

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "fp8": torch.bfloat16}


@dataclass
class Problem:
    run: Callable  # -> the result that `error` takes
    error: Callable  # against float64, on a sample of the result
    flops: float = 0
    traffic: float = 0  # bytes that must be read or written once
    inputs: dict = field(default_factory=dict)
    uses_bf16_dot: bool = False
    forward: Callable | None = None  # alone, where `run` has a backward pass
    backward_traffic: float | None = None  # where the backward pass need not read every input again
    layout: dict = field(default_factory=dict)  # the call's keywords for lengths and pages
    tolerance: float | None = None  # of `error`, where the ops' own does not apply


def randn(*shape, dtype):
    return normal(*shape, dtype=DTYPES[dtype])


def nbytes(*tensors):
    return sum(x.nbytes for x in tensors)
