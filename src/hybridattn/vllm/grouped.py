"""The softmax layers of a Gated DeltaNet model, for builds of vLLM that have no CPU attention kernel."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.kv_cache_layout import KVCacheLayout

from hybridattn.mixers import grouped_mixer
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.vllm.steps import PagedRows, RowBackend, RowStep


class _PagedKeys(PagedRows):
    """Its pages are [pages,page_size,G,K+V]."""

    def append_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        for head in range(k.shape[2]):
            write_cache(self.pages[:, :, head], (k[0, :, head], v[0, :, head]), self.slots)
        keys, values = self.pages.split_with_sizes((k.shape[3], v.shape[3]), 3)
        return keys, values


class GroupedAttention(AttentionImpl):
    """vLLM calls it inside a custom op of its own."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        extras = alibi_slopes, sliding_window, logits_soft_cap, kv_sharing_target_layer_name, *others.values()
        if attn_type != AttentionType.DECODER or any(extra is not None for extra in extras):
            raise ValueError(
                "this vLLM has no CPU attention kernel, and hybridattn gives it only causal attention"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: RowStep | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if attn_metadata is None:
            return output.zero_()
        state = _PagedKeys(kv_cache.transpose(1, 2), attn_metadata)
        return output.copy_(grouped_mixer(query[None], key[None], value[None], state, scale=self.scale)[0])


class GroupedBackend(RowBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return GroupedAttention

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)
