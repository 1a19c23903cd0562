"""Brings queries and key rows into the format that the matmuls read.

Queries are *packed* once for a whole walk: transposed, so that each has a vector lane. Where that would leave
many lanes empty, each query takes four lanes, which hold a *quad* of four consecutive numbers. Key rows are
read from the cache in place if they can be. Otherwise they are *staged*: converted into scratch.
"""

from hybridattn.backends.cpu.formats import load_bfloat16
from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL
from hybridattn.backends.cpu.team import Worker, new_floats, new_ints, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    BFLOAT16,
    FLOAT32,
    UINT8,
    Row,
    Tensor,
    is_dense,
    prefetch_row,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    address_of,
    ceil_div,
    copy_quad,
    corner,
    fill,
    floats_at,
    load,
    matrix,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.rows.cpu.fp8 import dequantise, fits_bfloat16, rope_of, widen_exactly
from hybridattn.ops.rows.cpu.job import KeyedJob
from hybridattn.ops.rows.cpu.keys import KeyBlock
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, Cohort, Sequence, place_of

# The rows of one key head lie a large power of two apart, so they evict each other from the CPU's caches.
# From this many query rows on, copying them into scratch is faster.
_COPY_FOR_ROWS = 32
_QUAD_COST = 48  # Adding up a row's quads takes as long as this many multiply-adds.
# So few queries fill one vector, and a register tile that narrow is bound by its loads. Quads widen it.
_THIN_ROWS = 16 if LANES == 16 else 0
_LOOK_AHEAD = 3  # tokens. The hardware prefetcher does not follow the strided rows of a few heads.
_REMAINDERS = 2  # A float32 is the exact sum of three bfloat16.


@record
class Operands(Record):
    paired: bool  # Queries and rows are bfloat16 pairs for dot products, and not float32.
    quads: bool
    narrow: bool  # Rows are bfloat16, which the matmuls widen as they read them.
    streamed: bool
    fetching: bool  # So few queries meet each row that the matmuls prefetch as many bytes as they read.
    main_depth: int  # in 32-bit words
    rope_depth: int
    queries: Floats  # a [depth, PANEL] matrix for each PANEL rows
    quad_queries: Matrix  # [depth / 4, rows * 4]
    quad_scores: Matrix  # [keys, a strip of rows * 4]
    # The addresses at which the matmuls find the rows of one key head.
    mains: Ints
    ropes: Ints
    values: Ints
    remainders: Ints  # KEY_BLOCK for each of `remainder_terms`: what `mains` lost to rounding
    remainder_terms: int
    # Room for those addresses, and for the rows that are staged.
    tables: Ints
    staged_mains: Matrix
    staged_ropes: Matrix
    staged_values: Matrix
    staged_remainders: Matrix
    square: Matrix  # LANES rows on their way to be transposed
    spare: Floats


