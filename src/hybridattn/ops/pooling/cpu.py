"""Launches the CPU's pooling kernels."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.pooling.members import list_members
from hybridattn.ops.pooling.records import MemberGradients, Pooled, Pooling, PoolingBackward, Tokens


class _Listed(NamedTuple):
    members: Tensor
    out: Tensor


# The kernel infers `overlap` from the number of members.
_FORWARD = Kernel("hybridattn.ops.pooling.cpu_kernel:forward", Tokens, _Listed, unused=["overlap"])
_BACKWARD = Kernel(
    "hybridattn.ops.pooling.cpu_kernel:backward",
    PoolingBackward,
    MemberGradients,
    unused=["overlap", "shared", "covered"],
)


def pool_tokens(call: Pooling, results: Pooled) -> None:
    out = results.out.flatten(0, 1)
    _FORWARD(call.tokens, _Listed(list_members(call), out), size=out.numel() * call.tokens.every)


def pool_tokens_backward(call: PoolingBackward, gradients: MemberGradients) -> None:
    _BACKWARD(call, gradients, size=gradients.grad_x.numel())
