"""Where an MLA layer's keys lie, and which sequences attend in one call."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.cache import Batch
from hybridattn.ops.latent_attention.api import Form


class Group(NamedTuple):
    """Neighbouring sequences that share a call of `latent_attention`."""

    tokens: slice
    form: Form | None
    layout: dict[str, Any]


def paged_layout(batch: Batch) -> dict[str, Any]:
    return {"page_table": batch.page_table, "seq_lens": batch.seq_lens, "cu_seqlens": batch.cu_seqlens}


def longest_packed(cu_seqlens: Tensor, tokens: int) -> int:
    """A bound on the packed sequences' lengths. It is exact where looking stalls nothing."""
    if torch.compiler.is_compiling() or not cu_seqlens.is_cpu or len(cu_seqlens) < 2:
        return tokens
    return min(max(int(cu_seqlens.diff().max()), 0), tokens)


def packed_layout(cu_seqlens: Tensor, tokens: int) -> dict[str, Any]:
    """Packed rows, transposed to [T,1,D], as a cache with one row a page."""
    rows = torch.arange(longest_packed(cu_seqlens, tokens), dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return {
        "page_table": cu_seqlens[:-1, None] + rows,
        "seq_lens": cu_seqlens.diff(),
        "cu_seqlens": cu_seqlens,
    }


def group_sequences(batch: Batch, form: Form | None, choose: Callable[[int, int], Form]) -> list[Group]:
    """Splits a step so that decode tokens are absorbed while long chunks beside them are expanded."""
    sequences = len(batch.seq_lens)
    if torch.compiler.is_compiling() or batch.host_lengths is None:
        # The lengths are unknown here, and expanding would pad every sequence to the page table's width.
        return [Group(slice(None), form or ("absorbed" if sequences > 1 else None), paged_layout(batch))]
    counts, lengths = batch.host_lengths
    if form == "absorbed" or (form is None and batch.tokens.shape[1] == sequences) or not sequences:
        return [
            Group(slice(None), "absorbed", {**paged_layout(batch), "max_seq_len": max(lengths, default=0)})
        ]
    expand = [(form or choose(count, length)) == "expanded" for count, length in zip(counts, lengths)]
    groups, start = [], 0
    for run in _runs(expand, lengths):
        end = start + sum(counts[run])
        bounds = batch.cu_seqlens[run.start : run.stop + 1] - start if run.stop - run.start > 1 else None
        layout = {"page_table": batch.page_table[run], "seq_lens": batch.seq_lens[run], "cu_seqlens": bounds}
        layout["max_seq_len"] = max(lengths[run])  # type: ignore[assignment]
        # A sparse layer can expand only the start of a sequence, which `latent_attention` finds itself.
        groups.append(Group(slice(start, end), form if expand[run.start] else "absorbed", layout))
        start = end
    return groups


def _runs(expand: list[bool], lengths: tuple[int, ...]) -> Iterator[slice]:
    """Runs of one form. Expanding pads a run to its longest sequence, so there lengths must be alike."""
    first, shortest, longest = 0, lengths[0], lengths[0]
    for n, length in enumerate(lengths):
        shortest, longest = min(shortest, length), max(longest, length)
        if expand[n] != expand[first] or (expand[n] and 4 * longest > 5 * shortest):
            yield slice(first, n)
            first, shortest, longest = n, length, length
    yield slice(first, len(lengths))
