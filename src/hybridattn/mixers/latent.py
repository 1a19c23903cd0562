"""The mixer of Multi-head Latent Attention, dense or sparse, and the selection that makes it sparse."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.mixers.state import RowState
from hybridattn.ops.indexer.api import index_topk
from hybridattn.ops.latent_attention.api import latent_attention
from hybridattn.ops.latent_attention.cost import Form, choose_form, per_sequence
from hybridattn.ops.latent_attention.projection import Expand
from hybridattn.ops.rows.packed import Packed, packed_as_pages


class Selection(NamedTuple):
    """The keys that each query attends to, as one layer hands them to later ones."""

    indices: Tensor  # [B,T,topk] units, as `sparse_mla` takes them
    block_size: int = 1
    dense_below: int = 0  # Queries at lower positions select all that they see, and none a unit twice.


class Run(NamedTuple):
    """Neighbouring sequences of a step that share a call of `latent_attention`."""

    tokens: slice | None  # None for the whole step
    form: Form | None
    layout: dict[str, Any]
    max_seq_len: int | None


def latent_mixer(
    q_nope: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    k_rope: Tensor,
    state: RowState,
    *,
    scale: float,
    up_weight: Tensor | None = None,
    expand: Expand | None = None,
    key_up: Tensor | None = None,
    form: Form | None = None,
    selection: Selection | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Appends the new rows to `state`, and attends to all of them. Returns [B,T,H,V].

    Args:
        latent, k_rope: [B,T,R] and [B,T,P], already normed and rotated. P may be 0.

    The other arguments are those of `latent_attention`.
    """
    kv = state.append_latents(latent, k_rope)
    indices, block_size, dense_below = (None, 1, 0) if selection is None else selection
    if up_weight is None:
        form = form or ("expanded" if key_up is None else "absorbed")
    elif window is not None and "page_table" in state.layout:
        form = form or "absorbed"  # Expanding would walk all the pages before the window too.
    parts = []
    for tokens, own_form, layout, max_seq_len in plan_runs(q_nope, up_weight, state, form):
        out = latent_attention(
            q_nope if tokens is None else q_nope[:, tokens],
            q_rope if tokens is None or q_rope is None else q_rope[:, tokens],
            kv,
            key_up,
            scale=scale,
            up_weight=up_weight,
            expand=expand,
            form=own_form,
            indices=indices if tokens is None or indices is None else indices[:, tokens],
            block_size=block_size,
            dense_below=dense_below,
            max_seq_len=max_seq_len,
            window=window,
            sinks=sinks,
            **layout,
        )
        parts.append(out)
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def wants_matrix(
    q_nope: Tensor, latent: Tensor, state: RowState, *, value_dim: int, selection: Selection | None = None
) -> bool:
    """Whether some of a call costs less absorbed. If not, no matrix need be derived from a wrapper."""
    layout, rows = state.layout, latent.shape[1]
    sizes = {"latent_dim": latent.shape[2], "nope_dim": q_nope.shape[3], "value_dim": value_dim}
    if state.host_lengths is not None:
        lengths = list(zip(*state.host_lengths))
    elif "page_table" in layout:
        return True
    else:
        queries = per_sequence(q_nope.shape[1], layout.get("cu_seqlens"))
        lengths = [(queries, per_sequence(rows, layout.get("cu_seqlens_k")))]
    if selection is not None and (state.max_seq_len or rows) > selection.dense_below:
        return True
    return any(choose_form(queries, keys, **sizes) == "absorbed" for queries, keys in lengths)


def plan_runs(q_nope: Tensor, up_weight: Tensor | None, state: RowState, form: Form | None) -> list[Run]:
    """Splits a step so that decode tokens are absorbed while long chunks beside them are expanded."""
    layout = state.layout
    if state.host_lengths is None:
        if form is None and "page_table" in layout and len(layout["seq_lens"]) > 1:
            form = "absorbed"  # Expanding would pad every sequence to the page table's width.
        return [Run(None, form, layout, state.max_seq_len)]
    counts, lengths = state.host_lengths
    _, tokens, heads, nope_dim = q_nope.shape
    if form == "absorbed" or not counts or (form is None and tokens == len(counts)):
        return [Run(None, form or "absorbed", layout, state.max_seq_len)]
    expands = [True] * len(counts)
    if form is None and up_weight is not None:
        rows, latent_dim = up_weight.shape
        sizes = {"latent_dim": latent_dim, "nope_dim": nope_dim, "value_dim": rows // heads - nope_dim}
        expands = [
            choose_form(count, length, **sizes) == "expanded" for count, length in zip(counts, lengths)
        ]
    runs, start = [], 0
    for own in _alike(expands, lengths):
        end = start + sum(counts[own])
        bounds = layout["cu_seqlens"][own.start : own.stop + 1] - start if own.stop - own.start > 1 else None
        part = {
            "page_table": layout["page_table"][own],
            "seq_lens": layout["seq_lens"][own],
            "cu_seqlens": bounds,
        }
        # A sparse layer can expand only the start of a sequence, which `latent_attention` finds itself.
        runs.append(
            Run(slice(start, end), form if expands[own.start] else "absorbed", part, max(lengths[own]))
        )
        start = end
    return runs


def _alike(expands: list[bool], lengths: tuple[int, ...]) -> Iterator[slice]:
    """Groups sequences into runs of one form. Expanding pads a run, so there lengths must be similar too."""
    first, shortest, longest = 0, lengths[0], lengths[0]
    for n, length in enumerate(lengths):
        shortest, longest = min(shortest, length), max(longest, length)
        if expands[n] != expands[first] or (expands[n] and 4 * longest > 5 * shortest):
            yield slice(first, n)
            first, shortest, longest = n, length, length
    yield slice(first, len(lengths))


def select_keys(
    q: Tensor, k: Tensor, weights: Tensor, state: RowState, *, topk: int, block_size: int
) -> Selection:
    """Appends the indexer's new keys to `state`, and selects among all of them as `index_topk` does."""
    k, layout = indexer_layout(state.append_index_keys(k), state)
    return Selection(
        index_topk(q, k, weights, topk, block_size=block_size, **layout), block_size, topk * block_size
    )


def indexer_layout(rows: Packed, state: RowState) -> tuple[Packed, dict[str, Any]]:
    """The rows of `state` and their layout for the indexer's ops, which read packed rows as pages."""
    layout = dict(state.layout)
    if (bounds := layout.pop("cu_seqlens_k", None)) is None:
        return rows, layout
    assert state.max_seq_len is not None
    pages, paging = packed_as_pages(rows, bounds, state.max_seq_len)
    return pages, {**paging, **layout}
