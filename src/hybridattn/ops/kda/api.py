"""Kimi Delta Attention: `kda`, `kda_update` and `kda_summary`."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, choose_backend, planned
from hybridattn.ops.common.pool import Pool, check_pool
from hybridattn.ops.gate.api import RawGate, checked_gate
from hybridattn.ops.kda.call import Call, Tokens, UpdateCall
from hybridattn.ops.kda.operator import KDA, UPDATE


class BetaLogits(NamedTuple):
    """Stands for `beta = limit * sigmoid(logits)`, computed in float32."""

    logits: Tensor
    limit: float = 1.0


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
        g: log-decay, at most 0: [B,T,HV,K], or [B,T,HV] for Gated DeltaNet. Or a `RawGate`.
        beta: [B,T,HV], from 0 to 2. Or `BetaLogits`.
        scale: defaults to `K ** -0.5`.
        initial_state: float32 [N,HV,K,V]; zeros if omitted.
        cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1.
        qk_l2norm: divide q and k by `sqrt(sum(x * x) + 1e-6)` first.

    Returns:
        The output [B,T,HV,V] and the final state [N,HV,K,V].
    """
    tokens, state_shape = checked_tokens(q, k, v, g, beta, cu_seqlens, scale, qk_l2norm)
    if initial_state is not None:
        checks.expect("initial_state", initial_state, state_shape, _state_dtypes(v), v.device)
    out, final_state = KDA(choose_backend(backend, v), Call(tokens, initial_state))
    return out, final_state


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
    tokens, state_shape = checked_tokens(q, k, v, g, beta, cu_seqlens, scale, qk_l2norm)
    pool = Pool(states, slots, fresh, save_slots)
    check_pool("states", "slots,HV,K,V", pool, state_shape, _state_dtypes(v), v)
    return UPDATE(choose_backend(backend, v), UpdateCall(tokens, pool)).out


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
    # The keys stand in for the queries during the checks.
    tokens, state_shape = checked_tokens(k, k, v, g, beta, cu_seqlens, 1.0, qk_l2norm)
    sequences, heads, key_dim, value_dim = state_shape
    # A state's columns evolve independently: those that start as I, with zero values, become the transition.
    start = torch.eye(key_dim, key_dim + value_dim, dtype=checks.accumulator_dtype(v), device=v.device)
    tokens = tokens._replace(v=torch.nn.functional.pad(v, (key_dim, 0)))
    state = state_after(tokens, start.expand(sequences, heads, -1, -1), choose_backend(backend, v))
    return Summary(state[..., :key_dim], state[..., key_dim:])


def state_after(tokens: Tokens, initial_state: Tensor, backend: Backend) -> Tensor:
    """The final state alone, which takes less work than with the output."""
    return KDA(backend, Call(tokens._replace(q=None), initial_state)).final_state


def checked_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | RawGate,
    beta: Tensor | BetaLogits,
    cu_seqlens: Tensor | None,
    scale: float | None,
    qk_l2norm: bool,
) -> tuple[Tokens, tuple[int, int, int, int]]:
    """The tokens' record, and the shape [N,HV,K,V] of their sequences' states."""
    batch, length, heads, key_dim = key_shape = checks.leading("k", k, "B,T,H,K")
    dtypes, device = (k.dtype,), k.device
    value_batch, value_length, value_heads, value_dim = checks.leading("v", v, "B,T,HV,V", dtypes)
    if value_batch != batch or value_length != length or v.device != device:
        checks.expect("v", v, (batch, length, value_heads, value_dim), dtypes, device)
    limit = beta.limit if isinstance(beta, BetaLogits) else 1.0
    scale, limit = _plan(heads, key_dim, value_heads, value_dim, scale, limit)
    checks.expect("q", q, key_shape, dtypes, device)

    per_head = (batch, length, value_heads)
    name, gates = ("g.raw", g.raw) if isinstance(g, RawGate) else ("g", g)
    gate_shape = per_head if getattr(gates, "ndim", 0) == 3 else (*per_head, key_dim)
    gates = checks.side_input(name, gates, gate_shape, v)
    if isinstance(g, RawGate):
        log_decay, gate = None, checked_gate(gates, gate_shape[2:], g.a_log, g.dt_bias, g.lower_bound)
    else:
        log_decay, gate = gates, None
    if isinstance(beta, BetaLogits):
        strength, logits = None, checks.side_input("beta.logits", beta.logits, per_head, v)
    else:
        strength, logits = checks.side_input("beta", beta, per_head, v), None

    tokens = Tokens(q, k, v, log_decay, gate, strength, logits, limit, cu_seqlens, scale, bool(qk_l2norm))
    return tokens, (checks.count_sequences(batch, cu_seqlens, device), value_heads, key_dim, value_dim)


@planned
def _plan(
    heads: int, key_dim: int, value_heads: int, value_dim: int, scale: float | None, limit: float
) -> tuple[float, float]:
    """Checks the widths, and returns the scale and the limit of beta as floats."""
    for name, count, width in (("k", heads, key_dim), ("v", value_heads, value_dim)):
        if count == 0 or width == 0:
            raise ValueError(f"{name} must have at least one head and channel, not {count} and {width}")
        checks.countable(name, count * width)
    if value_heads % heads:
        raise ValueError(f"v has {value_heads} heads, which is no multiple of the {heads} heads of q and k")
    if not 0 <= (limit := checks.finite("beta.limit", limit)) <= 2:
        raise ValueError(f"beta.limit must be from 0 to 2, not {limit}")
    return key_dim**-0.5 if scale is None else checks.finite("scale", scale), limit


def _state_dtypes(v: Tensor) -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.float64) if v.dtype is torch.float64 else (torch.float32,)