@step
def new_operands(job: KeyedJob, worker: Worker, rows: int, may_pair: bool) -> Operands:
    operands, main_dim, rope_dim = Operands(new_record(worker)), job.q.width, job.q_rope.width
    operands.paired = paired = may_pair and BF16_DOT and job.q.dtype == BFLOAT16
    operands.quads = operands.narrow = operands.streamed = operands.fetching = False
    operands.main_depth = (main_dim + 1) // 2 if paired else main_dim
    operands.rope_depth = (rope_dim + 1) // 2 if paired else rope_dim
    lanes, depth = whole_vectors(rows), packed_depth(operands)
    operands.queries = new_floats(worker, lanes * depth)
    # The quads of a key head may start in the middle of a vector, and so overhang by one.
    operands.quad_queries = new_matrix(worker, depth // 4, 4 * lanes + LANES)
    operands.quad_scores = new_matrix(worker, KEY_BLOCK, 4 * min(lanes, STRIP) + LANES)
    remainders = _REMAINDERS * KEY_BLOCK if paired and job.k.dtype == UINT8 else 0
    operands.tables, operands.remainders = new_ints(worker, 3 * KEY_BLOCK), new_ints(worker, remainders)
    operands.remainder_terms = 0
    operands.staged_mains = new_matrix(worker, KEY_BLOCK, operands.main_depth)
    operands.staged_ropes = new_matrix(worker, KEY_BLOCK, operands.rope_depth)
    operands.staged_values = new_matrix(worker, KEY_BLOCK, job.v.width)
    operands.staged_remainders = new_matrix(worker, remainders, operands.main_depth)
    widest = max(max(main_dim, rope_dim), job.v.width)
    operands.square, operands.spare = new_matrix(worker, LANES, widest), new_floats(worker, widest)
    return operands


@inline
def packed_depth(operands: Operands) -> int:
    return whole_vectors(operands.main_depth) + whole_vectors(operands.rope_depth)


@inline
def _is_whole(tensor: Tensor, dtype: int) -> bool:
    return not tensor.present or (is_dense(tensor, dtype) and tensor.width % LANES == 0)


@step
def choose_format(job: KeyedJob, operands: Operands, sequence: Sequence, rows: int, is_alone: bool) -> None:
    """Chooses how queries are packed, when `rows` of them share each key. `is_alone`: seldom more do.

    Quads change the order of sums. For batch invariance, both must depend only on the sequence itself.
    """
    wasted = (whole_vectors(rows) - rows) * packed_depth(operands)
    operands.streamed = sequence.streamed
    is_thin = is_alone and rows <= _THIN_ROWS and packed_depth(operands) >= _QUAD_COST
    operands.quads = sequence.streamed or is_thin or wasted > _QUAD_COST * whole_vectors(rows)
    operands.fetching = sequence.streamed or (is_alone and operands.quads and rows <= 2 * _THIN_ROWS)
    narrow = _is_whole(job.k, BFLOAT16) and _is_whole(job.k_rope, BFLOAT16) and _is_whole(job.v, BFLOAT16)
    operands.narrow = narrow and operands.quads and not BF16_DOT


@inline
def panel_of(packed: Floats, depth: int, rows: int, row: int) -> Matrix:
    """Transposed rows from `row` to the end of its panel."""
    first = row & -PANEL
    return matrix(packed + (first * depth + row - first), min(PANEL, whole_vectors(rows - first)))


@inline
def _write_pairs(out: Floats, source: Floats, width: int) -> None:
    write_row(Row(address_of(out), BFLOAT16, 2), source, whole_vectors(width))


@inline
def _stage_row(operands: Operands, out: Floats, row: Row, width: int) -> None:
    if not operands.paired:
        read_row(out, row, width)
    elif row.step == 2 and width % PAIR == 0:  # Whole vectors of pairs already.
        for word in range(0, width // 2, LANES):
            store(out + word, load(floats_at(row.address) + word))
    else:
        read_row(operands.spare, row, width)
        _write_pairs(out, operands.spare, width)


@step
def pack_rows(
    operands: Operands, out: Matrix, tensor: Tensor, sequence: Sequence, cohort: Cohort, first: int
) -> None:
    """Transposes LANES of the cohort's rows of `tensor`. Rows and heads that do not exist are zeros."""
    depth = (tensor.width + 1) // 2 if operands.paired else tensor.width
    lanes = min(LANES, cohort.rows - first) if operands.quads else LANES
    for lane in range(lanes):
        b, token, head = place_of(sequence, cohort, first + lane)
        if first + lane < cohort.rows and head < tensor.size2:
            if cohort.heads < LANES and token + _LOOK_AHEAD < cohort.first_token + cohort.tokens:
                prefetch_row(row_of(tensor, b, token + _LOOK_AHEAD, head), tensor.width)
            _stage_row(operands, operands.square[lane], row_of(tensor, b, token, head), tensor.width)
        else:
            fill(operands.square[lane], 0.0, depth)
    if not operands.quads:
        transpose(out, operands.square, LANES, depth)
        return
    for lane in range(lanes):
        for quad in range(ceil_div(depth, 4)):
            copy_quad(out[quad] + 4 * lane, operands.square[lane] + 4 * quad)


@inline
def packed_halves(operands: Operands, cohort: Cohort, row: int) -> tuple[Matrix, Matrix]:
    """The packed queries from `row` on, and their rope halves."""
    if operands.quads:
        main = corner(operands.quad_queries, 0, 4 * row)
        return main, corner(main, whole_vectors(operands.main_depth) // 4)
    main = panel_of(operands.queries, packed_depth(operands), cohort.rows, row)
    return main, corner(main, whole_vectors(operands.main_depth))


@step
def pack_queries(job: KeyedJob, operands: Operands, sequence: Sequence, cohort: Cohort) -> None:
    for row in range(0, cohort.rows, LANES):
        main, rope = packed_halves(operands, cohort, row)
        pack_rows(operands, main, job.q, sequence, cohort, row)
        if job.q_rope.present:
            pack_rows(operands, rope, job.q_rope, sequence, cohort, row)


@step
def _stage(
    operands: Operands,
    table: Ints,
    staged: Matrix,
    tensor: Tensor,
    listed: Ints,
    count: int,
    key_head: int,
    copy: bool,
) -> Ints:
    """A table of the addresses of a key head's rows, in the matmul's format.

    Rows that have that format stay in place, unless `copy` is set. The others are converted into `staged`.
    """
    shift = key_head * tensor.stride2
    if not copy and _is_whole(tensor, BFLOAT16 if operands.paired or operands.narrow else FLOAT32):
        if shift == 0:
            return listed
        for at in range(count):
            table[at] = listed[at] + shift
        return table
    for at in range(count):
        if copy and at + _LOOK_AHEAD < count:
            prefetch_row(Row(listed[at + _LOOK_AHEAD] + shift, tensor.dtype, tensor.step), tensor.width)
        _stage_row(operands, staged[at], Row(listed[at] + shift, tensor.dtype, tensor.step), tensor.width)
        table[at] = address_of(staged[at])
    return table


@step
def _stage_remainders(operands: Operands, block: KeyBlock, latent_dim: int) -> None:
    """Splits the error of rounding FP8 rows to bfloat16 into two more bfloat16 terms.

    Values need only the first term. Keys need both, because the exponential magnifies a score's error.
    """
    rest = operands.spare
    for at in range(block.count):
        dequantise(rest, block.mains[at], latent_dim)
        rounded = operands.mains[at]
        for place in range(at, _REMAINDERS * KEY_BLOCK, KEY_BLOCK):
            for c in range(0, latent_dim, LANES):
                store(rest + c, load(rest + c) - load_bfloat16(rounded + 2 * c))
            _write_pairs(operands.staged_remainders[place], rest, latent_dim)
            operands.remainders[place] = rounded = address_of(operands.staged_remainders[place])


@step
def _stage_fp8(job: KeyedJob, operands: Operands, block: KeyBlock) -> None:
    latent_dim, exact = job.q.width, True
    operands.mains, operands.ropes = operands.tables, operands.tables + KEY_BLOCK
    for at in range(block.count):
        address, main, rope = block.mains[at], operands.staged_mains[at], operands.staged_ropes[at]
        if not (BF16_DOT and operands.paired):
            dequantise(main, address, latent_dim)
        elif not widen_exactly(main, address, latent_dim):
            dequantise(operands.spare, address, latent_dim)
            _write_pairs(main, operands.spare, latent_dim)
            exact = exact and fits_bfloat16(address, latent_dim)
        _stage_row(operands, rope, rope_of(address, latent_dim), job.q_rope.width)
        operands.mains[at], operands.ropes[at] = address_of(main), address_of(rope)
    # An exact row's remainders are zeros, so its score keeps its bits when another row needs them.
    operands.remainder_terms = 0 if exact else _REMAINDERS
    if not exact:
        _stage_remainders(operands, block, latent_dim)


@inline
def _repays_copy(job: KeyedJob, operands: Operands, cohort: Cohort) -> bool:
    return job.v.present and cohort.rows >= _COPY_FOR_ROWS and not (operands.narrow or operands.streamed)


@step
def stage_keys(job: KeyedJob, operands: Operands, cohort: Cohort, block: KeyBlock, key_head: int = 0) -> None:
    """Sets `operands.mains` and `ropes`, for a key head that is counted within the cohort."""
    if job.k.dtype == UINT8:
        _stage_fp8(job, operands, block)
        return
    table, count, copy = operands.tables, block.count, _repays_copy(job, operands, cohort)
    operands.mains = _stage(operands, table, operands.staged_mains, job.k, block.mains, count, key_head, copy)
    if job.k_rope.present:
        table = table + KEY_BLOCK
        operands.ropes = _stage(
            operands, table, operands.staged_ropes, job.k_rope, block.ropes, count, 0, False
        )


@step
def stage_values(
    job: KeyedJob, operands: Operands, cohort: Cohort, block: KeyBlock, key_head: int = 0
) -> None:
    """Sets `operands.values`, after `stage_keys`."""
    operands.values = operands.mains
    if job.v.present:
        # Paired values are copied anyway, when they are interleaved.
        copy = _repays_copy(job, operands, cohort) and not operands.paired
        table, staged = operands.tables + 2 * KEY_BLOCK, operands.staged_values
        operands.values = _stage(operands, table, staged, job.v, block.values, block.count, key_head, copy)
