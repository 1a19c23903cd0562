"""DeepSeek-V4's layers: a window alone, or with all the compressed entries, or with a selection of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridattn.cache import LayerSpec, PagedRows
from hybridattn.cache.states import CachedGroups, CachedPart
from hybridattn.hf import allowed
from hybridattn.hf.batch import masks
from hybridattn.hf.batch.masks import COUNTS, SLIDING
from hybridattn.hf.batch.step import Step
from hybridattn.hf.blocks.block import inference_dtype
from hybridattn.hf.layers.softmax import attention_dtype
from hybridattn.hf.layers.whole import Call, Extent, WholeLayer, extent_of_step, may_read_masks
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import family_of, modeling_of
from hybridattn.hf.states import IndexKeys, StoredGroups
from hybridattn.mixers import EntryIndexer, PooledState, RowState, Stream, compressed_mixer, pool_groups
from hybridattn.mixers.modules import is_plain, is_untouched
from hybridattn.ops.linear.api import linear_per_head
from hybridattn.ops.rms_norm.api import Norm, rms_norm

_FIXED_FREQUENCIES = allowed.words("default linear yarn llama3")


class CompressedAttention(WholeLayer):
    family = "deepseek_v4"
    inner_paths = ("compressor", "compressor.indexer", "compressor.indexer.scorer")
    inner_functions = tuple(
        allowed.words("compress_kv select_compression_indices select_topk_indices build_selection_mask")
    )

    @staticmethod
    def kind_of(module: Any) -> str | None:
        if not all(hasattr(module, name) for name in ("o_a_proj", "kv_proj", "compressor")):
            return None
        if module.compressor is None:
            return "shared-row window"
        return "HCA" if getattr(module.compressor, "indexer", None) is None else "CSA"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # Kernels stand in for these two children while they are the model's own, and nothing wraps them.
        children = {name: type(getattr(module, name)) for name in ("q_b_norm", "o_a_proj")}
        self.own_classes = {name: x for name, x in children.items() if family_of(x.forward) == self.family}

    def obstacle(self, module: Any) -> str | None:
        if not allowed.attention_takes_sinks(self.file, module.config._attn_implementation):
            return "it applies its attention sinks in an unknown way"
        return super().obstacle(module)

    def own_mask(self, masks: dict[str, Tensor]) -> dict[str, Tensor]:
        return masks

    def made_mask(self, module: Any, call: Call, step: Step) -> dict[str, Any]:
        mask = step.skipped_mask(call.hidden, _window_rows(module, call), module.sliding_window, "eager")
        return {**call.mask, SLIDING: mask}

    def extent(self, module: Any, call: Call, step: Step) -> Extent | None:
        if step.mask_skipped:
            return extent_of_step(step, _window_rows(module, call))
        if not may_read_masks(call) or not isinstance(call.mask, dict):
            return None
        if module.compressor is not None and getattr(call.mask.get(COUNTS), "ndim", 0) != 2:
            return None
        cached = 0 if call.cache is None else int(call.cache.get_seq_length(module.layer_idx))
        length = min(_window_rows(module, call), cached + step.tokens)
        starts = masks.left_padding(
            call.mask.get(SLIDING), step.batch, step.tokens, length, module.sliding_window
        )
        return None if starts is None else Extent(length, starts)

    def run(self, module: Any, call: Call, extent: Extent | None) -> Tensor:
        hidden, cache, compressor = call.hidden, call.cache, module.compressor
        cos, sin = call.embeddings[module.rope_layer_type]
        rotate = partial(modeling_of(module).apply_rotary_pos_emb, unsqueeze_dim=2)
        low_rank = module.q_a_norm(module.q_a_proj(hidden))
        rows = rotate(module.kv_norm(module.kv_proj(hidden))[:, :, None], cos, sin)[:, :, 0]
        rows, state = _window(module, cache, rows, extent)

        def queries(span: slice) -> Tensor:
            q = module.q_b_proj(low_rank[:, span]).unflatten(2, (-1, module.head_dim))
            if self._takes_norm(module, q):
                q = rms_norm(q, Norm(q.new_ones(q.shape[3]), 0.0, module.q_b_norm.variance_epsilon))
                return _rotated_in_place(rotate, q, cos[:, span], sin[:, span])
            return rotate(module.q_b_norm(q), cos[:, span], sin[:, span])

        def index_queries(span: slice) -> tuple[Tensor, Tensor]:
            # Stock also scales all scores alike, which changes no ranking.
            own = compressor.indexer
            q = own.q_b_proj(low_rank[:, span]).unflatten(2, (-1, own.head_dim))
            return rotate(q, cos[:, span], sin[:, span]), own.scorer.weights_proj(hidden[:, span])

        entries = indexer = None
        if compressor is not None:
            entries = _stream(compressor, "compressor", call)
            if compressor.indexer is not None:
                keys = _stream(compressor.indexer, "indexer", call)
                indexer = EntryIndexer(keys, index_queries, compressor.indexer.index_topk)
        tiles = compressed_mixer(
            queries,
            rows.to(attention_dtype(rows)),
            state,
            tokens=hidden.shape[1],
            scale=module.scaling,
            window=module.sliding_window,
            sinks=module.sinks,
            entries=entries,
            indexer=indexer,
        )
        # The values were rotated as keys, so the output is turned back.
        turned_back = (_rotated_in_place(rotate, out, cos[:, span], -sin[:, span]) for span, out in tiles)
        parts = [self._projected(module, out) for out in turned_back]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _takes_norm(self, module: Any, q: Tensor) -> bool:
        own_class = self.own_classes.get("q_b_norm")
        if own_class is None or not is_untouched(module.q_b_norm, own_class):
            return False
        return not torch.compiler.is_compiling() and inference_dtype(q) is not None

    def _projected(self, module: Any, out: Tensor) -> Tensor:
        grouped, own_class = module.o_a_proj, self.own_classes.get("o_a_proj")
        out = out.reshape(*out.shape[:2], module.config.o_groups, -1)
        if own_class and is_plain(grouped, own_class):
            out = linear_per_head(out, grouped.weight.unflatten(0, (grouped.n_groups, -1)))
        else:
            out = grouped(out)
        return module.o_b_proj(out.flatten(2))


def _rotated_in_place(rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For a kernel's result, which nothing else holds. Only its last few channels turn, so the rest stay."""
    if torch.compiler.is_compiling() or x.requires_grad or cos.requires_grad:
        return rotate(x, cos, sin)
    turned = x[..., x.shape[3] - cos.shape[2] :]
    turned.copy_(rotate(turned, cos, sin))
    return x


