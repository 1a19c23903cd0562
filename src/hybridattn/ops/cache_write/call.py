"""The records of a cache write.

An FP8 cache gives each group of the latent the smallest power of two as its scale, and at least 2**-126,
that brings it within e4m3's range. Values round to nearest even.
"""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    cache: Tensor  # [pages,page_size,D], or FP8 rows; written in place
    rows: Tensor  # [T,...]: each row's first numbers. For an FP8 cache, exactly the latent.
    rope: Tensor | None  # [T,P]: the rest
    slots: Tensor  # [T]


class Results(NamedTuple):
    """The op returns nothing."""
