"""Detects any change to some modules, other than to their tensors, that could change what they compute.

Python gives every dict a version, which `torch.compile` guards on too. Reading one touches a single line of
memory, which matters between two passes over weights, when nothing is in the processor's caches.
"""

import inspect
from collections.abc import Iterable
from itertools import starmap
from typing import Any

from torch import nn
from torch._C._dynamo.guards import dict_version

from hybridattn.mixers.modules import hook_tables


class Snapshot:
    """The attributes, children, parameters, hooks, classes and methods of `modules`.

    Args:
        tables: further dicts and lists whose entries matter.
        tensors: their classes matter, because `torch.utils.swap_tensors` changes those in place.
    """

    def __init__(self, modules: list[nn.Module], tables: list[Any], tensors: Iterable[Any] = ()) -> None:
        own = [table for x in modules for table in (vars(x), *parts_tables(x), *hook_tables(x))]
        # An offloader may put a mapping of its own in a table's place, which loads weights when it is read.
        self._tables = list({id(x): x for x in (*own, *tables) if isinstance(x, dict)}.values())
        self._lists = [x for x in tables if isinstance(x, list)]
        self._objects = [*modules, *tensors]
        self._methods = [
            (kind, name)
            for kind in set(map(type, modules))
            for name in {"forward", "__call__", *filter(_is_public, vars(kind))}
            if inspect.isfunction(getattr(kind, name))
        ]
        self._known = self._read()

    def _read(self) -> list[Any]:
        return [
            *map(dict_version, self._tables),
            *map(tuple, self._lists),
            *map(type, self._objects),
            *starmap(getattr, self._methods),
        ]

    def is_current(self) -> bool:
        return self._read() == self._known


def _is_public(name: str) -> bool:
    return not name.startswith("__") and name not in vars(nn.Module)


def parts_tables(module: Any) -> tuple[Any, ...]:
    return module._modules, module._parameters, module._buffers
