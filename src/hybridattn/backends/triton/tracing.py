"""Turns one run of a launcher into straight-line Python that repeats it for other lengths and tensors.

The launcher is given stand-ins for its tensors and their sizes. Arithmetic on a stand-in becomes a line of
code. Whatever the launcher learns from one, by comparing it or by asking for `int()`, becomes a *guard*: a
line that gives up unless a later call would answer the same. Writes and launches come after all guards.

So a plan holds for exactly the calls that take the same path through the launcher, and nobody writes a key.
"""

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# These read no element, so they may run before the writes and launches that the launcher had put first.
_BLIND_METHODS = frozenset(
    [
        "__getitem__",
        "data_ptr",
        "expand",
        "new_empty",
        "numel",
        "stride",
        "transpose",
        "untyped_storage",
        "view",
    ]
)
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "lshift": "<<"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

active_trace: ContextVar["Trace | None"] = ContextVar("active_trace", default=None)


class Trace:
    """The code so far. It runs in a function whose parameters are `call` and `results`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.effects: list[str] = []
        self.device = -1  # the index of the GPU that the effects need
        self.constants: dict[str, Any] = {}
        self._results: dict[str, Any] = {}
        self._guards: set[str] = set()

    def spell(self, value: Any, *, keep_types: bool = True) -> str:
        """An expression for `value`. Plain tuples are quicker to build than named ones."""
        if isinstance(value, Traced):
            return value.name
        if value is None or type(value) in (int, bool):
            return repr(value)
        if isinstance(value, tuple) and any(isinstance(leaf, Traced) for leaf in leaves_of(value)):
            members = "".join(f"{self.spell(member, keep_types=keep_types)}, " for member in value)
            return f"{self.spell(type(value)) if keep_types and type(value) is not tuple else ''}({members})"
        name = f"constant_{id(value)}"
        self.constants[name] = value
        return name

    def guard(self, condition: str, outcome: bool = True) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(f"if {'not ' * outcome}({condition}): return None")

    def assign(self, expression: str, value: Any) -> Any:
        """Records that `expression` gave `value`, and returns what the launcher gets in its place."""
        if expression in self._results:
            return self._results[expression]
        name = f"x{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        result: Any = Traced(self, name, value)
        if value is None or isinstance(value, bool | torch.dtype | torch.device):
            result = result.fix()
        elif type(value) in (tuple, torch.Size):
            self.guard(f"len({name}) == {len(value)}")
            result = tuple(Traced(self, f"{name}_{index}", member) for index, member in enumerate(value))
            self.lines.append(f"{self.spell(result)} = {name}")
        if ".new_empty(" not in expression:
            self._results[expression] = result
        return result

    def spell_call(self, function: str, args: tuple[Any, ...], named: dict[str, Any]) -> str:
        spelled = [*map(self.spell, args), *(f"{name}={self.spell(x)}" for name, x in named.items())]
        return f"{function}({', '.join(spelled)})"

    def call(self, name: str, function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        value = function(*value_of(args), **{key: value_of(x) for key, x in named.items()})
        return self.assign(self.spell_call(name, args, named), value)


class Traced:
    """Stands in for a record, a tensor or a number. It has no hash, so no cache can keep it."""

    __slots__ = ("name", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    def fix(self) -> Any:
        """Returns the value, and guards that later calls have the same one."""
        test = "is" if self.value is None or isinstance(self.value, torch.dtype) else "=="
        self.trace.guard(f"{self.name} {test} {self.trace.spell(self.value)}")
        return self.value

    __index__ = fix

    def __bool__(self) -> bool:
        self.trace.guard(self.name, bool(self.value))
        return bool(self.value)

    def __getattr__(self, name: str) -> Any:
        value, expression = getattr(self.value, name), f"{self.name}.{name}"
        if callable(value):
            return self._method(name, expression)
        found = self.trace.assign(expression, value)
        if isinstance(self.value, tuple) and isinstance(found, Traced):
            if isinstance(value, int):  # A record's integers are options.
                return found.fix()
            self.trace.guard(f"{found.name} is not None")
        return found

    def __getitem__(self, index: Any) -> Any:
        return self._method("__getitem__", f"{self.name}.__getitem__")(index)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, field) for field in self.value._fields)

    def _method(self, name: str, expression: str) -> Callable[..., Any]:
        def call(*args: Any, **named: Any) -> Any:
            if name.endswith("_") and not name.endswith("__"):  # It writes in place.
                self.trace.effects.append(self.trace.spell_call(expression, args, named))
                return self
            if isinstance(self.value, Tensor) and name not in _BLIND_METHODS:
                raise TypeError(f"a planned launcher cannot call Tensor.{name}")
            return self.trace.call(expression, getattr(self.value, name), *args, **named)

        return call


def _operation(symbol: str, function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def apply(self: Traced, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        value = function(value_of(left), value_of(right))
        expression = f"{self.trace.spell(left)} {symbol} {self.trace.spell(right)}"
        if not isinstance(value, bool):
            return self.trace.assign(expression, value)
        self.trace.guard(expression, value)
        return value

    return apply


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Traced, f"__{_name}__", _operation(_symbol, getattr(operator, _name)))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Traced, f"__r{_name}__", _operation(_symbol, getattr(operator, _name), reflected=True))


def value_of(value: Any) -> Any:
    """`value` without stand-ins. Nothing is guarded."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(value_of, value))
    return value.value if isinstance(value, Traced) else value


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for member in value:
            yield from leaves_of(member)
    else:
        yield value


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes plans call `function` each time instead of tracing it. It must read no tensor's elements."""

    @wraps(function)
    def call(*args: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        trace = active_trace.get()
        if trace is None:
            return function(*args, **named)
        return trace.call(trace.spell(function), function, *args, **named)

    return call
