"""Which keys a query sees: a range of its sequence's, and within that range perhaps a selection.

A kernel walks a list of *entries*. Without a selection, entry `n` is key `n`. With one, the entries are the
keys of the query's units, in the order in which they are listed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.views import at, constant, seal, unseal, view
from hybridattn.ops.rows.records import MOST_KEYS, Selection, Visibility
from hybridattn.ops.rows.triton.source import (
    Sequence,
    Source,
    clamp,
    open_sequence,
    place_keys,
    place_queries,
)
from hybridattn.ops.rows.triton.tiles import Place

_MOST_KEYS = tl.constexpr(MOST_KEYS)


class Sight(NamedTuple):
    """A `Visibility` and a `Selection` as kernels take them."""

    positions: Any
    seq_starts: Any
    indices: Any
    unit_starts: Any
    selected: Any  # sealed: the entries in a query's selection
    block_size: Any  # a constant, like all that follow
    causal: Any
    window: Any
    every: Any
    unfinished: Any


class QueryTile(NamedTuple):
    place: Place
    token: Any  # counted within the sequence
    low: Any  # Each row sees the keys from `low` to before `high`.
    high: Any


class KeyTile(NamedTuple):
    place: Place
    key: Any


class Walk(NamedTuple):
    """The entries from `first` to before `end`, among which keys from `low` to before `high` may count."""

    token: Any  # whose selection lists them
    first: Any
    end: Any
    low: Any
    high: Any


def sight_of(visibility: Visibility, selection: Selection) -> Sight:
    if selection.mask is not None:
        raise ValueError("backend 'triton' takes a selection as indices, not as a mask")
    return Sight(
        view(visibility.positions),
        view(visibility.seq_starts),
        view(selection.indices),
        view(selection.unit_starts),
        seal(count_selected(selection)),
        constant(selection.block_size),
        constant(visibility.causal),
        constant(min(visibility.window, MOST_KEYS)),
        constant(visibility.every),
        constant(selection.unfinished),
    )


def count_selected(selection: Selection) -> int:
    if selection.indices is None:
        return 0
    return (selection.indices.shape[-1] + int(selection.unfinished)) * selection.block_size


@triton.jit
def first_key(sight: Sight, sequence: Sequence) -> tl.tensor:
    """The first key behind the left padding."""
    start = sequence.length * 0
    if sight.seq_starts is not None:
        start = clamp(tl.load(at(sight.seq_starts, (sequence.number,))), 0, sequence.length)
    return start


@triton.jit
def visible_range(sight: Sight, sequence: Sequence, token: tl.tensor) -> tl.tuple:
    """The first key that each of a sequence's queries sees, and the key behind its last."""
    if sight.positions is None:
        position = sequence.length - sequence.queries + token
    else:
        pointers = at(sight.positions, (sequence.query_page, sequence.query_row + token))
        position = tl.load(pointers, token < sequence.queries, 0)
        if sight.every > 1:
            position = (position.to(tl.int64) + 1) // sight.every - 1
        position = clamp(position, -1, sequence.length)
    low, high = first_key(sight, sequence) + token * 0, sequence.length + token * 0
    if sight.causal:
        high = tl.minimum(position + 1, high)
    if sight.window > 0:
        low = tl.maximum(tl.maximum(position, 0) - (sight.window - 1), low)
    return low, high


