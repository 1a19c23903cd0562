"""Names a kernel's machine code by everything that it was made from, so that stale code never runs."""

import hashlib
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from hybridattn.backends.cpu import target


def fingerprint(module: str) -> str:
    """Covers the machine, the compilers, and each module of ours that `module` imports, at any depth."""
    digests: dict[str, bytes] = {}
    pending = [module, "hybridattn.backends.cpu.compiler"]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imported = _read(name)
            pending += imported
    return hashlib.sha256(repr((_toolchain(), sorted(digests.items()))).encode()).hexdigest()[:24]


@cache
def _toolchain() -> tuple[str, ...]:
    return version("numba"), version("llvmlite"), target.TRIPLE, target.CPU, target.FEATURES, target.SHAPE


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's digest and our modules that it imports. Its loader reads it, so a zipped one counts too."""
    spec: Any = find_spec(module)
    names = spec.loader.get_code(module).co_names
    imported = [name for name in names if name.startswith("hybridattn.")]
    # In bytecode, `from package import module` has the package and the module as separate names.
    packages = [name for name in imported if find_spec(name).submodule_search_locations]  # type: ignore[union-attr]
    members = [f"{package}.{name}" for package in packages for name in names if name.isidentifier()]
    imported += filter(find_spec, members)
    return hashlib.sha256(spec.loader.get_data(spec.origin)).digest(), imported
