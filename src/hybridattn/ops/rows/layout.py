"""Where each sequence's rows lie, on the host: a `Layout`'s checks, and the way from a key to its row."""

from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hybridattn.ops.common.checks import INDICES, count_sequences, expect, leading, range_lengths
from hybridattn.ops.rows.records import MOST_KEYS, Keys, Layout, Queries, Visibility

_FEW_PAGES = 64  # Up to this many, a Python loop checks them faster than NumPy.


class KeyedCall(Protocol):
    """The call of any op over cached keys."""

    @property
    def queries(self) -> Queries: ...
    @property
    def keys(self) -> Keys: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def visibility(self) -> Visibility: ...


class Places(NamedTuple):
    """Indexes the first two axes of a cache."""

    pages: Tensor
    rows: Tensor


def expect_layout(q: Tensor, keys_name: str, keys: Tensor, layout: Layout, visibility: Visibility) -> None:
    """Checks the shapes of the index tensors, and that kernels can count what those shapes allow."""
    page_table, seq_lens, cu_seqlens, cu_seqlens_k = layout
    device, q_shape, keys_shape = q.device, q.shape, keys.shape
    sequences = q_shape[0] if cu_seqlens is None else count_sequences(q_shape[0], cu_seqlens, device)
    room = keys_shape[1]
    if page_table is not None:
        max_pages = leading("page_table", page_table, "N,max_pages", INDICES)[1]
        expect("page_table", page_table, (sequences, max_pages), INDICES, device)
        if seq_lens is None:
            raise ValueError("seq_lens is required with a page_table: a last page also holds stale rows")
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k describes packed keys, so it cannot be given with a page_table")
        if room == 0:
            raise ValueError(f"{keys_name} must have a page size of at least 1")
        room *= max_pages
    elif cu_seqlens_k is not None:
        expect("cu_seqlens_k", cu_seqlens_k, (sequences + 1,), INDICES, device)
        if keys_shape[0] != 1:
            raise ValueError(f"cu_seqlens_k needs {keys_name} packed in a batch of 1, not {keys_shape[0]}")
    elif keys_shape[0] != sequences:
        raise ValueError(f"{keys_name} holds {keys_shape[0]} sequences, but q has {sequences}")
    if seq_lens is not None:
        expect("seq_lens", seq_lens, (sequences,), INDICES, device)
    if visibility.seq_starts is not None:
        expect("seq_starts", visibility.seq_starts, (sequences,), INDICES, device)
    if visibility.positions is not None:
        expect("positions", visibility.positions, q_shape[:2], INDICES, device)
    if q_shape[1] > MOST_KEYS:
        raise ValueError(f"q has {q_shape[1]} tokens, but kernels count at most {MOST_KEYS}")
    # Lengths that are given on a CPU are checked themselves.
    if room > MOST_KEYS and not (q.is_cpu and (seq_lens is not None or cu_seqlens_k is not None)):
        raise ValueError(
            f"{keys_name} has room for {room} keys a sequence, but kernels count at most {MOST_KEYS}"
        )


def check_call_values(call: KeyedCall) -> None:
    check_layout_values(call.queries.main, call.keys.main, call.layout, call.visibility)


