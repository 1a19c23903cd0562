"""Keeps Triton 3.6 from miscompiling our kernels' index arithmetic.

LLVM pairs unrelated integers into vectors, and promises that none overflows even where one is never read.
That release then keeps a pair in one 64-bit register, so the unread number overflows into its neighbour.
Which kernels and shapes this hits is a matter of chance, so all of ours compile without those promises.

Triton's hook for editing a compilation is shared by every thread and library, and is not in its cache key.
So our kernels get a compiler back end of their own, and nothing global is changed.
"""

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import compiler

IS_NEEDED = triton.__version__.startswith("3.6.")
_PROMISES = re.compile(r"(?: (?:nuw|nsw|nneg|exact|disjoint))+(?= <\d+ x i)")


def without_promises(llvm_ir: str) -> str:
    return _PROMISES.sub("", llvm_ir)


class _RepairedBackend(CUDABackend):
    def add_stages(self, stages: dict[str, Callable[..., str]], *options: Any) -> None:
        super().add_stages(stages, *options)
        lower = stages["llir"]
        stages["llir"] = lambda *args: without_promises(lower(*args))

    def hash(self) -> str:
        """Part of the cache key, so that code compiled without this repair is never reused."""
        return f"{super().hash()}-without-{_PROMISES.pattern}"


# `triton.compile` has no parameter for the back end. This copy of it has other globals, in which the lookup
# returns ours.
_compile = FunctionType(
    compiler.compile.__code__,
    vars(compiler) | {"make_backend": _RepairedBackend},
    argdefs=compiler.compile.__defaults__,
)


def repair(function: triton.JITFunction) -> None:
    # A kernel assigns Triton's own function to `compile` on each new device, which this setter ignores.
    kind, always_ours = type(function), property(lambda _: _compile, lambda *_: None)
    function.__class__ = type(kind.__name__, (kind,), {"compile": always_ours})
