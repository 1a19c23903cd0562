"""Turns a kernel's name into machine code in this process, through a cache of object files on disk.

Numba's own cache would cost a second at each start, and misses edits to the steps that a kernel calls.
A hit here imports neither Numba nor the kernel's source.
"""

import ctypes
import hashlib
import json
import logging
import os
import threading
import uuid
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from platformdirs import user_cache_path

from hybridattn.backends.cpu import runtime, target
from hybridattn.backends.cpu.fingerprint import fingerprint
from hybridattn.backends.interrupts import uninterrupted

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    address: int  # of a C function
    fields: dict[str, str]  # of a kernel's job record, with their types


_loaded: dict[str, tuple[Entry, llvm.ExecutionEngine]] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(name: str) -> Entry:
    """The machine code for `name`, a step given as "module:function"."""
    if name not in _loaded:
        uninterrupted(_link, name)
    return _loaded[name][0]


def loaded_kernels() -> int:
    """How many kernels this process has compiled or read from disk."""
    return len(_loaded)


def lower(name: str) -> llvm.ModuleRef:
    """The optimised LLVM module for `name`."""
    return import_module("hybridattn.backends.cpu.codegen").build_module(_step(name))


def _step(name: str) -> Any:
    module, function = name.split(":")
    return getattr(import_module(module), function)


def _link(name: str) -> None:
    with _lock:
        if name in _loaded:
            return
        fields, code = _artefact(name).split(b"\n", 1)
        for symbol in runtime.SYMBOLS:
            llvm.add_symbol(symbol, ctypes.cast(runtime.function(symbol), ctypes.c_void_p).value)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _loaded[name] = Entry(engine.get_function_address("entry"), json.loads(fields)), engine


def _artefact(name: str) -> bytes:
    """A line with the job's fields, then the object code. Without a usable cache, each process compiles."""
    path = None
    file_name = f"{name.replace(':', '.')}.{fingerprint(name.split(':')[0])}.o"
    with suppress(OSError, RuntimeError):  # A container's user may have no home folder.
        path = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path()) / "hybridattn" / file_name
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    _announce()
    fields = json.dumps(getattr(_step(name), "fields", {})).encode()
    artefact = fields + b"\n" + target.machine().emit_object(lower(name))
    if path is not None:
        with suppress(OSError):
            _store(path, hashlib.sha256(artefact).digest() + artefact)
    return artefact


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _announce() -> None:
    logging.getLogger("hybridattn").warning(
        "hybridattn: compiling CPU kernels (%s), once for this machine", target.describe()
    )
