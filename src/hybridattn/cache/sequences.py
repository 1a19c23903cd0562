"""The live sequences, as arrays with a row for each, so that a batch is planned without a Python loop."""

from array import array
from collections.abc import Collection, Hashable, Iterable
from itertools import chain, count
from typing import Any

import numpy as np
from torch import Tensor

from hybridattn.cache.errors import OutOfPagesError, OutOfSlotsError
from hybridattn.cache.prefix import PagePool
from hybridattn.cache.storage import Storage

Tokens = Collection[int] | Tensor | np.ndarray


def read_tokens(runs: Iterable[Tokens]) -> tuple[np.ndarray, np.ndarray]:
    """Runs of token ids, end to end, and the length of each."""
    lists: list[Any] = [run.tolist() if hasattr(run, "tolist") else run for run in runs]
    try:
        lengths = np.array(list(map(len, lists)), np.int64)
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
        held = self.lengths[row] if held_length is None else held_length
        surplus = self.table[row, self.page_count(length) : self.page_count(held)]
        self._pool.release(surplus.tolist())
        surplus[:] = 0
        self.lengths[row] = length

    def make_room(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        """Gives each row pages of its own from `starts` to `ends`, or raises and changes nothing."""
        pool, table = self._pool, self.table
        tail_index, used = np.divmod(starts, self.page_size)
        tails = table[rows, tail_index]
        shared = ((used > 0) & ((pool.holders[tails] > 1) | pool.published[tails])).nonzero()[0].tolist()
        held, needed = self.page_count(starts), self.page_count(ends)
        growing = (needed > held).nonzero()[0].tolist()
        if not (shared or growing):
            return
        # Where all holders of a page write to it, the last of them keeps it.
        writers = tails[shared].tolist()
        kept = sum(writers.count(page) == pool.holders[page] for page in set(writers))
        wanted, room = int((needed - held).sum() + len(writers) - kept), len(pool.free) + len(pool.idle)
        if wanted > room:
            raise OutOfPagesError(f"the step needs {wanted} more pages, but {room} are free or evictable")
        for n, page in zip(shared, writers):
            if pool.holders[page] > 1:
                table[rows[n], tail_index[n]] = copy = pool.take()
                pool.tokens[copy] = pool.tokens[page]
                self._storage.copy_page(page, copy, int(used[n]))
                pool.release([page])
            elif pool.published[page]:
                pool.withdraw(page)
        for n in growing:
            for index in range(held[n], needed[n]):
                table[rows[n], index] = pool.take()

    def publish(self, row: int, start: int, end: int) -> None:
        """Offers the pages that the tokens from `start` to `end` filled to later sequences."""
        pages = self.table[row]
        for index in range(start // self.page_size, end // self.page_size):
            parent = int(pages[index - 1]) if index else None
            pages[index] = self._pool.publish(int(pages[index]), parent, self.namespaces[row])
