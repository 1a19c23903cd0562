"""Conversions between vectors of float32 and the narrower formats in memory. All round to nearest even."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from hybridattn.backends.cpu import target
from hybridattn.backends.cpu.language import (
    I8,
    I16,
    POINTER,
    VECTOR,
    Floats,
    Vec,
    call,
    offset,
    primitive,
    read,
    write,
)
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.vectors import WORDS, broadcast, constant, pin, shuffle, write_past_caches

E4M3_AT_ONCE = 16
_SHORTS, _HALVES = (ir.VectorType(item, LANES) for item in (I16, ir.HalfType()))
_NATIVE_HALVES = not target.X86 or target.has("f16c")


def _words(value: int) -> ir.Constant:
    return constant(WORDS, value)


def _narrow(builder: ir.IRBuilder, value: ir.Value, exponent: int, fraction: int, overflow: int) -> ir.Value:
    """The bits of `value` in a float format with that many exponent and fraction bits."""
    width, dropped, least = exponent + fraction, 23 - fraction, 129 - 2 ** (exponent - 1)
    largest = (overflow + ((least - 1) << fraction)) << dropped
    size = builder.and_(builder.bitcast(value, WORDS), _words(0x7FFFFFFF))
    size = call(builder, f"llvm.smin.v{LANES}i32", WORDS, size, _words(largest))
    # Round by adding an anchor: a float32 whose last bit is worth as much as the narrow format's last bit.
    # The rounded digits end up in the low bits of the sum.
    power = call(
        builder, f"llvm.smax.v{LANES}i32", WORDS, builder.and_(size, _words(0xFF << 23)), _words(least << 23)
    )
    # The anchor's own low bits hold the format's exponent, into which those digits carry.
    code = builder.lshr(power, _words(dropped))
    anchor = builder.add(builder.add(power, _words((dropped << 23) - (least << fraction))), code)
    total = builder.fadd(builder.bitcast(size, VECTOR), builder.bitcast(anchor, VECTOR))
    bits = builder.and_(builder.bitcast(total, WORDS), _words(2**width - 1))
    if overflow != 2**width - 1:
        bits = builder.select(builder.fcmp_unordered("uno", value, value), _words(2**width - 1), bits)
    sign = builder.lshr(builder.bitcast(value, WORDS), _words(31))
    return builder.or_(bits, builder.shl(sign, _words(width)))


def _widen_halves(builder: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    if _NATIVE_HALVES:
        return builder.fpext(builder.bitcast(shorts, _HALVES), VECTOR)
    size = builder.and_(builder.zext(shorts, WORDS), _words(0x7FFF))
    special = builder.icmp_signed(">=", size, _words(0x7C00))
    bits = builder.add(
        builder.shl(size, _words(13)), builder.select(special, _words(224 << 23), _words(112 << 23))
    )
    subnormal = builder.fmul(builder.sitofp(size, VECTOR), constant(VECTOR, 2.0**-24))
    value = builder.select(
        builder.icmp_signed("<", size, _words(0x400)), subnormal, builder.bitcast(bits, VECTOR)
    )
    return builder.select(builder.icmp_signed("<", shorts, constant(_SHORTS, 0)), builder.fneg(value), value)


def _bfloat16_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    rounded = builder.add(builder.add(bits, _words(0x7FFF)), odd)
    # Without `pin`, LLVM turns this mask into a select, and spends extra instructions on narrowing it.
    nan = pin(builder, builder.sext(builder.fcmp_unordered("uno", value, value), WORDS))
    return builder.lshr(builder.or_(rounded, nan), _words(16))


def _load_shorts(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return read(builder, builder.inttoptr(address, POINTER), _SHORTS)


def _join(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return builder.bitcast(builder.or_(low, builder.shl(high, _words(16))), VECTOR)


def widen_bfloat16(builder: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    return _join(builder, _words(0), builder.zext(shorts, WORDS))


@primitive
def load_bfloat16(builder: ir.IRBuilder, address: int) -> Vec:
    return widen_bfloat16(builder, _load_shorts(builder, address))


@primitive
def load_float16(builder: ir.IRBuilder, address: int) -> Vec:
    return _widen_halves(builder, _load_shorts(builder, address))


def _chain(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Concatenates vectors, so that narrowing them takes fewer packing instructions."""
    while len(vectors) > 1:
        vectors = [
            shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(vectors[::2], vectors[1::2])
        ]
    return vectors[0]


def _truncate(builder: ir.IRBuilder, words: list[ir.Value], item: ir.IntType) -> ir.Value:
    return builder.trunc(_chain(builder, words), ir.VectorType(item, len(words) * LANES))


