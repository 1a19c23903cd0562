"""Argument checks that the ops share. Shape checks are traceable; value checks read CPU index tensors."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from math import inf
from numbers import Integral, Real

import torch
from torch import Tensor

_KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*_KERNEL_FLOATS, torch.float64)
INDICES = (torch.int32, torch.int64)
LARGEST_BLOCK = 2**20
_MOST_CHANNELS = 2**30  # It leaves room to round up to whole tiles.


def leading(name: str, tensor: Tensor, axes: str, dtypes: Collection[torch.dtype] = FLOATS) -> torch.Size:
    """Checks a tensor that defines sizes, one for each of the comma-separated `axes`, and returns them.

    "...,V" stands for one axis or more.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) != axes.count(",") + 1 and not (shape and axes.startswith("...")):
        raise ValueError(f"{name} must have shape [{axes}], not {list(shape)}")
    if tensor.dtype not in dtypes:
        raise _dtype_error(name, tensor, dtypes)
    return shape


def expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    """Checks a tensor whose sizes follow from other arguments."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise _dtype_error(name, tensor, dtypes)
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, not {tensor.device}")


def side_input(name: str, tensor: Tensor, shape: tuple[int, ...], main: Tensor) -> Tensor:
    """Checks a tensor that may have any float dtype, and narrows float64 where `main` goes to a kernel."""
    device = main.device
    if (
        isinstance(tensor, Tensor)
        and tensor.dtype in _KERNEL_FLOATS
        and tensor.shape == shape
        and tensor.device == device
    ):
        return tensor  # The usual case reads each attribute once, which matters to a decode step.
    expect(name, tensor, shape, FLOATS, device)
    return tensor.float() if tensor.dtype is torch.float64 and main.dtype is not torch.float64 else tensor


def _dtype_error(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> TypeError:
    return TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the states, gates and LSE that go with `tensor`."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def positive(name: str, value: int, limit: float = inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    if value > limit:
        raise ValueError(f"{name} must be at most {limit}, not {value}")


def finite(name: str, value: float) -> float:
    # `float` alone would take a tensor too, and drop its gradient.
    if not isinstance(value, (float, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -inf < value < inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def has_channels(name: str, shape: torch.Size) -> None:
    """Checks the last two axes of a [B,T,H,width] shape."""
    if shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} must have at least one head and channel, not shape {list(shape)}")


def countable(name: str, width: int) -> None:
    """Checks that one token's numbers fit a 32-bit index. Only tokens are counted in 64 bits."""
    if width > _MOST_CHANNELS:
        raise ValueError(f"{name} has {width} numbers a token, but the kernels take at most {_MOST_CHANNELS}")


def count_sequences(batch: int, cu_seqlens: Tensor | None, device: torch.device) -> int:
    if cu_seqlens is None:
        return batch
    (bounds,) = leading("cu_seqlens", cu_seqlens, "N+1", INDICES)
    expect("cu_seqlens", cu_seqlens, (max(bounds, 1),), INDICES, device)
    if batch != 1:
        raise ValueError(f"cu_seqlens describes a packed batch, whose batch size must be 1, not {batch}")
    return bounds - 1


def range_lengths(name: str, bounds: Tensor, total: int) -> list[int]:
    """Checks that `bounds` cuts `total` tokens into ranges, and returns their lengths."""
    values = bounds.tolist()
    lengths = [end - start for start, end in pairwise(values)]
    if values[0] != 0 or values[-1] != total:
        raise ValueError(f"{name} must run from 0 to the {total} tokens, not {values[0]} to {values[-1]}")
    if lengths and min(lengths) < 0:
        at = next(n for n, length in enumerate(lengths) if length < 0)
        raise ValueError(f"{name} must not decrease, but goes from {values[at]} to {values[at + 1]}")
    return lengths


def check_slot_values(name: str, slots: Sequence[int], capacity: int) -> None:
    if not slots:
        return
    lowest, highest = min(slots), max(slots)
    if lowest < -1 or highest >= capacity:
        bad = lowest if lowest < -1 else highest
        raise ValueError(f"{name} holds {bad}, but a slot must be -1 (padding) or below {capacity}")
    if len(set(slots)) < len(slots):
        twice = [a for a, b in pairwise(sorted(slots)) if a == b and a >= 0]
        if twice:
            raise ValueError(f"{name} lists slot {twice[0]} twice")


def check_packing(tokens: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None:
        range_lengths("cu_seqlens", cu_seqlens, tokens.shape[1])


def sequence_spans(tokens: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, slice]]:
    """Each sequence's batch row and range of tokens, for code that walks sequences on the host."""
    if cu_seqlens is None:
        return [(row, slice(0, tokens.shape[1])) for row in range(tokens.shape[0])]
    return [(0, slice(start, end)) for start, end in pairwise(cu_seqlens.tolist())]


def zero_from(*tensors: Tensor | None) -> Tensor | int:
    """A zero that depends on `tensors`. Added to a result, it gives them gradients even in an empty batch."""
    return sum(x[:0].double().sum() for x in tensors if x is not None)
