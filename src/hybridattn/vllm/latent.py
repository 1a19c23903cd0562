"""MLA and sparse MLA: vLLM's projections, rotations and pages, on `latent_mixer`."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from hybridattn.mixers import Selection, latent_mixer
from hybridattn.mixers.latent import select_keys
from hybridattn.ops.rows.fp8 import fp8_row_bytes
from hybridattn.vllm.checkpoints import add_biases, rotation_of
from hybridattn.vllm.steps import PagedRows, RowBackend, layer_and_step, opaque


class Pages(nn.Module, AttentionLayerBase):
    """A row for each token, which vLLM allocates: latents, or the indexer's keys."""

    def __init__(self, name: str, main_dim: int, rope_dim: int) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.layer_name, self.kv_cache = name, torch.empty(0)
        self.width, self.dtype = main_dim + rope_dim, config.model_config.dtype
        if config.cache_config.cache_dtype == "fp8_ds_mla":
            self.width, self.dtype = fp8_row_bytes(main_dim, rope_dim), torch.uint8
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type:
        return RowBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        page_size = vllm_config.cache_config.block_size
        return FullAttentionManager.layer_config(
            MLAAttentionSpec(
                block_size=page_size, num_kv_heads=1, max_tp_shards=1, head_size=self.width, dtype=self.dtype
            )
        )

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)


class LatentPages(Pages):
    """The latents, and all else that the custom op needs of its layer."""

    scale: float
    up_weight: Tensor
    index_pages: str  # the name of the indexer's `Pages`
    selected: Tensor | None  # [most tokens, topk] for a sparse layer. All of a model's layers share it.


def _zeros(q_nope: Tensor, value_dim: int, *_: Any) -> Tensor:
    return q_nope.new_zeros(q_nope.shape[1], q_nope.shape[2] * value_dim)


@opaque(_zeros)
def latent(
    q_nope: Tensor,
    value_dim: int,
    q_rope: Tensor,
    latents: Tensor,
    k_rope: Tensor,
    indexing: list[Tensor],
    name: str,
) -> Tensor:
    """Takes `latent_mixer`'s tensors and, in a layer that selects keys, those of `select_keys`."""
    layer, step = layer_and_step(name)
    if step is None:
        return _zeros(q_nope, value_dim)
    tokens, selection = q_nope.shape[1], None
    if layer.selected is not None:
        selected, topk = layer.selected[None, :tokens], layer.selected.shape[1]
        if indexing:
            keys, own_step = layer_and_step(layer.index_pages)
            q, k, weights = indexing
            state = PagedRows(keys.kv_cache, own_step)
            selected.copy_(select_keys(q, k, weights, state, topk=topk, block_size=1).indices)
        selection = Selection(selected, dense_below=topk)
    out = latent_mixer(
        q_nope,
        q_rope,
        latents,
        k_rope,
        PagedRows(layer.kv_cache, step),
        scale=layer.scale,
        up_weight=layer.up_weight,
        selection=selection,
    )
    return out.contiguous().view(tokens, -1)


class Latent(nn.Module):
    """Stands in for `MultiHeadLatentAttentionWrapper`, whose arguments it takes."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        skip_topk: bool = False,
        **kernel_choices: bool,
    ) -> None:
        super().__init__()
        model = get_current_vllm_config().model_config.hf_text_config
        # The layer above owns the modules, under the names that the checkpoint has.
        self.parts = parts = mla_modules
        self.heads, self.nope_dim, self.rope_dim = num_heads, qk_nope_head_dim, qk_rope_head_dim
        self.q_rank, self.latent_dim, self.value_dim = q_lora_rank, kv_lora_rank, v_head_dim
        self.rotation = rotation_of(model, parts.rotary_emb, qk_rope_head_dim)
        add_biases(model, parts)
        parts.kv_b_proj._cpu_skip_gemm_dispatch = True  # vLLM would pack its weight, and drop the original.

        self.attn = LatentPages(f"{prefix}.attn", kv_lora_rank, qk_rope_head_dim)
        self.attn.scale = scale
        self.attn.selected = parts.topk_indices_buffer if parts.is_sparse else None
        self.selects = parts.indexer is not None and not skip_topk
        if (indexer := parts.indexer) is not None:
            self.attn.index_pages = indexer.k_cache.prefix
            indexer.k_cache = Pages(indexer.k_cache.prefix, indexer.head_dim, 0)

    def process_weights_after_loading(self) -> None:
        dtype = self.parts.kv_a_layernorm.weight.dtype
        self.attn.up_weight = get_and_maybe_dequant_weights(self.parts.kv_b_proj, dtype).detach()

    def forward(
        self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None
    ) -> Tensor:
        parts, row_widths = self.parts, (self.latent_dim, self.rope_dim)
        if self.q_rank is None:
            latents, k_rope = parts.kv_a_proj_with_mqa(hidden_states)[0].split_with_sizes(row_widths, 1)
            q = parts.q_proj(hidden_states)[0]
        else:
            projected = parts.fused_qkv_a_proj(hidden_states)[0]
            low_rank, latents, k_rope = projected.split_with_sizes((self.q_rank, *row_widths), 1)
            low_rank = parts.q_a_layernorm(low_rank)
            q = parts.q_b_proj(low_rank)[0]
        q = q.view(-1, self.heads, self.nope_dim + self.rope_dim)
        if llama_4_scaling is not None:
            q = (q * llama_4_scaling).to(q.dtype)
        q_nope, q_rope = q.split_with_sizes((self.nope_dim, self.rope_dim), 2)
        if self.rotation is not None:
            q_rope, k_rope = self.rotation(positions, q_rope, k_rope[:, None])
        out = latent(
            q_nope[None],
            self.value_dim,
            q_rope.reshape(1, -1, self.heads, self.rope_dim),
            parts.kv_a_layernorm(latents)[None],
            k_rope.reshape(1, -1, self.rope_dim),
            self._indexing(positions, hidden_states, low_rank) if self.selects else [],
            self.attn.layer_name,
        )
        return parts.o_proj(out)[0]

    def _indexing(self, positions: Tensor, hidden_states: Tensor, low_rank: Tensor) -> list[Tensor]:
        """The indexer's queries, keys and weights, without the positive factors that change no ranking."""
        indexer, rope_dim = self.parts.indexer, self.rope_dim
        heads, width = indexer.n_head, indexer.head_dim
        q = indexer.wq_b(low_rank)[0].view(-1, heads, width)
        k, weights = indexer.wk_weights_proj(hidden_states)[0].split_with_sizes((width, heads), 1)
        k = indexer.k_norm(k)
        q_rope, k_rope = self.parts.indexer_rotary_emb(positions, q[..., :rope_dim], k[:, None, :rope_dim])
        q = torch.cat([q_rope.reshape(-1, heads, rope_dim), q[..., rope_dim:]], 2)
        k = torch.cat([k_rope.reshape(-1, rope_dim), k[:, rope_dim:]], 1)
        return [q[None], k[None], weights[None]]
