"""Keeps Triton 3.6 from miscompiling our kernels' index arithmetic.

LLVM pairs unrelated integers into vectors, and promises that none overflows even where one is never read.
That release then keeps a pair in one 64-bit register, so the unread number overflows into its neighbour.
Which kernels and shapes this hits is a matter of chance, so all of ours compile without those promises.
"""

import re
from collections.abc import Callable
from typing import Any

import triton

IS_NEEDED = triton.__version__.startswith("3.6.")
_PROMISES = re.compile(r"(?: (?:nuw|nsw|nneg|exact|disjoint))+(?= <\d+ x i)")


def without_promises(llvm_ir: str) -> str:
    return _PROMISES.sub("", llvm_ir)


def _edit_stages(_backend: Any, stages: dict[str, Callable[..., str]], *_: Any) -> None:
    lower = stages["llir"]
    stages["llir"] = lambda *args: without_promises(lower(*args))


def repair(function: triton.JITFunction) -> None:
    """Triton's hook is global, so it is set only while `function` compiles."""
    compile_variant = function._do_compile

    def compile_repaired(*args: Any) -> Any:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.add_stages_inspection_hook = _edit_stages
            return compile_variant(*args)

    function._do_compile = compile_repaired
