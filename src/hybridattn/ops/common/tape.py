"""Records a run of CPU ops, to launch them again on new values without their checks or allocations."""

from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor

from hybridattn.backends import records


class Launch(NamedTuple):
    launcher: Callable[[Any, Any], None]
    check_values: Callable[[Any], None] | None
    call: Any
    results: Any


RECORDING: dict[int, list[Launch]] = {}  # by thread


def record(run: Callable[[], Tensor]) -> tuple[Tensor, list[Launch]]:
    launches = RECORDING[get_ident()] = []
    try:
        return run(), launches
    finally:
        del RECORDING[get_ident()]


def _leaves(values: Any) -> list[Any]:
    kind: type = type(values)
    return records.flatten(records.fields_of(kind), values)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_closed(
    launches: Sequence[Launch], given: Sequence[Tensor], kept: Iterable[Tensor], out: Tensor
) -> bool:
    """Whether the launches did all the work, from the tensors that were `given` and `kept` to `out`.

    Any other computation in between would have made a tensor with a storage of its own.
    """
    known = set(map(_address, kept))
    for _, _, call, results in launches:
        for value in _leaves(call):
            if (
                isinstance(value, Tensor)
                and _address(value) not in known
                and all(value is not x for x in given)
            ):
                return False
        known.update(map(_address, results))
    return bool(launches) and any(out is result for result in launches[-1].results)


class Tape:
    """Launches that are closed. It shares the kept tensors' memory, but holds none of them as objects."""

    def __init__(self, launches: Sequence[Launch], given: Sequence[Tensor], out: Tensor) -> None:
        own = {id(x): x.clone() for x in (*given, out)}
        self._given, self._out = [own[id(x)] for x in given], own[id(out)]

        def detached(values: Any) -> Any:
            leaves = _leaves(values)
            leaves = [own.get(id(x), x.data) if isinstance(x, Tensor) else x for x in leaves]
            return records.rebuild(type(values), iter(leaves))

        self._launches = [x._replace(call=detached(x.call), results=detached(x.results)) for x in launches]

    def replay(self, given: Sequence[Tensor]) -> Tensor:
        """`given` has the shapes and dtypes of the recorded ones."""
        for own, values in zip(self._given, given):
            own.copy_(values)
        for launcher, check_values, call, results in self._launches:
            if check_values is not None:
                check_values(call)
            launcher(call, results)
        return self._out.clone()
