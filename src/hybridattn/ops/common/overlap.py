"""Keeps an op that writes in place right when the written tensor shares memory.

An input that the writes could reach is copied first, so the result is always the one on separate tensors.
A written tensor whose own elements may share memory has no right result, and is refused.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from hybridattn.backends import records

Call = TypeVar("Call", bound=tuple[Any, ...])


def refuse_self_overlap(name: str, written: Tensor) -> None:
    """Raises unless each stride exceeds the span of all smaller ones, as in any slice or permutation.

    The API calls this, since a compiled graph may hand the op a dense copy of the tensor.
    """
    if written.is_contiguous():
        return
    axes = [(size, stride) for size, stride in zip(written.shape, written.stride()) if size > 1]
    for size, stride in axes:
        inner_span = (1 - size) * stride  # cancels what the loop adds for this axis itself
        for other_size, other_stride in axes:
            if other_stride <= stride:
                inner_span += (other_size - 1) * other_stride
        if inner_span >= stride:
            raise ValueError(
                f"{name} is written in place, so it cannot be an expanded view or one whose axes interleave, "
                f"but has shape {list(written.shape)} and strides {list(written.stride())}"
            )


def reaches_inputs(written: Tensor, tensors: list[Tensor]) -> bool:
    """Whether the addresses of `written`, which is one of `tensors`, meet those of another."""
    storage = written.untyped_storage()
    start = storage.data_ptr()
    # Whatever overlaps an allocation of PyTorch's own starts inside it. Borrowed memory, such as a NumPy
    # array's, may be the middle of a larger block.
    lowest = start if storage.resizable() else 0
    starts = sorted(map(Tensor.data_ptr, tensors))
    if bisect_left(starts, start + storage.nbytes()) - bisect_left(starts, lowest) <= 1:
        return False
    return sum(map(_meets(written), tensors)) > 1


def copy_overlapping_inputs(call: Call, written: records.Leaf) -> Call:
    return copy_inputs(call, written, _meets(written.of(call)))


def copy_inputs(call: Call, written: records.Leaf, chosen: Callable[[Tensor], bool] = lambda _: True) -> Call:
    """The call with copies of the chosen inputs. By default it reads no address, so any tensor will do."""
    kind = type(call)
    values = zip(records.leaves_of(kind), records.flatten(records.fields_of(kind), call))
    copied = [
        x.clone() if leaf != written and isinstance(x, Tensor) and chosen(x) else x for leaf, x in values
    ]
    return records.rebuild(kind, iter(copied))


def _meets(written: Tensor) -> Callable[[Tensor], bool]:
    """Compares whole ranges of addresses. So an input in the gaps of a strided pool is copied needlessly."""
    first, end = _addresses(written)

    def meets(other: Tensor) -> bool:
        other_first, other_end = _addresses(other)
        return other_first < end and first < other_end

    return meets


def _addresses(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
