"""Who holds which page, and the tree of prefixes that outlive their sequences."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, slots=True)
class Prefix:
    """A full page and everything before it."""

    page: int
    key: Hashable  # The page's tokens themselves, so that finding a child compares them.
    siblings: dict[Hashable, "Prefix"]
    children: dict[Hashable, "Prefix"] = field(default_factory=dict)


class Checkpoints:
    """State slots that hold the recurrent state at the end of a page.

    Wanted checkpoints lie where a later request is likely to resume. The others are bets: they go first,
    and never displace a wanted one. Within each class, the least recently used goes first. A provisional
    checkpoint is wanted only until its sequence takes a later one, unless a request has used it by then.
    """

    def __init__(self, slots: range) -> None:
        self.free = list(reversed(slots))
        self._wanted: OrderedDict[int, int] = OrderedDict()  # page -> slot, oldest first
        self._bets: OrderedDict[int, int] = OrderedDict()
        self._provisional: set[int] = set()

    def __len__(self) -> int:
        return len(self._wanted) + len(self._bets)

    def __contains__(self, page: int) -> bool:
        return page in self._wanted or page in self._bets

    def reserve(self, *, wanted: bool) -> int | None:
        """A slot for `add`, if one can be had."""
        if self.free:
            return self.free.pop()
        victims = self._bets or (self._wanted if wanted else None)
        return self._pop(next(iter(victims))) if victims else None

    def add(self, page: int, slot: int, *, wanted: bool, provisional: bool) -> None:
        if page in self._wanted:  # Another sequence has come the same way.
            wanted, provisional = True, False
        self.discard(page)
        (self._wanted if wanted else self._bets)[page] = slot
        if provisional:
            self._provisional.add(page)

    def use(self, page: int) -> int:
        slot = self._wanted[page] = self._pop(page)
        return slot

    def supersede(self, page: int) -> None:
        if page in self._provisional:
            self._bets[page] = self._pop(page)

    def discard(self, page: int) -> None:
        if page in self:
            self.free.append(self._pop(page))

    def _pop(self, page: int) -> int:
        self._provisional.discard(page)
        return self._bets.pop(page) if page in self._bets else self._wanted.pop(page)


class PagePool:
    """Pages are free, held by sequences, or idle: full, unheld, and kept for reuse until room is needed.

    Whoever holds a page holds all pages before it and lets go from the end. So the oldest idle page is
    always a leaf of the tree.
    """

    def __init__(self, pages: int, page_size: int, checkpoints: Checkpoints) -> None:
        self.tokens = np.zeros((pages, page_size), np.int32)
        self.holders = np.zeros(pages, np.int32)
        self.published = np.zeros(pages, bool)
        self.free = list(reversed(range(pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self._prefixes: dict[int, Prefix] = {}
        self._first_pages: dict[Hashable, Prefix] = {}
        self._checkpoints = checkpoints

    def take(self) -> int:
        if not self.free:
            self.evict(1)
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self.idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if self.published[page]:
                self.idle[page] = None
            else:
                self.free.append(page)

    def evict(self, pages: int) -> None:
        for _ in range(pages):
            self.withdraw(next(iter(self.idle)))

    def match(self, tokens: list[int], namespace: Hashable) -> list[int]:
        """The published pages that spell the start of `tokens`."""
        pages: list[int] = []
        children, page_size = self._first_pages, self.tokens.shape[1]
        for start in range(0, len(tokens) - page_size + 1, page_size):
            prefix = children.get((namespace, *tokens[start : start + page_size]))
            if prefix is None:
                break
            pages.append(prefix.page)
            children = prefix.children
        return pages

    def publish(self, page: int, parent: int | None, namespace: Hashable) -> int:
        """Makes a page that just filled findable. If it has a twin, its holder is moved to that one."""
        siblings = self._first_pages if parent is None else self._prefixes[parent].children
        key = (namespace, *self.tokens[page].tolist())
        twin = siblings.get(key)
        if twin is not None:
            self.hold([twin.page])
            self.release([page])
            return twin.page
        siblings[key] = self._prefixes[page] = Prefix(page, key, siblings)
        self.published[page] = True
        return page

    def withdraw(self, page: int) -> None:
        """Takes a page and all that follow it out of the tree."""
        pending = [self._prefixes[page]]
        del pending[0].siblings[pending[0].key]
        while pending:
            prefix = pending.pop()
            pending += prefix.children.values()
            del self._prefixes[prefix.page]
            self.published[prefix.page] = False
            self._checkpoints.discard(prefix.page)
            if prefix.page in self.idle:
                del self.idle[prefix.page]
                self.free.append(prefix.page)
