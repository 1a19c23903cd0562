"""Which tokens each row pools. Every back end works from this one list, and so knows no layout."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.pooling.records import ALL_GROUPS, Pooling, Tokens
from hybridattn.ops.rows.layout import places_of


def count_sequences(call: Pooling) -> int:
    page_table, _, _, bounds = call.layout
    if bounds is not None:
        return bounds.shape[0] - 1
    return (call.tokens.x if page_table is None else page_table).shape[0]


def row_width(tokens: Tokens) -> int:
    return tokens.x.shape[2] // 2 if tokens.overlap else tokens.x.shape[2]


def _room(call: Pooling) -> int:
    """For a sequence's tokens."""
    table = call.layout.page_table
    return call.tokens.x.shape[1] * (1 if table is None else table.shape[1])


def result_shape(call: Pooling) -> tuple[int, int, int]:
    batch = count_sequences(call) if call.layout.cu_seqlens_k is None else 1
    groups = _room(call) // call.tokens.every if call.groups == ALL_GROUPS else call.groups
    return batch, groups, row_width(call.tokens)


def pools_in_order(call: Pooling) -> bool:
    """Whether every token is a member of one row, and whole groups follow each other."""
    placed = any(index is not None for index in (*call.layout, call.seq_starts, call.first_groups))
    return not (placed or call.tokens.overlap) and result_shape(call)[1] * call.tokens.every == _room(call)


def list_members(call: Pooling) -> Tensor:
    """Int64 [rows,members]: `page * page_size + row` of each member, or -1 where there is none.

    With overlap, the group before a row's own comes first. Nothing is read on the host.
    """
    (x, _, _, every, overlap), layout = call.tokens, call.layout
    (batch, groups, _), room = result_shape(call), _room(call)
    pages, page_size, _ = x.shape
    _, lengths, _, bounds = layout
    if not (pages and room and count_sequences(call) and batch * groups):
        return x.new_full((batch * groups, every * (1 + overlap)), -1, dtype=torch.int64)
    if pools_in_order(call):
        return torch.arange(pages * room, device=x.device).view(-1, every)
    offsets = torch.arange(-every if overlap else 0, every, device=x.device)
    group = torch.arange(groups, device=x.device).view(1, groups, 1)
    end: Any = room
    if bounds is None:
        n = torch.arange(batch, device=x.device).view(batch, 1, 1)
    else:
        firsts = bounds.long() // every
        n = torch.searchsorted(firsts[1:-1], group, right=True)
        group, end = group - firsts[n], bounds.diff()[n]
    if lengths is not None:
        end = lengths[n].long().clamp(max=end)
    if call.first_groups is not None:
        group = group + call.first_groups[n].clamp(max=room)
    start = 0 if call.seq_starts is None else call.seq_starts[n]
    first = group * every + start
    token = first + offsets
    page, row = places_of(layout, page_size, n, token.clamp(0, room - 1))
    counts = (first <= end - every) & (token >= start)
    if not x.is_cpu:  # Nobody has checked the values of a GPU's index tensors.
        counts = counts & (page >= 0) & (page < pages) & (row >= 0) & (row < page_size)
    return torch.where(counts, page * page_size + row, -1).flatten(0, 1)


def halves_of_members(tokens: Tokens, members: Tensor) -> Tensor:
    """For each member, which D channels of its token it is."""
    return torch.arange(members.shape[1], device=members.device) // tokens.every
