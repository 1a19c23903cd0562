"""How the CPU's workers share attention's gradient, so that no two of them add to the same row.

Key heads have rows of their own, and so have sequences outside a paged cache. Where those are too few to keep
the team busy, each is cut further, and the copies that this needs are summed at the end:

- A *stripe* takes some of the queries, and has its own copy of the keys' gradients.
- A *shard* takes some of the cache's rows, and has its own copy of the queries' gradients.
"""

from typing import NamedTuple

from hybridattn.ops.attention.records import Attention

FEWEST_ROWS = 64  # of a stripe
_FEWEST_KEYS = 64  # that a query meets in a shard
_MOST_COPIED_BYTES = 1 << 30
# Counted in multiply-adds: clearing and summing a byte of a copy, and calling PyTorch to do so.
_BYTE_COST, _CALL_COST = 5, 3 << 20


class Partition(NamedTuple):
    by_sequence: bool
    stripes: int
    shards: int
    clears: bool  # Each work item zeroes its own sums of the keys' gradients, just before it needs them.


def choose_partition(call: Attention, query_bytes: int, key_bytes: int, workers: int) -> Partition:
    """The cut with the least estimated time. The bytes are those of one float32 copy of the gradients."""
    q, key_heads = call.queries.main, call.keys.main.shape[2]
    by_sequence = call.layout.page_table is None and call.recent is None
    sizes = _tokens_and_keys(call) if workers > 1 and q.numel() else [(0, 0)]
    pairs = [tokens * keys for tokens, keys in sizes]
    width = sum(half.shape[3] for half in call.queries if half is not None)
    work = sum(pairs) * q.shape[2] * (3 * width + 2 * call.value_dim)
    stripes = shards = 1
    if work > _CALL_COST:
        items = key_heads * (sum(pairs) // max(pairs) if by_sequence else 1)  # as if each were the largest
        tokens, keys = max(sizes, key=lambda size: size[0] * size[1])
        rows = (tokens if by_sequence else q.shape[0] * q.shape[1]) * q.shape[2] // key_heads
        striped = _best_cut(work, items, workers, rows // FEWEST_ROWS, key_bytes)
        sharded = _best_cut(work, items, workers, keys // _FEWEST_KEYS, query_bytes)
        stripes, shards = (striped[1], 1) if striped <= sharded else (1, sharded[1])
    return Partition(by_sequence, stripes, shards, by_sequence and shards == 1 and key_bytes > 0)


def _tokens_and_keys(call: Attention) -> list[tuple[int, int]]:
    """For each sequence, its queries and about how many keys each of them meets."""
    (_, seq_lens, cu_seqlens, cu_seqlens_k), (batch, tokens) = call.layout, call.queries.main.shape[:2]
    queries = [tokens] * batch if cu_seqlens is None else cu_seqlens.diff().tolist()
    if seq_lens is None and cu_seqlens_k is not None:
        seq_lens = cu_seqlens_k.diff()
    lengths = [call.keys.main.shape[1]] * len(queries) if seq_lens is None else seq_lens.tolist()
    indices, most = call.selection.indices, call.visibility.window or max(lengths)
    if indices is not None:
        most = min(most, indices.shape[-1] * call.selection.block_size)
    recent = 0 if call.recent is None else call.recent.window
    return [(count, min(length, most) + recent) for count, length in zip(queries, lengths)]


def _best_cut(work: int, items: int, workers: int, most_parts: int, copy_bytes: int) -> tuple[float, int]:
    """The least time that cutting each item gives, and the number of parts."""

    def time(parts: int) -> float:
        turns = -(-items * parts // workers)
        return work * turns / (items * parts) + (parts > 1) * (parts * copy_bytes * _BYTE_COST + _CALL_COST)

    most_parts = max(min(most_parts, workers, _MOST_COPIED_BYTES // (copy_bytes + 1)), 1)
    return min((time(parts), parts) for parts in range(1, most_parts + 1))