def _to_bfloat16(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    return _truncate(builder, [_bfloat16_bits(builder, value) for value in values], I16)


def _to_float16(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    if _NATIVE_HALVES:
        return _chain(builder, [builder.fptrunc(value, _HALVES) for value in values])
    return _truncate(builder, [_narrow(builder, value, 5, 10, 0x7C00) for value in values], I16)


def _stores(convert: Callable[[ir.IRBuilder, list[ir.Value]], ir.Value]) -> tuple[Any, Any]:
    @primitive
    def one(builder: ir.IRBuilder, address: int, value: Vec) -> None:
        write(builder, builder.inttoptr(address, POINTER), convert(builder, [value]))

    @primitive
    def two(builder: ir.IRBuilder, address: int, first: Vec, second: Vec, streamed: bool) -> None:
        pointer, numbers = builder.inttoptr(address, POINTER), convert(builder, [first, second])
        with builder.if_else(streamed) as (past_caches, usual):
            with past_caches:
                write_past_caches(builder, pointer, numbers)
            with usual:
                write(builder, pointer, numbers)

    return one, two


_, store_two_float32 = _stores(_chain)
store_bfloat16, store_two_bfloat16 = _stores(_to_bfloat16)
store_float16, store_two_float16 = _stores(_to_float16)


def _load_e4m3(builder: ir.IRBuilder, address: ir.Value, count: int, factor: ir.Value) -> list[ir.Value]:
    """That many numbers, each times `factor / 256`."""
    # Moved into a float16's fields, an e4m3 number reads 256 times too small, subnormals included.
    bytes_type, shorts_type = (ir.VectorType(item, count) for item in (I8, I16))
    shorts = builder.sext(read(builder, builder.inttoptr(address, POINTER), bytes_type), shorts_type)
    shorts = builder.shl(shorts, constant(shorts_type, 7))
    # Sign extension left a copy of the sign in the exponent's top bit, which must be 1 only for NaN. NaN is
    # all ones, so it alone carries into that bit when 0x80 is added.
    flipped = builder.and_(builder.add(shorts, constant(shorts_type, 0x80)), constant(shorts_type, 0x4000))
    shorts = builder.xor(shorts, flipped)
    parts = (shuffle(builder, shorts, shorts, range(at, at + LANES)) for at in range(0, count, LANES))
    return [builder.fmul(_widen_halves(builder, part), broadcast(builder, factor)) for part in parts]


@primitive
def widen_e4m3(builder: ir.IRBuilder, out: Floats, address: int, factor: float) -> None:
    """Stores E4M3_AT_ONCE numbers, each times `factor / 256`."""
    for at, numbers in enumerate(_load_e4m3(builder, address, E4M3_AT_ONCE, factor)):
        write(builder, offset(builder, out, at * LANES), numbers)


@primitive
def e4m3_as_pairs(builder: ir.IRBuilder, address: int, factor: float) -> Vec:
    """Two vectors' worth of numbers times `factor / 256`, in bfloat16. It does not round."""
    halves = ir.VectorType(I16, 2 * LANES)
    first, second = (builder.bitcast(x, halves) for x in _load_e4m3(builder, address, 2 * LANES, factor))
    return builder.bitcast(shuffle(builder, first, second, range(1, 4 * LANES, 2)), VECTOR)


@primitive
def store_e4m3(builder: ir.IRBuilder, address: int, source: Floats, factor: float) -> None:
    """Scales and stores E4M3_AT_ONCE numbers."""
    values = [read(builder, offset(builder, source, at), VECTOR) for at in range(0, E4M3_AT_ONCE, LANES)]
    codes = [
        _narrow(builder, builder.fmul(value, broadcast(builder, factor)), 4, 3, 0x7F) for value in values
    ]
    write(builder, builder.inttoptr(address, POINTER), _truncate(builder, codes, I8))


@primitive
def load_pairs(builder: ir.IRBuilder, first: int, second: int) -> Vec:
    """Interleaves bfloat16 from two addresses, so that each lane holds a pair for a dot product."""
    return _join(builder, *(builder.zext(_load_shorts(builder, at), WORDS) for at in (first, second)))


@primitive
def round_to_pairs(builder: ir.IRBuilder, first: Vec, second: Vec) -> Vec:
    """Rounds two vectors of probabilities to bfloat16, a pair in each lane. Ties round up."""
    low, high = (builder.add(builder.bitcast(value, WORDS), _words(0x8000)) for value in (first, second))
    return builder.bitcast(
        builder.or_(builder.lshr(low, _words(16)), builder.and_(high, _words(-1 << 16))), VECTOR
    )
