"""KDA and Gated DeltaNet: vLLM's layers, with their projections and caches, on `delta_mixer`."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hybridattn.mixers import (
    DeltaHeads,
    DeltaProjections,
    DeltaWeights,
    Filter,
    OutputNorm,
    StatePools,
    delta_mixer,
)
from hybridattn.ops.gate.api import RawGate
from hybridattn.ops.kda.api import BetaLogits
from hybridattn.vllm.steps import PoolBackend, layer_and_step, opaque


def _zeros(qkv: Tensor, raw_gate: Tensor, beta_logits: Tensor, gate: Tensor, name: str) -> Tensor:
    return gate.new_zeros(gate.shape)


@opaque(_zeros)
def delta(qkv: Tensor, raw_gate: Tensor, beta_logits: Tensor, gate: Tensor, name: str) -> Tensor:
    """Takes [1,T,C], [1,T,HV] or [1,T,HV,K], [1,T,HV] and [1,T,HV*V]."""
    layer, step = layer_and_step(name)
    if step is None:
        return _zeros(qkv, raw_gate, beta_logits, gate, name)
    g, beta = RawGate(raw_gate, *layer.gate_parameters), BetaLogits(beta_logits, layer.beta_scale)
    return delta_mixer(
        DeltaProjections([qkv], g, beta, gate), layer.mixer_weights, StatePools(*layer.pools, *step)
    )


class _DeltaLayer:
    """What the two layers share. It precedes vLLM's class among their bases."""

    conv1d: Any
    layer_norm_epsilon: float  # the config's, which vLLM does not pass to Kimi's norm
    kv_cache: tuple[Tensor, Tensor]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.conv1d._cpu_skip_gemm_dispatch = True  # vLLM would repack the filter for its own kernel.

    def get_attn_backend(self) -> type:
        return PoolBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved inside a chunk, so the scheduler ends a chunk where it wants to cache one."""

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)  # type: ignore[misc]
        histories, states = self.kv_cache
        self.pools = histories.mT if is_conv_state_dim_first() else histories, states.mT

    def _weights(self, heads: DeltaHeads, norm: Any) -> DeltaWeights:
        conv = Filter(self.conv1d.weight.detach()[:, 0])
        return DeltaWeights(
            heads, conv, OutputNorm(norm.weight.detach(), self.layer_norm_epsilon, norm.activation)
        )


class KimiDelta(_DeltaLayer, KimiGatedDeltaNetAttention):
    beta_scale = 1.0

    def process_weights_after_loading(self) -> None:
        heads, width = self.local_num_heads, self.head_dim
        self.mixer_weights = self._weights(DeltaHeads(heads, heads, width, width), self.o_norm)
        self.gate_parameters = (
            self.A_log.detach(),
            self.dt_bias.detach().view(heads, width),
            self.gate_lower_bound,
        )

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        heads, width = self.local_num_heads, self.head_dim
        projected = self.in_proj_qkvgfab(hidden_states)[0]
        qkv, beta_logits, low_rank = projected.split_with_sizes((3 * heads * width, heads, width), 1)
        raw_gate = self.f_b_proj(low_rank)[0].view(1, -1, heads, width)
        gate = self.g_b_proj(self.g_a_proj(hidden_states)[0])[0]
        return self.o_proj(delta(qkv[None], raw_gate, beta_logits[None], gate[None], self.prefix)[0])[0]


class QwenDelta(_DeltaLayer, QwenGatedDeltaNetAttention):
    def process_weights_after_loading(self) -> None:
        key_heads, value_heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        heads = DeltaHeads(key_heads, value_heads, self.head_k_dim, self.head_v_dim)
        self.mixer_weights = self._weights(heads, self.norm)
        self.gate_parameters = self.A_log.detach(), self.dt_bias.detach()

    def forward(self, hidden_states: Tensor) -> Tensor:
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *streams, gate, beta_logits, raw_gate = self.fix_query_key_value_ordering(qkvz, ba)
            qkv, gate = torch.cat([stream.flatten(1) for stream in streams], 1), gate.flatten(1)
        else:
            qkv, gate = qkvz.split_with_sizes(
                (self.conv_dim // self.tp_size, self.value_dim // self.tp_size), 1
            )
            beta_logits, raw_gate = self.split_ba(ba)
        return self.out_proj(delta(qkv[None], raw_gate[None], beta_logits[None], gate[None], self.prefix)[0])[
            0
        ]
