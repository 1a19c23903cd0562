"""The delta-rule layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hybridattn.cache import DeltaSpec, LayerCache
from hybridattn.cache.states import state_pools
from hybridattn.mixers import CarriedState, DeltaHeads, DeltaProjections, DeltaWeights, delta_mixer
from hybridattn.mixers.modules import filter_of, is_untouched, project
from hybridattn.nn.inputs import check_inputs, check_sizes, count_key_heads
from hybridattn.nn.norms import GatedNorm
from hybridattn.nn.parameters import DecayRates, Device, Factory, Layer
from hybridattn.ops.gate.api import RawGate, kda_gate
from hybridattn.ops.kda.api import BetaLogits


class _DeltaLayer(Layer):
    hidden_size: int
    cache_spec: DeltaSpec

    def forward(
        self, x: Tensor, *, cache: LayerCache | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Maps [B,T,hidden_size] to the same shape.

        Args:
            cache: `batch.layer(index)` of the current step, whose tokens `x` [1,T,hidden_size] holds.
            cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1, without a cache.
        """
        check_inputs(x, self.hidden_size, self.cache_spec, cache, cu_seqlens)
        state = CarriedState(cu_seqlens=cu_seqlens) if cache is None else state_pools(cache, x)
        return self._output(delta_mixer(self._projections(x), self._weights(), state))

    def _projections(self, x: Tensor) -> DeltaProjections:
        raise NotImplementedError

    def _weights(self) -> DeltaWeights:
        raise NotImplementedError

    def _output(self, mixed: Tensor) -> Tensor:
        raise NotImplementedError


class KimiDeltaAttention(_DeltaLayer):
    """Projections, a short convolution, the delta rule with a decay for each channel, and a gated norm.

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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, head_dim=head_dim, conv_size=conv_size)
        self.hidden_size, self.heads, self.head_dim = hidden_size, heads, head_dim
        self.low_rank_gates = low_rank_gates
        self.cache_spec = DeltaSpec(heads=heads, key_dim=head_dim, value_dim=head_dim, conv_size=conv_size)
        width, factory = heads * head_dim, Factory(device=device, dtype=dtype)
        linear = partial(nn.Linear, bias=False, **factory)
        self.q_proj = linear(hidden_size, width)
        self.k_proj = linear(hidden_size, width)
        self.v_proj = linear(hidden_size, width)
        self.conv1d = nn.Conv1d(3 * width, 3 * width, conv_size, groups=3 * width, bias=False, **factory)
        self.forget_gate = ForgetGate(hidden_size, heads, head_dim, lower_bound, low_rank_gates, factory)
        self.b_proj = linear(hidden_size, heads)
        if low_rank_gates:
            self.g_a_proj = linear(hidden_size, head_dim)
            self.g_b_proj = linear(head_dim, width)
        else:
            self.g_proj = linear(hidden_size, width)
        self.o_norm = GatedNorm(head_dim, norm_eps, "sigmoid", **factory)
        self.o_proj = linear(width, hidden_size)

    def _projections(self, x: Tensor) -> DeltaProjections:
        streams = [project(self.q_proj, x), project(self.k_proj, x), project(self.v_proj, x)]
        gate = (
            project(self.g_b_proj, project(self.g_a_proj, x))
            if self.low_rank_gates
            else project(self.g_proj, x)
        )
        forget = self.forget_gate
        g = forget.raw(x) if is_untouched(forget, ForgetGate) else forget(x)
        return DeltaProjections(streams, g, BetaLogits(project(self.b_proj, x)), gate)

    def _weights(self) -> DeltaWeights:
        heads = DeltaHeads(self.heads, self.heads, self.head_dim, self.head_dim)
        return DeltaWeights(heads, filter_of(self.conv1d, self.cache_spec.conv_size), self.o_norm)

    def _output(self, mixed: Tensor) -> Tensor:
        return project(self.o_proj, mixed)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, head_dim={self.head_dim}, lower_bound={self.forget_gate.lower_bound}"


class ForgetGate(DecayRates):
    """Hidden states to the float32 log-decay [B,T,H,K]."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        head_dim: int,
        lower_bound: float | None,
        low_rank: bool,
        factory: Factory,
    ) -> None:
        super().__init__()
        self.heads, self.head_dim, self.low_rank = heads, head_dim, low_rank
        linear = partial(nn.Linear, bias=False, **factory)
        if low_rank:
            self.f_a_proj = linear(hidden_size, head_dim)
            self.f_b_proj = linear(head_dim, heads * head_dim)
        else:
            self.f_proj = linear(hidden_size, heads * head_dim)
        self.make_rates(heads, heads * head_dim, lower_bound, factory)
        self.register_load_state_dict_pre_hook(_flatten_a_log)

    def raw(self, x: Tensor) -> RawGate:
        raw = project(self.f_b_proj, project(self.f_a_proj, x)) if self.low_rank else project(self.f_proj, x)
        shape = self.heads, self.head_dim
        return RawGate(
            raw.view(*raw.shape[:2], *shape), self.A_log, self.dt_bias.view(shape), self.lower_bound
        )

    def forward(self, x: Tensor) -> Tensor:
        raw, a_log, dt_bias, lower_bound = self.raw(x)
        return kda_gate(raw, a_log, dt_bias, lower_bound=lower_bound)


