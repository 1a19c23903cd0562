"""Register-tile matrix products: `out[rows, columns] = left[rows, depth] @ right[depth, columns]`.

The right operand's rows lie on vector lanes, so `columns` is rounded up to whole vectors. The left operand
is broadcast a number at a time, so it may as well be transposed. Every element is summed in order of depth,
whatever tile it falls in, so its bits never depend on the other rows and columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from llvmlite import ir
from numba.core import cgutils

from hybridattn.backends.cpu import target
from hybridattn.backends.cpu.formats import widen_bfloat16
from hybridattn.backends.cpu.language import (
    F32,
    I16,
    I64,
    POINTER,
    VECTOR,
    Floats,
    Ints,
    Matrix,
    Vec,
    call,
    field_pointer,
    inline,
    offset,
    primitive,
    read,
    step,
    write,
)
from hybridattn.backends.cpu.prefetch import ENTRY_BYTES, FRACTION_BITS, STEPS_PER_FETCH
from hybridattn.backends.cpu.target import LANES, PANEL, PANEL_VECTORS
from hybridattn.backends.cpu.team import QUEUE_CAPACITY, Worker
from hybridattn.backends.cpu.vectors import (
    LINE,
    QUAD,
    WORDS,
    broadcast,
    constant,
    emit_prefetch,
    matrix,
    pin,
    shuffle,
)

STORE = 0  # out = product
ADD = 1  # out += product, continuing the same chain of sums
RESCALE = 2  # out[i] = out[i] * factors[i] + product[i]

# Tile heights for each tile width in vectors, widest first. Narrow tiles are taller, to hide latency.
_TILES: dict[int, tuple[int, ...]] = {
    vectors: (6, 4, 2, 1) if vectors == PANEL_VECTORS else (8, 4, 1)
    for vectors in (4, 2, 1)
    if vectors <= PANEL_VECTORS
}
_PAIRED_TILES = _TILES | {1: (12, 8, 4, 1)}  # A dot product's latency takes 12 independent sums to hide.
# Four lanes for each of 12 or 20 queries make three or five vectors.
_QUAD_TILES = {4: (6, 4, 2, 1), 3: (8, 4, 1), 2: (8, 4, 1), 1: (8, 4, 1)} if LANES == 16 else _TILES
# Every tile pairs its numbers anew, so a group of query heads should take as few tiles as it can.
_INTERLEAVING_TILES = {2: (12, 8, 7, 6, 5, 4, 3, 2, 1), 1: (12, 4, 1)}
_FETCHING_TILES = {4: (6, 4, 2, 1), 3: (8, 4, 1), 2: (8, 4, 1), 1: (12, 4, 1)}  # for 32 registers


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value, paired: bool) -> ir.Value:
    """total + a * b. If `paired`, each lane holds two bfloat16, and both products are added."""
    if not paired:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, total)
    if target.BF16_DOT and target.has("avx512bf16"):
        a, b = (builder.bitcast(x, ir.VectorType(_BFloat(), 2 * LANES)) for x in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, a, b)
    for extract, operand in ((builder.and_, -1 << 16), (builder.shl, 16)):
        x, y = (extract(builder.bitcast(x, WORDS), constant(WORDS, operand)) for x in (a, b))
        total = multiply_add(builder, builder.bitcast(x, VECTOR), builder.bitcast(y, VECTOR), total, False)
    return total


@primitive
def paired_fma(builder: ir.IRBuilder, a: Vec, b: Vec, total: Vec) -> Vec:
    return multiply_add(builder, a, b, total, True)


def _opaque(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Hides a pointer's origin from LLVM, which would otherwise spill one loop counter for each row."""
    return builder.asm(ir.FunctionType(POINTER, [POINTER]), "", "=r,0", [pointer], True)


# "gathered" rows are found through a table of addresses.
# A row of "interleaved" is two gathered rows of bfloat16, whose numbers are paired as they are read.
Layout = Literal["rows", "transposed", "gathered", "interleaved"]


