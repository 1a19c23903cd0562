"""The mixer of KDA and Gated DeltaNet: a short convolution, the gated delta rule and a gated norm."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hybridattn.mixers.convolution import CalledFilter, Filter
from hybridattn.mixers.state import CarriedState, StatePools
from hybridattn.ops.gate.api import RawGate, kda_gate
from hybridattn.ops.kda.api import BetaLogits, kda, kda_update
from hybridattn.ops.kda.operator import beta_from
from hybridattn.ops.norm.api import gated_rms_norm


class DeltaProjections(NamedTuple):
    """What a layer has projected from its hidden states."""

    streams: list[Tensor]  # [B,T,C] q, k and v, apart or joined. The mixer empties the list to free them.
    g: RawGate | Tensor  # as `kda` takes it
    beta: BetaLogits
    gate: Tensor  # [B,T,HV*V] or [B,T,HV,V], for the output norm


class DeltaHeads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class OutputNorm(NamedTuple):
    """`gated_rms_norm` on each head."""

    weight: Tensor  # [V]
    eps: float
    activation: Literal["sigmoid", "silu"]

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, eps=self.eps, activation=self.activation)


class DeltaWeights(NamedTuple):
    heads: DeltaHeads
    conv: Filter | CalledFilter
    norm: OutputNorm | Callable[[Tensor, Tensor], Tensor]  # the second is the layer's own module


def delta_mixer(
    projections: DeltaProjections, weights: DeltaWeights, state: StatePools | CarriedState
) -> Tensor:
    """Returns [B,T,HV*V], the input of the output projection."""
    streams, g, beta, gate = projections
    del projections  # so that a prompt's inputs can be freed before the norm
    heads, conv, norm = weights
    if isinstance(state, StatePools):
        x = streams[0] if len(streams) == 1 else torch.cat(streams, 2)
        streams.clear()
        out = _advance_pools(x, g, beta, heads, conv, state)
        del x
    else:
        state.keep_inputs(streams)
        conv.convolve(streams, state.history, state.cu_seqlens)
        out = _carry_state(_split_heads(streams, heads), g, beta, state)
        streams.clear()
    del g
    return norm(out, gate.view_as(out)).flatten(2)


def _advance_pools(
    x: Tensor,
    g: RawGate | Tensor,
    beta: BetaLogits,
    heads: DeltaHeads,
    conv: Filter | CalledFilter,
    pools: StatePools,
) -> Tensor:
    convolved = conv.advance(x, pools)
    if pools.record is not None:
        pools.record(x, convolved, *_applied(g, beta))
    q, k, v = _split_heads([convolved], heads)
    return kda_update(
        q,
        k,
        v,
        g,
        beta,
        pools.states,
        pools.slots,
        fresh=pools.fresh,
        cu_seqlens=pools.cu_seqlens,
        save_slots=pools.save_slots,
        qk_l2norm=True,
    )


def _carry_state(
    qkv: tuple[Tensor, Tensor, Tensor], g: RawGate | Tensor, beta: BetaLogits, carried: CarriedState
) -> Tensor:
    tokens, state = qkv[0].shape[1], carried.state
    if not (carried.stepped and tokens):
        out, state = kda(*qkv, g, beta, initial_state=state, cu_seqlens=carried.cu_seqlens, qk_l2norm=True)
        carried.keep_states([state])
        return out
    if carried.cu_seqlens is not None:
        raise ValueError("the states after single tokens cannot be kept for packed sequences")
    inputs, outputs, states = (*qkv, *_applied(g, beta)), [], []
    for start, end in pairwise(sorted({0, *range(max(tokens - carried.stepped, 0), tokens + 1)})):
        out, state = kda(*(x[:, start:end] for x in inputs), initial_state=state, qk_l2norm=True)
        outputs.append(out)
        states.append(state)
    carried.keep_states(states)
    return torch.cat(outputs, 1)


def _applied(g: RawGate | Tensor, beta: BetaLogits) -> tuple[Tensor, Tensor]:
    """The log-decay and beta themselves, for the few calls that need them outside the kernel."""
    if isinstance(g, RawGate):
        g = kda_gate(g.raw, g.a_log, g.dt_bias, lower_bound=g.lower_bound)
    return g, beta_from(beta.logits, beta.limit)


def _split_heads(streams: list[Tensor], heads: DeltaHeads) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution's outputs as views q, k [B,T,H,K] and v [B,T,HV,V]."""
    key_heads, value_heads, key_dim, value_dim = heads
    batch, tokens, _ = streams[0].shape
    if len(streams) == 1 and key_dim == value_dim:  # The usual decode step makes two views, not four.
        joined = streams[0].view(batch, tokens, 2 * key_heads + value_heads, key_dim)
        q, k, v = joined.split_with_sizes((key_heads, key_heads, value_heads), 2)
        return q, k, v
    widths = key_heads * key_dim, key_heads * key_dim, value_heads * value_dim
    q, k, v = streams if len(streams) == 3 else streams[0].split_with_sizes(widths, 2)
    return (
        q.view(batch, tokens, key_heads, key_dim),
        k.view(batch, tokens, key_heads, key_dim),
        v.view(batch, tokens, value_heads, value_dim),
    )
