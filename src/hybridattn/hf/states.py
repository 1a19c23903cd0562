"""transformers' cache as the mixers' state. No patched layer reaches into the cache itself."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from hybridattn.cache import Spec
from hybridattn.cache.states import CachedRows
from hybridattn.hf.batch.masks import Visibility
from hybridattn.hf.growing import ChannelsLastLayer, let_grow, may_write_in_place, pools_of
from hybridattn.hf.source import modeling_of
from hybridattn.mixers import CarriedState, Pool, PooledState, RowState, StatePools


def delta_state(
    cache: Any, index: int, inputs: Tensor, taps: int, cu_seqlens: Tensor | None
) -> StatePools | CarriedState:
    """The state of the delta layer with this index, whose convolution will be given `inputs` [B,T,...]."""
    if cache is None:
        return CarriedState(cu_seqlens=cu_seqlens)
    pools = decoding_pools(cache, index, inputs, taps)
    if pools is None:
        return _CachedDeltaState(cache, index, taps, cache.get_recurrent_state(index), inputs.dtype)
    count_token(cache, index)
    return pools


def decoding_pools(cache: Any, index: int, inputs: Tensor, taps: int) -> StatePools | None:
    """The layer's state, if a step with `inputs` can advance it in place. Follow that with `count_token`."""
    state = cache.get_recurrent_state(index)
    if state is None:
        return None
    batch, tokens, _ = inputs.shape
    if state.shape[0] != batch:
        raise ValueError(f"the cache holds {len(state)} sequences, but the batch has {batch}")
    if tokens != 1 or torch.is_grad_enabled() or cache.is_recording_past(index):
        return None
    if type(cache.layers[index]) is not ChannelsLastLayer and inputs.is_cpu:
        let_grow(cache, index)
    stored = cache.layers[index]
    in_place = type(stored) is ChannelsLastLayer
    pools = stored.pools(state, taps) if in_place else pools_of(stored.conv_states[0], state, taps)
    # Autocast may have been on for the prompt and be off now.
    return (
        pools
        if pools.histories.dtype in (inputs.dtype, torch.float32) and state.dtype is torch.float32
        else None
    )


def count_token(cache: Any, index: int) -> None:
    stored = cache.layers[index]
    if type(stored) is ChannelsLastLayer and may_write_in_place():
        stored.count_token()
    else:
        stored.increase_count(0)


class _CachedDeltaState(CarriedState):
    def __init__(self, cache: Any, index: int, taps: int, state: Tensor | None, dtype: torch.dtype) -> None:
        history = cache.get_conv_state(index)
        if history is not None:
            # While it records, the cache may hold more inputs than the filter has taps, or fewer.
            history = F.pad(history[..., -taps:].mT, (0, 0, taps, 0)).to(dtype)
            history = history[:, history.shape[1] + 1 - taps :]
        if state is not None and torch.is_grad_enabled():
            state = state.clone()  # The cache's own tensor is overwritten before the backward pass.
        # A cache that may be cropped wants the state after each of the last tokens.
        super().__init__(history=history, state=state, stepped=cache.get_recurrent_states_to_keep(index))
        self.cache, self.index, self.taps = cache, index, taps

    def keep_inputs(self, streams: list[Tensor]) -> None:
        tokens = streams[0].shape[1]
        kept = tokens if self.cache.is_recording_past(self.index) else min(tokens, self.taps)
        last = torch.cat([x[:, -kept:] for x in streams], 2).mT
        self.cache.update_conv_state(last, self.index, conv_kernel_size=self.taps)
        self.cache.layers[self.index].cumulative_length_linear.add_(tokens - kept)

    def keep_states(self, states: list[Tensor]) -> None:
        stored, state = self.cache.layers[self.index], states[-1]
        plain = type(self.cache) is DynamicCache and type(stored) is LinearAttentionLayer
        is_first = plain and not stored.is_recurrent_states_initialized[0]
        if is_first and state.is_cpu and not stored.record_past and may_write_in_place():
            # The cache would fill a tensor of its own with zeros, and copy this one over it.
            stored.recurrent_states[0], stored.is_recurrent_states_initialized[0] = state, True
        else:
            self.cache.update_recurrent_state(states if self.stepped else state, self.index)


def row_state(seen: Visibility, module: Any, rows: tuple[Tensor, ...], spec: Callable[[], Spec]) -> RowState:
    """The state of an attention layer that has been handed `rows`."""
    return StoredRows(seen) if seen.served is None else CachedRows(seen.served.layer(module, spec, rows))


class StoredRows(RowState):
    """An attention layer's rows. The stock forward has appended the new ones, and hands over all of them."""

    def __init__(self, seen: Visibility) -> None:
        super().__init__(seen.layout, seen.max_seq_len)
        self.order = seen.order

    def append_latents(self, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        return self._ordered(latent), self._ordered(k_rope)

    def append_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._ordered(k), self._ordered(v)

    def _ordered(self, rows: Tensor) -> Tensor:
        if self.order is None:
            return rows
        return rows[torch.arange(len(rows), device=rows.device)[:, None], self.order]


class IndexKeys:
    """One named stream of a layer's compressed rows, which transformers stores without the padding.

    Attributes:
        counts: [B,S+1], transformers' running count of real tokens.
    """

    def __init__(self, cache: Any, index: int, counts: Tensor, name: str = "indexer") -> None:
        self.cache, self.index, self.counts, self.name = cache, index, counts, name

    def tail(self) -> Tensor | None:
        """The members of the group that is not yet complete."""
        return None if self.cache is None else self.cache.get_compression_tail(self.index, name=self.name)

    def append(self, keys: Tensor, tokens: int, **pooling: Any) -> Tensor:
        if self.cache is None:
            return keys
        return self.cache.update_compressed_states(
            keys, self.index, self.counts, tokens, name=self.name, **pooling
        )


class StoredGroups(PooledState):
    """A stream of pooled rows. `module`'s own file sorts tokens into groups, so the cache stays stock's."""

    def __init__(
        self, module: Any, stream: IndexKeys, tokens: int, every: int, *, overlap: bool = False
    ) -> None:
        self._grouped, self._stream = modeling_of(module).prepare_compression_groups, stream
        self._options = {"overlap_groups": 1} if overlap else {}
        self._counts = counts = stream.counts[:, -tokens - 1 :]
        self.every, self.earlier = every, stream.counts.shape[1] - 1 - tokens
        self.layout, self.seen = {"seq_lens": counts[:, -1] // every}, counts[:, 1:] * counts.diff(dim=1)

    def append(self, rows: Tensor, pool: Pool) -> Tensor:
        stream, every = self._stream, self.every
        groups, tail = self._grouped(rows, stream.counts, every, tail=stream.tail(), **self._options)
        starts = (self._counts[:, :1] // every + torch.arange(groups.shape[1], device=rows.device)) * every
        pooling = {"group_size": every, "tail": tail, "groups": groups}
        return stream.append(pool(groups, starts), rows.shape[1], **pooling)
