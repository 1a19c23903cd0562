"""Reference-counted pages, and the prefix tree that keeps them after their sequences end."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hybridattn.cache.checkpoints import Checkpoints
from hybridattn.cache.free_list import FreeList


@dataclass(eq=False, slots=True)
class Prefix:
    """A full page and everything before it."""

    page: int
    key: Hashable  # The page's tokens themselves, so that finding a child compares them.
    siblings: dict[Hashable, "Prefix"]
    children: dict[Hashable, "Prefix"] = field(default_factory=dict)


class PagePool:
    """Pages are free, held by sequences, or idle: full, unheld, and kept for reuse until room is needed.

    Whoever holds a page holds all pages before it and lets go from the end. So the oldest idle page is
    always a leaf of the tree.
    """

    def __init__(self, pages: int, page_size: int, checkpoints: Checkpoints) -> None:
        self.capacity, self.page_size = pages, page_size
        self.tokens = np.zeros((0, page_size), np.int32)  # It grows with the highest page in use.
        self.holders: dict[int, int] = {}  # how many sequences hold each held page
        self.published: dict[int, Prefix] = {}
        self.free = FreeList(range(pages))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self._first_pages: dict[Hashable, Prefix] = {}
        self._checkpoints = checkpoints

    def take(self) -> int:
        if not self.free:
            self.evict(1)
        page = self.free.take()
        if page >= len(self.tokens):
            tokens = np.zeros((min(2 * page + 16, self.capacity), self.page_size), np.int32)
            tokens[: len(self.tokens)] = self.tokens
            self.tokens = tokens
        self.holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] = self.holders.get(page, 0) + 1
            self.idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            if self.holders[page] > 1:
                self.holders[page] -= 1
                continue
            del self.holders[page]
            if page in self.published:
                self.idle[page] = None
            else:
                self.free.give_back(page)

    def is_private(self, page: int) -> bool:
        """Whether a page's holder may write to it."""
        return self.holders[page] == 1 and page not in self.published

    def evict(self, pages: int) -> None:
        for _ in range(pages):
            self.withdraw(next(iter(self.idle)))

    def evict_dead_ends(self) -> None:
        for page in list(self.idle):  # Children come before their parents.
            if not (self.published[page].children or page in self._checkpoints):
                self.withdraw(page)

    def match(self, tokens: np.ndarray, namespace: Hashable) -> list[int]:
        """The published pages that spell the start of the int32 `tokens`."""
        pages: list[int] = []
        children = self._first_pages
        for end in range(self.page_size, len(tokens) + 1, self.page_size):
            prefix = children.get((namespace, tokens[end - self.page_size : end].tobytes()))
            if prefix is None:
                break
            pages.append(prefix.page)
            children = prefix.children
        return pages

    def publish(self, page: int, parent: int | None, namespace: Hashable) -> int:
        """Adds a full page to the tree. If an equal page is there already, its holder moves to that one."""
        siblings = self._first_pages if parent is None else self.published[parent].children
        key = namespace, self.tokens[page].tobytes()
        twin = siblings.get(key)
        if twin is not None:
            self.hold([twin.page])
            self.release([page])
            return twin.page
        siblings[key] = self.published[page] = Prefix(page, key, siblings)
        return page

    def withdraw(self, page: int) -> None:
        """Takes a page and all that follow it out of the tree."""
        first = self.published[page]
        del first.siblings[first.key]
        for prefix in _parents_first([first]):
            del self.published[prefix.page]
            self._checkpoints.discard(prefix.page)
            if prefix.page in self.idle:
                del self.idle[prefix.page]
                self.free.give_back(prefix.page)

    def recount(self, held: Iterable[int]) -> None:
        """Derives everything else from the tree, and from each sequence's pages in turn."""
        self.holders = dict(Counter(held))
        self.published = {prefix.page: prefix for prefix in _parents_first(self._first_pages.values())}
        idle = self.published.keys() - self.holders.keys()
        self.idle = OrderedDict.fromkeys(p for p in (*self.idle, *reversed(self.published)) if p in idle)
        self.free.recount(idle.union(self.holders))


def _parents_first(roots: Iterable[Prefix]) -> Iterator[Prefix]:
    pending = list(roots)
    while pending:
        prefix = pending.pop()
        pending += prefix.children.values()
        yield prefix
