"""Rotary embeddings in one call. They are functions of a model's file, so a copy of the forward gets ours."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import inference_dtype
from hybridattn.hf.source import is_stock_code, names_in
from hybridattn.ops.linear.api import product_dtype
from hybridattn.ops.rope.api import rotate


class _Globals(dict[str, Any]):
    """A file's live globals, with a few of them replaced."""

    def __init__(self, file: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__(replaced, __builtins__=file["__builtins__"], __name__=file["__name__"])
        self.file = file

    def __missing__(self, name: str) -> Any:
        return self.file[name]


@cache
def with_fused_rotation(forward: Any) -> Callable[..., Any]:
    """`forward`, calling our kernel where it would call its file's `apply_rotary...` functions."""
    file = inspect.unwrap(forward).__globals__
    names = [name for name in names_in(forward) if name.startswith("apply_rotary") and name in file]
    replaced = {name: _fused(file, name) for name in names}
    return _rebuilt(forward, _Globals(file, replaced)) if replaced else forward


def fused_rotation(file: str, name: str) -> Callable[..., Any]:
    """The function of this name in a model's file, on our kernel where that equals it."""
    names = vars(sys.modules[file])
    return names[name] if torch.compiler.is_compiling() else _fused(names, name)


def _rebuilt(function: Any, names: _Globals) -> Callable[..., Any]:
    """A copy of `function` and of its decorators, in which the innermost has other globals."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner is not None and cells:
        cells = tuple(CellType(_rebuilt(inner, names)) if cell == CellType(inner) else cell for cell in cells)
    own = names if inner is None else function.__globals__
    twin = FunctionType(function.__code__, own, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _fused(file: dict[str, Any], name: str) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        stock = file[name]
        if len(args) == 4 and not kwargs and _are_fit(*args):
            interleaved = _pairing(stock, file.get("rotate_half"), args[0].shape[3], args[2].shape[2])
            if interleaved is not None:
                return tuple(rotate(*args, interleaved=interleaved))
        return stock(*args, **kwargs)

    return apply


def _are_fit(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.ndim == k.ndim == 4):
        return False
    (batch, _, tokens, width), table = q.shape, cos.shape
    return (
        product_dtype(q, k) is not None
        and inference_dtype(cos, sin) is not None
        and q.dtype is k.dtype is cos.dtype is sin.dtype
        and k.shape == (batch, k.shape[1], tokens, width)
        and table == sin.shape
        and table[:-1] in ((1, tokens), (batch, tokens))
        and table[2] in range(2, width + 1, 2)
    )


@cache
def _pairing(function: Any, helper: Any, width: int, turned: int) -> bool | None:
    """Whether `function` turns neighbouring channels together, or None if the kernel does not equal it."""
    if not (is_stock_code(function) and (helper is None or is_stock_code(helper))):
        return None
    with probes.probing() as random:
        q, k, tables = random(2, 3, 5, width), random(2, 1, 5, width), random(2, 2, 5, turned)
        found = probes.result_of(function, q, k, *tables)
        for interleaved in (False, True):
            expected = rotate(q, k, *tables, interleaved=interleaved)
            if isinstance(found, tuple) and len(found) == 2 and all(map(probes.agree, found, expected)):
                return interleaved
    return None
