"""Where the gradients of keys and values are summed.

In dense attention over a flat cache, a key's gradient has one writer. Pages can be shared and units are
selected by many queries, so there the gradients are added atomically.

Atomic sums of floats depend on their order. Under `torch.use_deterministic_algorithms` integers are added
instead: a first pass finds each row's largest term, and a second adds the terms as 64-bit fractions of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.views import at, view
from hybridattn.ops.rows.triton.tiles import Place, rows_of, tile_of


class Sum(NamedTuple):
    """A gradient of keys or values, as a kernel takes it."""

    rows: Any  # int64 where there are peaks
    peaks: Any  # the bits of each row's largest term, or None
    whole: Any  # the integer that stands for a row's peak, or 0 while peaks are being found
    closing: None = None


class Target(NamedTuple):
    """A `Sum` as launchers hold it."""

    rows: Tensor | None
    peaks: Tensor | None = None
    whole: float = 0.0

    def in_tiles_of(self, width: int) -> Sum | None:
        return None if self.rows is None else Sum(rows_of(self.rows, width), view(self.peaks), self.whole)


def sum_in_integers(add_to: Callable[..., None], gradients: list[Tensor | None], *, most_terms: int) -> None:
    """Fills `gradients` through `add_to`, which takes a `Target` for each."""
    targets = [
        Target(None)
        if x is None
        else Target(x.new_zeros(x.shape, dtype=torch.int64), x.new_zeros(x.shape[:3], dtype=torch.int32))
        for x in gradients
    ]
    whole = 2.0 ** (62 - most_terms.bit_length())  # No sum passes 2**62.
    add_to(*targets)
    add_to(*(target._replace(whole=whole) for target in targets))
    for gradient, (fractions, peaks, _) in zip(gradients, targets):
        if gradient is not None and fractions is not None and peaks is not None:
            gradient.copy_(fractions).div_(whole).mul_(peaks.view(torch.float32)[..., None])


@triton.jit
def add_terms(
    gradient: Sum, place: Place, slab: tl.tensor, terms: tl.tensor, contended: tl.constexpr
) -> None:
    pointers, mask = tile_of(gradient.rows, place, slab)
    if not contended:
        tl.store(pointers, terms, mask)
    elif gradient.peaks is None:
        tl.atomic_add(pointers, terms, mask, sem="relaxed")
    else:
        peaks = at(gradient.peaks, (place.page, place.row, place.head))
        if gradient.whole == 0:
            # Compared as integers, NaN is the largest, and so reaches the gradient.
            largest = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
            tl.atomic_max(peaks, largest, place.live, sem="relaxed")
        else:
            peak = tl.load(peaks, place.live, 0).to(tl.float32, bitcast=True)
            fractions = terms / tl.where(peak == 0, 1.0, peak)[:, None] * gradient.whole
            tl.atomic_add(pointers, fractions.to(tl.int64), mask, sem="relaxed")
