"""`down(silu(gate(x)) * up(x))` in one call, alone or for each token's experts.

These have a CPU kernel and no gradient, and their caller checks the shapes.
"""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Operator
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


class ExpertsCall(NamedTuple):
    x: Tensor  # [T,I]
    matrices: Matrices
    routing: Routing  # An expert one past the last stands for none.


class Results(NamedTuple):
    out: Tensor


def mlp(x: Tensor, matrices: Matrices, residual: Residual | None = None) -> Tensor:
    return _MLP("cpu", MlpCall(x, matrices, residual)).out


def mix_experts(x: Tensor, matrices: Matrices, routing: Routing) -> Tensor:
    return _EXPERTS("cpu", ExpertsCall(x, matrices, routing)).out


def _allocate(call: MlpCall | ExpertsCall) -> Results:
    return Results(call.x.new_empty(*call.x.shape[:-1], call.matrices.down.shape[-2]))


def _check_experts(call: ExpertsCall) -> None:
    chosen, count = call.routing.experts.numpy(), call.matrices.down.shape[0]
    if chosen.size and not 0 <= chosen.min() <= chosen.max() <= count:
        raise ValueError(f"experts from {chosen.min()} to {chosen.max()} were chosen, but there are {count}")


_MLP = Operator("mlp", MlpCall, Results, module="feed_forward.{}", allocate=_allocate)
_EXPERTS = Operator(
    "mix_experts",
    ExpertsCall,
    Results,
    module="feed_forward.{}",
    allocate=_allocate,
    check_values=_check_experts,
)
