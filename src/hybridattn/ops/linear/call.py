"""The records of a projection."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor  # [T,I] or [B,T,I], or [B,T,H,I] with a weight for each head
    weight: Tensor  # [O,I] or [H,O,I], in any float dtype
    bias: Tensor | None  # [O]


class JoinedCall(NamedTuple):
    """Up to six weights [O,I] that share their input. Their outputs lie side by side."""

    x: Tensor
    weight: Tensor
    second: Tensor | None = None
    third: Tensor | None = None
    fourth: Tensor | None = None
    fifth: Tensor | None = None
    sixth: Tensor | None = None


class OuterCall(NamedTuple):
    """The sum over tokens of `grad[t] (outer) x[t]`, or with `owners` one such sum for each of them."""

    grad: Tensor  # [...,O]
    x: Tensor  # [...,I]
    owners: Tensor | None  # [T,K], for operands [T,K,*]. One past the last stands for none.
    weight: Tensor  # [O,I] or [owners,O,I]. The result has its shape and dtype.


class Results(NamedTuple):
    out: Tensor  # in the dtype of x
