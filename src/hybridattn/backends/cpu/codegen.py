"""Compiles steps with Numba, and links those that a kernel calls into one optimised LLVM module.

Numba would optimise and assemble every step on its own and again inside each caller. Taking its IR
instead makes compilation several times faster, and lets the module be assembled for any target.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import config, types
from numba.core import compiler
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from hybridattn.backends.cpu import target

SIGNATURES: dict[Callable[..., Any], tuple[tuple[Any, ...], Any]] = {}
INLINED: set[Callable[..., Any]] = set()

_definitions: dict[str, llvm.ModuleRef] = {}


class _Collector(CodeLibrary):
    """Collects each function's IR in `_definitions`, where Numba would compile it."""

    def add_ir_module(self, module: Any) -> None:
        parsed = llvm.parse_assembly(str(module))
        parsed.triple, parsed.data_layout = target.TRIPLE, _data_layout()
        _definitions.update({f.name: parsed for f in parsed.functions if not f.is_declaration})

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.add_ir_module(library.get_llvm_str())

    def _unused(self, *_: Any) -> None: ...

    finalize = get_function = get_llvm_str = get_asm_str = _unused


@cache
def _data_layout() -> str:
    machine = target.machine()
    return str(machine.target_data)


@cache
def compile_step(function: Callable[..., Any]) -> Any:
    """Compiles a step, and returns Numba's descriptor of it."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt = False
    flags.error_model = "numpy"
    flags.forceinline = function in INLINED
    typing, context = cpu_target.typing_context, cpu_target.target_context
    library = _Collector(context.codegen(), function.__name__)
    return compiler.compile_extra(typing, context, function, *SIGNATURES[function], flags, {}, library).fndesc


@global_compiler_lock
def build_module(function: Callable[..., Any]) -> llvm.ModuleRef:
    """A module whose one export, `entry`, is a C function with the step's word-sized arguments."""
    # NUMBA_DISABLE_JIT is for debugging a user's own functions. Steps cannot run as Python.
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        module = llvm.parse_assembly(_entry_source(function))
    finally:
        config.DISABLE_JIT = disabled
    module.triple, module.data_layout = target.TRIPLE, _data_layout()
    while missing := [f.name for f in module.functions if f.is_declaration and f.name in _definitions]:
        module.link_in(_definitions[missing[0]], preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "entry":
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled by hand.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    machine = target.machine()
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _entry_source(function: Callable[..., Any]) -> str:
    name = compile_step(function).mangled_name
    words = ["i64" if argument == types.int64 else "ptr" for argument in SIGNATURES[function][0]]
    arguments = ", ".join(f"{word} %argument{index}" for index, word in enumerate(words))
    # The first two arguments of a Numba function point to its result and to its exception.
    return f"""
        declare i32 @"{name}"(ptr, ptr, {", ".join(words)})
        define i64 @entry({arguments}) {{
            %result = alloca i64
            %exception = alloca ptr
            call i32 @"{name}"(ptr %result, ptr %exception, {arguments})
            %value = load i64, ptr %result
            ret i64 %value
        }}"""
