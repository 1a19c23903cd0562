"""A free list of pages, slots or rows."""

from collections.abc import Container, Iterator
from itertools import chain


class FreeList:
    """Hands out the numbers of a range, returned ones first. Those that were never used take no memory."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers
        self._touched = 0
        self._returned: list[int] = []

    def __len__(self) -> int:
        return len(self._returned) + len(self._numbers) - self._touched

    def __iter__(self) -> Iterator[int]:
        return chain(self._returned, self._numbers[self._touched :])

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._touched += 1
        return self._numbers[self._touched - 1]

    def give_back(self, number: int) -> None:
        self._returned.append(number)

    def recount(self, used: Container[int]) -> None:
        self._returned = [number for number in reversed(self._numbers[: self._touched]) if number not in used]
