"""Records a run of CPU kernels and small PyTorch operations, to run them again without the Python between.

A recording is a function of *given* tensors: inputs, states and weights. Every tensor that it touches must be
a view of one of those, or of one that it has made itself. So one tape serves any tensors of the same layouts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from threading import Lock, get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hybridattn.backends import records
from hybridattn.backends.cpu.launch import Launch
from hybridattn.backends.cpu.recording import LOGS, log
from hybridattn.backends.cpu.saved import NO_AXIS, Bindings, SavedJobs, Use, joined
from hybridattn.ops.common.dispatch import ValueCheck
from hybridattn.ops.common.elementwise import as_launch

Action = Callable[[tuple[Tensor, ...]], Callable[[], Any]]  # Takes the given tensors, and returns a call.

# The operations that a tape may hold, by their names in ATen. None reads a value on the host or draws one.
_ALLOCATIONS = frozenset(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"])
_COPIES = frozenset(["_to_copy", "clone", "contiguous", "flatten", "reshape", "to", "type_as"])
_ARITHMETIC = frozenset(["add", "cat", "div", "mul", "neg", "sigmoid", "sub", "tanh"])
_IN_PLACE = frozenset(["add_", "copy_", "div_", "mul_"])
# These views mean the same however long a growing axis is.
_WHOLE_VIEWS = frozenset(["alias", "detach", "permute", "squeeze", "transpose", "unsqueeze"])


class NotReplayableError(Exception):
    """The recorded run did something that a tape cannot do again."""


class _Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        log(_Operation(function, args, kwargs or {}, result))
        return result


def record(run: Callable[[], Tensor]) -> tuple[Tensor, list[Any]]:
    """The result of `run`, and the events that a `Tape` is made from."""
    events = LOGS[get_ident()] = []
    try:
        with _Recorder():
            return run(), events
    finally:
        del LOGS[get_ident()]


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def _placement(x: Tensor) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
    return _storage(x), x.storage_offset(), x.dtype, x.shape, *strides


class _Given(NamedTuple):
    """Stands for a given tensor among an operation's arguments."""

    at: int


class _Origins:
    """Where each tensor of a recording comes from. The events keep them all alive, so no two share a key."""

    def __init__(self, given: Sequence[Tensor], growing: dict[int, int]) -> None:
        if any(x.is_neg() for x in given):
            raise NotReplayableError("a given tensor is negated lazily")
        self._given, self._growing = given, growing
        self._indices = {_placement(x): index for index, x in enumerate(given)}
        self.given_storages = set(map(_storage, given))
        if len(self._indices) < len(given):
            raise NotReplayableError("a tensor is given twice")
        self._views: dict[int, tuple[str, Tensor]] = {}
        self.made: dict[int, Tensor] = {}
        self.uses: dict[int, list[Use]] = {}

    def note_views(self, name: str, base: Any, result: Any) -> bool:
        """Returns whether `result` is only one or more views of `base`."""
        views = result if isinstance(result, (tuple, list)) else [result]
        if not all(isinstance(x, Tensor) for x in (base, *views)):
            return False
        if any(_storage(view) != _storage(base) for view in views):
            return False
        self._views.update({view._cdata: (name, base) for view in views if view._cdata != base._cdata})
        return True

    def _index_of(self, x: Tensor) -> int | None:
        return self._indices.get(_placement(x)) if _storage(x) in self.given_storages else None

    def find(self, x: Tensor) -> tuple[int | None, list[str]]:
        """The given tensor that `x` is a view of, and by which operations. None stands for a tape's own."""
        path: list[str] = []
        while (index := self._index_of(x)) is None and x._cdata not in self.made:
            if x._cdata not in self._views:
                raise NotReplayableError(f"a tensor of shape {list(x.shape)} comes from elsewhere")
            name, x = self._views[x._cdata]
            path.append(name)
        return index, path

    def note_field(self, header: int, field: int, any_length: bool, x: Tensor) -> None:
        index, path = self.find(x)
        if index is None:
            return
        if index in self._growing and not any_length:
            raise NotReplayableError("a tensor that grows reaches a kernel whose results would grow with it")
        base = self._given[index]
        offset = x.storage_offset() * x.itemsize - base.storage_offset() * base.itemsize
        axes = _axes_behind(x, base, self._growing[index], path) if index in self._growing else ()
        self.uses.setdefault(index, []).append(Use(header, field, int(offset), axes))

    def argument(self, value: Any) -> Any:
        """What a tape keeps of an operation's argument."""
        if isinstance(value, (tuple, list)) and _Given in map(type, map(self.argument, value)):
            raise NotReplayableError("PyTorch is handed a given tensor in a list")
        index, path = self.find(value) if isinstance(value, Tensor) else (None, [])
        if index is None:
            return value
        if path or index in self._growing:
            raise NotReplayableError("PyTorch computes with a view of a given tensor, or with one that grows")
        self.uses.setdefault(index, [])
        return _Given(index)


