"""The native half of a launch: fills a job record from Python's records, and starts the team."""

from typing import Any

from llvmlite import ir

from hybridattn.backends.cpu.language import (
    F32,
    I32,
    I64,
    RECORD_BYTES,
    Ints,
    call,
    primitive,
    size_of,
    step,
)
from hybridattn.backends.cpu.launch import (
    DONE,
    FREED_TENSOR,
    KINDS,
    PLAN_ROW,
    TOO_MANY_AXES,
    TOO_MANY_RECORDS,
    WANTS_MEMORY,
    WRONG_RECORD,
)
from hybridattn.backends.cpu.team import JOB_OFFSET, Header, region
from hybridattn.backends.cpu.tensors import Tensor, get_int16, get_int32, item_bytes
from hybridattn.backends.cpu.vectors import floats_at, ints_at

TENSOR_BYTES = size_of(Tensor)
SIZES, STRIDES = 6, 10  # word offsets of `size0` and `stride0` in a Tensor
_DLPACK_CPU = 1  # a type of device
_DLPACK_OFFSET = JOB_OFFSET + RECORD_BYTES
_TENSORS_OFFSET = _DLPACK_OFFSET + 64
_TENSOR, _INT, _FLOAT = (KINDS.index(kind) for kind in ("Tensor", "int", "float"))


def _of_one_word(name: str, returns: ir.Type) -> Any:
    @primitive
    def function(builder: ir.IRBuilder, argument: int) -> int:
        return builder.sext(call(builder, name, returns, argument), I64)

    return function


def _of_two_words(name: str, returns: ir.Type) -> Any:
    @primitive
    def function(builder: ir.IRBuilder, first: int, second: int) -> int:
        return builder.sext(call(builder, name, returns, first, second), I64)

    return function


_length = _of_one_word("PyTuple_Size", I64)
_as_integer = _of_one_word("PyLong_AsLongLong", I64)
_is_true = _of_one_word("PyObject_IsTrue", I32)
_item = _of_two_words("PyTuple_GetItem", I64)
_attribute = _of_two_words("PyObject_GetAttr", I64)
# These take the address of a pointer to a tensor's C++ object, and the address of their result.
_storage_bytes = _of_two_words("aoti_torch_get_storage_size", I32)
_storage_offset = _of_two_words("aoti_torch_get_storage_offset", I32)


@primitive
def _release(builder: ir.IRBuilder, reference: int) -> None:
    call(builder, "Py_DecRef", ir.VoidType(), reference)


@primitive
def _raised(builder: ir.IRBuilder) -> int:
    return call(builder, "PyErr_Occurred", I64)


@primitive
def _as_float(builder: ir.IRBuilder, argument: int) -> float:
    return builder.fptrunc(call(builder, "PyFloat_AsDouble", ir.DoubleType(), argument), F32)


@primitive
def _export(builder: ir.IRBuilder, function: int, tensor: int, out: int) -> int:
    pointer = builder.inttoptr(function, ir.FunctionType(I32, [I64, I64]).as_pointer())
    return builder.sext(builder.call(pointer, [tensor, out]), I64)


@primitive
def _run_team(builder: ir.IRBuilder, entry: int, header: int, threads: int) -> None:
    interpreter = call(builder, "PyEval_SaveThread", I64)
    call(builder, "GOMP_parallel", ir.VoidType(), entry, header, builder.trunc(threads, I32), I32(0))
    call(builder, "PyEval_RestoreThread", ir.VoidType(), interpreter)


@step
def _follow(route: Ints, records: int, none: int) -> int:
    """Finds a field's value in the nested records. Returns 0 if one of them has the wrong class."""
    found = records if route[1] else none
    for turn in range(route[1]):
        if found == none:
            break
        if ints_at(found)[1] != route[2 + 2 * turn]:  # An object's class follows its reference count.
            return 0
        found = _item(found, route[3 + 2 * turn])
    return found


