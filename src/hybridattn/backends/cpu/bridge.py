"""The native half of a launch: turns a tuple of Python arguments into a job record, and starts the team."""

from typing import Any

from llvmlite import ir

from hybridattn.backends.cpu.language import F32, I32, I64, RECORD_BYTES, call, primitive, size_of, step
from hybridattn.backends.cpu.team import JOB_OFFSET, Header, region
from hybridattn.backends.cpu.tensors import Tensor, get_int16, get_int32, item_bytes
from hybridattn.backends.cpu.vectors import floats_at, ints_at

_TENSOR_BYTES = size_of(Tensor)
_SIZES, _STRIDES = 6, 10  # word offsets of `size0` and `stride0` in a Tensor
_DLPACK_OFFSET = JOB_OFFSET + RECORD_BYTES
_TENSORS_OFFSET = _DLPACK_OFFSET + 64


def _python_function(name: str, returns: ir.Type) -> Any:
    @primitive
    def function(builder: ir.IRBuilder, argument: int) -> int:
        return builder.sext(call(builder, name, returns, argument), I64)

    return function


_length = _python_function("PyTuple_Size", I64)
_is_subscriptable = _python_function("PyMapping_Check", I32)
_is_integer = _python_function("PyIndex_Check", I32)
_as_integer = _python_function("PyLong_AsLongLong", I64)


@primitive
def _item(builder: ir.IRBuilder, items: int, index: int) -> int:
    return call(builder, "PyTuple_GetItem", I64, items, index)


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
def _describe(address: int, exported: int) -> None:
    """Fills the Tensor at `address` from a DLTensor: data, device, axes, dtype, sizes, strides, offset."""
    tensor, words, source = Tensor(address), ints_at(address), ints_at(exported)
    axes, dtype = get_int32(exported + 16), get_int16(exported + 20)
    sizes, strides = ints_at(source[3]), ints_at(source[4])
    for axis in range(4):
        words[_SIZES + axis] = sizes[axis] if axis < axes else 1
        words[_STRIDES + axis] = strides[axis] * item_bytes(dtype) if axis < axes else 0
    tensor.present, tensor.address, tensor.dtype, tensor.axes = True, source[0] + source[5], dtype, axes
    tensor.width, tensor.step = sizes[axes - 1], strides[axes - 1] * item_bytes(dtype)


@step
def launch(arguments: int, entry: int, threads: int, address: int) -> int:
    """Returns 0, or else the kernel wants more memory."""
    header, job, tensor = Header(address), address + JOB_OFFSET, address + _TENSORS_OFFSET
    for index in range(_length(arguments)):
        argument = _item(arguments, index)
        if argument == header.none or _is_subscriptable(argument):
            for word in range(_TENSOR_BYTES // 8):
                ints_at(tensor)[word] = 0
            if argument != header.none:
                if _export(header.tensor_reader, argument, address + _DLPACK_OFFSET):
                    return 0  # ctypes raises the exception that PyTorch has set.
                _describe(tensor, address + _DLPACK_OFFSET)
            ints_at(job)[index] = tensor
            tensor += _TENSOR_BYTES
        elif _is_integer(argument):
            ints_at(job)[index] = _as_integer(argument)
        else:
            floats_at(job)[2 * index] = _as_float(argument)
    for rank in range(threads):
        ints_at(region(address, rank))[0] = 0
    _run_team(entry, address, threads)
    return header.wanted_private