def _flatten_a_log(gate: ForgetGate, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    key = f"{prefix}A_log"
    if key in state and state[key].shape == (1, 1, gate.heads, 1):  # as Kimi Linear stores it
        state[key] = state[key].flatten()


class GatedDeltaNet(_DeltaLayer, DecayRates):
    """Projections, a short convolution, the delta rule with one decay a head, and a gated norm.

    Args:
        heads: value heads.
        key_heads: query and key heads, each of which serves `heads / key_heads` value heads.
        fused_projections: two input projections whose channels are grouped by key head, as in Qwen3-Next,
            in place of Qwen3.5's four.

    Attributes:
        cache_spec: what `HybridCache` keeps for this layer.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        heads: int,
        key_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        conv_size: int = 4,
        fused_projections: bool = False,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, key_heads=key_heads, conv_size=conv_size)
        check_sizes(key_dim=key_dim, value_dim=value_dim)
        key_heads = count_key_heads(heads, key_heads)
        self.hidden_size, self.heads, self.key_heads = hidden_size, heads, key_heads
        self.key_dim, self.value_dim, self.fused_projections = key_dim, value_dim, fused_projections
        self.cache_spec = DeltaSpec(
            heads=heads,
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_size=conv_size,
            gate_per_head=True,
        )
        values, factory = heads * value_dim, Factory(device=device, dtype=dtype)
        channels = 2 * key_heads * key_dim + values
        linear = partial(nn.Linear, bias=False, **factory)
        if fused_projections:
            self.in_proj_qkvz = linear(hidden_size, channels + values)
            self.in_proj_ba = linear(hidden_size, 2 * heads)
        else:
            self.in_proj_qkv = linear(hidden_size, channels)
            self.in_proj_z = linear(hidden_size, values)
            self.in_proj_b = linear(hidden_size, heads)
            self.in_proj_a = linear(hidden_size, heads)
        self.conv1d = nn.Conv1d(channels, channels, conv_size, groups=channels, bias=False, **factory)
        self.make_rates(heads, heads, None, factory)
        self.norm = GatedNorm(value_dim, norm_eps, "silu", **factory)
        self.out_proj = linear(values, hidden_size)

    def _projections(self, x: Tensor) -> DeltaProjections:
        if self.fused_projections:
            group = self.heads // self.key_heads
            widths = self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim
            *streams, gate = self._ungrouped(project(self.in_proj_qkvz, x), widths)
            beta, raw = self._ungrouped(project(self.in_proj_ba, x), (group, group))
        else:
            streams, gate = [project(self.in_proj_qkv, x)], project(self.in_proj_z, x)
            beta, raw = project(self.in_proj_b, x), project(self.in_proj_a, x)
        return DeltaProjections(streams, RawGate(raw, self.A_log, self.dt_bias), BetaLogits(beta), gate)

    def _ungrouped(self, fused: Tensor, widths: tuple[int, ...]) -> list[Tensor]:
        """The parts of a projection in which each key head has `widths` channels of each, side by side."""
        return [
            part.flatten(2) for part in fused.unflatten(2, (self.key_heads, -1)).split_with_sizes(widths, 3)
        ]

    def _weights(self) -> DeltaWeights:
        heads = DeltaHeads(self.key_heads, self.heads, self.key_dim, self.value_dim)
        return DeltaWeights(heads, filter_of(self.conv1d, self.cache_spec.conv_size), self.norm)

    def _output(self, mixed: Tensor) -> Tensor:
        return project(self.out_proj, mixed)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)}" for name in ("heads", "key_heads", "key_dim", "value_dim")
        )
