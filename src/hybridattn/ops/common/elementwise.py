"""Copies, sums and products on a CPU kernel, with PyTorch's bits. A tape needs no Python for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel, Launch

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Call(NamedTuple):
    out: Tensor
    first: Tensor
    second: Tensor | None = None  # Without it, `first` is copied.
    multiplies: bool = False


_NAME = "hybridattn.ops.common.elementwise_kernel:combine"
_COMBINE, _APPEND = Kernel(_NAME, _Call), Kernel(_NAME, _Call, any_length=["out"])


def append_rows(rows: Tensor, new: Tensor) -> None:
    """Writes `new` [B,G,T,D] over the last T of `rows` [B,G,S,D]. On a tape, it serves any S."""
    _APPEND(_Call(rows, new), size=new.numel())


def as_launch(name: str, out: Tensor, operands: tuple[Any, ...]) -> Launch | None:
    """A launch that fills `out` as ATen's "copy", "add" or "mul" would, if the kernel can."""
    if len(operands) != {"copy": 1, "add": 2, "mul": 2}.get(name) or not 2 <= out.ndim <= 4:
        return None
    if not all(
        isinstance(x, Tensor) and x.shape == out.shape and x.dtype in _FLOATS for x in (out, *operands)
    ):
        return None
    return Launch(_COMBINE, (_Call(out, *operands)._replace(multiplies=name == "mul"),), out.numel())
