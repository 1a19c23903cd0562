"""Where each sequence's keys lie and which of them a query sees: checks for attention and the indexer."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hybridattn.ops.common.checks import INDICES, count_sequences, expect, leading, range_lengths

_FEW_PAGES = 256  # Python checks so many in the time that NumPy takes to start.


def expect_layout(
    q: Tensor,
    keys_name: str,
    keys: Tensor,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    positions: Tensor | None,
) -> None:
    device = q.device
    sequences = count_sequences(q.shape[0], cu_seqlens, device)
    if page_table is not None:
        max_pages = leading("page_table", page_table, "N,max_pages", INDICES)[1]
        expect("page_table", page_table, (sequences, max_pages), INDICES, device)
        if seq_lens is None:
            raise ValueError("seq_lens is required with a page_table: a last page also holds stale rows")
        if keys.shape[1] == 0:
            raise ValueError(f"{keys_name} must have a page size of at least 1")
    elif cu_seqlens_k is not None:
        expect("cu_seqlens_k", cu_seqlens_k, (sequences + 1,), INDICES, device)
        if keys.shape[0] != 1:
            raise ValueError(f"cu_seqlens_k needs {keys_name} packed in a batch of 1, not {keys.shape[0]}")
    elif keys.shape[0] != sequences:
        raise ValueError(f"{keys_name} holds {keys.shape[0]} sequences, but q has {sequences}")
    if seq_lens is not None:
        expect("seq_lens", seq_lens, (sequences,), INDICES, device)
    if seq_starts is not None:
        expect("seq_starts", seq_starts, (sequences,), INDICES, device)
    if positions is not None:
        expect("positions", positions, q.shape[:2], INDICES, device)


def check_layout_values(
    q: Tensor,
    keys: Tensor,
    page_table: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    positions: Tensor | None,
    causal: bool,
) -> None:
    (batch, tokens, *_), (pages, page_size, *_) = q.shape, keys.shape
    queries = [tokens] * batch if cu_seqlens is None else range_lengths("cu_seqlens", cu_seqlens, tokens)
    if cu_seqlens_k is not None:
        room = range_lengths("cu_seqlens_k", cu_seqlens_k, page_size)
    else:
        room = [page_size * (1 if page_table is None else page_table.shape[1])] * len(queries)
    lengths = room if seq_lens is None else seq_lens.tolist()
    last_tokens_are_causal = causal and positions is None
    for n, length in enumerate(lengths):
        if not 0 <= length <= room[n]:
            raise ValueError(f"seq_lens[{n}] is {length}, but the cache has room for 0 to {room[n]} tokens")
        if last_tokens_are_causal and 0 < length < queries[n]:
            raise ValueError(
                f"sequence {n} has {queries[n]} queries but {length} keys; seq_lens counts the new tokens too"
            )
    if seq_starts is not None:
        for n, start in enumerate(seq_starts.tolist()):
            if not 0 <= start <= room[n]:
                raise ValueError(f"seq_starts[{n}] is {start}, outside the cache's 0 to {room[n]} rows")
    if positions is not None:
        _check_positions(positions.tolist(), queries, lengths)
    if page_table is not None:
        _check_pages(page_table, lengths, pages, page_size)


def _check_positions(rows: list[list[int]], queries: list[int], lengths: list[int]) -> None:
    if len(rows) != len(lengths):  # packed
        rows = [rows[0][end - count : end] for count, end in zip(queries, accumulate(queries))]
    for own, length in zip(rows, lengths):
        # Padding queries have position 0, even in a sequence with no keys.
        if own and not 0 <= min(own) <= max(own) < (length or 1):
            bad = min(own) if min(own) < 0 else max(own)
            raise ValueError(f"positions holds {bad}, outside its sequence's seq_lens of {length}")


def _check_pages(page_table: Tensor, lengths: list[int], pages: int, page_size: int) -> None:
    if page_table.numel() <= _FEW_PAGES:
        used = [row[: -(-length // page_size)] for row, length in zip(page_table.tolist(), lengths)]
        if all(min(row) >= 0 and max(row) < pages for row in used if row):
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


def sequence_keys(
    n: int, keys: Tensor, page_table: Tensor | None, seq_lens: Tensor | None, cu_seqlens_k: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The page and row of each of sequence `n`'s keys, for code that walks sequences on the host."""
    page_size = keys.shape[1]
    first, end = (0, page_size) if cu_seqlens_k is None else cu_seqlens_k[n : n + 2].tolist()
    rows = torch.arange(end - first if seq_lens is None else int(seq_lens[n]), device=keys.device)
    if page_table is not None:
        return page_table[n, rows // page_size].long(), rows % page_size
    return torch.full_like(rows, n if cu_seqlens_k is None else 0), rows + first


def visible_keys(
    n: int,
    span: tuple[int, slice],
    keys: Tensor,
    seq_starts: Tensor | None,
    positions: Tensor | None,
    window: int,
    causal: bool,
) -> Tensor:
    """A [queries, keys] mask of what sequence `n` sees, given a tensor with one entry for each key."""
    length, queries = len(keys), span[1].stop - span[1].start
    key = torch.arange(length, device=keys.device)
    position = torch.arange(length - queries, length).to(key) if positions is None else positions[span]
    distance = position[:, None] - key
    visible = (key >= (0 if seq_starts is None else seq_starts[n])).expand(queries, length)
    if causal:
        visible = visible & (distance >= 0)
    return visible & (distance < window) if window else visible
