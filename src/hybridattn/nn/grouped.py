"""The grouped-query attention layer."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from hybridattn.cache import KeyValueSpec, LayerCache
from hybridattn.mixers import grouped_mixer
from hybridattn.mixers.modules import project
from hybridattn.nn.inputs import check_inputs, check_sizes, count_key_heads, positions_of, rows_of
from hybridattn.nn.norms import OffsetNorm, RMSNorm
from hybridattn.nn.parameters import Device, Factory, Layer
from hybridattn.nn.rotary import Rope, check_rope
from hybridattn.ops.common import checks

_PLAIN_ROPE = Rope(pairing="halves")
_NORMS = {"rms": RMSNorm, "offset": OffsetNorm}


class GroupedQueryAttention(Layer):
    """Causal attention in which each key head serves `heads / key_heads` neighbouring query heads.

    Args:
        key_heads: defaults to `heads`.
        head_dim: defaults to `hidden_size // heads`.
        rope: None leaves queries and keys unrotated.
        rope_dim: how many of a head's first channels turn. Defaults to all.
        qk_norm: an RMS norm on each query and key head, which multiplies by `weight` ("rms", as in Qwen3)
            or by `1 + weight` ("offset", as in Qwen3.5).
        output_gate: `q_proj` also makes a gate for each channel, whose sigmoid multiplies the output.
        window: a query sees this many tokens, its own among them, and the cache keeps no more.
        sinks: gives each head a learned logit with a zero value.
        bias: gives the query, key and value projections a bias.
        output_bias: gives the output projection one. Defaults to `bias`.
        scale: of the softmax. Defaults to `head_dim ** -0.5`.

    Attributes:
        cache_spec: what `HybridCache` keeps for this layer.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        heads: int,
        key_heads: int | None = None,
        head_dim: int | None = None,
        rope: Rope | None = _PLAIN_ROPE,
        rope_dim: int | None = None,
        qk_norm: Literal["rms", "offset"] | None = None,
        output_gate: bool = False,
        window: int | None = None,
        sinks: bool = False,
        bias: bool = False,
        output_bias: bool | None = None,
        scale: float | None = None,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, heads=heads, key_heads=key_heads, window=window)
        key_heads = count_key_heads(heads, key_heads)
        head_dim = hidden_size // heads if head_dim is None else head_dim
        check_sizes(head_dim=head_dim, rope_dim=rope_dim)
        rope_dim = rope_dim or head_dim
        check_rope(rope, rope_dim)
        if rope_dim > head_dim:
            raise ValueError(f"rope_dim is {rope_dim}, but a head has only {head_dim} channels")
        if qk_norm not in (None, *_NORMS):
            raise ValueError(f"qk_norm must be 'rms', 'offset' or None, not {qk_norm!r}")
        self.hidden_size, self.heads, self.key_heads, self.head_dim = hidden_size, heads, key_heads, head_dim
        self.rope, self.rope_dim, self.output_gate, self.window = rope, rope_dim, output_gate, window
        self.scale = head_dim**-0.5 if scale is None else checks.finite("scale", scale)
        self.cache_spec = KeyValueSpec(
            key_heads=key_heads, key_dim=head_dim, value_dim=head_dim, window=window
        )

        factory = Factory(device=device, dtype=dtype)
        linear = partial(nn.Linear, **factory)
        self.q_proj = linear(hidden_size, heads * head_dim * (2 if output_gate else 1), bias)
        self.k_proj = linear(hidden_size, key_heads * head_dim, bias)
        self.v_proj = linear(hidden_size, key_heads * head_dim, bias)
        self.o_proj = linear(heads * head_dim, hidden_size, bias if output_bias is None else output_bias)
        self.q_norm = None if qk_norm is None else _NORMS[qk_norm](head_dim, norm_eps, **factory)
        self.k_norm = None if qk_norm is None else _NORMS[qk_norm](head_dim, norm_eps, **factory)
        self.sinks = nn.Parameter(torch.empty(heads, **factory)) if sinks else None
        self.reset_own_parameters()

    def reset_own_parameters(self) -> None:
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def forward(
        self,
        x: Tensor,
        *,
        cache: LayerCache | None = None,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Maps [B,T,hidden_size] to the same shape.

        Args:
            cache: `batch.layer(index)` of the current step, whose tokens `x` [1,T,hidden_size] holds.
            cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1, without a cache.
            positions: [B,T] or [1,T], for RoPE alone. By default each sequence counts from 0.
        """
        check_inputs(x, self.hidden_size, self.cache_spec, cache, cu_seqlens)
        q, gate = project(self.q_proj, x).unflatten(2, (self.heads, -1)), None
        if self.output_gate:
            q, gate = q.chunk(2, 3)
        k = project(self.k_proj, x).unflatten(2, (self.key_heads, -1))
        v = project(self.v_proj, x).view_as(k)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope is not None:
            rotation = self.rope.at(positions_of(x, cache, cu_seqlens, positions), self.rope_dim, q.dtype)
            q, k = rotation.apply(q), rotation.apply(k)
        state = rows_of(x, cache, cu_seqlens)
        out = grouped_mixer(q, k, v, state, scale=self.scale, window=self.window, sinks=self.sinks, gate=gate)
        return project(self.o_proj, out.flatten(2))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, key_heads={self.key_heads}, window={self.window}, rope={self.rope}"
