"""`add_low_rank`. It has a CPU kernel, and its caller checks the shapes.

The products are thin, so in PyTorch most of the time goes to the casts, the scaling and the addition around
them. The kernel reads each large tensor once, and computes in float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like


class Call(NamedTuple):
    x: Tensor  # [...,I], of 2 to 4 axes
    base: Tensor  # [...,O]
    down: Tensor  # [R,I]
    up: Tensor  # [O,R]
    scale: float


class Results(NamedTuple):
    out: Tensor  # in the dtype of `base`
    low: Tensor  # float32 [...,R]: scale * x @ down.T


class BackwardCall(NamedTuple):
    x: Tensor
    down: Tensor
    up: Tensor
    scale: float
    low: Tensor
    grad_out: Tensor


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_down: Tensor
    grad_up: Tensor


def add_low_rank(base: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """`base + scale * x @ down.T @ up.T`."""
    return _ADD("cpu", Call(x, base, down, up, scale)).out


def _allocate(call: Call) -> Results:
    low = call.x.new_empty(*call.x.shape[:-1], call.down.shape[0], dtype=torch.float32)
    return Results(dense_like(call.base), low)


def _gradient(backend: Backend, call: Call, results: Results, grads: Results) -> dict[str, Tensor]:
    backward = BackwardCall(call.x, call.down, call.up, call.scale, results.low, grads.out)
    found = _in_pytorch(backward) if torch.is_grad_enabled() else _BACKWARD(backend, backward)
    return {"x": found.grad_x, "base": grads.out, "down": found.grad_down, "up": found.grad_up}


def _in_pytorch(call: BackwardCall) -> Gradients:
    """Under `create_graph`, the gradients need gradients of their own."""
    x, grad = call.x.flatten(0, -2).float(), call.scale * call.grad_out.flatten(0, -2).float()
    down, grad_low = call.down.float(), grad @ call.up.float()
    return Gradients((grad_low @ down).view(call.x.shape), grad_low.T @ x, grad.T @ (x @ down.T))


_ADD = Operator(
    "add_low_rank",
    Call,
    Results,
    module="low_rank.{}",
    allocate=_allocate,
    gradient=_gradient,
    has_byproducts=True,
    forgets=("base",),
)
_BACKWARD = Operator(
    "add_low_rank_backward",
    BackwardCall,
    Gradients,
    module="low_rank.{}",
    allocate=lambda call: Gradients(dense_like(call.x), dense_like(call.down), dense_like(call.up)),
)
