"""The dialect of Numba that kernels are written in.

- A `@step` is Python that Numba compiles once, for the types in its annotations (`float` is float32).
- A `@specialised` step is compiled once for each value of its first argument.
- A `@primitive` emits LLVM instructions where it is called.
- A `@record` class is a pointer to its fields. `Record(address)` makes one; `record[i]` indexes an array.
- `Vec` is one vector register of float32. `Floats` and `Ints` are pointers, with `p + i` and `p[i]`.
- A `Matrix` is a pointer with a row stride, and `matrix[i]` is its row `i`.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_cast, models, register_model

from hybridattn.backends.cpu import codegen
from hybridattn.backends.cpu.target import LANES

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
POINTER = I8.as_pointer()
VECTOR = ir.VectorType(F32, LANES)
RECORD_BYTES = 1024

Function = TypeVar("Function", bound=Callable[..., Any])


class _Native(types.Type):
    def __init__(self, name: str, llvm_type: ir.Type, element: Any = None) -> None:
        super().__init__(name)
        self.llvm_type, self.element = llvm_type, element


class _Record(_Native):
    def __init__(self, cls: type) -> None:
        super().__init__(f"{cls.__module__}.{cls.__name__}", POINTER)
        self.cls, self.size = cls, 0
        self.fields: dict[str, tuple[int, Any]] = {}
        for name, annotation in get_type_hints(cls).items():
            self.fields[name] = self.size, _numba_type(annotation)
            self.size += 16 if annotation is Matrix else 8

    def can_convert_to(self, _context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, _Record) and issubclass(self.cls, other.cls) else None


@register_model(_Record)
@register_model(_Native)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, native: _Native) -> None:
        super().__init__(manager, native, native.llvm_type)


Vec: Any = _Native("Vec", VECTOR)
Floats: Any = _Native("Floats", POINTER, types.float32)
Ints: Any = _Native("Ints", POINTER, types.int64)
Matrix: Any = _Native("Matrix", ir.LiteralStructType([POINTER, I64]))

_TYPES: dict[Any, Any] = {int: types.int64, float: types.float32, bool: types.boolean, None: types.none}


def _numba_type(annotation: Any) -> Any:
    if isinstance(annotation, types.Type):
        return annotation
    if get_origin(annotation) is tuple:
        return types.BaseTuple.from_types([_numba_type(item) for item in get_args(annotation)])
    if hasattr(annotation, "_fields"):
        items = [_numba_type(item) for item in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(items, annotation)
    return _TYPES[annotation]


def _declare(key: Any, python: inspect.Signature, lower: Callable[..., Any]) -> None:
    """Lets compiled code call `key` with arguments that convert to the annotations of `python`."""
    parameters = {name: _numba_type(p.annotation) for name, p in python.parameters.items()}
    signature = templates.signature(_numba_type(python.return_annotation), *parameters.values())

    def generic(self: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        for name, given in python.bind(*args, **keywords).arguments.items():
            truncates = isinstance(given, types.Float) and isinstance(parameters[name], types.Integer)
            if truncates or self.context.can_convert(given, parameters[name]) is None:
                return None
        return signature.replace(pysig=python)

    _add_typing(key, generic)
    lower_builtin(key, *parameters.values())(lower)


def _add_typing(key: Any, generic: Callable[..., Any]) -> None:
    template = type("Template", (templates.AbstractTemplate,), {"key": staticmethod(key), "generic": generic})
    templates.infer_global(key, types.Function(template))


def _call_step(function: Any, context: Any, builder: ir.IRBuilder, args: Sequence[ir.Value]) -> ir.Value:
    arguments, result = codegen.SIGNATURES[function]
    descriptor = codegen.compile_step(function)
    return context.call_internal_no_propagate(
        builder, descriptor, templates.signature(result, *arguments), args
    )[1]


def step(function: Function) -> Function:
    python = inspect.signature(function)
    arguments = tuple(_numba_type(p.annotation) for p in python.parameters.values())
    codegen.SIGNATURES[function] = arguments, _numba_type(python.return_annotation)
    _declare(function, python, lambda context, builder, _, args: _call_step(function, context, builder, args))
    return function


def inline(function: Function) -> Function:
    """A step that is always inlined."""
    codegen.INLINED.add(function)
    return step(function)


def specialised(*values: int) -> Callable[[Function], Function]:
    """Inlines a step once for each of `values`, with its first argument constant. It has no result."""

    def decorate(function: Function) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Sequence[ir.Value]) -> ir.Value:
            for value in values:
                with builder.if_then(builder.icmp_signed("==", args[0], I64(value))):
                    _call_step(function, context, builder, [I64(value), *args[1:]])
            return context.get_dummy_value()

        _declare(emit, inspect.signature(inline(function)), emit)
        return emit

    return decorate


class _Iterator(types.SimpleIteratorType):
    def __init__(self, function: Callable[..., int]) -> None:
        super().__init__(f"iterator of {function.__qualname__}", types.int64)
        self.function = function
        self.llvm_type = ir.LiteralStructType([POINTER] + [I64] * (function.__code__.co_argcount - 1))


register_model(_Iterator)(_Model)


def iterator(function: Callable[..., int]) -> Callable[..., Iterator[int]]:
    """Makes `for i in function(record, *numbers)` call the step until it returns a negative number."""
    python = inspect.signature(step(function)).replace(return_annotation=_Iterator(function))

    def start(*_: Any) -> Any: ...

    _declare(start, python, lambda _c, builder, _s, args: cgutils.make_anonymous_struct(builder, args))
    return start


@lower_builtin("iternext", _Iterator)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _next(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, result: Any) -> None:
    value = _call_step(signature.args[0].function, context, builder, cgutils.unpack_tuple(builder, args[0]))
    result.set_valid(builder.icmp_signed(">=", value, I64(0)))
    result.yield_(value)


def primitive(emit: Callable[..., Any]) -> Any:
    """`emit(builder, *values)` returns the LLVM value of a call. Callers leave the builder out."""

    def lower(context: Any, builder: ir.IRBuilder, _signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        result = emit(builder, *args)
        return context.get_dummy_value() if result is None else result

    python = inspect.signature(emit)
    _declare(emit, python.replace(parameters=list(python.parameters.values())[1:]), lower)
    return emit


def record(cls: type) -> Any:
    record_type = _TYPES[cls] = _Record(cls)
    if record_type.size > RECORD_BYTES:
        raise TypeError(f"record {cls.__name__} is larger than {RECORD_BYTES} bytes")
    address = inspect.Parameter("address", inspect.Parameter.POSITIONAL_ONLY, annotation=int)
    python = inspect.Signature([address], return_annotation=cls)
    _declare(cls, python, lambda _context, builder, _signature, args: builder.inttoptr(args[0], POINTER))
    return cls


class Record:
    """Tells type checkers what compiled code can do with a `@record`."""

    def __init__(self, address: int) -> None: ...

    def __getitem__(self, index: int) -> Any: ...


def size_of(cls: type) -> int:
    return _TYPES[cls].size


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or a C function."""
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def offset(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value | int, size: int = 4) -> ir.Value:
    return builder.gep(pointer, [builder.mul(I64(index) if isinstance(index, int) else index, I64(size))])


