"""MiniMax-M3's sparse layers: each key head selects its own blocks of keys."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.cache import LayerSpec, PagedRows
from hybridattn.cache.states import CachedPart, CachedRows
from hybridattn.hf.batch.step import Step
from hybridattn.hf.blocks.rotary import fused_rotation
from hybridattn.hf.growing import let_grow
from hybridattn.hf.layers.grouped import SPARSE, key_value_spec
from hybridattn.hf.layers.softmax import attention_dtype
from hybridattn.hf.layers.whole import Call, Extent, WholeLayer, extent_of_step, may_read_masks
from hybridattn.hf.states import IndexKeys
from hybridattn.mixers import RowState, Selection, grouped_mixer
from hybridattn.ops.indexer.api import index_topk


class BlockSparseAttention(WholeLayer):
    family = "minimax_m3_vl"
    inner_paths = ("indexer",)
    inner_functions = ("select_topk_indices",)

    @staticmethod
    def kind_of(module: Any) -> str | None:
        selects_blocks = hasattr(getattr(module, "indexer", None), "topk_blocks")
        return SPARSE if selects_blocks and hasattr(module, "num_key_value_groups") else None

    def own_mask(self, masks: dict[str, Tensor]) -> Tensor:
        return masks[self.layer_type]

    def extent(self, module: Any, call: Call, step: Step) -> Extent | None:
        counts = call.mask
        if step.keys is not None:
            return extent_of_step(step, step.keys)
        if not may_read_masks(call) or not isinstance(counts, Tensor) or counts.ndim != 2:
            return None
        # A static cache's unused rows are counted first, as negative numbers.
        real = counts[:, -int(counts[0, 0]) :].diff(dim=1)
        own = Step(step.batch, step.tokens)
        own.find_padding(real)
        return extent_of_step(own, real.shape[1])

    def run(self, module: Any, call: Call, extent: Extent | None) -> Tensor:
        hidden, cache, indexer = call.hidden, call.cache, module.indexer
        q, k = self._queries_and_keys(module, call)
        index_q, index_k = self._queries_and_keys(indexer, call)
        v, index_k = module.v_proj(hidden).unflatten(2, (-1, module.head_dim)), index_k[:, :, 0]
        if extent is None:
            state: RowState = CachedRows(cache.layer(module, lambda: key_value_spec(k, v, None)))
            part = CachedPart(
                cache.layer(indexer, lambda: LayerSpec(keys=PagedRows(index_k.shape[2:]))), "keys"
            )
            index_k = part.append_rows(index_k)
        else:
            state = RowState(extent.layout(hidden.device), extent.length)
            if cache is not None:
                k, v, index_k = (
                    x[:, : extent.length] for x in _stored(module.layer_idx, call, k, v, index_k)
                )
        with torch.no_grad():
            blocks = index_topk(
                index_q.to(index_k.dtype),
                index_k,
                None,
                indexer.topk_blocks,
                block_size=indexer.block_size,
                relu=False,
                head_groups=indexer.num_heads,
                local_units=min(indexer.local_blocks, indexer.topk_blocks),
                **state.layout,
            )
        selection = Selection(blocks, indexer.block_size, indexer.topk_blocks * indexer.block_size)
        dtype = attention_dtype(q)
        out = grouped_mixer(
            q.to(dtype), k.to(dtype), v.to(dtype), state, scale=module.scaling, selection=selection
        )
        return module.o_proj(out.flatten(2))

    def _queries_and_keys(self, owner: Any, call: Call) -> tuple[Tensor, Tensor]:
        """Normed and rotated [B,T,H,K]. The layer and its indexer make theirs alike."""
        width = owner.head_dim
        q = owner.q_norm(owner.q_proj(call.hidden).unflatten(2, (-1, width)))
        k = owner.k_norm(owner.k_proj(call.hidden).unflatten(2, (-1, width)))
        rotate = fused_rotation(self.file, "apply_rotary_pos_emb")
        q, k = rotate(q.transpose(1, 2), k.transpose(1, 2), *(x[..., :width] for x in call.embeddings))
        return q.transpose(1, 2), k.transpose(1, 2)


def _stored(index: int, call: Call, k: Tensor, v: Tensor, index_k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Appends to transformers' cache, and returns all its rows."""
    let_grow(call.cache, index)
    k, v = call.cache.update(k.transpose(1, 2), v.transpose(1, 2), index)
    # Blocks are cut from the cache's rows, so here the padding is counted too.
    counts = torch.arange(call.mask.shape[1], device=k.device) + call.mask[:, :1]
    index_k = IndexKeys(call.cache, index, counts).append(index_k, index_k.shape[1])
    return k.transpose(1, 2), v.transpose(1, 2), index_k
