"""The delta rule and its convolution over sharded tokens. Both hand on a state of fixed size."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hybridattn.distributed.exchange import Call, Group, depend_on
from hybridattn.distributed.shards import Shard
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, choose_backend
from hybridattn.ops.conv import api as conv_ops
from hybridattn.ops.kda import api as kda_ops


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    return_state: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`hybridattn.kda` over this rank's tokens. Ranks exchange one [B,HV,K,K+V] map each, never tokens.

    Args:
        initial_state, cu_seqlens: of the whole batch.
        return_state: also gather the final states [N,HV,K,V] on every rank.

    Returns:
        This rank's output, and the final states or None.
    """
    call = Call("kda", group)
    with call.agreement():
        call.sharded(q=q, k=k, v=v, g=g, beta=beta)
        call.replicated(initial_state=initial_state, cu_seqlens=cu_seqlens, return_state=return_state)
        call.replicated(scale=scale, qk_l2norm=qk_l2norm)
        backend = choose_backend(backend, v)
        state_shape = kda_ops.checked_tokens(q, k, v, g, beta, cu_seqlens, scale, qk_l2norm)[1]
        state_dtype = checks.accumulator_dtype(v)
        if initial_state is not None:
            checks.expect("initial_state", initial_state, state_shape, {state_dtype, torch.float32}, v.device)
    shard = Shard.of(call, v, cu_seqlens)
    _, heads, key_dim, value_dim = state_shape
    states = _held_states(shard, initial_state, state_shape, state_dtype, v.device)

    if shard.tail is None:
        message = states.new_zeros(shard.width, heads, key_dim, key_dim + value_dim)
    else:
        tail = [x[:, shard.tail] for x in (k, v, g, beta)]
        if shard.relays:
            message = torch.cat(kda_ops.kda_summary(*tail, qk_l2norm=qk_l2norm, backend=backend), -1)
        else:
            # The start state is known here, so the map is a constant, which takes half the work.
            before = states[len(states) - shard.width :]
            keys, values, gates, betas = tail
            tokens, _ = kda_ops.checked_tokens(keys, keys, values, gates, betas, None, scale, qk_l2norm)
            after = kda_ops.state_after(tokens, before, backend)
            message = torch.nn.functional.pad(after, (key_dim, 0))

    def advance(state: Tensor | None, message: Tensor, _tokens: int) -> Tensor:
        summary = kda_ops.Summary(*message.split([key_dim, value_dim], -1))
        return summary.write if state is None else summary.apply(state)

    messages = call.gather(message)
    options: dict[str, Any] = {"scale": scale, "qk_l2norm": qk_l2norm, "backend": backend}
    states = _resume(call, shard, states, messages, advance)
    out, states = kda_ops.kda(q, k, v, g, beta, initial_state=states, cu_seqlens=shard.cu_seqlens, **options)
    return _finish(call, shard, messages, out, states if return_state else None)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    history: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
    group: Group = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`hybridattn.causal_conv1d` over this rank's tokens. Ranks exchange their last W-1 inputs.

    Args:
        history, cu_seqlens: of the whole batch.
        return_state: also gather the final histories [N,W-1,C] on every rank.

    Returns:
        This rank's output, and the final histories or None.
    """
    call = Call("causal_conv1d", group)
    with call.agreement():
        call.sharded(x=x)
        call.replicated(weight=weight, bias=bias, activation=activation)
        call.replicated(history=history, cu_seqlens=cu_seqlens, return_state=return_state)
        backend = choose_backend(backend, x)
        inputs, history_shape = conv_ops.checked_inputs(x, weight, bias, cu_seqlens, activation)
        weight, bias = inputs.weight, inputs.bias
        if history is not None:
            history = checks.side_input("history", history, history_shape, x)
    shard = Shard.of(call, x, cu_seqlens)
    halo = history_shape[1]
    dtype = x.dtype if history is None else torch.promote_types(x.dtype, history.dtype)
    histories = _held_states(shard, history, history_shape, dtype, x.device)

    def advance(before: Tensor | None, inputs: Tensor, tokens: int) -> Tensor:
        """The history after a shard. A shard shorter than W-1 tokens keeps part of the older history."""
        if before is None:
            return inputs
        new = min(tokens, halo)
        return torch.cat([before[:, new:], inputs[:, inputs.shape[1] - new :]], 1)

    if shard.tail is None:
        message = histories.new_zeros(shard.width, *history_shape[1:])
    else:
        tail = x[:, shard.tail]
        message = advance(histories[len(histories) - shard.width :], tail, tail.shape[1])
    messages = call.gather(message)
    histories = _resume(call, shard, histories, messages, advance)
    out, histories = conv_ops.causal_conv1d(
        x,
        weight,
        bias,
        activation=activation,
        history=histories,
        cu_seqlens=shard.cu_seqlens,
        backend=backend,
    )
    return _finish(call, shard, messages, out, histories if return_state else None)


def _held_states(
    shard: Shard, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if given is None:
        given = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return given[shard.held].to(dtype)


def _resume(
    call: Call, shard: Shard, states: Tensor, messages: Tensor, advance: Callable[..., Tensor]
) -> Tensor:
    """Gives a sequence that began on an earlier rank the state in which it arrives here."""
    state = None
    for message, tokens in list(zip(messages.unbind(), call.token_counts))[shard.origin : call.rank]:
        state = advance(state, message, tokens)
    return states if state is None else torch.cat([state, states[shard.width :]])


def _finish(
    call: Call, shard: Shard, messages: Tensor, out: Tensor, states: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if states is None:
        return depend_on(out, messages), None
    final = call.concatenate(depend_on(states[: shard.ending[call.rank]], messages), shard.ending, 0)
    return depend_on(out, final), final
