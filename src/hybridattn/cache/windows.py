"""Where the rows of a window lie: in a ring of pages for each sequence, so that old rows take no memory.

A window's tensors hold the rings, then spare pages, then each checkpoint's copy of its window. Page `p` of a
sequence lies at place `p % ring` of its ring. In a long step, the last tokens would overwrite rows that the
first queries still need. So pages that do not fit go to spare ones, and are copied into the ring when the
step commits (the *homecoming*). A step thus destroys nothing that an undo would need.
"""

from typing import NamedTuple

import numpy as np


class Copies(NamedTuple):
    """Pages or slots to copy, one to one."""

    sources: list[int]
    targets: list[int]


class Rings:
    """The pages of all rows that have one window."""

    def __init__(self, window: int, page_size: int, max_drafts: int, sequences: int, spare: int) -> None:
        self.page_size, self.spare = page_size, spare
        self._history = window - 1 + max_drafts  # tokens before a sequence's end that a query can still see
        # The history can start in mid-page, and a step of less than a page always fits behind it.
        self.ring = -(-self._history // page_size) + 2
        self.saved = -(-(window - 1) // page_size)
        self.first_spare = sequences * self.ring

    def page_count(self, checkpoints: int) -> int:
        return self.first_spare + self.spare + checkpoints * self.saved

    def visible(self, start: int, end: int) -> range:
        """The pages of a sequence that matter while it grows from `start` to `end` tokens."""
        return range(max(start - self._history, 0) // self.page_size, -(-end // self.page_size))

    def home(self, row: int, pages: range) -> list[int]:
        return [row * self.ring + page % self.ring for page in pages]

    def checkpoint(self, number: int, length: int) -> tuple[range, list[int]]:
        """The pages of a sequence that its checkpoint at `length` keeps, and where."""
        end, first = length // self.page_size, self.page_count(number)
        pages = range(max(end - self.saved, 0), end)
        return pages, list(range(first, first + len(pages)))


class WindowStep:
    """Where one step finds the rows of one window.

    Attributes:
        table: [N,pages].
        borrowed: 0, or the size of the tensors in which the step must run, since spare pages are too few.
        loads: what to copy to those tensors first.
    """

    def __init__(
        self, rings: Rings, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, width: int
    ) -> None:
        self._rings = rings
        self.table = (rows * rings.ring).astype(np.int32)[:, None] + np.arange(
            width, dtype=np.int32
        ) % rings.ring
        self.borrowed, self.loads, self.homecoming = 0, Copies([], []), Copies([], [])
        long = (ends - starts >= rings.page_size).nonzero()[0].tolist()
        away = {n: rings.visible(starts.item(n), ends.item(n))[rings.ring :] for n in long}
        place = rings.first_spare
        if sum(map(len, away.values())) > rings.spare:
            away = {n: rings.visible(starts.item(n), ends.item(n)) for n in range(len(rows))}
            self.table[:], self.borrowed, place = 0, sum(map(len, away.values())), 0
        for n, pages in away.items():
            row, start, end = rows.item(n), starts.item(n), ends.item(n)
            self.table[n, pages.start : pages.stop] = range(place, place + len(pages))
            place += len(pages)
            old = range(pages.start, -(-start // rings.page_size))
            self.loads.sources.extend(rings.home(row, old))
            self.loads.targets.extend(self._places(n, old))
            first_written = max(pages.start, start // rings.page_size)
            kept = range(max(first_written, rings.visible(end, end).start), pages.stop)
            self.homecoming.sources.extend(self._places(n, kept))
            self.homecoming.targets.extend(rings.home(row, kept))

    def save(self, n: int, checkpoint: int, length: int) -> Copies:
        """The copies that save sequence `n`'s window at `length` to a checkpoint, before the homecoming."""
        pages, targets = self._rings.checkpoint(checkpoint, length)
        return Copies(self._places(n, pages), targets)

    def _places(self, n: int, pages: range) -> list[int]:
        return self.table[n, pages.start : pages.stop].tolist()
