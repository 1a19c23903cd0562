"""Questions about transformers' code, by which a module is recognised without a table of model names."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

# transformers' functions may be under decorators of these two, and `kernels` makes some of them modules.
_STOCK_FILES = ("transformers.", "kernels.", "torch.utils._contextlib")


def is_stock_code(function: Any) -> bool:
    """Whether transformers wrote `function`. Its `__module__` proves nothing, because wrappers copy that."""
    file = getattr(function, "__globals__", {"__name__": type(function).__module__}).get("__name__", "")
    return file.startswith(_STOCK_FILES)


def family_of(function: Any) -> str | None:
    """The transformers model folder that defines `function`, or None for anyone else's code."""
    inner = inspect.unwrap(function)
    if not (is_stock_code(function) and is_stock_code(inner)):
        return None
    package = inner.__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else None


def modeling_of(module: Any) -> Any:
    """The file of transformers that defines `module`'s forward."""
    return sys.modules[type(module).forward.__module__]


@cache
def names_in(function: Any) -> frozenset[str]:
    """The attributes, globals and keywords that `function` mentions."""
    return frozenset(_names(getattr(inspect.unwrap(function), "__code__", None)))


def _names(constant: Any) -> Iterator[str]:
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, CodeType):
        yield from _names((constant.co_names, constant.co_consts))
    elif isinstance(constant, tuple):
        for member in constant:
            yield from _names(member)


@cache
def parameters_of(function: Any) -> tuple[str, ...]:
    """The names of a method's parameters, after `self`."""
    return tuple(inspect.signature(function).parameters)[1:]


@cache
def _nodes(function: Any) -> list[ast.AST]:
    return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))


def assigns_to_self(function: Any) -> bool:
    return any(
        isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_name(node.value, "self")
        for node in _nodes(function)
    )


@cache
def only_passes_on_masks(function: Any) -> bool:
    """Whether `function` never looks at a mask, but hands it to mask makers, children or attention.

    A branch for an indexer does not count, because a layer that has one is given no stand-in for a mask.
    """
    if family_of(function) is None:
        return False
    nodes, passed = _nodes(function), list[Any]()
    for node in nodes:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "self.indexer is not None":
            passed += [x for statement in node.body for x in ast.walk(statement)]
        elif (isinstance(node, ast.keyword) and node.arg == "attention_mask") or isinstance(
            node, ast.NamedExpr
        ):
            passed.append(node.value)
        elif isinstance(node, ast.Dict):
            passed += node.values
        elif isinstance(node, ast.Call) and _is_name(node.func, "attention_interface"):
            passed += node.args
        if isinstance(node, ast.Call) and _drops_keywords(node):
            return False
    masks = [x for x in nodes if _is_name(x, "attention_mask") or _is_name(x, "causal_mask")]
    return all(mask in passed for mask in masks if isinstance(mask.ctx, ast.Load))  # type: ignore[attr-defined]


def _drops_keywords(call: ast.Call) -> bool:
    """Whether a child or attention is given a mask without the `**kwargs` that say what it stands for."""
    names = [keyword.arg for keyword in call.keywords]
    passed = [
        x
        for x in (*call.args, *(keyword.value for keyword in call.keywords))
        if _is_name(x, "attention_mask")
    ]
    return bool(passed or "attention_mask" in names) and "config" not in names and None not in names


@cache
def only_appends_to_cache(function: Any) -> bool:
    """Whether an attention layer only updates its cache, and so cannot depend on how many rows that holds."""
    attributes = [node for node in _nodes(function) if isinstance(node, ast.Attribute)]
    if any(_is_name(node.value, "cache") and node.attr != "update" for node in attributes):
        return False
    for node in _nodes(function):
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("cache.update("):
            rows = [x.id for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name)]
            if any(x.lineno > node.lineno and _is_name(x.value, name) for x in attributes for name in rows):
                return False
    return True


@cache
def chains_its_layers(function: Any) -> bool:
    """Whether a stack's only loop hands each of `self.layers`' results to the next, and to nothing else."""
    if family_of(function) is None:
        return False
    loops = [node for node in _nodes(function) if isinstance(node, (ast.For, ast.While, ast.comprehension))]
    if len(loops) != 1 or not isinstance(loop := loops[0], ast.For) or len(loop.body) != 1:
        return False
    layers = ast.unparse(loop.iter).replace("[:self.config.num_hidden_layers]", "")
    layer, body = ast.unparse(loop.target).strip("()").split(", ")[-1], ast.unparse(loop.body[0])
    return (
        layers in ("self.layers", "enumerate(self.layers)")
        and body.startswith(f"hidden_states = {layer}(hidden_states, ")
        and body.endswith(", **kwargs)")
        and body.count("hidden_states") == 2
    )


def hands_positions_to_masks(function: Any) -> bool:
    """Whether a stack gives `position_ids` to the makers of its masks, which find packed samples in them."""
    for node in _nodes(function):
        if isinstance(node, ast.Dict):
            names = {getattr(key, "value", None) for key in node.keys}
        else:
            names = {keyword.arg for keyword in getattr(node, "keywords", ())}
        if {"config", "attention_mask", "position_ids"} <= names:
            return True
    return False


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