def _tag(builder: ir.IRBuilder, access: ir.Instruction, kind: str) -> ir.Instruction:
    # Telling LLVM that data never overlaps a record's fields lets it keep fields in registers across stores.
    module = builder.module
    node = module.add_metadata([kind, module.add_metadata(["hybridattn"]), I64(0)])
    access.set_metadata("tbaa", module.add_metadata([node, node, I64(0)]))
    return access


def read(builder: ir.IRBuilder, pointer: ir.Value, llvm_type: ir.Type, kind: str = "data") -> ir.Value:
    return _tag(builder, builder.load(builder.bitcast(pointer, llvm_type.as_pointer()), align=1), kind)


def write(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, kind: str = "data") -> None:
    _tag(builder, builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1), kind)


def field_pointer(builder: ir.IRBuilder, cls: type, value: ir.Value, name: str) -> ir.Value:
    return offset(builder, value, _TYPES[cls].fields[name][0], 1)


def define_operator(key: Any, typer: Callable[..., Any], *patterns: Sequence[Any]) -> Callable[..., None]:
    """Decorates `emit(context, builder, signature, args)`; `typer(*types)` gives the signature or None."""
    _add_typing(key, lambda _self, args, _keywords: typer(*args))

    def register(emit: Callable[..., Any]) -> None:
        for pattern in patterns:
            lower_builtin(key, *pattern)(emit)

    return register


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = _Record

    def generic_resolve(self, record_type: _Record, name: str) -> Any:
        return record_type.fields[name][1] if name in record_type.fields else None


@imputils.lower_getattr_generic(_Record)
def _get_field(context: Any, builder: ir.IRBuilder, record_type: _Record, value: ir.Value, name: str) -> Any:
    field_type = record_type.fields[name][1]
    pointer = field_pointer(builder, record_type.cls, value, name)
    stored = read(builder, pointer, context.get_data_type(field_type), "field")
    return context.data_model_manager[field_type].from_data(builder, stored)


@imputils.lower_setattr_generic(_Record)
def _set_field(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, name: str) -> None:
    record_type, given = signature.args
    field_type = record_type.fields[name][1]
    value = context.get_value_as_data(builder, field_type, context.cast(builder, args[1], given, field_type))
    write(builder, field_pointer(builder, record_type.cls, args[0], name), value, "field")


@lower_cast(_Record, _Record)
def _as_base(_context: Any, builder: ir.IRBuilder, source: _Record, base: _Record, value: ir.Value) -> Any:
    """Of several bases, all but one have their fields further on in the record."""
    return field_pointer(builder, source.cls, value, next(iter(base.fields)))


def _type_item(base: Any, index: Any) -> Any:
    if isinstance(base, _Native) and base is not Vec and isinstance(index, types.Integer):
        return templates.signature(Floats if base is Matrix else base.element or base, base, types.int64)
    return None


@define_operator(operator.getitem, _type_item, (_Native, types.int64))
def _get_item(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    base, (value, index) = signature.args[0], args
    if base is Matrix:
        row = builder.mul(index, builder.extract_value(value, 1))
        return offset(builder, builder.extract_value(value, 0), row)
    if isinstance(base, _Record):
        return offset(builder, value, index, base.size)
    pointer = offset(builder, value, index, base.element.bitwidth // 8)
    return read(builder, pointer, context.get_data_type(base.element))


def _type_assignment(base: Any, _index: Any, _value: Any) -> Any:
    return types.none(base, types.int64, base.element) if base in (Floats, Ints) else None


@define_operator(operator.setitem, _type_assignment, (_Native, types.int64, types.Number))
def _set_item(_context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    write(builder, offset(builder, args[0], args[1], signature.args[2].bitwidth // 8), args[2])


def _type_advance(base: Any, count: Any = None) -> Any:
    return base(base, types.int64) if base in (Floats, Ints) and isinstance(count, types.Integer) else None


@define_operator(operator.add, _type_advance, (_Native, types.int64))
def _advance(_context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return offset(builder, args[0], args[1], signature.args[0].element.bitwidth // 8)
