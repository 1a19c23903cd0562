"""Compiles the launches that the real launchers make, for GPUs that need not be present.

A case is a function that calls public ops, and perhaps `backward`, on meta tensors. It runs in another
process, because a process that interprets Triton kernels cannot compile them.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from simulator.driver import SHARED_MEMORY, stand_in_gpu
from torch.utils._python_dispatch import TorchDispatchMode

ARCHITECTURES = tuple(SHARED_MEMORY)


class Compiled(NamedTuple):
    name: str
    shared_memory: int  # bytes a block
    registers: int  # a thread
    spilled: int  # bytes of stack a thread
    tensor_core_instructions: frozenset[str]
    wide_loads: bool  # whether it reads global memory 16 bytes at a time
    narrow_loads: bool  # whether it reads any of it 1 or 2 bytes at a time


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def compile_case(architecture, case, *args):
    """Runs `case(*args)`, and returns a `Compiled` for each distinct launch."""
    return _worker().submit(_compile, architecture, case, args).result()


def variants_of(architecture, case, *args):
    """The names and cache keys of what `case(*args)` would compile. Nothing is compiled."""
    keys = in_compiling_process(architecture, _keys_asked_for, case, args)
    assert keys, f"{case.__name__} launched no kernel"
    return keys


def launches_once_warm(architecture, case, *args):
    """The names of the kernels that `case(*args)` launches when it is not the first call of its kind."""
    return [name for name, _ in in_compiling_process(architecture, _keys_of_second_call, case, args)]


def in_compiling_process(architecture, function, *args):
    return _worker().submit(_result, architecture, function, args).result()


def assert_fits(kernels, architecture, *, spill_limit):
    assert kernels
    for kernel in kernels:
        assert kernel.shared_memory <= SHARED_MEMORY[architecture], kernel
        assert kernel.spilled <= spill_limit, kernel


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _stop_interpreting)


def _stop_interpreting():
    os.environ.pop("TRITON_INTERPRET", None)


class _RunTritonLaunchers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "hybridattn":
            return op(*args, **(kwargs or {}))
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args[:-1], "triton")


def _run(architecture, function, args):
    launched = []
    try:
        with stand_in_gpu(architecture, lambda binary, *_: launched.append(binary)), _RunTritonLaunchers():
            return function(*args), launched
    except Exception as error:  # Triton's errors lose their causes on the way between processes.
        raise RuntimeError("".join(traceback.format_exception(error, limit=-1))) from None


def _result(architecture, function, args):
    return _run(architecture, function, args)[0]


def _compile(architecture, case, args):
    _, launched = _run(architecture, case, args)
    return [_inspect(binary) for binary in dict.fromkeys(launched)]


def _keys_asked_for(case, args):
    from triton import knobs, runtime

    keys = set()

    def skip_compiling(*, key, fn, **_):
        keys.add((fn.name, str(key)))
        return True

    # A device number of its own keeps kernels that are already compiled from hiding their keys.
    runtime.driver.active.get_current_device = lambda: -runtime.driver.active.get_current_target().arch
    # Nothing is launched, so a case may be larger than any GPU could hold.
    with knobs.runtime.scope(), patch("hybridattn.backends.triton.launch.MOST_PROGRAMS", 2**63):
        knobs.runtime.jit_cache_hook = skip_compiling
        case(*args)
    return keys


def _keys_of_second_call(case, args):
    _keys_asked_for(case, args)
    return _keys_asked_for(case, args)


def _inspect(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = binary.asm["ptx"]
    return Compiled(
        binary.name,
        binary.metadata.shared,
        int(registers),
        int(stack),
        frozenset(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]*", ptx)),
        bool(re.search(r"ld\.global[\w.:]*\.v4\.b32|cp\.async\.cg", ptx)),
        bool(re.search(r"ld\.global[\w.:]*\.b(8|16)\b", ptx)),
    )
