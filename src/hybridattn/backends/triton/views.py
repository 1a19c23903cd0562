"""Tensors as single kernel arguments, with any strides and 64-bit offsets.

Triton compiles a kernel anew when an integer becomes 1, a multiple of 16 or too large for 32 bits, and
`do_not_specialize` does not reach into tuples. Any stride may depend on a length, so integers in tuples
travel in a form that is always a 64-bit multiple of 16. What is compiled in is the alignment of rows.

A kernel argument that holds other tuples ends with a constant, `closing` if it has no other. Triton 3.6
keeps the constants of the inner tuples only then.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple, TypeVar, overload

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.tracing import untraced

_gcd = untraced(gcd)
constant = lru_cache(maxsize=None, typed=True)(tl.constexpr)
_Fields = TypeVar("_Fields", bound=NamedTuple)


@lru_cache(maxsize=None, typed=True)
def constants(fields: _Fields) -> _Fields:
    """The same named tuple, with each field compiled into the kernel that takes it."""
    return fields._make(map(constant, fields))


class View(NamedTuple):
    pointer: Any
    strides: Any  # sealed, in units of `alignment`
    alignment: Any  # Above 1, the last axis is contiguous and rows start at multiples of this.


def seal(number: int) -> int:
    return (number + (1 << 32)) << 4


def is_sealed(number: int) -> bool:
    return number >= seal(0) and number % 16 == 0


@triton.jit
def unseal(sealed: tl.tensor) -> tl.tensor:
    return (sealed >> 4) - (1 << 32)


@overload
def view(tensor: Tensor, *, vectorize: bool = True) -> View: ...
@overload
def view(tensor: Tensor | None, *, vectorize: bool = True) -> View | None: ...
def view(tensor: Tensor | None, *, vectorize: bool = True) -> View | None:
    """Describes `tensor` for `at`. Pass `vectorize=False` if the size of its last axis is a length."""
    if tensor is None:
        return None
    _refuse_freed(tensor)
    dtype = tensor.dtype
    width = tensor.shape[-1] if vectorize and (dtype.is_floating_point or dtype is torch.uint8) else 1
    alignment, *strides = _sealed_strides(16 // dtype.itemsize, width, *tensor.stride())
    return View(tensor, tuple(strides), constant(int(alignment)))


@untraced
@lru_cache(maxsize=4096)
def _sealed_strides(widest: int, width: int, *strides: int) -> tuple[int, ...]:
    """The alignment, and then the strides as a `View` has them. A plan looks them up in one step."""
    alignment = gcd(widest, width, *strides[:-1]) if strides[-1] == 1 else 1
    if alignment > 1:
        strides = (*[stride // alignment for stride in strides[:-1]], 0)
    return alignment, *map(seal, strides)


def repeated(tensor: Tensor) -> View:
    """A view with one more axis at the end, along which each number repeats."""
    pointer, strides, alignment = view(tensor, vectorize=False)
    return View(pointer, (*strides, seal(0)), alignment)


def _refuse_freed(tensor: Tensor) -> None:
    # A freed storage starts at address 0, so only a low address needs the slower look.
    if tensor.data_ptr() < 1 << 40 and tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        raise RuntimeError("a tensor's storage has been freed, as by FSDP or an offloader")


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its rows are less aligned than a contiguous tensor's.

    Alignment decides which thread holds which channel, and with it the order of a sum over channels.
    """
    *strides, step = tensor.stride()
    size = tensor.dtype.itemsize
    wanted = _gcd(16 // size, tensor.shape[-1])
    if step == 1 and _gcd(wanted, *strides) == wanted and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(*tensor.shape).copy_(tensor)


@triton.jit
def at(tensor: View, index: tl.tuple) -> tl.tensor:
    """Pointers to `tensor[index]`. There is an index for each axis, and they broadcast together."""
    pointer = tensor.pointer
    for axis in tl.static_range(len(index)):
        if axis == len(tensor.strides) - 1 and tensor.alignment > 1:
            pointer += index[axis]
        else:
            # `unseal`, spelled out because calls are slow in the interpreter.
            pointer += index[axis] * (((tensor.strides[axis] >> 4) - (1 << 32)) * tensor.alignment)
    return pointer


def is_given(argument: Any, _semantic: Any = None) -> tl.constexpr:
    """`argument is not None` in a kernel. Triton 3.6 cannot compile that for a tuple that holds a None."""
    return tl.constexpr((argument.value if isinstance(argument, tl.constexpr) else argument) is not None)


is_given.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition`, which the interpreter gives the wrong type where `condition` is a scalar."""
    return tl.where(condition, mask, False)
