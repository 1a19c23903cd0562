"""The records of the delta rule. Shapes are those of the public functions."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.common.pool import Pool
from hybridattn.ops.gate.call import Gate


class Tokens(NamedTuple):
    """The new tokens. A call has one of `g` and `gate`, and one of `beta` and `beta_logits`."""

    q: Tensor | None  # Without it there is no output, only the final state.
    k: Tensor
    v: Tensor
    g: Tensor | None
    gate: Gate | None
    beta: Tensor | None
    beta_logits: Tensor | None
    beta_limit: float  # beta = beta_limit * sigmoid(beta_logits)
    cu_seqlens: Tensor | None
    scale: float
    qk_l2norm: bool


def state_shape(tokens: Tokens) -> tuple[int, ...]:
    batch, _, heads, value_dim = tokens.v.shape
    sequences = batch if tokens.cu_seqlens is None else tokens.cu_seqlens.shape[0] - 1
    return sequences, heads, tokens.k.shape[3], value_dim


class Call(NamedTuple):
    tokens: Tokens
    initial_state: Tensor | None


class Results(NamedTuple):
    out: Tensor
    final_state: Tensor


class UpdateCall(NamedTuple):
    tokens: Tokens
    pool: Pool


class UpdateResults(NamedTuple):
    out: Tensor


class BackwardCall(NamedTuple):
    forward: Call  # always with `g` and `beta`
    grad_out: Tensor
    grad_final_state: Tensor  # It may be empty, which stands for zeros.
    finds_state: bool  # Without it, `grad_initial_state` is empty.


class Gradients(NamedTuple):
    grad_q: Tensor  # [B,T,HV,K]: one for each value head, still to be summed over those that share a key head
    grad_k: Tensor  # the same
    grad_v: Tensor
    grad_g: Tensor
    grad_beta: Tensor
    grad_initial_state: Tensor
