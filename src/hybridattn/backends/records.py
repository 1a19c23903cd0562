"""Records: the named tuples in which a call travels from an op's API to its kernel.

A field is a `Tensor`, a `Tensor | None`, an `int`, a `float`, a `bool`, another record, or a `record | None`.
The fields that are not records are its *leaves*.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, get_args, get_type_hints


class Field(NamedTuple):
    name: str
    kind: Any  # Tensor, int, float, bool or a record's class
    optional: bool
    members: tuple["Field", ...] | None  # of a record


class Leaf(NamedTuple):
    path: tuple[str, ...]  # the names of the records around it, and its own
    places: tuple[tuple[type, int], ...]  # for each of those records: its class, and the index to take in it
    kind: type
    optional: bool

    @property
    def full_name(self) -> str:
        return "_".join(self.path)

    def of(self, record: Any) -> Any:
        for _, index in self.places:
            record = record[index]
        return record


@cache
def fields_of(record: type) -> tuple[Field, ...]:
    fields = []
    for name, annotation in get_type_hints(record).items():
        kind, *others = get_args(annotation) or (annotation,)
        if others not in ([], [type(None)]) or (others and kind in (int, float, bool)):
            raise TypeError(f"{record.__name__}.{name} cannot be a {annotation}")
        fields.append(Field(name, kind, bool(others), fields_of(kind) if issubclass(kind, tuple) else None))
    return tuple(fields)


def leaves_of(record: type) -> Iterator[Leaf]:
    for index, field in enumerate(fields_of(record)):
        inner = [Leaf((), (), field.kind, False)] if field.members is None else leaves_of(field.kind)
        for path, places, kind, optional in inner:
            yield Leaf((field.name, *path), ((record, index), *places), kind, optional or field.optional)


def by_name(leaves: Iterable[Leaf]) -> dict[str, int]:
    """Each leaf's position, under its full name (`keys_rope`) and, if no other has it, its own (`rope`)."""
    paths = [leaf.path for leaf in leaves]
    full, own = ["_".join(path) for path in paths], [path[-1] for path in paths]
    if twice := {name for name in full if full.count(name) > 1}:
        raise TypeError(f"two fields are called {twice.pop()}")
    short = {name: index for index, name in enumerate(own) if own.count(name) == 1}
    return short | {name: index for index, name in enumerate(full)}


def flatten(fields: tuple[Field, ...], record: Any) -> list[Any]:
    """The values of the leaves, in order. Those of a record that is None are None or zero."""
    values = []
    for index, field in enumerate(fields):
        value = None if record is None else record[index]
        if field.members is not None:
            values += flatten(field.members, value)
        else:
            values.append(field.kind() if record is None and field.kind in (int, float, bool) else value)
    return values


def leaf_reader(record: type) -> Callable[[Any], tuple[Any, ...]]:
    """Makes a function that lists a record's leaves far faster than `flatten`, for the path of every call.

    Leaves of a `record | None` come last, and are left out where it is None.
    """
    paths, optional = [], []

    def visit(fields: tuple[Field, ...], prefix: str) -> None:
        for field in fields:
            if field.members is None:
                paths.append(prefix + field.name)
            elif field.optional:
                optional.append((attrgetter(prefix + field.name), leaf_reader(field.kind)))
            else:
                visit(field.members, f"{prefix}{field.name}.")

    visit(fields_of(record), "")
    # Given one path, `attrgetter` returns no tuple.
    read_required = attrgetter(*paths) if len(paths) > 1 else lambda x: tuple(attrgetter(p)(x) for p in paths)

    def read(instance: Any) -> tuple[Any, ...]:
        leaves = read_required(instance)
        for find, read_inner in optional:
            if (inner := find(instance)) is not None:
                leaves += read_inner(inner)
        return leaves

    return read if optional else read_required


def rebuild(record: type, values: Iterator[Any]) -> Any:
    """Undoes `flatten`. An optional record becomes None if one of its required tensors is None."""
    members = []
    for field in fields_of(record):
        member = next(values) if field.members is None else rebuild(field.kind, values)
        if field.optional and field.members is not None:
            lacking = any(x is None and not inner.optional for x, inner in zip(member, field.members))
            member = None if lacking else member
        members.append(member)
    return record(*members)
