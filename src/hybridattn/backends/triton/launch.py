"""Defines and launches kernels so that no length is compiled in and no grid axis overflows."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton import repair
from hybridattn.backends.triton.plans import record_launch
from hybridattn.backends.triton.tracing import active_trace

MOST_PROGRAMS = 2**31 - 1
KINDS_SEEN: set[Hashable] = set()


def kernel(function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> Any:
    """Like `jit`, but a parameter annotated `tl.int64` is a size whose value never recompiles."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    defined = jit(function, do_not_specialize=sizes)
    if repair.IS_NEEDED and isinstance(defined, triton.JITFunction):
        repair.repair(defined)
    return defined


def launch(function: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """Runs `programs` programs on the current stream of `device`, along the one grid axis that is long.

    `arguments` holds the kernel's arguments by name, and Triton's options.
    """
    if programs == 0:
        return
    if programs > MOST_PROGRAMS:
        raise ValueError(f"the call needs {programs} programs, but a GPU launches at most {MOST_PROGRAMS}")
    index, trace = device.index if device.type == "cuda" else -1, active_trace.get()
    with torch.cuda.device(index):
        if trace is None:
            function[(programs,)](**arguments)
        else:
            trace.device = index
            record_launch(trace, function, programs, arguments)


def is_first_call(call: tuple[Any, ...], *widths: Hashable) -> bool:
    """Whether this kind of call is new. If so, launch every kernel, so no later length has to compile."""
    if active_trace.get() is not None:  # Only a call that has already run is traced.
        return False
    kind = (_kind_of(call), widths)
    is_new = kind not in KINDS_SEEN
    KINDS_SEEN.add(kind)
    return is_new


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.device, value.dtype, value.ndim
    if isinstance(value, tuple):
        return type(value), *map(_kind_of, value)
    return value > 0 if isinstance(value, float) else value


def cdiv(count: int, size: int) -> int:
    return (count + (size - 1)) // size


def tile_width(width: int, *, least: int = 16) -> int:
    """The power of two that covers `width`. Tensor cores need at least 16."""
    return max(least, 1 << max(int(width) - 1, 0).bit_length())


@triton.jit
def program_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)
