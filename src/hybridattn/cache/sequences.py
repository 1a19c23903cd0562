"""The live sequences, as arrays with a row for each, so that a batch is planned without a Python loop."""

from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from itertools import chain, count
from typing import Any

import numpy as np
from torch import Tensor

from hybridattn.cache.errors import OutOfPagesError, OutOfSlotsError
from hybridattn.cache.prefix import PagePool
from hybridattn.cache.tensors import Storage

Tokens = Collection[int] | Tensor | np.ndarray


def read_tokens(runs: Iterable[Tokens]) -> tuple[np.ndarray, np.ndarray]:
    """Runs of token ids, end to end, and the length of each."""
    lists: list[Any] = [
        run if type(run) is list or not hasattr(run, "tolist") else run.tolist() for run in runs
    ]
    try:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return np.frombuffer(array("i", list(chain.from_iterable(lists))), np.int32), lengths
    except (TypeError, OverflowError) as error:
        raise type(error)(f"tokens must be flat lists, arrays or tensors of 32-bit ids: {error}") from None


class Sequences:
    """Each sequence's pages and slots."""

    def __init__(self, capacity: int, pool: PagePool, storage: Storage) -> None:
        pages, self.page_size = pool.tokens.shape
        self._pool, self._storage = pool, storage
        self._ids = count()
        self.free_rows = list(reversed(range(capacity)))
        self.rows: dict[int, int] = {}
        self.lost: set[int] = set()  # A step failed after it had changed these sequences' states.
        self.namespaces: list[Hashable] = [None] * capacity
        self.lengths = np.zeros(capacity, np.int64)
        self.writable = np.zeros(capacity, np.int64)  # a length that is known to need no new or copied page
        self.table = np.zeros((capacity, pages + 1), np.int32)
        self.slots = np.arange(capacity, dtype=np.int32)
        self.drafts = np.zeros(capacity, np.int64)  # how many of the last tokens can be rolled back
        self.spare_slots = self.slots + capacity  # the state before those tokens
        self.landmarks: list[tuple[int, ...]] = [()] * capacity  # lengths at which a checkpoint is wanted
        self.latest_checkpoint = [-1] * capacity  # a page

    def add(self, pages: list[int], length: int, namespace: Hashable) -> tuple[int, int]:
        """Returns the new sequence's id and row."""
        if not self.free_rows:
            raise OutOfSlotsError(f"the cache already holds its max_sequences of {len(self.rows)}")
        sequence, row = next(self._ids), self.free_rows.pop()
        self.rows[sequence] = row
        self._pool.hold(pages)
        self.table[row, : len(pages)] = pages
        self.lengths[row], self.drafts[row], self.namespaces[row] = length, 0, namespace
        self.landmarks[row], self.latest_checkpoint[row] = (), -1
        return sequence, row

    def fork(self, source: int) -> int:
        """Returns the id of a copy of the row `source`."""
        fork, row = self.add(self.pages(source), self.lengths.item(source), self.namespaces[source])
        self.landmarks[row], self.writable[source] = self.landmarks[source], 0
        self._storage.copy_slot(self.slots.item(source), self.slots.item(row))
        if self.drafts[source]:
            self.drafts[row] = self.drafts[source]
            self._storage.copy_slot(self.spare_slots.item(source), self.spare_slots.item(row))
            self._storage.copy_drafts(source, row)
        return fork

    def remove(self, sequence: int) -> None:
        self.lost.discard(sequence)
        (row,) = self.find([sequence])
        self.truncate(row, 0)
        self.free_rows.append(self.rows.pop(sequence))

    def find(self, sequences: Collection[int]) -> list[int]:
        if self.lost and not self.lost.isdisjoint(sequences):
            lost = min(self.lost.intersection(sequences))
            raise RuntimeError(f"sequence {lost} lost its state in a step that failed halfway; free it")
        try:
            return [self.rows[sequence] for sequence in sequences]
        except KeyError as error:
            raise KeyError(f"the cache holds no sequence {error}") from None

    def page_count(self, length: Any) -> Any:
        return (length + (self.page_size - 1)) // self.page_size

    def pages(self, row: int) -> list[int]:
        return self.table[row, : self.page_count(self.lengths[row])].tolist()

    def truncate(self, row: int, length: int, *, held_length: int | None = None) -> None:
        pool, kept = self._pool, self.page_count(length)
        held = self.page_count(self.lengths.item(row) if held_length is None else held_length)
        if kept < held:
            pool.release(self.table[row, kept:held].tolist())
            self.table[row, kept:held] = 0
        tail = self.table.item(row, kept - 1)
        shared = pool.holders.item(tail) > 1 or pool.published.item(tail)
        self.lengths[row], self.writable[row] = length, 0 if shared else kept * self.page_size

    def make_room(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """Gives each row pages of its own for the tokens up to its end, or raises and changes nothing."""
        pool, table = self._pool, self.table
        tails, gaps = [], []
        for n in (ends > self.writable[rows]).nonzero()[0].tolist():
            row = rows.item(n)
            length, needed = self.lengths.item(row), self.page_count(ends.item(n))
            index, used = divmod(length, self.page_size)
            if used:
                tails.append((row, index, used, table.item(row, index)))
            gaps.append((row, range(self.page_count(length), needed)))
        wanted, room = sum(len(gap) for _, gap in gaps), len(pool.free) + len(pool.idle)
        if tails:
            # Where all holders of a page write to it, the last of them keeps it.
            writers = Counter(page for *_, page in tails)
            wanted += sum(min(number, pool.holders.item(page) - 1) for page, number in writers.items())
        if wanted > room:
            raise OutOfPagesError(f"the step needs {wanted} more pages, but {room} are free or evictable")
        for row, index, _, page in tails:
            if pool.holders[page] > 1:
                table[row, index] = copy = pool.take()
                pool.tokens[copy] = pool.tokens[page]
                self._storage.copy_page(page, copy)
                pool.release([page])
            elif pool.published[page]:
                pool.withdraw(page)
        for row, gap in gaps:
            for index in gap:
                table[row, index] = pool.take()
            self.writable[row] = gap.stop * self.page_size

    def publish(self, row: int, start: int, end: int) -> None:
        """Offers the pages that the tokens from `start` to `end` filled to later sequences."""
        pages = self.table[row]
        for index in range(start // self.page_size, end // self.page_size):
            parent = int(pages[index - 1]) if index else None
            pages[index] = self._pool.publish(int(pages[index]), parent, self.namespaces[row])