def check_layout_values(q: Tensor, keys: Tensor, layout: Layout, visibility: Visibility) -> None:
    """Looks inside the index tensors, which must be on the CPU."""
    (page_table, seq_lens, cu_seqlens, cu_seqlens_k), (causal, _, positions, seq_starts, every) = (
        layout,
        visibility,
    )
    q_shape, keys_shape = q.shape, keys.shape
    tokens, page_size = q_shape[1], keys_shape[1]
    queries = [tokens] * q_shape[0] if cu_seqlens is None else range_lengths("cu_seqlens", cu_seqlens, tokens)
    if cu_seqlens_k is not None:
        room = range_lengths("cu_seqlens_k", cu_seqlens_k, page_size)
    else:
        room = [page_size * (1 if page_table is None else page_table.shape[1])] * len(queries)
    lengths = room if seq_lens is None else seq_lens.tolist()
    last_tokens_are_causal = causal and positions is None
    for n, length in enumerate(lengths):
        if not 0 <= length <= room[n]:
            raise ValueError(f"seq_lens[{n}] is {length}, but the cache has room for 0 to {room[n]} tokens")
        if length > MOST_KEYS:
            name = "cu_seqlens_k" if seq_lens is None else "seq_lens"
            raise ValueError(
                f"{name} gives sequence {n} {length} keys, but kernels count at most {MOST_KEYS}"
            )
        if last_tokens_are_causal and 0 < length < queries[n]:
            raise ValueError(
                f"sequence {n} has {queries[n]} queries but {length} keys; seq_lens counts the new tokens too"
            )
    if seq_starts is not None:
        for n, start in enumerate(seq_starts.tolist()):
            if not 0 <= start <= room[n]:
                raise ValueError(f"seq_starts[{n}] is {start}, outside the cache's 0 to {room[n]} rows")
    if positions is not None:
        _check_positions(positions.tolist(), queries, lengths, every)
    if page_table is not None:
        _check_pages(page_table, lengths, keys_shape[0], page_size)


def _check_positions(rows: list[list[int]], queries: list[int], lengths: list[int], every: int) -> None:
    if len(rows) != len(lengths):  # packed
        rows = [rows[0][end - count : end] for count, end in zip(queries, accumulate(queries))]
    for own, length in zip(rows, lengths):
        # Padding queries have position 0, even in a sequence with no keys.
        if own and not 0 <= min(own) <= max(own) < ((length + 1) * every - 1 or 1):
            bad = min(own) if min(own) < 0 else max(own)
            unit = f" rows of {every} tokens" if every > 1 else ""
            raise ValueError(f"positions holds {bad}, outside its sequence's seq_lens of {length}{unit}")


def _check_pages(page_table: Tensor, lengths: list[int], pages: int, page_size: int) -> None:
    if page_table.numel() <= _FEW_PAGES:
        for row, length in zip(page_table.tolist(), lengths):
            used = row[: -(-length // page_size)]
            if used and (min(used) < 0 or max(used) >= pages):
                break
        else:
            return
    table = page_table.numpy()[:, : -(-max(lengths, default=0) // page_size)]
    # Viewed as unsigned, one comparison finds negative pages too.
    unsigned: np.ndarray = table.view(np.uint32 if table.itemsize == 4 else np.uint64)
    if not table.size or np.maximum.reduce(unsigned, None) < pages:
        return
    bad = (unsigned >= pages) & (np.arange(table.shape[1]) * page_size < np.array(lengths)[:, None])
    if bad.any():
        n, page = np.argwhere(bad)[0]
        raise ValueError(f"page_table[{n}, {page}] is {table[n, page]}, but the cache has {pages} pages")


def places_of(layout: Layout, page_size: int, sequence: Any, key: Tensor) -> Places:
    """Where the rows of `key` lie. `sequence` is a number, or a tensor that broadcasts with `key`."""
    if layout.page_table is not None:
        return Places(layout.page_table[sequence, key // page_size].long(), key % page_size)
    if layout.cu_seqlens_k is not None:
        return Places(torch.zeros_like(key), key + layout.cu_seqlens_k[sequence])
    return Places(torch.zeros_like(key) + sequence, key)


def sequence_places(call: KeyedCall, n: int) -> Places:
    """The places of all of sequence `n`'s keys, for code that walks sequences on the host."""
    layout, rows, lengths = call.layout, call.keys.main, call.layout.seq_lens
    if lengths is None and layout.cu_seqlens_k is not None:
        lengths = layout.cu_seqlens_k.diff()
    key = torch.arange(rows.shape[1] if lengths is None else int(lengths[n]), device=rows.device)
    return places_of(layout, rows.shape[1], n, key)
