"""Vector registers, pointers and matrices: the primitives that every kernel uses."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hybridattn.backends.cpu import target
from hybridattn.backends.cpu.language import (
    F32,
    I32,
    I64,
    POINTER,
    VECTOR,
    Floats,
    Ints,
    Matrix,
    Vec,
    call,
    define_operator,
    inline,
    offset,
    primitive,
    read,
    step,
    write,
)
from hybridattn.backends.cpu.target import LANES

WORDS = ir.VectorType(I32, LANES)
QUAD = ir.VectorType(F32, 4)
PAIR = 2 * LANES  # Loops that do little to each vector take two at a time.
STEPS_AT_ONCE = 4  # integers that `store_steps` writes with one instruction
LINE = 16  # floats in a cache line
# the bits of a lane's index that select its quad (4 lanes)
_QUAD_BITS = [bit for bit in (4, 8) if bit < LANES]
if TYPE_CHECKING:
    Square = tuple[Vec, ...]
else:
    Square = tuple[(Vec,) * LANES]


def constant(vector_type: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector_type, [value] * vector_type.count)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, count: int = LANES) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * count)


def pin(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """An optimisation barrier: LLVM cannot see through the vector or hoist later loads. It emits no code."""
    if target.SHAPE != target.NATIVE:
        return value
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", "=v,0" if target.X86 else "=w,0", [value], True)


def _define_arithmetic(key: Any, instruction: str) -> None:
    def typer(*args: Any) -> Any:
        if Vec in args and all(arg is Vec or isinstance(arg, types.Float) for arg in args):
            return Vec(*(arg if arg is Vec else types.float32 for arg in args))
        return None

    @define_operator(key, typer, (Vec, Vec), (Vec, types.float32), (types.float32, Vec))
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return getattr(builder, instruction)(
            *(x if x.type == VECTOR else broadcast(builder, x) for x in args)
        )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_arithmetic(getattr(operator, _name), _instruction)
    _define_arithmetic(getattr(operator, f"i{_name}"), _instruction)


@primitive
def load(builder: ir.IRBuilder, pointer: Floats) -> Vec:
    return read(builder, pointer, VECTOR)


@primitive
def store(builder: ir.IRBuilder, pointer: Floats, value: Vec) -> None:
    write(builder, pointer, value)


def write_past_caches(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    access = builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=min(4 * LANES, 64))
    access.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@primitive
def stream(builder: ir.IRBuilder, pointer: Floats, value: Vec) -> None:
    """A non-temporal store to an aligned address, for data that is not read again soon."""
    write_past_caches(builder, pointer, value)


@primitive
def splat(builder: ir.IRBuilder, value: float) -> Vec:
    return broadcast(builder, value)


@primitive
def fma(builder: ir.IRBuilder, a: Vec, b: Vec, c: Vec) -> Vec:
    """a * b + c."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


@primitive
def if_less(builder: ir.IRBuilder, a: Vec, b: Vec, then: Vec, otherwise: Vec) -> Vec:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive
def at_least(builder: ir.IRBuilder, value: Vec, floor: Vec) -> Vec:
    """The maximum. A NaN in `value` passes, and one in `floor` is ignored."""
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@primitive
def at_most(builder: ir.IRBuilder, value: Vec, ceiling: Vec) -> Vec:
    return builder.select(builder.fcmp_ordered("<", ceiling, value), ceiling, value)


@primitive
def magnitude(builder: ir.IRBuilder, value: Vec) -> Vec:
    return call(builder, f"llvm.fabs.v{LANES}f32", VECTOR, value)


@primitive
def keep_first(builder: ir.IRBuilder, value: Vec, count: int) -> Vec:
    """Zeroes the lanes from `count` on."""
    lanes = ir.Constant(WORDS, list(range(LANES)))
    kept = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))
    return builder.select(kept, value, constant(VECTOR, 0.0))


@primitive
def first_lane(builder: ir.IRBuilder, value: Vec) -> float:
    return builder.extract_element(value, I32(0))


