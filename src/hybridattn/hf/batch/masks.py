"""transformers' masks as the few numbers a sequence that the attention ops take instead."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Visibility(NamedTuple):
    """Which keys each query sees."""

    layout: dict[str, Any]  # keywords of the attention ops
    max_seq_len: int | None = None
    window: int | None = None
    order: Tensor | None = None  # [B,S]: the layout describes the rows in this order
    packed: bool = False  # the layout describes the whole batch as one row
    indices: Tensor | None = None  # [B,T,topk], a selection
    dense_below: int = 0  # Queries before this position select all that they see.
    listed: Tensor | None = None  # bool [B,1,S]: the keys that a lone query sees, for `as_selection`
    served: Any = None  # a `ServedCache`, which has the layout and the earlier rows

    def within(self, window: int | None) -> "Visibility":
        return self if window is None else self._replace(window=window)


CAUSAL = Visibility({})
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # in `config.layer_types`
COUNTS = "compression"  # In a dict of masks, the running count of real tokens.
_READ_AT_ONCE = 512  # queries of a mask


def from_padding(real: Tensor, tokens: int, *, left_only: bool, unbroken: bool) -> Visibility:
    """Causal attention of the last `tokens` rows over those that are `real` [B,S]."""
    keys, counts = real.shape[1], real.cumsum(1)
    if left_only:
        return Visibility({"seq_starts": keys - counts[:, -1]})
    # Moving all padding to the left copies the rows, but keeps attention dense.
    starts = (counts == 0).sum(1) if unbroken else keys - counts[:, -1]
    positions = (starts[:, None] + counts[:, -tokens:] - 1).clamp(min=0)
    order = None if unbroken else real.argsort(dim=1, stable=True)
    listed = real[:, None] if tokens == 1 and not unbroken else None
    return Visibility({"seq_starts": starts, "positions": positions}, order=order, listed=listed)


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
    if spans is None and tokens == 1:
        return from_padding(seen[:, 0], 1, left_only=False, unbroken=False)
    return spans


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
    return Visibility({"seq_starts": starts.clamp(max=length), "positions": positions}, length, window)


def left_padding(mask: Any, batch: int, tokens: int, length: int, window: int) -> Tensor | None:
    """[B] rows of left padding, if an additive mask only hides those from a window over `length` rows."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1:3] != (1, tokens):
        return None
    if not mask.is_floating_point() or mask.requires_grad or mask.shape[3] < length:
        return None
    mask, first = mask[:, 0].expand(batch, -1, -1), length - tokens
    real = torch.cat([mask[:, 0, :first], mask.diagonal(first, 1, 2)], 1) == 0
    starts, key = (real.cumsum(1) == 0).sum(1), torch.arange(mask.shape[2], device=mask.device)
    for part, own in zip(mask.split(_READ_AT_ONCE, 1), key[first:length, None].split(_READ_AT_ONCE)):
        seen = (key <= own) & (key > own - window) & (key >= starts[:, None, None])
        if not torch.where(seen, part == 0, part <= torch.finfo(mask.dtype).min).all():
            return None
    return starts


def as_selection(seen: Tensor) -> Visibility:
    """The keys in `seen` as a selection, which leaves the rows where they are."""
    key = torch.arange(seen.shape[2], dtype=torch.int32, device=seen.device)
    return Visibility({}, indices=torch.where(seen, key, -1))
