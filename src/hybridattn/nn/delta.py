"""The Kimi Delta Attention layer."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from hybridattn.cache import DeltaSpec, DeltaStore, LayerCache
from hybridattn.nn.inputs import check_inputs, check_sizes
from hybridattn.nn.projection import Projection
from hybridattn.ops.common.checks import accumulator_dtype
from hybridattn.ops.conv.api import causal_conv1d, causal_conv1d_update
from hybridattn.ops.gate.api import kda_gate
from hybridattn.ops.kda.api import kda, kda_update
from hybridattn.ops.norm.api import gated_rms_norm


class KimiDeltaAttention(nn.Module):
    """Projections, a short convolution, the gated delta rule and a gated output norm.

    Args:
        lower_bound: None for Kimi Linear's unbounded softplus gate, or the least log-decay of the bounded
            sigmoid gate (-5 in Kimi K3). See `kda_gate`.
        low_rank_gates: compute the forget and output gates through `head_dim` channels.

    Attributes:
        cache_spec: what `HybridCache` keeps for this layer.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        heads: int,
        head_dim: int = 128,
        conv_size: int = 4,
        lower_bound: float | None = None,
        low_rank_gates: bool = True,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, head_dim=head_dim, conv_size=conv_size)
        self.hidden_size, self.heads, self.head_dim = hidden_size, heads, head_dim
        self.low_rank_gates = low_rank_gates
        self.cache_spec = DeltaSpec(heads=heads, key_dim=head_dim, value_dim=head_dim, conv_size=conv_size)
        width = heads * head_dim
        self.q_proj = Projection(hidden_size, width, bias=False)
        self.k_proj = Projection(hidden_size, width, bias=False)
        self.v_proj = Projection(hidden_size, width, bias=False)
        self.conv1d = nn.Conv1d(3 * width, 3 * width, conv_size, groups=3 * width, bias=False)
        self.forget_gate = ForgetGate(hidden_size, heads, head_dim, lower_bound, low_rank_gates)
        self.b_proj = Projection(hidden_size, heads, bias=False)
        if low_rank_gates:
            self.g_a_proj = Projection(hidden_size, head_dim, bias=False)
            self.g_b_proj = Projection(head_dim, width, bias=False)
        else:
            self.g_proj = Projection(hidden_size, width, bias=False)
        self.o_norm = GatedNorm(head_dim, norm_eps)
        self.o_proj = Projection(width, hidden_size, bias=False)

    def forward(
        self, x: Tensor, *, cache: LayerCache | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Maps [B,T,hidden_size] to the same shape.

        Args:
            cache: `batch.layer(index)` of the current step, whose tokens `x` [1,T,hidden_size] holds.
            cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1, without a cache.
        """
        check_inputs(x, self.hidden_size, self.cache_spec, cache, cu_seqlens)
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        g = self.forget_gate(x)
        beta = self.b_proj(x).to(g.dtype).sigmoid()
        taps = self.conv1d.weight.squeeze(1)
        if cache is None:
            convolved, _ = causal_conv1d(qkv, taps, cu_seqlens=cu_seqlens)
            q, k, v = self._split_heads(convolved)
            out, _ = kda(q, k, v, g, beta, cu_seqlens=cu_seqlens, qk_l2norm=True)
        else:
            out = self._advance(cache, qkv, taps, g, beta)
        gate = self.g_b_proj(self.g_a_proj(x)) if self.low_rank_gates else self.g_proj(x)
        return self.o_proj(self.o_norm(out, gate.view(out.shape)).flatten(2))

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.view(*qkv.shape[:2], 3, self.heads, self.head_dim).unbind(2)

    def _advance(self, cache: LayerCache, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        batch, store = cache.batch, cast(DeltaStore, cache.store)
        if store.states.dtype is not accumulator_dtype(qkv):
            raise TypeError(f"the cache's states are {store.states.dtype}; make it with dtype={qkv.dtype}")
        step: dict[str, Any] = {
            "slots": batch.state_slots,
            "fresh": batch.fresh,
            "cu_seqlens": batch.cu_seqlens,
            "save_slots": batch.save_slots,
        }
        convolved = causal_conv1d_update(qkv, taps, store.histories, **step)
        if batch.draft_slots is not None:
            store.record_drafts(batch.draft_slots, qkv, convolved, g, beta)
        q, k, v = self._split_heads(convolved)
        return kda_update(q, k, v, g, beta, store.states, qk_l2norm=True, **step)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, head_dim={self.head_dim}, lower_bound={self.forget_gate.lower_bound}"


class ForgetGate(nn.Module):
    """Hidden states to the float32 log-decay [B,T,H,K]."""

    def __init__(
        self, hidden_size: int, heads: int, head_dim: int, lower_bound: float | None, low_rank: bool
    ) -> None:
        super().__init__()
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound bounds a log-decay, so it must be negative, not {lower_bound}")
        self.heads, self.head_dim, self.lower_bound, self.low_rank = heads, head_dim, lower_bound, low_rank
        self.dt_bias = nn.Parameter(torch.empty(heads * head_dim))
        self.A_log = nn.Parameter(torch.empty(heads))
        if low_rank:
            self.f_a_proj = Projection(hidden_size, head_dim, bias=False)
            self.f_b_proj = Projection(head_dim, heads * head_dim, bias=False)
        else:
            self.f_proj = Projection(hidden_size, heads * head_dim, bias=False)
        self.register_load_state_dict_pre_hook(_flatten_a_log)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Spreads the channels' memories log-uniformly from 10 to 1,000 tokens, with either gate."""
        rate = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(-3, -1).mul(math.log(10)).exp()
        bias = rate.expm1().log() if self.lower_bound is None else (rate / -self.lower_bound).logit(1e-6)
        self.dt_bias.copy_(bias)
        self.A_log.zero_()

    def forward(self, x: Tensor) -> Tensor:
        raw = self.f_b_proj(self.f_a_proj(x)) if self.low_rank else self.f_proj(x)
        shape = self.heads, self.head_dim
        raw = raw.view(*raw.shape[:2], *shape)
        return kda_gate(raw, self.A_log, self.dt_bias.view(shape), lower_bound=self.lower_bound)


def _flatten_a_log(gate: ForgetGate, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    key = f"{prefix}A_log"
    if key in state and state[key].shape == (1, 1, gate.heads, 1):  # as Kimi Linear stores it
        state[key] = state[key].flatten()


class GatedNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return gated_rms_norm(x, gate, self.weight, eps=cast(float, self.eps))
