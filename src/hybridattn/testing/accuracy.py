"""The accuracy that the ops promise, and the two measures of error that it bounds."""

import torch
from torch import Tensor

RESULT_BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 6e-3}
GRADIENT_BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 1.2e-2, torch.float16: 6e-3}
# `worst_error` may be this many times a bound. Rounding errors add up to something like a normal
# distribution, which passes six standard deviations once in 500 million elements.
WORST_FACTOR = 6


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The RMS error over the RMS of `expected`, or over `floor` if that is larger."""
    gaps, sizes = _gaps_and_sizes(actual, expected)
    return float(_rms(gaps) / _rms(sizes).clamp(min=floor)) if gaps.any() else 0.0


def worst_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The largest error of one element, relative to the size of the terms that were summed for it.

    A small element may be a sum of large terms. So their size is taken to be the largest of the element
    itself, the RMS of its row (the last axis), the RMS of all of `expected`, and `floor`.
    """
    gaps, sizes = _gaps_and_sizes(actual, expected)
    if not gaps.any():
        return 0.0
    terms = sizes.maximum(_rms(sizes, -1)).maximum(_rms(sizes)).clamp(min=floor)
    return float((gaps / terms).max())


def _gaps_and_sizes(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Equal infinities have no gap and no size. A NaN on either side makes both measures NaN."""
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    gaps = torch.where(actual == expected, 0, (actual - expected).abs())
    return gaps, torch.where(expected.isinf(), 0, expected.abs())


def _rms(values: Tensor, axis: int | None = None) -> Tensor:
    return values.square().mean(axis, keepdim=True).sqrt()
