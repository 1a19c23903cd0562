"""Calls a kernel from Python, on PyTorch's own OpenMP threads."""

import ctypes
import threading
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from hybridattn.backends.cpu.compiler import load
from hybridattn.backends.cpu.crowding import team_size
from hybridattn.backends.cpu.recording import LOGS, log
from hybridattn.backends.cpu.scratch import Scratch
from hybridattn.backends.records import by_name, leaves_of

# Below this many numbers, waking other threads takes longer than the work.
SMALL_JOB = 1 << 14

# A plan tells `bridge.py` how to fill the job. Each field has a row: its kind, and the length and turns of
# its route through the nested records. A turn is the class that a record must have, and an index into it.
KINDS = ("Tensor", "int", "float", "bool")
PLAN_ROW = 12
# A launch's status is its lowest byte. After a fault, the bytes above hold the index of the field at fault.
DONE, WANTS_MEMORY, TOO_MANY_RECORDS, WRONG_RECORD, FREED_TENSOR, TOO_MANY_AXES, OTHER_LAYOUT = range(7)

_BRIDGE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, *[ctypes.c_void_p] * 3)

thread_count = torch.get_num_threads


class Threads(NamedTuple):
    """For a kernel whose order of sums follows the number of threads. The team's size varies with load."""

    threads: int  # `thread_count()`


class _Memory(threading.local):
    """Each Python thread's scratch grows to its largest job, and is then reused."""

    def __init__(self) -> None:
        self.scratch = Scratch(1)


_memory = _Memory()


@cache
def native(name: str) -> Any:
    """Loads the step "module:function" as a C function of (Python object, plan, threads, scratch)."""
    return _BRIDGE(load(name).address)


def call_with_team(function: Any, argument: Any, plan: int, size: int) -> int:
    """Calls a `native` function with threads and scratch for a job of this size, and returns its status."""
    threads, scratch = 1 if size < SMALL_JOB else team_size(), _memory.scratch
    if threads > scratch.threads:
        scratch = _memory.scratch = scratch.grown(threads)
    # A kernel that lacks memory says how much it wants, before it has written anything.
    while (status := function(argument, plan, threads, scratch.address)) == WANTS_MEMORY:
        scratch = _memory.scratch = scratch.grown(threads)
    return status


class Launch(NamedTuple):
    """A call of a `Kernel`, as a recording holds it."""

    kernel: "Kernel"
    records: tuple[Any, ...]
    size: int


class Kernel:
    """A kernel named "module:function", compiled on first use.

    It is called with one instance of each of `records`. Their leaves fill the fields of the kernel's job
    record by name, and must match them one for one, in type too.

    Args:
        absent: fields of the job that these records lack. They are None or zero.
        unused: leaves that the kernel does not need.
        renamed: for a field of the job, the leaf of another name that fills it.
        any_length: fields whose number of rows decides no other field's shape, so a tape may let it grow.
    """

    def __init__(
        self,
        name: str,
        *records: type,
        absent: Collection[str] = (),
        unused: Collection[str] = (),
        renamed: dict[str, str] | None = None,
        any_length: Collection[str] = (),
    ) -> None:
        self.name, self.any_length = name, any_length
        self._records, self._absent, self._unused, self._renamed = records, absent, unused, renamed or {}
        self._plan_address = 0

    def __call__(self, *records: Any, size: int = SMALL_JOB) -> None:
        if not self._plan_address:
            self._prepare()
        if status := call_with_team(self._bridge, records, self._plan_address, size):
            self._refuse(status)
        if LOGS:
            log(Launch(self, records, size))

    def save(self, records: tuple[Any, ...]) -> tuple[int, np.ndarray]:
        """Fills a job without running it. Returns the plan's address, and a header that holds the job."""
        if not self._plan_address:
            self._prepare()
        header = _memory.scratch.header.copy()
        if status := self._bridge(records, self._plan_address, 0, header.ctypes.data):
            self._refuse(status)
        return self._plan_address, header

    def tensors(self, records: tuple[Any, ...]) -> Iterator[tuple[int, bool, torch.Tensor]]:
        """Each tensor of saved records, after its field's index and whether that takes any length."""
        for index, (field, route) in enumerate(zip(self._fields, self._field_routes)):
            if route[1] and KINDS[route[0]] == "Tensor":
                found: Any = records
                for at in route[3::2]:
                    found = None if found is None else found[at]
                if found is not None:
                    yield index, field in self.any_length, found

    def _prepare(self) -> None:
        self._bridge = native("hybridattn.backends.cpu.bridge:launch")
        entry, self._fields = load(self.name)
        self._field_routes = self._routes()
        rows = [[entry, len(self._fields), len(self._records)], *self._field_routes]
        plan = np.array([row + [0] * (PLAN_ROW - len(row)) for row in rows], np.int64)
        # Two threads may prepare at once, and the plan that one of them is using must stay.
        self._plan_address = self.__dict__.setdefault("_plan", plan).ctypes.data

    def _routes(self) -> list[list[int]]:
        leaves = [
            leaf._replace(places=((tuple, at), *leaf.places))
            for at, record in enumerate(self._records)
            for leaf in leaves_of(record)
        ]
        names = by_name(leaves)
        left, routes = set(range(len(leaves))) - {names[name] for name in self._unused}, []
        for field, kind in self._fields.items():
            places: tuple[tuple[type, int], ...] = ()
            if field not in self._absent:
                index = names.get(self._renamed.get(field, field))
                if index is None or leaves[index].kind.__name__ != kind:
                    raise TypeError(f"{self.name} needs {field}: {kind}, which its launcher does not give")
                left.discard(index)
                places = leaves[index].places
            turns = [word for record, at in places for word in (id(record), at)]
            routes.append([KINDS.index(kind), len(places), *turns])
        if left:
            raise TypeError(f"{self.name} has no field for {leaves[min(left)].full_name}")
        return routes

    def _refuse(self, status: int) -> NoReturn:
        index, fault = divmod(status, 256)
        field = list(self._fields)[index]
        if fault == FREED_TENSOR:
            raise RuntimeError(f"{field} lies outside its storage, which has been freed or shrunk")
        if fault == TOO_MANY_AXES:
            raise ValueError(f"{field} must have 1 to 4 axes")
        if fault == WRONG_RECORD:
            raise TypeError(f"{self.name} was not given the records that it declares, looking for {field}")
        raise RuntimeError(f"{self.name} asks for more records than a worker has room for")
