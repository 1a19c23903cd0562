"""`down(activation(gate(x), up(x)))` in one call, alone or for each token's experts.

These have CPU kernels, and their caller checks the shapes. Only `train_experts` has a gradient.
"""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.activation.api import SILU, Activation
from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.linear.api import weight_gradient
from hybridattn.ops.rms_norm.api import Norm
from hybridattn.ops.routing.api import Routing


class Matrices(NamedTuple):
    """With experts, each has one more axis in front."""

    gate: Tensor  # [F,I]
    up: Tensor  # [F,I]
    down: Tensor  # [O,F]


class Residual(NamedTuple):
    """The second half of a decoder layer: with `h = x + branch`, the result is `h + mlp(norm(h))`."""

    branch: Tensor
    norm: Norm


class MlpCall(NamedTuple):
    x: Tensor  # [T,I] or [B,T,I]
    matrices: Matrices
    residual: Residual | None
    activation: Activation


class ExpertsCall(NamedTuple):
    x: Tensor  # [T,I]
    matrices: Matrices
    routing: Routing  # An expert one past the last stands for none.
    activation: Activation


class Results(NamedTuple):
    out: Tensor


class TrainingCall(NamedTuple):
    x: Tensor
    gate_up: Tensor  # [E,2F,I]
    down: Tensor
    routing: Routing
    activation: Activation


class TrainingResults(NamedTuple):
    out: Tensor
    projected: Tensor  # [T,K,2F]: gate and up for each of a token's experts


class BackwardCall(NamedTuple):
    grad_out: Tensor
    transposed_gate_up: Tensor
    transposed_down: Tensor
    routing: Routing
    activation: Activation
    projected: Tensor


class Gradients(NamedTuple):
    grad_x: Tensor
    grad_shares: Tensor
    # What the weights' gradients are made of.
    grad_projected: Tensor
    hidden: Tensor  # [T,K,F]: the activations, times their shares


def mlp(
    x: Tensor, matrices: Matrices, residual: Residual | None = None, activation: Activation = SILU
) -> Tensor:
    return _MLP("cpu", MlpCall(x, matrices, residual, activation)).out


def mix_experts(x: Tensor, matrices: Matrices, routing: Routing, activation: Activation = SILU) -> Tensor:
    return _EXPERTS("cpu", ExpertsCall(x, matrices, routing, activation)).out


def train_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, routing: Routing, activation: Activation = SILU
) -> Tensor:
    """`mix_experts` with the first two weights joined, which keeps what its gradient needs."""
    return _TRAINING("cpu", TrainingCall(x, gate_up, down, routing, activation)).out


def _allocate_training(call: TrainingCall) -> TrainingResults:
    x, (tokens, top_k) = call.x, call.routing.experts.shape
    return TrainingResults(
        x.new_empty(tokens, call.down.shape[1]), x.new_empty(tokens, top_k, call.gate_up.shape[1])
    )


def _allocate_gradients(call: BackwardCall) -> Gradients:
    projected, (tokens, top_k, width) = call.projected, call.projected.shape
    grad_x = projected.new_empty(tokens, call.transposed_gate_up.shape[1])
    hidden = projected.new_empty(tokens, top_k, width // 2)
    return Gradients(grad_x, dense_like(call.routing.shares), dense_like(projected), hidden)


def _gradient(
    backend: Backend, call: TrainingCall, results: TrainingResults, grads: TrainingResults
) -> dict[str, Tensor]:
    x, gate_up, down, routing, activation = call
    found = _BACKWARD(
        backend, BackwardCall(grads.out, gate_up.mT, down.mT, routing, activation, results.projected)
    )
    gradients, each_pick = {"x": found.grad_x, "shares": found.grad_shares}, (*routing.experts.shape, -1)
    if gate_up.requires_grad:
        gradients["gate_up"] = weight_gradient(
            gate_up, found.grad_projected, x[:, None].expand(each_pick), routing.experts
        )
    if down.requires_grad:
        gradients["down"] = weight_gradient(
            down, grads.out[:, None].expand(each_pick), found.hidden, routing.experts
        )
    return gradients


def _allocate(call: MlpCall | ExpertsCall) -> Results:
    return Results(call.x.new_empty(*call.x.shape[:-1], call.matrices.down.shape[-2]))


def _check_experts(routing: Routing, down: Tensor) -> None:
    chosen, count = routing.experts.numpy(), down.shape[0]
    if chosen.size and not 0 <= chosen.min() <= chosen.max() <= count:
        raise ValueError(f"experts from {chosen.min()} to {chosen.max()} were chosen, but there are {count}")


_MLP = Operator("mlp", MlpCall, Results, module="feed_forward.{}", allocate=_allocate)
_EXPERTS = Operator(
    "mix_experts",
    ExpertsCall,
    Results,
    module="feed_forward.{}",
    allocate=_allocate,
    check_values=lambda call: _check_experts(call.routing, call.matrices.down),
)
_TRAINING = Operator(
    "train_experts",
    TrainingCall,
    TrainingResults,
    module="feed_forward.{}",
    allocate=_allocate_training,
    check_values=lambda call: _check_experts(call.routing, call.down),
    gradient=_gradient,
    has_byproducts=True,
    twice_differentiable=True,
)
_BACKWARD = Operator(
    "train_experts_backward",
    BackwardCall,
    Gradients,
    module="feed_forward.{}",
    allocate=_allocate_gradients,
    check_values=lambda call: _check_experts(call.routing, call.transposed_down),
)
