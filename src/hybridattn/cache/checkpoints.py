"""Checkpoints: saved states and windows from which later requests resume, and their eviction policy."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hybridattn.cache.free_list import FreeList
from hybridattn.cache.wishes import ANCHOR, BET, LIKELY, Fork, Openers, Wish, anchor_of, prompt_wishes

_SHARED = 2  # A checkpoint that this many prompts have continued from is shared, so no turn demotes it.


@dataclass(slots=True)
class _Checkpoint:
    slot: int
    rank: int
    provisional: bool
    owner: int | None  # the row of a live sequence that took it or resumed from it
    continuations: int  # prompts that resumed here and then took an anchor of their own


def default_count(sequences: int, pages: int, checkpoint_bytes: int) -> int:
    """Two for each live sequence. Waiting conversations need some too, so up to a GiB goes to more."""
    waiting = min(pages // 4, 16 * max(sequences, 4), 2**30 // max(checkpoint_bytes, 1))
    return max(2 * sequences, waiting)


class Checkpoints:
    """Slots that hold a sequence's states and windows at the end of a page."""

    def __init__(self, slots: range, page_size: int, interval: int) -> None:
        self.capacity, self.page_size, self.interval = len(slots), page_size, interval
        self.free = FreeList(slots)
        self._openers = Openers()
        self._at: dict[int, _Checkpoint] = {}  # by page
        # Eviction queues of pages, next victim first, keyed by rank and by whether a live sequence owns them.
        self._queues: dict[tuple[int, bool], OrderedDict[int, None]] = {
            (rank, owned): OrderedDict() for rank in (BET, LIKELY, ANCHOR) for owned in (False, True)
        }

    def __len__(self) -> int:
        return len(self._at)

    def __contains__(self, page: int) -> bool:
        return page in self._at

    def slot(self, page: int) -> int:
        return self._at[page].slot

    def plan_prompt(
        self, row: int, prompt: np.ndarray, namespace: Hashable, reused: Sequence[int], fork: Fork
    ) -> dict[int, Wish]:
        """Ranks the checkpoints on a new prompt's `reused` pages. Returns those to take, by length."""
        length, page_size = len(prompt), self.page_size
        if length < page_size:
            return {}
        anchor = anchor_of(length, self._openers.measure(prompt, namespace), page_size)
        if reused:
            self._go_on(row, reused, anchor)
        wishes = prompt_wishes(length, anchor, fork, page_size, self.interval)
        return {pages * page_size: wish for pages, wish in wishes.items() if pages > len(reused)}

    def _go_on(self, row: int, reused: Sequence[int], anchor: int) -> None:
        """Demotes the checkpoints that a new turn supersedes to the front of the next lower rank's queue."""
        found = [(pages, page) for pages, page in enumerate(reused, 1) if page in self._at]
        resumed, advancing = self._at[reused[-1]], anchor > len(reused)
        resumed.provisional = False
        if advancing:
            resumed.continuations += 1
        else:  # A repeated or short turn takes no anchor of its own, and adopts one.
            anchor = max((pages for pages, _ in found if pages <= anchor), default=found[0][0])
        for pages, page in found:
            checkpoint = self._at[page]
            if pages == anchor or checkpoint.continuations >= _SHARED:
                self._claim(page, row, ANCHOR)
            elif checkpoint.owner is not None:
                continue
            elif checkpoint is resumed:  # An edit of this turn resumes here again.
                self._move(page, LIKELY, None)
            elif checkpoint.rank > (BET if advancing else LIKELY):
                self._move(page, checkpoint.rank - 1, None).move_to_end(page, last=False)

    def reserve(self, rank: int) -> int | None:
        """A slot for `add`, if a checkpoint of this rank can have one."""
        if self.free:
            return self.free.take()
        queues = self._queues
        likely, anchors, own_anchors = queues[LIKELY, False], queues[ANCHOR, False], queues[ANCHOR, True]
        rest = self.capacity - len(anchors) - len(own_anchors)
        # Higher ranks have quotas. Otherwise ended conversations would keep lower ranks out for good.
        victims = (len(likely) > rest - rest // 4 and likely) or queues[BET, False]
        if not victims and rank >= LIKELY:
            victims = (rest < self.capacity // 8 and anchors) or likely or queues[LIKELY, True]
        if not victims and rank == ANCHOR:
            victims = anchors or own_anchors
        return self._remove(next(iter(victims))) if victims else None

    def add(self, page: int, slot: int, row: int, wish: Wish) -> None:
        earlier = self._at.get(page)
        if earlier is None:
            owner = None if wish.rank == BET else row
            checkpoint = _Checkpoint(slot, wish.rank, wish.provisional, owner, _SHARED * wish.shared)
            self._at[page] = checkpoint
            self._queue(checkpoint)[page] = None
        elif earlier.slot != slot:  # Another sequence has already saved this prefix.
            self.free.give_back(slot)
            if wish.rank > BET:
                provisional = wish.provisional and earlier.rank == BET
                self._claim(page, row, max(wish.rank, earlier.rank))
                earlier.provisional = provisional

    def outgrow(self, page: int, row: int) -> None:
        """Demotes the provisional checkpoint at `page`: the sequence in `row` has filled a later page."""
        checkpoint = self._at.get(page)
        if checkpoint is not None and checkpoint.provisional and checkpoint.owner == row:
            self._move(page, BET, None)

    def disown(self, row: int) -> None:
        for rank in LIKELY, ANCHOR:
            for page in [page for page in self._queues[rank, True] if self._at[page].owner == row]:
                self._move(page, rank, None)

    def discard(self, page: int) -> None:
        if page in self._at:
            self.free.give_back(self._remove(page))

    def recount(self, published: Container[int], rows: Container[int]) -> None:
        self._at = {page: checkpoint for page, checkpoint in self._at.items() if page in published}
        self.free.recount({checkpoint.slot for checkpoint in self._at.values()})
        order = [page for queue in self._queues.values() for page in queue if page in self._at]
        queues: dict[tuple[int, bool], OrderedDict[int, None]] = {key: OrderedDict() for key in self._queues}
        for page in (*order, *self._at):
            checkpoint = self._at[page]
            if checkpoint.owner not in rows or checkpoint.rank == BET:
                checkpoint.owner = None
            queues[checkpoint.rank, checkpoint.owner is not None][page] = None
        self._queues = queues

    def _claim(self, page: int, row: int, rank: int) -> None:
        checkpoint = self._at[page]
        checkpoint.provisional = False
        if checkpoint.owner is None:
            self._move(page, rank, row)
        else:
            self._move(page, max(rank, checkpoint.rank), checkpoint.owner)

    def _move(self, page: int, rank: int, owner: int | None) -> OrderedDict[int, None]:
        """Puts a checkpoint at the end of a queue, which is returned."""
        checkpoint = self._at[page]
        del self._queue(checkpoint)[page]
        checkpoint.rank, checkpoint.owner = rank, owner
        queue = self._queue(checkpoint)
        queue[page] = None
        return queue

    def _remove(self, page: int) -> int:
        checkpoint = self._at.pop(page)
        del self._queue(checkpoint)[page]
        return checkpoint.slot

    def _queue(self, checkpoint: _Checkpoint) -> OrderedDict[int, None]:
        return self._queues[checkpoint.rank, checkpoint.owner is not None]
