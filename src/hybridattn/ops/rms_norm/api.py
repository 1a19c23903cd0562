"""`rms_norm`. It has a CPU kernel and no gradient, and its caller checks the shapes."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Operator


class Norm(NamedTuple):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis."""

    weight: Tensor
    offset: float
    eps: float


class Call(NamedTuple):
    x: Tensor  # of 2 to 4 axes
    norm: Norm


class Results(NamedTuple):
    out: Tensor


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return _RMS_NORM("cpu", Call(x, norm)).out


_RMS_NORM = Operator(
    "rms_norm",
    Call,
    Results,
    module="rms_norm.{}",
    allocate=lambda call: Results(call.x.new_empty(*call.x.shape)),
)
