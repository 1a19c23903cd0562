"""Packed rows as a paged cache with one row a page, which is how ops without `cu_seqlens_k` read them."""

from typing import TypeVar

import torch
from torch import Tensor

from hybridattn.ops.common.modes import is_watched, unfollowed_mode

Packed = TypeVar("Packed", bound=Tensor | tuple[Tensor, Tensor])


def may_look_into(tensor: Tensor) -> bool:
    """Whether a tensor's values can be read without stalling a GPU, or being baked into a trace."""
    return tensor.is_cpu and not (is_watched() and (torch.compiler.is_compiling() or unfollowed_mode()))


def longest_packed(bounds: Tensor, rows: int) -> int:
    """A bound on the lengths of sequences packed in `rows` rows. It is exact if the host may read them."""
    if not may_look_into(bounds) or len(bounds) < 2:
        return rows
    return min(max(int(bounds.diff().max()), 0), rows)


def packed_as_pages(rows: Packed, bounds: Tensor, longest: int) -> tuple[Packed, dict[str, Tensor]]:
    """Rows [1,S,D], or a pair of them, as pages [S,1,D], with their `page_table` and `seq_lens`."""
    pages = rows.transpose(0, 1) if isinstance(rows, Tensor) else tuple(x.transpose(0, 1) for x in rows)
    table = bounds[:-1, None] + torch.arange(longest, dtype=bounds.dtype, device=bounds.device)
    return pages, {"page_table": table, "seq_lens": bounds.diff()}  # type: ignore[return-value]