class _Operand:
    """Addresses a Matrix, its transpose, or gathered rows: a table of their addresses."""

    def __init__(
        self, builder: ir.IRBuilder, value: ir.Value, layout: Layout, narrow: bool, quads: bool = False
    ) -> None:
        self.builder, self.layout = builder, layout
        self.narrow = narrow and layout == "gathered"  # Its numbers are bfloat16.
        self.quads = quads  # It is read four numbers at a time: see `quad_matmul`.
        self.base, self.stride = (builder.extract_value(value, i) for i in range(2))

    def row(self, index: ir.Value) -> ir.Value:
        builder = self.builder
        if self.layout == "interleaved":
            return offset(builder, self.base, index, 16)
        if self.layout == "gathered":
            return read(builder, offset(builder, self.base, index, 8), POINTER)
        return offset(builder, self.base, builder.mul(index, self.stride) if self.layout == "rows" else index)

    def rows(self, indices: list[ir.Value]) -> list[ir.Value]:
        """Consecutive rows."""
        if self.layout != "rows":
            return [self.row(index) for index in indices]
        rows = [_opaque(self.builder, self.row(indices[0]))]
        for _ in indices[1:]:
            rows.append(_opaque(self.builder, offset(self.builder, rows[-1], self.stride)))
        return rows

    def vectors(self, row: ir.Value, column: ir.Value, count: int) -> list[ir.Value]:
        if self.layout == "interleaved":
            return self._interleave(row, column, count)
        builder, size = self.builder, 2 if self.narrow else 4
        first = offset(builder, row, column, size)
        kind = ir.VectorType(I16, LANES) if self.narrow else VECTOR
        vectors = [read(builder, offset(builder, first, j * LANES, size), kind) for j in range(count)]
        if self.layout == "gathered" and PANEL == LINE and not self.narrow:
            # A tile reads one cache line of each row: too little to start the hardware prefetcher.
            emit_prefetch(builder, offset(builder, first, LINE))
        return [widen_bfloat16(builder, vector) for vector in vectors] if self.narrow else vectors

    def _interleave(self, addresses: ir.Value, column: ir.Value, count: int) -> list[ir.Value]:
        builder, found = self.builder, []
        rows = [read(builder, offset(builder, addresses, i, 8), POINTER) for i in range(2)]
        width = min(count, 2) * LANES
        for first in range(0, count * LANES, width):
            places = (offset(builder, offset(builder, row, column, 2), first, 2) for row in rows)
            even, odd = (read(builder, place, ir.VectorType(I16, width)) for place in places)
            for start in range(0, width, LANES):
                lanes = [start + lane + side for lane in range(LANES) for side in (0, width)]
                found.append(builder.bitcast(shuffle(builder, even, odd, lanes), VECTOR))
        return found

    def spread(self, row: ir.Value, column: ir.Value) -> ir.Value:
        """An element of `row`, repeated over a vector."""
        builder = self.builder
        if self.narrow:
            quad = broadcast(builder, read(builder, offset(builder, row, column, 8), I64), LANES // 2)
            shorts = builder.bitcast(quad, ir.VectorType(I16, 2 * LANES))
            # A zero goes below each number, by a shuffle that stays within 128 bits.
            places = [place for lane in range(LANES) for place in (2 * LANES, lane // 4 * 8 + lane % 4)]
            return builder.bitcast(shuffle(builder, shorts, constant(shorts.type, 0), places), VECTOR)
        if self.quads:
            quad = read(builder, offset(builder, row, column, 16), QUAD)
            return shuffle(builder, quad, quad, [lane % 4 for lane in range(LANES)])
        distance = builder.mul(column, self.stride) if self.layout == "transposed" else column
        return broadcast(builder, read(builder, offset(builder, row, distance), F32))


@contextmanager
def _while_fits(
    builder: ir.IRBuilder, counter: ir.Value, size: int, end: ir.Value, unless_left: int = -1
) -> Iterator[ir.Value]:
    """Loops while `size` more fit before `end`, advancing the variable `counter`."""
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    at = builder.load(counter)
    left = builder.sub(end, at)
    fits = builder.icmp_signed(">=", left, I64(size))
    if unless_left > 0:
        fits = builder.and_(fits, builder.icmp_signed("!=", left, I64(unless_left)))
    builder.cbranch(fits, body, done)
    builder.position_at_end(body)
    yield at
    builder.store(builder.add(at, I64(size)), counter)
    builder.branch(test)
    builder.position_at_end(done)


class _Product:
    """Emits the loops of one matrix product."""

    def __init__(
        self, builder: ir.IRBuilder, worker: ir.Value, operands: list[_Operand], paired: bool, streamed: bool
    ) -> None:
        self.builder, self.paired, self.streamed = builder, paired, streamed
        self.out, self.left, self.right = operands
        self.tiles = _PAIRED_TILES if paired else _TILES
        if self.left.quads:
            self.tiles = _QUAD_TILES
        elif self.right.layout == "interleaved":
            self.tiles = _INTERLEAVING_TILES
        self.cursor_field = field_pointer(builder, Worker, worker, "cursor")
        self.cursor = cgutils.alloca_once_value(builder, read(builder, self.cursor_field, I64, "field"))
        self.queue, self.last, self.pace = (
            read(builder, field_pointer(builder, Worker, worker, name), kind, "field")
            for name, kind in (("queue", POINTER), ("last", I64), ("pace", I64))
        )

    def emit(self, rows: ir.Value, columns: ir.Value, *rest: ir.Value) -> None:
        builder = self.builder
        next_column = cgutils.alloca_once_value(builder, I64(0))
        end = builder.and_(builder.add(columns, I64(LANES - 1)), I64(-LANES))
        for vectors, heights in self.tiles.items():
            # Even cuts run faster: 5 vectors as 3 + 2, 8 rows as 4 + 4, and 16 rows as 8 + 8.
            uneven = 5 * LANES if vectors == 4 and 3 in self.tiles else -1
            with _while_fits(builder, next_column, vectors * LANES, end, uneven) as column:
                next_row = cgutils.alloca_once_value(builder, I64(0))
                for height in heights:
                    with _while_fits(builder, next_row, height, rows, {6: 8, 12: 16}.get(height, -1)) as row:
                        indices = [builder.add(row, I64(i)) for i in range(height)]
                        self._tile(indices, column, vectors, *rest)
        write(builder, self.cursor_field, builder.load(self.cursor), "field")

    def _tile(self, rows: list[ir.Value], column: ir.Value, vectors: int, *rest: ir.Value) -> None:
        builder, (depth, mode, factors) = self.builder, rest
        sums = [
            [cgutils.alloca_once_value(builder, constant(VECTOR, 0.0)) for _ in range(vectors)] for _ in rows
        ]

        def outputs() -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
            first = _opaque(builder, offset(builder, self.out.row(rows[0]), column))
            for row, variables in zip(rows, sums):
                if row is not rows[0]:
                    first = _opaque(builder, offset(builder, first, self.out.stride))
                for j, variable in enumerate(variables):
                    yield row, offset(builder, first, j * LANES), variable

        with builder.if_then(builder.icmp_signed("==", mode, I64(ADD))):
            for _, pointer, variable in outputs():
                builder.store(read(builder, pointer, VECTOR), variable)
        for _, pointer, _ in [] if self.streamed else list(outputs())[:: min(LINE // LANES, vectors)]:
            emit_prefetch(builder, pointer)
        left_rows = self.left.rows(rows)
        self._start_fetching(rows[0], factors)
        self._run_depth(sums, left_rows, column, depth)
        with builder.if_then(builder.icmp_signed("==", mode, I64(RESCALE))):
            for row, pointer, variable in outputs():
                factor = broadcast(builder, read(builder, offset(builder, factors, row), F32))
                old = read(builder, pointer, VECTOR)
                builder.store(multiply_add(builder, old, factor, builder.load(variable), False), variable)
        for _, pointer, variable in outputs():
            write(builder, pointer, builder.load(variable))

    def _run_depth(
        self, sums: list[list[ir.Value]], left_rows: list[ir.Value], column: ir.Value, depth: ir.Value
    ) -> None:
        builder = self.builder
        next_step = cgutils.alloca_once_value(builder, I64(0))
        fetches = self._fetches(len(sums), len(sums[0]))
        for unrolled in (STEPS_PER_FETCH, 1):
            with _while_fits(builder, next_step, unrolled, depth) as first:
                for i in range(unrolled):
                    for _ in range(i, fetches if unrolled > 1 else 0, unrolled):
                        self._prefetch(len(sums))
                    self._accumulate(sums, left_rows, column, builder.add(first, I64(i)))

    def _start_fetching(self, first_row: ir.Value, factors: ir.Value) -> None:
        # Clamping the prefetch cursor once a tile is cheaper than at each fetch. Overshooting is harmless.
        builder = self.builder
        builder.store(call(builder, "llvm.smin.i64", I64, builder.load(self.cursor), self.last), self.cursor)

    def _fetches(self, rows: int, vectors: int) -> int:
        """How many queue entries a tile prefetches in STEPS_PER_FETCH steps.

        One, unless the product is streamed: then as many bytes as it reads of the gathered rows.
        """
        if not self.streamed:
            return 1
        if self.right.layout == "interleaved":  # Tiles of 8 rows come in twos, which share the fetches.
            return vectors * (1 if rows == 8 else 2)
        cached, numbers = (self.left, 4 * rows) if self.left.quads else (self.right, vectors * LANES)
        return -(-STEPS_PER_FETCH * numbers * (2 if cached.narrow else 4) // ENTRY_BYTES)

    def _accumulate(
        self, sums: list[list[ir.Value]], left_rows: list[ir.Value], column: ir.Value, index: ir.Value
    ) -> None:
        builder = self.builder
        rights = self.right.vectors(self.right.row(index), column, len(sums[0]))
        for row, totals in zip(left_rows, sums):
            left = self.left.spread(row, index)
            values = [
                multiply_add(builder, left, right, builder.load(total), self.paired)
                for right, total in zip(rights, totals)
            ]
            for total, value in zip(totals, values):
                # Without `pin`, LLVM hoists loads and spills the sums.
                builder.store(pin(builder, value), total)

    def _prefetch(self, rows: int) -> None:
        builder = self.builder
        cursor = builder.load(self.cursor)
        index = builder.and_(builder.lshr(cursor, I64(FRACTION_BITS)), I64(QUEUE_CAPACITY - 1))
        address = read(builder, offset(builder, self.queue, index, 8), POINTER)
        emit_prefetch(builder, address)
        emit_prefetch(builder, offset(builder, address, 64, 1))
        builder.store(builder.add(cursor, self.pace), self.cursor)


class _FetchingProduct(_Product):
    """Leaves the queue alone. It prefetches as many bytes as it reads of `left`, in order, from `factors` on.

    The rows of `left` must follow each other without gaps.
    """

    def __init__(self, builder: ir.IRBuilder, *rest: Any) -> None:
        super().__init__(builder, *rest)
        self.tiles, self.ahead = _FETCHING_TILES, cgutils.alloca_once(builder, POINTER)

    def _start_fetching(self, first_row: ir.Value, factors: ir.Value) -> None:
        builder = self.builder
        builder.store(offset(builder, factors, builder.mul(first_row, self.left.stride)), self.ahead)

    def _fetches(self, rows: int, vectors: int) -> int:
        return -(-self._numbers_read(rows) // LINE)

    def _numbers_read(self, rows: int) -> int:
        return STEPS_PER_FETCH * rows * (4 if self.left.quads else 1)

    def _prefetch(self, rows: int) -> None:
        builder = self.builder
        ahead = builder.load(self.ahead)
        emit_prefetch(builder, ahead, nearest=True)
        builder.store(offset(builder, ahead, self._numbers_read(rows) // self._fetches(rows, 0)), self.ahead)


def _define(
    left_layout: Layout,
    right_layout: Layout,
    paired: bool = False,
    *,
    quads: bool = False,
    narrow: bool = False,
    streamed: bool = False,
    loops: type[_Product] = _Product,
) -> Any:
    @primitive
    def emit(
        builder: ir.IRBuilder,
        worker: Worker,
        out: Matrix,
        left: Matrix,
        right: Matrix,
        shape: tuple[int, int, int],
        mode: int,
        factors: Floats,
    ) -> None:
        builder.function.attributes.add("noinline")  # A tile needs every register to itself.
        operands = [
            _Operand(builder, out, "rows", narrow),
            _Operand(builder, left, left_layout, narrow, quads),
            _Operand(builder, right, right_layout, narrow),
        ]
        rows, columns, depth = (builder.extract_value(shape, i) for i in range(3))
        loops(builder, worker, operands, paired, streamed).emit(rows, columns, depth, mode, factors)

    @step
    def product(
        worker: Worker,
        out: Matrix,
        left: Matrix,
        right: Matrix,
        shape: tuple[int, int, int],
        mode: int,
        factors: Floats,
    ) -> None:
        """`shape` is (rows, columns, depth). `factors` is read only to RESCALE."""
        emit(worker, out, left, right, shape, mode, factors)

    return product


matmul = _define("rows", "rows")
# These take the transpose of their left operand.
matmul_t = _define("transposed", "rows")
matmul_t_gathered = _define("transposed", "gathered")
gathered_matmul = _define("gathered", "rows")
# For products with too few columns to fill a vector. Each column takes four lanes, and each lane sums every
# fourth term. Callers pass four times the columns and a quarter of the depth.
quad_matmul = _define("gathered", "rows", quads=True)
# These widen gathered bfloat16 rows as they read them. In so small a product, a separate pass to widen them
# would take as long as the product itself.
narrow_quad_matmul = quad_matmul if target.BF16_DOT else _define("gathered", "rows", quads=True, narrow=True)
narrow_matmul_t = matmul_t_gathered if target.BF16_DOT else _define("transposed", "gathered", narrow=True)
# Operands hold bfloat16 pairs along the depth, which counts pairs. Only for targets with BF16_DOT.
paired_matmul = _define("rows", "rows", True) if target.BF16_DOT else matmul
paired_matmul_t = _define("transposed", "rows", True) if target.BF16_DOT else matmul_t
interleaving_matmul_t = (
    _define("transposed", "interleaved", True, streamed=True) if target.BF16_DOT else matmul_t
)
paired_gathered_matmul = _define("gathered", "rows", True) if target.BF16_DOT else gathered_matmul
paired_quad_matmul = _define("gathered", "rows", True, quads=True) if target.BF16_DOT else quad_matmul
# For memory-bound products, as in decoding. These prefetch as many bytes as they read.
streamed_quad_matmul = _define("gathered", "rows", quads=True, streamed=True)
streamed_bfloat16_quad_matmul = _define(
    "gathered", "rows", target.BF16_DOT, quads=True, narrow=not target.BF16_DOT, streamed=True
)
streamed_matmul_t = _define("transposed", "gathered", streamed=True)
streamed_bfloat16_matmul_t = _define("transposed", "gathered", narrow=True, streamed=True)
# For weights that come from memory. In place of `factors`, these take the address from which to prefetch.
fetching_matmul = _define("rows", "rows", loops=_FetchingProduct) if LANES == 16 else matmul
fetching_paired_matmul = _define("rows", "rows", True, loops=_FetchingProduct) if target.BF16_DOT else matmul
fetching_quad_matmul = _define("rows", "rows", quads=True, loops=_FetchingProduct) if LANES == 16 else matmul
fetching_paired_quad_matmul = (
    _define("rows", "rows", True, quads=True, loops=_FetchingProduct) if target.BF16_DOT else matmul
)


@primitive
def _as_floats(builder: ir.IRBuilder, table: Ints) -> Floats:
    return table


@inline
def gathered(table: Ints) -> Matrix:
    """An operand whose row `i` lies at the address `table[i]`."""
    return matrix(_as_floats(table), 0)
