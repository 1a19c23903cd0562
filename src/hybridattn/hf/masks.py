"""transformers' masks as the few numbers a sequence that the attention ops take instead."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Visibility(NamedTuple):
    """Which keys each query sees."""

    keywords: dict[str, Any]  # for `latent_attention`
    order: Tensor | None = None  # [B,S]: the keywords describe the rows in this order
    packed: bool = False  # the keywords describe the whole batch as one row

    def to(self, device: torch.device) -> "Visibility":
        keywords = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in self.keywords.items()}
        return Visibility(keywords, None if self.order is None else self.order.to(device), self.packed)


CAUSAL = Visibility({})


def from_padding(real: Tensor, tokens: int, left_only: bool) -> Visibility:
    """Causal attention of the last `tokens` rows over those that are `real` [B,S]."""
    if tokens == 1 and not left_only:
        return _listed(real[:, None])
    starts = real.shape[1] - real.sum(1)
    if left_only:
        return Visibility({"seq_starts": starts})
    # Moving all padding to the left copies the rows once a prompt, and keeps attention dense.
    positions = (starts[:, None] + real.cumsum(1)[:, -tokens:] - 1).clamp(min=0)
    return Visibility({"seq_starts": starts, "positions": positions}, real.argsort(dim=1, stable=True))


def from_mask(mask: Any, batch: int, tokens: int, keys: int, window: int | None) -> Visibility | None:
    """Reads a boolean or additive [B,1,T,S] mask. Returns None if the ops cannot express it."""
    if not isinstance(mask, Tensor) or mask.shape[1:] != (1, tokens, keys) or mask.requires_grad:
        return None
    seen = mask[:, 0].expand(batch, tokens, keys)
    # A trace cannot look at values.
    tracing = torch.compiler.is_compiling()
    if seen.dtype is not torch.bool:
        if tracing or not seen.is_floating_point():
            return None
        hidden, seen = seen <= torch.finfo(seen.dtype).min, seen == 0
        if not (hidden | seen).all():
            return None
    spans = None if tracing else _as_spans(seen, window)
    return _listed(seen) if spans is None and tokens == 1 else spans


def _as_spans(seen: Tensor, window: int | None) -> Visibility | None:
    """Succeeds where each query sees one run of keys, back to its sequence's start or the window's."""
    keys = seen.shape[2]
    counts = seen.sum(2, dtype=torch.int32)
    first = seen.view(torch.uint8).argmax(2)
    starts = first.masked_fill(counts == 0, keys).amin(1)
    positions = (first + counts - 1).clamp(min=0)
    key, last = torch.arange(keys, device=seen.device), positions[..., None]
    expected = (key <= last) & (key >= starts[:, None, None])
    if window is not None:
        expected &= key > last - window
    if not torch.equal(expected, seen):
        return None
    length = int(positions.max()) + 1
    keywords = {"seq_starts": starts.clamp(max=length), "positions": positions, "window": window}
    return Visibility(keywords | {"max_seq_len": length})


def _listed(seen: Tensor) -> Visibility:
    key = torch.arange(seen.shape[2], dtype=torch.int32, device=seen.device)
    return Visibility({"indices": torch.where(seen, key, -1)})