def _axes_behind(view: Tensor, base: Tensor, growing: int, path: list[str]) -> tuple[int, ...]:
    """For each axis of a view of a tensor that grows, that tensor's own axis."""
    if not path:
        return tuple(range(base.ndim))
    if not _WHOLE_VIEWS.issuperset(path) or base.shape[growing] < 2:
        raise NotReplayableError(f"a tensor that grows is viewed through {path}")
    axes = {pair: axis for axis, pair in enumerate(zip(base.shape, base.stride())) if pair[0] > 1}
    return tuple(axes.get(pair, NO_AXIS) for pair in zip(view.shape, view.stride()))


def _call(function: Any, args: list[Any], kwargs: dict[str, Any], given: tuple[Tensor, ...]) -> Any:
    args = [given[x.at] if type(x) is _Given else x for x in args]
    kwargs = {name: given[x.at] if type(x) is _Given else x for name, x in kwargs.items()}
    return partial(function, *args, **kwargs)


def _action(operation: _Operation, origins: _Origins) -> Launch | Action | None:
    """What a replay must do for this operation. Views and allocations need nothing."""
    function, args, kwargs, result = operation
    name = function.overloadpacket.__name__
    if not function._schema.is_mutable and args and origins.note_views(name, args[0], result):
        return None
    if name in _IN_PLACE:
        return _in_python(getattr(Tensor, name), args, kwargs, origins)
    if not (name in _ALLOCATIONS or name in _COPIES or (name in _ARITHMETIC and "out" not in kwargs)):
        raise NotReplayableError(f"PyTorch runs {name}")
    origins.made[result._cdata] = result
    if name in _ALLOCATIONS:
        return None
    if name in _COPIES:
        target = result.view(args[0].shape)
        origins.note_views("view", result, target)
        return as_launch("copy", target, args[:1]) or _in_python(Tensor.copy_, (target, args[0]), {}, origins)
    launch = None if kwargs else as_launch(name, result, args)
    return launch or _in_python(getattr(torch, name), args, kwargs | {"out": result}, origins)


def _in_python(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], origins: _Origins) -> Action:
    kwargs = {key: origins.argument(x) for key, x in kwargs.items()}
    return partial(_call, function, list(map(origins.argument, args)), kwargs)


def _value_check(check: ValueCheck, origins: _Origins) -> Action | None:
    """Indices that the run computes are checked each time. Whoever gives indices answers for them."""
    function = check.function
    kind: type = type(check.call)
    leaves = records.flatten(records.fields_of(kind), check.call)
    indices = [x for x in leaves if isinstance(x, Tensor) and not x.is_floating_point()]
    computed = [origins.find(x)[0] is None for x in indices]
    if not any(computed):
        return None
    if not all(computed):
        raise NotReplayableError("given indices are checked together with computed ones")
    # Of the other tensors, a check reads only the shapes.
    kept = [x.to("meta") if isinstance(x, Tensor) and x.is_floating_point() else x for x in leaves]
    call = partial(function, records.rebuild(kind, iter(kept)))
    return lambda _: call


class Tape:
    """A recording that can run again. It holds its intermediate results, and none of the given tensors.

    Args:
        given: the tensors that the recorded run read and wrote, its result among them.
        growing: for some of those, by index, an axis whose size will differ. Only kernels may read them.

    Attributes:
        lock: must be held from `bind` to the end of `run_tapes`.
    """

    def __init__(self, events: list[Any], given: tuple[Tensor, ...], growing: dict[int, int]) -> None:
        origins = _Origins(given, growing)
        steps: list[Any] = []
        for event in events:
            if type(event) is not Launch:
                event = (_action if type(event) is _Operation else _value_check)(event, origins)
            if event is not None:
                steps.append(event)
        self.actions: list[SavedJobs | Action] = []
        for kind, group in groupby(steps, type):
            run = list(group)
            self.actions += [_saved(run, origins)] if kind is Launch else run
        if not origins.uses.keys() >= growing.keys():
            raise NotReplayableError("a tensor that grows is not used")
        self._made = [x for x in origins.made.values() if origins.find(x)[0] is None]
        if not origins.given_storages.isdisjoint(map(_storage, self._made)):
            raise NotReplayableError("a given tensor is a view of an intermediate result")
        self.lock, self.bind = Lock(), Bindings(origins.uses, growing).bind
        if not self.bind(given):
            raise NotReplayableError("no kernel could read one of the given tensors")


def run_tapes(bound: Sequence[tuple[Tape, tuple[Tensor, ...]]]) -> None:
    """Runs tapes in turn, each with the tensors that its `bind` has accepted."""
    calls, jobs = [], list[SavedJobs]()
    for tape, given in bound:
        for action in tape.actions:
            if isinstance(action, SavedJobs):
                jobs.append(action)
                continue
            if jobs:
                calls.append(joined(jobs))
                jobs = []
            calls.append(action(given))
    # All is prepared first, because Python is slow once kernels have emptied the processor's caches.
    for call in [*calls, joined(jobs)] if jobs else calls:
        call()


def _saved(launches: list[Launch], origins: _Origins) -> SavedJobs:
    jobs = SavedJobs(launches)
    for header, (kernel, arguments, _) in zip(jobs.headers, launches):
        for field, any_length, tensor in kernel.tensors(arguments):
            origins.note_field(header, field, any_length, tensor)
    return jobs
