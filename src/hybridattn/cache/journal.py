"""Makes the cache's calls atomic: one that an exception or an interrupt cuts short is undone or finished.

The bookkeeping has two halves. *Facts* are which sequences live, their lengths and pages, the tree of
prefixes, and the checkpoints. Each changes by one assignment, after the tensors that it describes are
written. *Tallies* (reference counts, free lists, eviction queues) can be recomputed from the facts.

Before a call changes anything, it leaves tasks here that would undo it. To take effect, it replaces them by
tasks that finish it. Every task may safely run again. If the next call finds tasks, it recounts and runs
them. So a call that succeeds pays almost nothing, and the recovery can itself be interrupted.
"""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

Task = Callable[[], object]


@dataclass(slots=True)
class _Entry:
    tasks: deque[Task]
    sequences: Collection[int]  # They are lost if a task cannot succeed.
    block: Callable[[], object] | None  # returns None once the `with` block of a step has been left


class Journal:
    """The tasks of the call in progress."""

    def __init__(self, recount: Task, lose: Callable[[Collection[int]], None]) -> None:
        self._recount, self._lose = recount, lose
        self._entry: _Entry | None = None

    def open(self, tasks: Iterable[Task], sequences: Collection[int] = ()) -> None:
        """Registers `tasks` to run if the call is cut short from here on."""
        self._entry = _Entry(deque(tasks), sequences, None)

    def wait_for(self, block: Callable[[], object]) -> None:
        """Holds the tasks back for as long as the weak reference `block` is alive."""
        assert self._entry is not None
        self._entry.block = block

    def close(self) -> None:
        self._entry = None

    def run(self, tasks: Iterable[Task], sequences: Collection[int] = ()) -> None:
        """Runs `tasks` atomically: once started, they finish before the cache is used again."""
        self._entry = entry = _Entry(deque(tasks), sequences, None)
        _drain(entry.tasks)
        self._entry = None

    def settle(self) -> bool:
        """Runs what an interrupted call left. Returns False inside a step, whose tasks must wait."""
        entry = self._entry
        if entry is None:
            return True
        if entry.block is not None and entry.block() is not None:
            return False
        self._recount()
        try:
            _drain(entry.tasks)
        except Exception:  # The task would fail in every later call too, so its sequences are given up.
            self._lose(entry.sequences)
            entry.tasks.clear()
        self._recount()  # A task that ran twice has changed the tallies twice.
        self._entry = None
        return True


def _drain(tasks: deque[Task]) -> None:
    while tasks:
        tasks[0]()
        tasks.popleft()


class WatchedExit:
    """An `__exit__` method that shows whether its `with` block is still running.

    An interrupt can arrive just after `__enter__` or just before `__exit__`, and then no code of a context
    manager runs. But a `with` statement keeps the method that it looked up until it is left, however it is
    left. So each lookup gets an object of its own, and the manager's `block` is a weak reference to it.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, _owner: type | None = None) -> Callable[..., None]:
        if manager is None:
            return self._method
        bound = partial(self._method, manager)
        manager.block = weakref.ref(bound)
        return bound
