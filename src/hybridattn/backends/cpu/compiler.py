"""Turns a kernel's name into machine code in this process, through a cache of object files on disk.

Numba's own cache would cost a second at each start, and misses edits to the steps that a kernel calls.
A hit here imports neither Numba nor the kernel's source.
"""

import hashlib
import os
import sys
import threading
import uuid
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import llvmlite.binding as llvm
from platformdirs import user_cache_path

from hybridattn.backends.cpu import target
from hybridattn.backends.cpu.fingerprint import fingerprint

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_engines: dict[str, llvm.ExecutionEngine] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def entry_address(name: str) -> int:
    """The address of the C function for `name`, a step given as "module:function"."""
    with _lock:
        if name not in _engines:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(name)))
            engine.finalize_object()
            _engines[name] = engine
        return _engines[name].get_function_address("entry")


def loaded_kernels() -> int:
    """How many kernels this process has compiled or read from disk."""
    return len(_engines)


def lower(name: str) -> llvm.ModuleRef:
    """The optimised LLVM module for `name`."""
    module, function = name.split(":")
    step = getattr(import_module(module), function)
    return import_module("hybridattn.backends.cpu.codegen").build_module(step)


def _object_code(name: str) -> bytes:
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path()) / "hybridattn"
    path = folder / f"{name.replace(':', '.')}.{fingerprint(name.split(':')[0])}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    _announce()
    code = target.machine().emit_object(lower(name))
    with suppress(OSError):  # Without a writable cache, the next process compiles again.
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(path)
    return code


@cache
def _announce() -> None:
    print(f"hybridattn: compiling CPU kernels ({target.describe()}), once for this machine", file=sys.stderr)
