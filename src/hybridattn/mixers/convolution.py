"""The delta layer's short convolution and its SiLU: on the kernel, or by calling a module."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.mixers.state import StatePools
from hybridattn.ops.conv.api import causal_conv1d, causal_conv1d_update


class Filter(NamedTuple):
    """A convolution whose weights the kernel may read."""

    weight: Tensor  # [C,W]
    bias: Tensor | None = None

    def convolve(self, streams: list[Tensor], history: Tensor | None, cu_seqlens: Tensor | None) -> None:
        """Replaces each stream in turn by its convolution, so that they are never joined or held twice."""
        start = 0
        for n in range(len(streams)):
            own = slice(start, start + streams[n].shape[2])
            bias = None if self.bias is None else self.bias[own]
            past = None if history is None else history[..., own]
            streams[n], _ = causal_conv1d(
                streams[n], self.weight[own], bias, history=past, cu_seqlens=cu_seqlens
            )
            start = own.stop

    def advance(self, x: Tensor, pools: StatePools) -> Tensor:
        """Convolves [B,T,C], and advances the pool of histories."""
        return causal_conv1d_update(
            x,
            self.weight,
            pools.histories,
            pools.slots,
            bias=self.bias,
            fresh=pools.fresh,
            cu_seqlens=pools.cu_seqlens,
            save_slots=pools.save_slots,
        )


class CalledFilter(NamedTuple):
    """A convolution that must be called, because an adapter wraps it or a hook watches it."""

    module: Callable[[Tensor], Tensor]  # [B,C,T] to [B,C,T'], as an `nn.Conv1d` with any padding of zeros
    taps: int

    def convolve(self, streams: list[Tensor], history: Tensor | None, cu_seqlens: Tensor | None) -> None:
        """Replaces the streams by one, which holds all their convolutions."""
        x = streams[0] if len(streams) == 1 else torch.cat(streams, 2)
        streams[:] = [self._call(x, history, cu_seqlens)]

    def advance(self, x: Tensor, pools: StatePools) -> Tensor:
        history = pools.histories[pools.slots]
        if pools.fresh is not None:
            history = history.masked_fill(pools.fresh.bool()[:, None, None], 0)
        out = self._call(x, history, pools.cu_seqlens)
        # A history holds inputs, so any filter advances it.
        Filter(x.new_zeros(x.shape[2], self.taps)).advance(x, pools)
        return out

    def _call(self, x: Tensor, history: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        """Puts each sequence behind its history, which also keeps packed sequences apart."""
        (batch, tokens, channels), gap = x.shape, self.taps - 1
        if not tokens:
            return x
        sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
        history = x.new_zeros(sequences, gap, channels) if history is None else history.to(x.dtype)
        if cu_seqlens is None:
            return self._windows(torch.cat([history, x], 1))
        token = torch.arange(tokens, device=x.device)
        windows = token + gap * torch.searchsorted(cu_seqlens[1:-1].long(), token, right=True)
        gaps = torch.arange(sequences * gap, device=x.device).view(sequences, gap) + cu_seqlens[:-1, None]
        spaced = x.new_empty(1, tokens + sequences * gap, channels)
        spaced = spaced.index_copy(1, gaps.flatten(), history.flatten(0, 1)[None]).index_copy(
            1, windows + gap, x
        )
        return self._windows(spaced)[:, windows]

    def _windows(self, x: Tensor) -> Tensor:
        """The output for each whole window of `taps` tokens in [B,T,C]."""
        out, windows = self.module(x.mT), x.shape[1] - self.taps + 1
        padding = (out.shape[2] - windows) // 2
        return F.silu(out[..., padding : padding + windows].mT).to(x.dtype).contiguous()
