"""Kimi Delta Attention: `kda`, `kda_update` and `kda_summary`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.gate.api import RawGate, kda_gate


class BetaLogits(NamedTuple):
    """Stands for `beta = limit * sigmoid(logits)`, computed in float32."""

    logits: Tensor
    limit: float = 1.0


def _applied(
    g: Tensor | RawGate, beta: Tensor | BetaLogits, backend: Backend | None
) -> tuple[Tensor, Tensor]:
    if isinstance(g, RawGate):
        g = kda_gate(g.raw, g.a_log, g.dt_bias, lower_bound=g.lower_bound, backend=backend)
    if isinstance(beta, BetaLogits):
        beta = beta.limit * beta.logits.to(checks.accumulator_dtype(beta.logits)).sigmoid()
    return g, beta


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | RawGate,
    beta: Tensor | BetaLogits,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule. For each head and token:

        S = diag(exp(g)) S;  u = beta (v - S^T k);  S = S + k u^T;  o = S^T (scale q)

    Args:
        q, k: [B,T,H,K].
        v: [B,T,HV,V]. Value head `j` uses key head `j // (HV / H)`.
        g: log-decay, at most 0: [B,T,HV,K], or [B,T,HV] for Gated DeltaNet.
        beta: [B,T,HV], from 0 to 2.
        scale: defaults to `K ** -0.5`.
        initial_state: float32 [N,HV,K,V]; zeros if omitted.
        cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1.
        qk_l2norm: divide q and k by `sqrt(sum(x * x) + 1e-6)` first.

    Returns:
        The output [B,T,HV,V] and the final state [N,HV,K,V].
    """
    g, beta = _applied(g, beta, backend)
    g, beta, state_shape = _check_tokens(k, v, g, beta, cu_seqlens)
    checks.expect("q", q, k.shape, (k.dtype,), k.device)
    if initial_state is not None:
        checks.expect("initial_state", initial_state, state_shape, _state_dtypes(v), v.device)
    scale = state_shape[2] ** -0.5 if scale is None else checks.finite("scale", scale)
    return _KDA(choose_backend(backend, v), q, k, v, g, beta, initial_state, cu_seqlens, scale, qk_l2norm)