@step
def _room(header: Header, argument: int, spare: int) -> int:
    """The bytes from a tensor's start to the end of its storage.

    `spare` is the address of 4 words. The first holds the item size, and the others are overwritten.
    """
    words, pointer = ints_at(spare), _attribute(argument, header.cdata)
    words[1] = _as_integer(pointer)
    _release(pointer)
    if _storage_bytes(spare + 8, spare + 16) or _storage_offset(spare + 8, spare + 24):
        return 0
    return words[2] - words[3] * words[0]


@step
def _describe(header: Header, address: int, argument: int, exported: int) -> int:
    """Fills the Tensor at `address` from a DLTensor: data, device, axes, dtype, sizes, strides, offset."""
    tensor, words, source = Tensor(address), ints_at(address), ints_at(exported)
    axes, dtype = get_int32(exported + 16), get_int16(exported + 20)
    if axes < 1 or axes > 4:
        return TOO_MANY_AXES
    sizes, strides, size = ints_at(source[3]), ints_at(source[4]), item_bytes(dtype)
    reach, empty = size, False
    for axis in range(4):
        words[SIZES + axis] = sizes[axis] if axis < axes else 1
        words[STRIDES + axis] = strides[axis] * size if axis < axes else 0
        reach += (words[SIZES + axis] - 1) * words[STRIDES + axis]
        empty = empty or words[SIZES + axis] == 0
    tensor.present, tensor.address, tensor.dtype, tensor.axes = True, source[0] + source[5], dtype, axes
    tensor.width, tensor.step = sizes[axes - 1], strides[axes - 1] * size
    source[0] = size
    # Sharding and offloading free a storage, and leave its tensors' shapes as they were.
    return DONE if empty or reach <= _room(header, argument, exported) else FREED_TENSOR


@step
def describe_member(members: int, index: int, address: int) -> int:
    """Describes `members[index]` as a Tensor in scratch. Returns its address, or 0 for no CPU tensor."""
    header, exported, tensor = Header(address), address + _DLPACK_OFFSET, address + _TENSORS_OFFSET
    member = _item(members, index)
    if (
        member == 0
        or _export(header.tensor_reader, member, exported)
        or get_int32(exported + 8) != _DLPACK_CPU
    ):
        return 0
    return tensor if _describe(header, tensor, member, exported) == DONE else 0


@step
def start_team(entry: int, address: int, threads: int) -> int:
    """Runs a kernel on the job in the scratch at `address`, and returns a status."""
    header = Header(address)
    for rank in range(threads):
        ints_at(region(address, rank))[0] = 0
    header.wanted_private = 0
    _run_team(entry, address, threads)
    if header.wanted_private < 0:
        return TOO_MANY_RECORDS
    return WANTS_MEMORY if header.wanted_private else DONE


@step
def launch(records: int, plan: int, threads: int, address: int) -> int:
    """Fills the job, runs the kernel, and returns one of `launch.py`'s statuses.

    With `threads == 0` it only fills the job. If Python has set an exception, ctypes raises it.
    """
    header, job, tensor = Header(address), address + JOB_OFFSET, address + _TENSORS_OFFSET
    entry, fields, given = ints_at(plan)[0], ints_at(plan)[1], ints_at(plan)[2]
    for index in range(fields):
        route = ints_at(plan) + (index + 1) * PLAN_ROW
        argument = _follow(route, records, header.none) if _length(records) == given else 0
        if argument == 0:
            return WRONG_RECORD + 256 * index
        if route[0] == _TENSOR:
            for word in range(TENSOR_BYTES // 8):
                ints_at(tensor)[word] = 0
            if argument != header.none:
                if _export(header.tensor_reader, argument, address + _DLPACK_OFFSET):
                    return DONE
                fault = _describe(header, tensor, argument, address + _DLPACK_OFFSET)
                if fault != DONE:
                    return fault + 256 * index
            ints_at(job)[index] = tensor
            tensor += TENSOR_BYTES
        elif argument == header.none:
            ints_at(job)[index] = 0
        elif route[0] == _FLOAT:
            floats_at(job)[2 * index] = _as_float(argument)
        else:
            ints_at(job)[index] = _as_integer(argument) if route[0] == _INT else _is_true(argument)
        if _raised():
            return DONE
    return start_team(entry, address, threads) if threads else DONE
