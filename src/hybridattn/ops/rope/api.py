"""`rotate`. It has a CPU kernel and no gradient for its tables, and its caller checks the shapes."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.dispatch import Backend, Operator


class Call(NamedTuple):
    q: Tensor  # [B,H,T,K]
    k: Tensor  # [B,G,T,K]
    cos: Tensor  # [B or 1,T,P], for the first P channels of the results
    sin: Tensor
    # Neighbouring channels turn together, by the first half of the tables. The results still hold halves.
    interleaved: bool
    transposed: bool = False  # Applies the transpose of that linear map, which is its gradient.


class Results(NamedTuple):
    rotated_q: Tensor
    rotated_k: Tensor


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Results:
    return _ROTATE("cpu", Call(q, k, cos, sin, interleaved))


def _with_heads_side_by_side(x: Tensor) -> Tensor:
    _, heads, tokens, width = x.shape
    return x.new_empty_strided(x.shape, (tokens * heads * width, width, heads * width, 1))


def _gradient(backend: Backend, call: Call, _: None, grads: Results) -> dict[str, Tensor]:
    found = _ROTATE(backend, Call(*grads, call.cos, call.sin, call.interleaved, not call.transposed))
    return {"q": found.rotated_q, "k": found.rotated_k}


_ROTATE = Operator(
    "rotate",
    Call,
    Results,
    module="rope.{}",
    allocate=lambda call: Results(_with_heads_side_by_side(call.q), _with_heads_side_by_side(call.k)),
    gradient=_gradient,
    forgets=("q", "k"),
)
