"""Split-KV: how a sequence's keys are cut, and which program takes which cut.

A sequence's own sizes fix the order of its sums, so its bits are the same in any batch. Its keys are cut into
*splits*, each with a softmax of its own. Four consecutive splits form a *run*. The splits of each run are
merged first, and then the runs.

The batch decides only who does that. In a large one a program takes a whole run and merges it, which leaves a
quarter as many results to merge later. In a small one each split has a program. If those still leave half of
the GPU idle, Hopper's kernel gives each split two, which sum half of the channels each.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.batches import find_sequence
from hybridattn.backends.triton.launch import cdiv
from hybridattn.backends.triton.tracing import untraced
from hybridattn.backends.triton.views import unseal
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.rows.triton.source import Sequence, Source, open_sequence
from hybridattn.ops.rows.triton.visibility import Sight, entries_of_sequence

RUN = tl.constexpr(4)  # splits
FEW_QUERIES = tl.constexpr(16)  # A sequence with no more is decoded.
# A *short prefill* has no more queries, and more entries. It is split too, but in the tiles of a prefill.
SHORT_PREFILL, LONG_CACHE = tl.constexpr(64), tl.constexpr(2048)

_DECODED_PARTS = tl.constexpr(128)  # the most results of one decoded sequence: its queries times its splits
# A split writes a result for each row of its tile. From so many rows on, it takes so many keys to repay that.
_FULL_TILE, _SHORTEST_FULL_SPLIT = tl.constexpr(64), tl.constexpr(1024)
_MERGING_PROGRAMS = 2048  # Beyond these, each takes several heads and queries in turn.


class Wave(NamedTuple):
    """The sequences of one launch. All fields are sealed."""

    first: Any
    prefills: Any  # 1 for short prefills, and 0 for decoding
    by_token: Any  # 1 if `first` counts every 17th token of a packed batch, and 0 if it counts sequences
    # Counted over its tiles of queries, a sequence with no more runs has a program for each split,
    few_runs: Any
    few_splits: Any  # and one with no more splits has two.


class Cut(NamedTuple):
    """How one sequence is cut."""

    first: Any  # its first entry
    size: Any  # the entries in a split
    splits: Any
    query_tiles: Any
    share: Any  # the splits that a program takes: 1 or `RUN`
    is_halved: Any  # whether two programs share each split


@untraced
@lru_cache(maxsize=1024)
def size_waves(
    tiling: Tiling, prefills: bool, sequences: int, queries: int, entries: int, most_parts: int
) -> tuple[int, ...]:
    """Bounds for sequences of at most so many queries and entries. Each finds its own `Cut` on the device.

    Returns a wave's sequences, `few_runs` and `few_splits`. Then come, for each sequence, its room for
    results of splits (or 0), its programs for each block of heads, and its merging programs (or 0).
    `most_parts` is how many such results the scratch holds.
    """
    queries = min(queries, SHORT_PREFILL.value if prefills else FEW_QUERIES.value)
    splits, tiles = (
        min(cdiv(entries, tiling.shortest_split), tiling.most_splits),
        cdiv(queries, tiling.tokens),
    )
    room, wave, runs = 0, sequences, cdiv(splits, RUN.value)
    if splits > 1:
        room = min(queries * splits, tiling.most_splits * tiling.tokens if prefills else _DECODED_PARTS.value)
        wave = cdiv(sequences, cdiv(sequences, max(1, most_parts // room)))
    groups = wave * tiling.head_blocks * tiling.slabs
    few_runs, few_splits = tiling.few_programs // groups, tiling.halved_programs // groups
    by_run = min(tiles * runs, tiling.most_splits // RUN.value + tiles)
    by_split = min(tiles * splits, tiling.most_splits, few_runs * RUN.value)
    tasks = max(tiles, by_run, by_split, 2 * min(tiles * max(splits, 1), few_splits))
    merges = splits > (1 if few_runs else RUN.value)
    mergers = min(queries * tiling.heads, cdiv(_MERGING_PROGRAMS, wave)) if merges else 0
    return wave, few_runs, few_splits, room, tasks, mergers


@triton.jit
def is_short_prefill(sight: Sight, sequence: Sequence) -> tl.tensor:
    """Whether it has too few queries to fill a GPU, and enough keys to split."""
    first, end = entries_of_sequence(sight, sequence)
    few = (sequence.queries > FEW_QUERIES) & (sequence.queries <= SHORT_PREFILL)
    return few & (end - first > LONG_CACHE)


@triton.jit
def open_in_wave(source: Source, sight: Sight, wave: Wave, in_wave: tl.tensor) -> tl.tuple:
    """A wave's sequence, and whether it is this launch's to serve."""
    number, owned = unseal(wave.first) + in_wave, in_wave >= 0
    if source.queries.bounds is not None:
        token = number * (FEW_QUERIES + 1)  # Every prefill holds such a token, and its first one finds it.
        if unseal(wave.by_token) != 0:
            number = find_sequence(source.queries, 0, token)
    sequence = open_sequence(source, number)
    if source.queries.bounds is not None:
        own_token = token - sequence.query_row
        owned = (unseal(wave.by_token) == 0) | ((own_token >= 0) & (own_token <= FEW_QUERIES))
    prefilled, decoded = is_short_prefill(sight, sequence), sequence.queries <= FEW_QUERIES
    return sequence, owned & tl.where(unseal(wave.prefills) != 0, prefilled, decoded)


@triton.jit
def cut_keys(sight: Sight, sequence: Sequence, wave: Wave, tiling: Tiling) -> Cut:
    first, end = entries_of_sequence(sight, sequence)
    queries = tl.maximum(sequence.queries, 1)
    query_tiles = (queries - 1) // tiling.tokens + 1
    most = tiling.most_splits // query_tiles
    if queries <= FEW_QUERIES:
        most = tl.minimum(most, _DECODED_PARTS // queries)
    size = tl.maximum(
        tl.cdiv(end - first, tl.maximum(most, 1) * tiling.keys) * tiling.keys, tiling.shortest_split
    )
    if tl.minimum(queries, tiling.tokens) * tiling.tile_heads >= _FULL_TILE:
        size = tl.maximum(size, _SHORTEST_FULL_SPLIT)
    splits = tl.maximum((end - first - 1) // size + 1, 1)
    is_small_batch = query_tiles * tl.cdiv(splits, RUN) <= unseal(wave.few_runs)
    is_halved = query_tiles * splits <= unseal(wave.few_splits)
    return Cut(first, size, splits, query_tiles, tl.where(is_small_batch, 1, RUN), is_halved)
