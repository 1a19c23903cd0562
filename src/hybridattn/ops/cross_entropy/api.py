"""`cross_entropy`. It has CPU kernels, and its caller checks the shapes.

It reads logits of any dtype once in each pass and computes in float32, so it makes no float32 copy of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like


class Call(NamedTuple):
    logits: Tensor  # [N,V]
    labels: Tensor  # int64 [N]
    ignored: int  # the label of a row that has no loss


class Results(NamedTuple):
    losses: Tensor  # float32 [N]
    softmax: Tensor  # float32 [N,2]: the largest logit, and the sum of the exponentials of their gaps to it


class BackwardCall(NamedTuple):
    forward: Call
    softmax: Tensor
    grad_losses: Tensor


class Gradients(NamedTuple):
    grad_logits: Tensor


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """Each row's loss."""
    return _CROSS_ENTROPY("cpu", Call(logits, labels, ignored)).losses


def _allocate(call: Call) -> Results:
    losses = call.logits.new_empty(call.logits.shape[0], dtype=torch.float32)
    return Results(losses, losses.new_empty(call.logits.shape[0], 2))


def _check_labels(call: Call) -> None:
    labels, classes = call.labels.numpy(), call.logits.shape[1]
    wrong = labels[((labels < 0) | (labels >= classes)) & (labels != call.ignored)]
    if wrong.size:
        raise IndexError(f"Target {wrong[0]} is out of bounds: there are {classes} classes")


def _gradient(backend: Backend, call: Call, results: Results, grads: Results) -> dict[str, Tensor]:
    return {"logits": _BACKWARD(backend, BackwardCall(call, results.softmax, grads.losses)).grad_logits}


_CROSS_ENTROPY = Operator(
    "cross_entropy",
    Call,
    Results,
    module="cross_entropy.{}",
    allocate=_allocate,
    check_values=_check_labels,
    gradient=_gradient,
    has_byproducts=True,
    twice_differentiable=True,
)
_BACKWARD = Operator(
    "cross_entropy_backward",
    BackwardCall,
    Gradients,
    module="cross_entropy.{}",
    allocate=lambda call: Gradients(dense_like(call.forward.logits)),
)
