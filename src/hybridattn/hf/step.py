"""What one forward pass knows about its batch. It is worked out once, and reaches the layers as a keyword."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hybridattn.hf import masks
from hybridattn.hf.masks import Visibility

STEP = "hybridattn_step"


@dataclass
class Step:
    batch: int
    tokens: int
    # Cached and new tokens together. None unless attention is plainly causal, so that masks must be read.
    keys: int | None = None
    real: Tensor | None = None  # bool [B,keys], or None without padding
    left_padded: bool = False  # all padding comes before the real tokens
    bounds: list[int] | None = None  # of packed sequences, counted through the whole batch
    mask_skipped: bool = False  # the layers' attention_mask is a stand-in
    dense_below: int = 0  # every indexer selects all visible keys before this position
    _found: dict[Any, Any] = field(default_factory=dict)

    def spans(self) -> list[tuple[int, int, int]]:
        """Each packed sequence's batch row, first token and end."""
        assert self.bounds is not None
        pairs = [(*divmod(start, self.tokens), end - start) for start, end in pairwise(self.bounds)]
        return [(row, start, start + length) for row, start, length in pairs]

    def cu_seqlens(self, device: torch.device) -> Tensor:
        return self.visibility(device).keywords["cu_seqlens"]

    def visibility(self, device: torch.device) -> Visibility:
        if self.bounds is None and self.real is None:
            return masks.CAUSAL
        if device not in self._found:
            self._found[device] = self._visibility().to(device)
        return self._found[device]

    def _visibility(self) -> Visibility:
        if self.bounds is None:
            assert self.real is not None
            return masks.from_padding(self.real, self.tokens, self.left_padded)
        bounds, longest = torch.tensor(self.bounds), max(end - start for start, end in pairwise(self.bounds))
        return Visibility({"cu_seqlens": bounds, "cu_seqlens_k": bounds, "max_seq_len": longest}, packed=True)

    def read(self, mask: Any, keys: int, window: int | None) -> Visibility | None:
        """Reads a 4-D mask once for all the layers that are given it."""
        known, visibility = self._found.get((keys, window), (None, None))
        if known is not mask:
            visibility = masks.from_mask(mask, self.batch, self.tokens, keys, window)
            self._found[keys, window] = mask, visibility
        return visibility


def step_of(keywords: dict[str, Any], batch: int, tokens: int) -> Step:
    """The model's step, or for a layer that was called on its own, what its keywords say."""
    step = keywords.get(STEP)
    if step is not None and step.batch == batch and step.tokens == tokens:
        return step
    return Step(batch, tokens, bounds=stated_bounds(keywords, batch, tokens))


def is_continuous_batch(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def stated_bounds(keywords: dict[str, Any], batch: int, tokens: int) -> list[int] | None:
    """The boundaries in `cu_seq_lens_q`, if they separate anything."""
    stated = keywords.get("cu_seq_lens_q")
    if stated is None or is_continuous_batch(keywords):
        return None
    bounds = stated.tolist()
    if bounds[:1] != [0] or bounds[-1] != batch * tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {batch * tokens} tokens")
    bounds = sorted({*bounds, *range(0, batch * tokens, tokens)})
    return bounds if len(bounds) > batch + 1 else None


def position_bounds(positions: Tensor, batch: int) -> list[int] | None:
    """The boundaries that transformers reads from [B,T] positions: wherever they do not rise by one."""
    starts = (positions.diff(dim=1, prepend=positions[:, :1]) != 1).expand(batch, -1)
    bounds = [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]
    return bounds if len(bounds) > batch + 1 else None
