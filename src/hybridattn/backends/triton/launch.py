"""Defines and launches kernels so that no length is compiled in and no grid axis overflows."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton import repair


def kernel(function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> Any:
    """Like `jit`, but a parameter annotated `tl.int64` is a size whose value never recompiles."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    defined = jit(function, do_not_specialize=sizes)
    if repair.IS_NEEDED and isinstance(defined, triton.JITFunction):
        repair.repair(defined)
    return defined


def launch(function: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Runs `programs` programs on the current stream of `device`, along the one grid axis that is long."""
    if programs == 0:
        return
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        function[(programs,)](*args, **options)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def tile_width(width: int, *, least: int = 16) -> int:
    """The power of two that covers `width`. Tensor cores need at least 16."""
    return max(least, 1 << max(width - 1, 0).bit_length())


@triton.jit
def program_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)
