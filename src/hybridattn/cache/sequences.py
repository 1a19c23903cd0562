"""The live sequences, as arrays with a row for each, so that a batch is planned without a Python loop."""

from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hybridattn.cache.checkpoints import Checkpoints
from hybridattn.cache.errors import OutOfPagesError, OutOfSlotsError
from hybridattn.cache.free_list import FreeList
from hybridattn.cache.prefix import PagePool
from hybridattn.cache.wishes import Wish

Tokens = Collection[int] | Tensor | np.ndarray


def read_tokens(runs: Iterable[Tokens]) -> tuple[np.ndarray, list[int]]:
    """Runs of token ids, end to end, and the length of each."""
    lists: list[Any] = list(runs)
    if set(map(type, lists)) != {list}:
        lists = [run.tolist() if hasattr(run, "tolist") else run for run in lists]
    try:
        lengths = list(map(len, lists))
        return np.frombuffer(array("i", list(chain.from_iterable(lists))), np.int32), lengths
    except (TypeError, OverflowError) as error:
        raise type(error)(f"tokens must be flat lists, arrays or tensors of 32-bit ids: {error}") from None


def _look_up(values: dict[int, Any], keys: Collection[int]) -> list[Any]:
    # `itemgetter` is the fastest way, but returns no tuple for a single key.
    return list(itemgetter(*keys)(values)) if len(keys) > 1 else [values[key] for key in keys]


@dataclass(slots=True)
class Reuse:
    """What a sequence needs to publish its prefix for later ones."""

    namespace: Hashable
    wishes: dict[int, Wish]  # the checkpoints that its prompt asks for, by length
    prompt_length: int
    latest_checkpoint: int = -1  # a page


class Tail(NamedTuple):
    """A partly filled page that others can see, and that a sequence is about to write."""

    row: int
    page: int
    used: int


class Sequences:
    """Each sequence's length, pages and slots."""

    def __init__(self, capacity: int, pool: PagePool, checkpoints: Checkpoints) -> None:
        self.page_size, self.pool, self.checkpoints = pool.page_size, pool, checkpoints
        self._ids = count()
        self.free_rows = FreeList(range(capacity))
        self.rows: dict[int, int] = {}
        self.lost: set[int] = set()  # A step failed after it had changed these sequences' states.
        self.pages: dict[int, array[int]] = {}  # by row, as is all that follows
        self.reuse: dict[int, Reuse] = {}
        self.lengths = np.zeros(capacity, np.int64)
        self.writable = np.zeros(capacity, np.int64)  # a length that is known to need no new or copied page
        self.slots = np.arange(capacity, dtype=np.int32)
        self.drafts = np.zeros(capacity, np.int64)  # how many of the last tokens can be rolled back
        self.spare_slots = self.slots + capacity  # the state before those tokens

    def new_id(self) -> int:
        if not self.free_rows:
            raise OutOfSlotsError(f"the cache already holds its max_sequences of {len(self.rows)}")
        return next(self._ids)

    def add(self, sequence: int, pages: Collection[int], length: int, reuse: Reuse) -> int:
        """Returns the new sequence's row."""
        row = self.free_rows.take()
        self.pages[row], self.reuse[row] = array("i", pages), reuse
        self.lengths[row], self.drafts[row], self.writable[row] = length, 0, 0
        self.rows[sequence] = row
        self.pool.hold(pages)
        return row

    def remove(self, sequence: int) -> None:
        """Ends a sequence, if it still lives."""
        row = self.rows.pop(sequence, None)
        self.lost.discard(sequence)
        if row is not None:
            del self.reuse[row]
            self.pool.release(self.pages.pop(row))
            self.checkpoints.disown(row)
            self.free_rows.give_back(row)

    def lose(self, sequences: Collection[int]) -> None:
        self.lost.update(sequences)

    def find(self, sequences: Collection[int]) -> list[int]:
        if self.lost and not self.lost.isdisjoint(sequences):
            lost = min(self.lost.intersection(sequences))
            raise RuntimeError(f"sequence {lost} lost its state in a call that failed halfway; free it")
        try:
            return _look_up(self.rows, sequences)
        except KeyError as error:
            raise KeyError(f"the cache holds no sequence {error}") from None

    def page_count(self, length: Any) -> Any:
        return (length + (self.page_size - 1)) // self.page_size

    def page_table(self, rows: list[int], width: int) -> np.ndarray:
        """The pages of `rows`, filled up with zeros."""
        own = map(array.tobytes, _look_up(self.pages, rows))
        table = bytearray().join(map(bytes.ljust, own, repeat(4 * width), repeat(b"\0")))
        return np.ndarray((len(rows), width), np.int32, table)

    def truncate(self, row: int, length: int) -> None:
        pages, kept = self.pages[row], self.page_count(length)
        self.lengths[row] = length
        if kept < len(pages):
            self.pool.release(pages[kept:])
            del pages[kept:]
        self.writable[row] = kept * self.page_size if kept and self.pool.is_private(pages[-1]) else 0

    def plan_room(self, rows: np.ndarray, ends: np.ndarray) -> tuple[list[Tail], list[tuple[int, int]]]:
        """What `rows` need to grow to `ends`: shared tails to copy, and (row, page count) pairs.

        Raises:
            OutOfPagesError: eviction could not free enough pages.
        """
        pool, tails, short, wanted = self.pool, [], [], 0
        for n in (ends > self.writable[rows]).nonzero()[0].tolist():
            row, needed = rows.item(n), self.page_count(ends.item(n))
            pages, used = self.pages[row], self.lengths.item(row) % self.page_size
            if used and not pool.is_private(pages[-1]):
                tails.append(Tail(row, pages[-1], used))
            short.append((row, needed))
            wanted += needed - len(pages)
        if tails:
            # If all holders of a page write to it, the last in this order keeps it and the others copy it.
            # That holder has the most rows in the page, so it overwrites none that an undo would need.
            tails.sort(key=lambda tail: tail.used)
            writers = Counter(tail.page for tail in tails)
            wanted += sum(min(number, pool.holders[page] - 1) for page, number in writers.items())
        if wanted and wanted > (room := len(pool.free) + len(pool.idle)):
            raise OutOfPagesError(f"the step needs {wanted} more pages, but {room} are free or evictable")
        return tails, short

    def grow(self, row: int, page_count: int) -> None:
        pages = self.pages[row]
        while len(pages) < page_count:
            pages.append(self.pool.take())
        self.writable[row] = page_count * self.page_size

    def publish(self, row: int, start: int, end: int) -> None:
        """Offers the pages that the tokens from `start` to `end` filled to later sequences."""
        pages, namespace = self.pages[row], self.reuse[row].namespace
        for index in range(start // self.page_size, end // self.page_size):
            pages[index] = self.pool.publish(pages[index], pages[index - 1] if index else None, namespace)

    def recount(self) -> None:
        """Derives every tally, the pool's and the checkpoints' too, from the facts. See `journal`."""
        rows = set(self.rows.values())
        self.free_rows.recount(rows)
        self.lost.intersection_update(self.rows)
        self.pages = {row: self.pages[row] for row in rows}
        self.reuse = {row: self.reuse[row] for row in rows}
        self.writable[list(rows)] = 0
        self.pool.recount(chain.from_iterable(self.pages.values()))
        self.checkpoints.recount(self.pool.published, rows)
