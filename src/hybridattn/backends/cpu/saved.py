"""Launches whose jobs are kept filled in, so that many run in one call from Python.

`rerun.py` is the native half. It reads the plans that are laid out here.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hybridattn.backends.cpu.launch import DONE, SMALL_JOB, Launch, call_with_team, native

# A plan of jobs is an int64 array. Its head: the index of the next job to run, and the number of jobs. For
# each job: its kernel's plan, its header, and whether it is worth more than one thread.
JOBS_HEAD, JOB_WORDS = 2, 3
# A plan of bindings starts with their number. For each binding: the tensor's index, its growing axis, its
# number of uses, room for its layout, and then the uses. For each use: the fields of `Use`, with four axes.
BINDING_HEAD, LAYOUT_WORDS, USE_WORDS = 3, 16, 7
NO_AXIS = -1


class SavedJobs:
    """A run of launches. Whoever runs it keeps their tensors alive, and lets one thread at a time do so."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        saved = [kernel.save(records) for kernel, records, _ in launches]
        self._headers = [header for _, header in saved]
        self.headers = [header.ctypes.data for header in self._headers]
        self.words, self.size = array("q"), max(launch.size for launch in launches)
        for (plan, _), header, launch in zip(saved, self.headers, launches):
            self.words.extend((plan, header, launch.size >= SMALL_JOB))


def joined(runs: Iterable[SavedJobs]) -> Callable[[], None]:
    """A function that runs all these jobs in one native call."""
    plan, size, run = array("q", [0] * JOBS_HEAD), 0, native("hybridattn.backends.cpu.rerun:run")
    for jobs in runs:
        plan += jobs.words
        size = max(size, jobs.size)
    plan[1] = (len(plan) - JOBS_HEAD) // JOB_WORDS

    def call() -> None:
        if call_with_team(run, None, plan.buffer_info()[0], size) != DONE:
            raise RuntimeError("a kernel asks for more records than a worker has room for")

    return call


class Use(NamedTuple):
    """A field of a saved job that is a view of a given tensor."""

    header: int
    field: int
    offset: int  # in bytes
    # for a growing tensor: which of its axes each axis of the view is, or `NO_AXIS`
    axes: tuple[int, ...] = ()


class Bindings:
    """Points saved jobs at other tensors, which have the dtypes, shapes and strides of the first ones.

    Args:
        uses: by the index of a given tensor.
        growing: for some of those, an axis whose size may differ. All their strides may too.
    """

    def __init__(self, uses: dict[int, list[Use]], growing: dict[int, int]) -> None:
        self._bind = native("hybridattn.backends.cpu.rerun:bind")
        words = [len(uses)]
        for index, own in uses.items():
            words += index, growing.get(index, NO_AXIS), len(own), *[0] * LAYOUT_WORDS
            for header, field, offset, axes in own:
                words += header, field, offset, *axes, *[NO_AXIS] * (4 - len(axes))
        self._plan = array("q", words)

    def bind(self, given: tuple[Any, ...]) -> bool:
        """Returns False if a tensor's layout differs from the one that it had in the first call."""
        return call_with_team(self._bind, given, self._plan.buffer_info()[0], 0) == DONE