def kda_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | RawGate,
    beta: Tensor | BetaLogits,
    states: Tensor,
    slots: Tensor,
    *,
    fresh: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    save_slots: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Like `kda`, but advances a pool of states in place and returns only the output.

    Args:
        states: float32 [slots,HV,K,V].
        slots: [N]. Sequence `n` advances `states[slots[n]]`; -1 is padding and yields zeros.
        fresh: bool [N]. These sequences start from zero, whatever their slots hold.
        save_slots: [B,T]. Where it is not -1, the state after that token is also copied to that slot.
    """
    g, beta = _applied(g, beta, backend)
    key_dim = _check_update(q, k, v, g, beta, states, slots, fresh, cu_seqlens, save_slots)
    checks.writable("states", states)
    scale = key_dim**-0.5 if scale is None else checks.finite("scale", scale)
    backend, g, beta = choose_backend(backend, v), checks.narrowed(g, v), checks.narrowed(beta, v)
    return _UPDATE(backend, q, k, v, g, beta, states, slots, fresh, cu_seqlens, save_slots, scale, qk_l2norm)


@checks.once_per_layout
def _check_update(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, *rest: Any
) -> int:
    slots, fresh, cu_seqlens, save_slots = rest
    sequences, *slot_shape = _check_tokens(k, v, g, beta, cu_seqlens)[2]
    checks.expect("q", q, k.shape, (k.dtype,), k.device)
    pool_size = checks.leading("states", states, "slots,HV,K,V")[0]
    checks.expect("states", states, (pool_size, *slot_shape), _state_dtypes(v), v.device)
    checks.expect_slots(sequences, v, slots, fresh, save_slots)
    return slot_shape[1]


class Summary(NamedTuple):
    """What a run of tokens does to a state: `S_out = transition @ S_in + write`."""

    transition: Tensor  # [N,HV,K,K]
    write: Tensor  # [N,HV,K,V]

    def then(self, later: "Summary") -> "Summary":
        """The summary of these tokens followed by those of `later`."""
        if not isinstance(later, Summary):
            raise TypeError(f"later must be a Summary, not {type(later).__name__}")
        checks.expect("later.write", later.write, self.write.shape, (self.write.dtype,), self.write.device)
        return Summary(_exact_product(later.transition, self.transition), later.apply(self.write))

    def apply(self, state: Tensor) -> Tensor:
        """The state after these tokens, given the state [N,HV,K,V] before them."""
        checks.expect("state", state, self.write.shape, _state_dtypes(self.write), self.write.device)
        return _exact_product(self.transition, state) + self.write


def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    # Autocast and TF32 would narrow a float32 product, and the error would grow along a chain of summaries.
    return (left.double() @ right.double()).to(left.dtype)


def kda_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor | RawGate,
    beta: Tensor | BetaLogits,
    *,
    cu_seqlens: Tensor | None = None,
    qk_l2norm: bool = False,
    backend: Backend | None = None,
) -> Summary:
    """Summarises each sequence as an affine map of its start state. Arguments are those of `kda`."""
    g, beta = _applied(g, beta, backend)
    g, beta, (sequences, heads, key_dim, value_dim) = _check_tokens(k, v, g, beta, cu_seqlens)
    # A state's columns evolve independently: those that start as I, with zero values, become the transition.
    start = torch.eye(key_dim, key_dim + value_dim, dtype=checks.accumulator_dtype(v), device=v.device)
    start = start.expand(sequences, heads, -1, -1)
    values = torch.nn.functional.pad(v, (key_dim, 0))
    _, state = _KDA(choose_backend(backend, v), None, k, values, g, beta, start, cu_seqlens, 1.0, qk_l2norm)
    return Summary(state[..., :key_dim], state[..., key_dim:])


def _check_tokens(
    k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, tuple[int, int, int, int]]:
    batch, tokens, heads, key_dim = key_shape = checks.leading("k", k, "B,T,H,K")
    _, _, value_heads, value_dim = value_shape = checks.leading("v", v, "B,T,HV,V")
    device = k.device
    checks.expect("v", v, (batch, tokens, value_heads, value_dim), (k.dtype,), device)
    checks.has_channels("k", key_shape)
    checks.has_channels("v", value_shape)
    if value_heads % heads:
        raise ValueError(f"v has {value_heads} heads, which is no multiple of the {heads} heads of q and k")
    per_head = (batch, tokens, value_heads)
    g = checks.side_input("g", g, per_head if getattr(g, "ndim", 0) == 3 else (*per_head, key_dim), v)
    beta = checks.side_input("beta", beta, per_head, v)
    return g, beta, (checks.count_sequences(batch, cu_seqlens, device), value_heads, key_dim, value_dim)


def _state_dtypes(v: Tensor) -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.float64) if v.dtype is torch.float64 else (torch.float32,)


def _new_states(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    batch, _, heads, value_dim = v.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return v.new_empty(sequences, heads, k.shape[3], value_dim, dtype=torch.float32)


def _allocate(q: Tensor | None, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _g, _beta, _initial_state, cu_seqlens, _scale, _qk_l2norm = rest
    return v.new_empty(0 if q is None else v.shape), _new_states(k, v, cu_seqlens)


def _check_values(_q: Tensor | None, k: Tensor, *rest: Any) -> None:
    _v, _g, _beta, _initial_state, cu_seqlens, _scale, _qk_l2norm = rest
    if cu_seqlens is not None:
        checks.range_lengths("cu_seqlens", cu_seqlens, k.shape[1])


def _check_update_values(q: Tensor, *rest: Any) -> None:
    _k, _v, _g, _beta, states, slots, _fresh, cu_seqlens, save_slots, _scale, _qk_l2norm = rest
    checks.check_pool_values(q, states, slots, cu_seqlens, save_slots)


def _allocate_gradients(_grad_out: Tensor, grad_state: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    q, k, v, g, beta = rest[:5]
    # q and k get a gradient for each value head. Those that are still to be summed stay in float32.
    shape = (*v.shape[:3], k.shape[3])
    dtype = k.dtype if k.shape[2] == v.shape[2] else torch.float32
    grad_q, grad_k = k.new_empty(0 if q is None else shape, dtype=dtype), k.new_empty(shape, dtype=dtype)
    return grad_q, grad_k, *(like.new_empty(like.shape) for like in (v, g, beta, grad_state))


def _gradient(run: Callable[..., Any], args: list[Any], _: Any, *result_gradients: Tensor) -> list[Any]:
    grad_q, grad_k, *others = run(_BACKWARD, *result_gradients, *args)
    heads = args[1].shape[2]
    if grad_k.shape[2] != heads:
        grad_k = grad_k.unflatten(2, (heads, -1)).sum(3)
        grad_q = None if args[0] is None else grad_q.unflatten(2, (heads, -1)).sum(3)
    return [grad_q, grad_k, *others]


# Without q there is no output, only the final state.
_ARGUMENTS = (
    "Tensor? q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool qk_l2norm"
)
_KDA = Operator(
    "kda",
    _ARGUMENTS,
    results=2,
    module="kda.{}",
    allocate=_allocate,
    check_values=_check_values,
    gradient=_gradient,
)
_BACKWARD = Operator(
    "kda_backward",
    f"Tensor grad_out, Tensor grad_state, {_ARGUMENTS}",
    results=6,
    module="kda.{}",
    allocate=_allocate_gradients,
)
_UPDATE = Operator(
    "kda_update",
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) states, Tensor slots, Tensor? fresh, "
    "Tensor? cu_seqlens, Tensor? save_slots, float scale, bool qk_l2norm",
    results=1,
    module="kda.{}",
    allocate=lambda _q, _k, v, *_: (torch.empty_like(v, memory_format=torch.contiguous_format),),
    check_values=_check_update_values,
)
