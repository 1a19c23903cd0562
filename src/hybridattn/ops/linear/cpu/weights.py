"""A block of a weight's outputs, wherever and however it lies."""

from typing import NamedTuple

from hybridattn.backends.cpu.language import inline
from hybridattn.backends.cpu.tensors import Row, Tensor


class Weights(NamedTuple):
    address: int
    dtype: int
    stride: int  # from one output to the next, in bytes
    step: int  # from one input to the next
    outputs: int


@inline
def count_outputs(weight: Tensor) -> int:
    return weight.size1 if weight.axes == 3 else weight.size0


@inline
def block_of(weight: Tensor, owner: int, first: int, most: int) -> Weights:
    """Up to `most` outputs of a weight [O,I], or of one owner's in [owners,O,I]."""
    owner_stride, stride = (weight.stride0, weight.stride1) if weight.axes == 3 else (0, weight.stride0)
    address = weight.address + owner * owner_stride + first * stride
    return Weights(address, weight.dtype, stride, weight.step, min(most, count_outputs(weight) - first))


@inline
def lies_by_columns(weights: Weights) -> bool:
    return weights.stride < weights.step


@inline
def weight_row(weights: Weights, output: int, first_input: int) -> Row:
    address = weights.address + output * weights.stride + first_input * weights.step
    return Row(address, weights.dtype, weights.step)


@inline
def weight_column(weights: Weights, input: int) -> Row:
    return Row(weights.address + input * weights.step, weights.dtype, weights.stride)
