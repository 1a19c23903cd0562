"""The records of a projection."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor  # [T,I] or [B,T,I], or [B,T,H,I] with a weight for each head
    weight: Tensor  # [O,I] or [H,O,I], in any float dtype
    bias: Tensor | None  # [O]


class Results(NamedTuple):
    out: Tensor  # in the dtype of x
