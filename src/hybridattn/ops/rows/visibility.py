"""Which keys a query sees and selects, on the host: the checks of those records, and what they mean."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.rows.records import MOST_KEYS, Selection, Visibility

_CACHE_LINE = 64


def checked_window(window: int | None) -> int:
    """A user's window as `Visibility` holds it."""
    if window is None:
        return 0
    checks.positive("window", window)
    return min(window, MOST_KEYS)


def checked_selection(q: Tensor, indices: Tensor, block_size: int) -> Selection:
    shape = q.shape
    topk = checks.leading("indices", indices, "B,T,topk", checks.INDICES)[2]
    checks.expect("indices", indices, (shape[0], shape[1], topk), checks.INDICES, q.device)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    return Selection(indices, block_size)


def checked_every(every: int, has_positions: bool) -> int:
    checks.positive("every", every, checks.LARGEST_BLOCK)
    if every > 1 and not has_positions:
        raise ValueError(f"positions is required with every={every}: rows do not tell how many tokens exist")
    return every


def sees(visibility: Visibility, key: Tensor, position: Tensor, start: Any, length: Any) -> Tensor:
    """Whether a query at `position` sees `key`, given its sequence's `start` and `length`. All broadcast."""
    if visibility.every > 1:
        position = (position + 1) // visibility.every - 1
    end = (position + 1).clamp(max=length) if visibility.causal else torch.zeros_like(position) + length
    first = (position - (visibility.window or MOST_KEYS) + 1).clamp(min=start)
    return (key >= first) & (key < end)


def visible_keys(visibility: Visibility, n: int, span: tuple[int, slice], keys: Tensor) -> Tensor:
    """A [queries, keys] mask of what sequence `n` sees, given a tensor with one entry for each key."""
    length, queries, device = len(keys), span[1].stop - span[1].start, keys.device
    positions, starts = visibility.positions, visibility.seq_starts
    position = torch.arange(length - queries, length, device=device) if positions is None else positions[span]
    start = 0 if starts is None else int(starts[n])
    return sees(visibility, torch.arange(length, device=device), position.long()[:, None], start, length)


def selection_mask(indices: Tensor, block_size: int, keys: int, unmasked: int) -> Tensor:
    """Whether each query has chosen each key, as bool [B,T,keys]. The first `unmasked` queries choose all.

    The CPU kernel reads a whole vector of queries at once, so they lie side by side, with room behind them.
    """
    (batch, tokens, _), units = indices.shape, -(-keys // block_size)
    # The first and the last row take the units that do not exist.
    flags = indices.new_zeros(batch, units + 2, tokens + _CACHE_LINE, dtype=torch.bool)
    flags[..., :unmasked] = True
    flags[..., unmasked:tokens].mT.scatter_(2, indices[:, unmasked:].clamp(-1, units).add_(1).long(), True)
    flags = flags[:, 1:-1] if block_size == 1 else flags[:, torch.arange(keys) // block_size + 1]
    return flags[..., :tokens].mT