def _window_rows(module: Any, call: Call) -> int:
    """How many rows the cache's update will return."""
    tokens = call.hidden.shape[1]
    return tokens if call.cache is None else call.cache.get_mask_sizes(tokens, module.layer_idx)[0]


def _window(module: Any, cache: Any, rows: Tensor, extent: Extent | None) -> tuple[Tensor, RowState]:
    if extent is None:
        part = PagedRows((module.head_dim,), window=module.sliding_window)
        return rows, CachedPart(cache.layer(module, lambda: LayerSpec(rows=part)), "rows")
    if cache is not None:
        rows = cache.update(rows[:, None], rows[:, None], module.layer_idx)[0][:, 0, : extent.length]
    return rows, RowState(extent.layout(rows.device))


def _stream(owner: Any, name: str, call: Call) -> Stream:
    """The entries of a compressor, or the keys of its indexer."""
    hidden, cache, every = call.hidden, call.cache, owner.compress_rate
    members = torch.cat([owner.kv_proj(hidden), owner.gate_proj(hidden)], 2)
    overlap = owner.position_bias.shape[1] > owner.head_dim

    def pool(groups: Tensor, starts: Tensor) -> Tensor:
        values, gates = groups.chunk(2, 3)
        rows = owner.kv_norm(
            pool_groups(values, gates, owner.position_bias, starts=starts if overlap else None)
        )
        cos, sin = owner.rotary_emb(rows, position_ids=starts, layer_type="compress")
        return modeling_of(owner).apply_rotary_pos_emb(rows[:, None], cos, sin)[:, 0]

    if type(cache) is not ServedCache:
        stream = IndexKeys(cache, owner.layer_idx, call.mask[COUNTS], name)
        state: PooledState = StoredGroups(owner, stream, hidden.shape[1], every, overlap=overlap)
    elif owner.rotary_emb.rope_type["compress"] in _FIXED_FREQUENCIES:
        sizes = {"every": every, "span": 2 * every if overlap else every}
        state = CachedGroups(
            cache.layer(owner, lambda: CachedGroups.spec(members.shape[2], owner.head_dim, **sizes))
        )
    else:
        raise cache.refusal(owner, "the entries' RoPE depends on the length of the sequence")
    return Stream(members, pool, state)