def _fold_lanes(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for half in (LANES >> shift for shift in range(1, LANES.bit_length())):
        value = combine(*(shuffle(builder, value, value, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(value, I32(0))


@primitive
def lane_sum(builder: ir.IRBuilder, value: Vec) -> float:
    return _fold_lanes(builder, value, builder.fadd)


@primitive
def lane_max(builder: ir.IRBuilder, value: Vec) -> float:
    """The largest lane. No lane may be NaN."""
    return _fold_lanes(builder, value, partial(at_least, builder))


def _exchange(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, bit: int) -> list[ir.Value]:
    """One stage of a transpose: swaps `bit` of the lane number with the choice between two rows."""
    low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
    return [shuffle(builder, first, second, [lane + shift for lane in low]) for shift in (0, bit)]


def _within_quads(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    """Shuffles each run of four lanes alike, which one instruction can. Picks 4 to 7 are from `second`."""
    lanes = [quad + pick % 4 + pick // 4 * LANES for quad in range(0, LANES, 4) for pick in picks]
    return shuffle(builder, first, second, lanes)


def _load_square(builder: ir.IRBuilder, pointer: ir.Value, stride: ir.Value) -> list[ir.Value]:
    rows = (offset(builder, pointer, builder.mul(stride, I64(row))) for row in range(LANES))
    return [read(builder, row, VECTOR) for row in rows]


@primitive
def store_lane_sums(builder: ir.IRBuilder, out: Floats, gap: int, vectors: tuple[Vec, Vec, Vec, Vec]) -> None:
    """Stores the sum of each of four vectors, `gap` numbers apart."""
    (total,) = _add_neighbours(builder, cgutils.unpack_tuple(builder, vectors))
    for half in reversed(_QUAD_BITS):
        total = builder.fadd(*(shuffle(builder, total, total, range(at, at + half)) for at in (0, half)))
    for i in range(4):
        write(builder, offset(builder, out, builder.mul(gap, I64(i))), builder.extract_element(total, I32(i)))


def _add_neighbours(builder: ir.IRBuilder, sums: list[ir.Value]) -> list[ir.Value]:
    """Reduces every four vectors to one, whose lane `4q + i` is the sum of quad `q` of vector `i`."""
    for _ in range(2):
        sums = [
            builder.fadd(
                _within_quads(builder, a, b, (0, 2, 4, 6)), _within_quads(builder, a, b, (1, 3, 5, 7))
            )
            for a, b in zip(sums[::2], sums[1::2])
        ]
    return sums


@primitive
def row_sums(builder: ir.IRBuilder, rows: Floats) -> Vec:
    """The sum of each of LANES consecutive vectors."""
    sums = _add_neighbours(builder, _load_square(builder, rows, I64(LANES)))
    for bit in _QUAD_BITS:
        sums = [builder.fadd(*_exchange(builder, a, b, bit)) for a, b in zip(sums[::2], sums[1::2])]
    return sums[0]


@primitive
def quad_sums(builder: ir.IRBuilder, quads: Floats) -> Vec:
    """The sum of each of LANES consecutive runs of four numbers."""
    sums = [read(builder, offset(builder, quads, i * LANES), VECTOR) for i in range(4)]
    while len(sums) > 1:
        pairs = zip(sums[::2], sums[1::2])
        sums = [
            builder.fadd(*(shuffle(builder, a, b, range(odd, 2 * LANES, 2)) for odd in (0, 1)))
            for a, b in pairs
        ]
    return sums[0]


@primitive
def store_quads(builder: ir.IRBuilder, out: Floats, vectors: tuple[Vec, Vec, Vec, Vec]) -> None:
    """Stores LANES runs of four numbers. Run `i` holds lane `i` of each vector."""
    rows = cgutils.unpack_tuple(builder, vectors)
    for _ in range(2):
        rows = [
            shuffle(
                builder,
                rows[row],
                rows[row + 2],
                [half + lane // 2 + lane % 2 * LANES for lane in range(LANES)],
            )
            for row in range(2)
            for half in (0, LANES // 2)
        ]
    for row, value in enumerate(rows):
        write(builder, offset(builder, out, row * LANES), value)


@primitive
def alternate_lanes(builder: ir.IRBuilder, first: Vec, second: Vec) -> tuple[Vec, Vec]:
    """The even and the odd numbers of two consecutive vectors."""
    halves = [shuffle(builder, first, second, range(odd, PAIR, 2)) for odd in (0, 1)]
    return cgutils.pack_array(builder, halves)


@primitive
def copy_quad(builder: ir.IRBuilder, out: Floats, source: Floats) -> None:
    write(builder, out, read(builder, source, QUAD))


def _transposed_square(builder: ir.IRBuilder, source: ir.Value, stride: ir.Value) -> list[ir.Value]:
    rows = _load_square(builder, source, stride)
    for bit in _QUAD_BITS:
        for row in (row for row in range(LANES) if not row & bit):
            rows[row], rows[row + bit] = _exchange(builder, rows[row], rows[row + bit], bit)
    for _ in range(2):
        rows = [
            _within_quads(builder, rows[row], rows[row + 2], picks)
            for row in range(LANES)
            if row % 4 < 2
            for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
        ]
    return rows


@primitive
def _transpose_square(
    builder: ir.IRBuilder, out: Floats, out_stride: int, source: Floats, stride: int
) -> None:
    for row, value in enumerate(_transposed_square(builder, source, stride)):
        write(builder, offset(builder, out, builder.mul(out_stride, I64(row))), value)


@primitive
def load_transposed(builder: ir.IRBuilder, rows: Matrix) -> Square:
    """The first LANES columns of the first LANES rows, each as a vector."""
    return cgutils.pack_array(builder, _transposed_square(builder, *cgutils.unpack_tuple(builder, rows, 2)))


@primitive
def add_square_products(builder: ir.IRBuilder, total: Vec, factors: Floats, square: Square) -> Vec:
    """Adds each vector of `square` times its factor, in their order."""
    for n, vector in enumerate(cgutils.unpack_tuple(builder, square)):
        total = fma(
            builder, broadcast(builder, read(builder, offset(builder, factors, n), F32)), vector, total
        )
    return total


@primitive
def floats_at(builder: ir.IRBuilder, address: int) -> Floats:
    return builder.inttoptr(address, POINTER)


@primitive
def ints_at(builder: ir.IRBuilder, address: int) -> Ints:
    return builder.inttoptr(address, POINTER)


@primitive
def _store_some_steps(builder: ir.IRBuilder, out: Ints, first: int, distance: int) -> None:
    places = ir.Constant(ir.VectorType(I64, STEPS_AT_ONCE), list(range(STEPS_AT_ONCE)))
    first, distance = (broadcast(builder, x, STEPS_AT_ONCE) for x in (first, distance))
    write(builder, out, builder.add(first, builder.mul(places, distance)))


@inline
def store_steps(out: Ints, first: int, distance: int, count: int) -> None:
    """Stores `first`, `first + distance` and so on. `out` needs room for STEPS_AT_ONCE more."""
    _store_some_steps(out, first, distance)
    for at in range(STEPS_AT_ONCE, count, STEPS_AT_ONCE):
        _store_some_steps(out + at, first + at * distance, distance)


@primitive
def address_of(builder: ir.IRBuilder, pointer: Floats) -> int:
    return builder.ptrtoint(pointer, I64)


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, nearest: bool = False) -> None:
    """Into the L2 cache, or if `nearest` into the L1."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if nearest else 2), I32(1))


@primitive
def prefetch(builder: ir.IRBuilder, address: int) -> None:
    emit_prefetch(builder, builder.inttoptr(address, POINTER))


@primitive
def matrix(builder: ir.IRBuilder, first: Floats, row_stride: int) -> Matrix:
    return cgutils.make_anonymous_struct(builder, (first, row_stride))


@primitive
def row_stride(builder: ir.IRBuilder, rows: Matrix) -> int:
    return builder.extract_value(rows, 1)


@inline
def corner(rows: Matrix, row: int, column: int = 0) -> Matrix:
    """The part of `rows` from that row and column on."""
    return matrix(rows[row] + column, row_stride(rows))


@inline
def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


@inline
def whole_vectors(count: int) -> int:
    """`count` rounded up to a multiple of LANES. Loops over scratch rows run that far."""
    return (count + LANES - 1) & -LANES


@inline
def whole_pairs(count: int) -> int:
    return (count + PAIR - 1) & -PAIR


@step
def transpose(out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copies `source` [rows, columns] to `out` [columns, rows], both rounded up to whole vectors."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            _transpose_square(out[column] + row, row_stride(out), source[row] + column, row_stride(source))


@inline
def fill(out: Floats, value: float, count: int) -> None:
    for at in range(0, count, LANES):
        store(out + at, splat(value))


@inline
def scale_row(out: Floats, source: Floats, factor: float, count: int) -> None:
    for at in range(0, count, LANES):
        store(out + at, load(source + at) * factor)


@inline
def add_scaled(out: Floats, source: Floats, factor: float, count: int) -> None:
    for at in range(0, count, LANES):
        store(out + at, fma(load(source + at), splat(factor), load(out + at)))


@inline
def add_four_products(total: Vec, a: tuple[Vec, Vec, Vec, Vec], b: tuple[Vec, Vec, Vec, Vec]) -> Vec:
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], total))))


@inline
def dot(a: Floats, b: Floats, count: int) -> float:
    total = splat(0.0)
    for at in range(0, count, LANES):
        total = fma(load(a + at), load(b + at), total)
    return lane_sum(total)