@triton.jit
def queries_that_may_see(sight: Sight, sequence: Sequence, key: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """`visible_range` in reverse: a range of tokens with every query that sees one of `count` keys."""
    first, end = key * 0, sequence.queries
    if sight.positions is None:
        cached = sequence.length - sequence.queries
        if sight.causal:
            first = tl.maximum(key - cached, 0)
        if sight.window > 0:
            end = tl.minimum(key.to(tl.int64) - cached + count + sight.window - 1, end).to(tl.int32)
    return first, end


@triton.jit
def entries_of_sequence(sight: Sight, sequence: Sequence) -> tl.tuple:
    """A range of entries that holds all that any of a sequence's queries walks."""
    if sight.indices is not None:
        first, end = sequence.length * 0, unseal(sight.selected).to(tl.int32)
    elif sight.positions is None:
        first, end = visible_range(sight, sequence, sequence.length * 0)[0], sequence.length
    else:
        first, end = first_key(sight, sequence), sequence.length
    return first, end


@triton.jit
def open_queries(
    sight: Sight, sequence: Sequence, token: tl.tensor, head: tl.tensor, live: tl.tensor
) -> QueryTile:
    """Rows that are not live, or lie behind the sequence's last query, see nothing."""
    live = (token < sequence.queries) & live
    low, high = visible_range(sight, sequence, token)
    place = place_queries(sequence, token, head, live)
    return QueryTile(place, token, tl.where(live, low, _MOST_KEYS), tl.where(live, high, 0))


@triton.jit
def reopen(source: Source, sight: Sight, sequence: Sequence, queries: QueryTile) -> tl.tuple:
    """The same sequence and queries, as they meet another source of rows."""
    other = open_sequence(source, sequence.number)
    return other, open_queries(sight, other, queries.token, queries.place.head, queries.place.live)


@triton.jit
def walk_of(sight: Sight, queries: QueryTile, token: tl.tensor) -> Walk:
    """The entries that a tile of queries walks. Under a selection, all its rows belong to `token`."""
    low, high = tl.min(queries.low, 0), tl.max(queries.high, 0)
    first, end = low, high
    if sight.indices is not None:
        first, end = low * 0, tl.where(low < high, unseal(sight.selected).to(tl.int32), 0)
    return Walk(token, first, end, low, high)


@triton.jit
def _listed_units(
    sight: Sight, sequence: Sequence, walk: Walk, key_head: tl.tensor, place: tl.tensor, live: tl.tensor
) -> tl.tensor:
    page, row = sequence.query_page, sequence.query_row + walk.token
    if len(sight.indices.strides) == 4:
        pointers = at(sight.indices, (page, row, key_head, place))
    else:
        pointers = at(sight.indices, (page, row, place))
    return tl.load(pointers, live, -1)


@triton.jit
def keys_at(
    source: Source, sight: Sight, sequence: Sequence, walk: Walk, key_head: tl.tensor, entry: tl.tensor
) -> KeyTile:
    """The keys at some entries of a walk."""
    key, live = entry, entry < walk.end
    if sight.indices is not None:
        size: tl.constexpr = sight.block_size
        entry = entry.to(tl.uint32)
        end = walk.high  # counted from the start of unit 0
        if sight.unit_starts is not None:
            start = clamp(tl.load(at(sight.unit_starts, (sequence.number,))), 0, sequence.length)
            end = tl.maximum(end - start, 0)
        if sight.unfinished:  # That unit comes before the listed ones.
            place = (entry // size).to(tl.int32) - 1
            unit = _listed_units(sight, sequence, walk, key_head, place, live & (place >= 0))
            unit = tl.where(live & (place < 0), end // size, unit)
        else:
            unit = _listed_units(sight, sequence, walk, key_head, entry // size, live)
        live = (unit >= 0) & (unit < (end + size - 1) // size)
        key = tl.where(live, unit, 0).to(tl.int32) * size + (entry % size).to(tl.int32)
        if sight.unit_starts is not None:
            key += start
        live = live & (key >= walk.low) & (key < walk.high)
    return KeyTile(place_keys(source, sequence, key, key_head, live), key)


@triton.jit
def sees(sight: Sight, queries: QueryTile, keys: KeyTile, query_axis: tl.constexpr) -> tl.tensor:
    """A mask of which query sees which key, with queries along `query_axis`."""
    seen = tl.expand_dims(keys.place.live, query_axis)
    if sight.indices is None:  # Selected keys are live only inside their query's range.
        key = tl.expand_dims(keys.key, query_axis)
        seen = seen & (key < tl.expand_dims(queries.high, 1 - query_axis))
        if sight.window > 0:
            seen = seen & (key >= tl.expand_dims(queries.low, 1 - query_axis))
    return seen


@triton.jit
def drop_unseen(sight: Sight, queries: QueryTile, keys: KeyTile) -> KeyTile:
    """Windows at scattered positions leave gaps, whose rows may hold NaN and so must not be read."""
    live = keys.place.live
    if sight.positions is not None and sight.window > 0 and sight.indices is None:
        live = tl.max(sees(sight, queries, keys, 0).to(tl.int32), 0) > 0
    return KeyTile(Place(keys.place.page, keys.place.row, keys.place.head, live), keys.key)
