"""Tensors as kernels see them. Dtypes and strides are run-time values, so no input compiles anything new.

Kernels compute on float32 rows in scratch memory, which `read_row` and `write_row` convert to and from.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from hybridattn.backends.cpu import formats
from hybridattn.backends.cpu.language import (
    I8,
    I16,
    I32,
    I64,
    POINTER,
    VECTOR,
    Floats,
    Record,
    Vec,
    inline,
    primitive,
    read,
    record,
    specialised,
    step,
    write,
)
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.vectors import (
    PAIR,
    address_of,
    first_lane,
    floats_at,
    load,
    prefetch,
    splat,
    store,
)

# DLPack's type code, and above it the number of bits.
FLOAT32, FLOAT16, BFLOAT16, UINT8 = 2 | 32 << 8, 2 | 16 << 8, 4 | 16 << 8, 1 | 8 << 8
FETCH_DISTANCE = 1536  # bytes


@record
class Tensor(Record):
    """Strides count bytes. Axes that the tensor lacks have size 1 and stride 0."""

    present: bool
    address: int
    dtype: int
    axes: int
    width: int  # of the last axis
    step: int  # along the last axis
    size0: int
    size1: int
    size2: int
    size3: int
    stride0: int
    stride1: int
    stride2: int
    stride3: int


class Row(NamedTuple):
    address: int
    dtype: int
    step: int


def _accessors(integer: ir.IntType) -> tuple[Any, Any]:
    @primitive
    def get(builder: ir.IRBuilder, address: int) -> int:
        return builder.sext(read(builder, builder.inttoptr(address, POINTER), integer), I64)

    @primitive
    def put(builder: ir.IRBuilder, address: int, value: int) -> None:
        write(builder, builder.inttoptr(address, POINTER), builder.trunc(value, integer))

    return get, put


get_int8, _ = _accessors(I8)
get_int16, put_int16 = _accessors(I16)
get_int32, put_int32 = _accessors(I32)
get_int64, _ = _accessors(I64)


@primitive
def _stack_vector(builder: ir.IRBuilder) -> Floats:
    return builder.bitcast(cgutils.alloca_once(builder, VECTOR), POINTER)


@inline
def item_bytes(dtype: int) -> int:
    return dtype >> 11


@inline
def locate(tensor: Tensor, i: int = 0, j: int = 0, k: int = 0) -> int:
    return tensor.address + i * tensor.stride0 + j * tensor.stride1 + k * tensor.stride2


@inline
def row_of(tensor: Tensor, i: int = 0, j: int = 0, k: int = 0, column: int = 0) -> Row:
    """The row along the last axis at those leading indices, from `column` on."""
    return Row(locate(tensor, i, j, k) + column * tensor.step, tensor.dtype, tensor.step)


@inline
def count_rows(tensor: Tensor) -> int:
    """The number of rows along the last axis, in a tensor with 2 to 4 axes."""
    return tensor.size0 * (tensor.size1 if tensor.axes > 2 else 1) * (tensor.size2 if tensor.axes > 3 else 1)


@step
def nth_row(tensor: Tensor, index: int, column: int = 0) -> Row:
    """Row `index` of the tensor with its leading axes flattened, from `column` on."""
    i, j, k = index, 0, 0
    if tensor.axes > 3:
        i, k = divmod(i, tensor.size2)
    if tensor.axes > 2:
        i, j = divmod(i, tensor.size1) if i >= tensor.size1 else (0, i)
    return row_of(tensor, i, j, k, column)


@inline
def integer_at(tensor: Tensor, i: int, j: int = 0, k: int = 0) -> int:
    address, size = locate(tensor, i, j, k), item_bytes(tensor.dtype)
    if size == 4:
        return get_int32(address)
    return get_int64(address) if size == 8 else get_int8(address)


@inline
def is_dense(tensor: Tensor, dtype: int) -> bool:
    return tensor.dtype == dtype and tensor.step == item_bytes(dtype)


# For a step whose first argument is a float dtype, so that `load_as` and `store_result` need no branch.
for_each_dtype = specialised(FLOAT32, BFLOAT16, FLOAT16)


@inline
def load_as(dtype: int, address: int, index: int) -> Vec:
    """Loads a vector from a dense row, starting at element `index`."""
    if dtype == FLOAT32:
        return load(floats_at(address) + index)
    address += 2 * index
    return formats.load_bfloat16(address) if dtype == BFLOAT16 else formats.load_float16(address)


@inline
def _store_as(dtype: int, address: int, index: int, value: Vec) -> None:
    if dtype == FLOAT32:
        store(floats_at(address) + index, value)
    elif dtype == BFLOAT16:
        formats.store_bfloat16(address + 2 * index, value)
    else:
        formats.store_float16(address + 2 * index, value)


@inline
def store_two_as(dtype: int, address: int, index: int, first: Vec, second: Vec, streamed: bool) -> None:
    if dtype == FLOAT32:
        formats.store_two_float32(address + 4 * index, first, second, streamed)
    elif dtype == BFLOAT16:
        formats.store_two_bfloat16(address + 2 * index, first, second, streamed)
    else:
        formats.store_two_float16(address + 2 * index, first, second, streamed)


@inline
def _copy_item(dtype: int, out: int, source: int) -> None:
    if dtype == FLOAT32:
        put_int32(out, get_int32(source))
    else:
        put_int16(out, get_int16(source))


# Dense rows convert a vector at a time. Their tails, and strided rows, pass through the stack.
@for_each_dtype
def _read_as(dtype: int, out: Floats, row: Row, count: int) -> None:
    size, items = item_bytes(dtype), _stack_vector()
    dense = count & -LANES if row.step == size else 0
    for at in range(0, dense & -PAIR, PAIR):
        first, second = load_as(dtype, row.address, at), load_as(dtype, row.address, at + LANES)
        store(out + at, first)
        store(out + at + LANES, second)
    if dense & LANES:
        store(out + (dense - LANES), load_as(dtype, row.address, dense - LANES))
    for at in range(dense, count, LANES):
        store(items, splat(0.0))
        for lane in range(min(LANES, count - at)):
            _copy_item(dtype, address_of(items) + lane * size, row.address + (at + lane) * row.step)
        store(out + at, load_as(dtype, address_of(items), 0))


@for_each_dtype
def _write_as(dtype: int, row: Row, source: Floats, count: int) -> None:
    size, items = item_bytes(dtype), _stack_vector()
    dense = count & -LANES if row.step == size else 0
    for at in range(0, dense & -PAIR, PAIR):
        store_two_as(dtype, row.address, at, load(source + at), load(source + at + LANES), False)
    if dense & LANES:
        _store_as(dtype, row.address, dense - LANES, load(source + (dense - LANES)))
    for at in range(dense, count, LANES):
        _store_as(dtype, address_of(items), 0, load(source + at))
        for lane in range(min(LANES, count - at)):
            _copy_item(dtype, row.address + (at + lane) * row.step, address_of(items) + lane * size)


@step
def read_row(out: Floats, row: Row, count: int) -> None:
    """Converts `count` numbers to float32, and pads them with zeros to a whole vector."""
    _read_as(row.dtype, out, row, count)


@step
def write_row(row: Row, source: Floats, count: int) -> None:
    _write_as(row.dtype, row, source, count)


@inline
def view_row(spare: Floats, row: Row, count: int) -> Floats:
    """The row for reading: in place if it is whole vectors of float32, otherwise converted into `spare`."""
    if row.dtype == FLOAT32 and row.step == 4 and count & (LANES - 1) == 0:
        return floats_at(row.address)
    read_row(spare, row, count)
    return spare


@step
def float_at(tensor: Tensor, i: int, j: int = 0, k: int = 0) -> float:
    address, items = locate(tensor, i, j, k), _stack_vector()
    if tensor.dtype == FLOAT32:
        return floats_at(address)[0]
    put_int32(address_of(items), get_int16(address) << 16 if tensor.dtype == BFLOAT16 else get_int16(address))
    return items[0] if tensor.dtype == BFLOAT16 else first_lane(formats.load_float16(address_of(items)))


@step
def set_float(tensor: Tensor, i: int, j: int, k: int, value: float) -> None:
    items = _stack_vector()
    store(items, splat(value))
    write_row(Row(locate(tensor, i, j, k), tensor.dtype, 0), items, 1)


@inline
def prefetch_row(row: Row, count: int) -> None:
    for at in range(0, count * item_bytes(row.dtype), 64):
        prefetch(row.address + at)


@inline
def prefetch_after(row: Row, count: int) -> None:
    """For a kernel that walks a tensor in order: fetches as much as this row holds, a little further on."""
    prefetch_row(Row(row.address + FETCH_DISTANCE, row.dtype, row.step), count)
