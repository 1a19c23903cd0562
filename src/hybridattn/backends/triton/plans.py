"""Plans a launcher once for each kind of call, so that later calls skip its logic and Triton's binding.

A plan is the code that `tracing` makes of the launcher. It works out the arguments that depend on lengths
and addresses, and hands them straight to kernels that are already compiled.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.tracing import Trace, Traced, active_trace, leaves_of, value_of
from hybridattn.backends.triton.views import is_sealed

Call = TypeVar("Call")
Results = TypeVar("Results")
# Returns True once it has launched, False for a call that is not worth planning, and None for another kind.
Plan = Callable[[Any, Any], bool | None]

MOST_PLANS = 64  # for each launcher
_MOST_EFFECTS = 12  # launches and writes. A call with more is so large that its Python time does not matter.

_launchers: list["planned[Any, Any]"] = []


class _NotPlannedError(Exception):
    pass


class planned(Generic[Call, Results]):
    """Decorates a launcher. It must take `int()` of the sizes that it compiles in, and of no length."""

    def __init__(self, launcher: Callable[[Call, Results], None]) -> None:
        self._launcher = launcher
        self.plans: tuple[Plan, ...] = ()  # the last used first; replaced whole, so threads need no lock
        _launchers.append(self)

    def __call__(self, call: Call, results: Results) -> None:
        plans = self.plans
        for plan in plans:
            launched = plan(call, results)
            if launched is not None:
                if plan is not plans[0]:
                    self.plans = (plan, *[other for other in plans if other is not plan])
                if not launched:
                    self._launcher(call, results)
                return
        self._launcher(call, results)
        self.plans = (self._plan(call, results), *self.plans[: MOST_PLANS - 1])

    def _plan(self, call: Any, results: Any) -> Plan:
        trace = Trace()
        stand_ins: Any = Traced(trace, "call", call), Traced(trace, "results", results)
        token = active_trace.set(trace)
        try:
            self._launcher(*stand_ins)
            effects = [f"    {line}" for line in (*trace.effects, "return True")]
            ending = [f"with {trace.spell(torch.cuda.device)}({trace.device}):", *effects]
        except _NotPlannedError:
            ending = ["return False"]
        finally:
            active_trace.reset(token)
        source = "\n    ".join(["def plan(call, results):", *trace.lines, *ending])
        exec(compile(source, f"<plan of {self._launcher.__name__}>", "exec"), trace.constants)
        return trace.constants.pop("plan")


def forget_plans() -> None:
    """Drops all plans. Call it after changing a constant that launchers read."""
    for launcher in _launchers:
        launcher.plans = ()


def record_launch(trace: Trace, function: Any, programs: Any, arguments: dict[str, Any]) -> None:
    """Adds a launch to a plan. `arguments` holds the kernel's arguments by name, and Triton's options."""
    if len(trace.effects) >= _MOST_EFFECTS:
        raise _NotPlannedError
    ordered = [
        _guard_variant(arguments.pop(name), function.fn.__annotations__[name]) for name in function.arg_names
    ]
    grid, is_compiled = f"[{trace.spell(programs)}, 1, 1]", isinstance(function, triton.JITFunction)
    if is_compiled:
        function = function.warmup(*map(value_of, ordered), grid=(1,), **arguments)
        if function is None:  # A hook has called off the compilation.
            raise _NotPlannedError
    spelled = ", ".join(trace.spell(argument, keep_types=not is_compiled) for argument in ordered)
    trace.effects.append(f"{trace.spell(function)}{grid}({spelled})")


def _guard_variant(argument: Any, annotation: Any) -> Any:
    """Guards every property of an argument on which Triton specialises a kernel."""
    if isinstance(argument, Traced) and isinstance(argument.value, int):
        return argument if annotation is tl.int64 else argument.fix()
    for leaf in leaves_of(argument):
        if isinstance(leaf, Traced) and isinstance(leaf.value, Tensor):
            _ = leaf.dtype, leaf.data_ptr() % 16 == 0
        elif isinstance(leaf, Traced) and isinstance(leaf.value, int) and not is_sealed(leaf.value):
            leaf.fix()
    return argument
