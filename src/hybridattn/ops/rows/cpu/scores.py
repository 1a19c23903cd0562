"""The product of keys and queries, for the CPU's attention and indexer.

Queries are transposed once, so that they lie on the vector lanes. Keys are the broadcast operand, which a
matmul reads from the cache in place. Rows in another format are first *staged*: converted into scratch.
Queries that would leave many lanes empty take four lanes each, and are packed in *quads* of four numbers.
"""

from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import (
    ADD,
    STORE,
    gathered,
    gathered_matmul,
    narrow_quad_matmul,
    paired_gathered_matmul,
    paired_quad_matmul,
    quad_matmul,
)
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL
from hybridattn.backends.cpu.team import Worker, new_floats, new_matrix, new_record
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
    address_of,
    ceil_div,
    copy_quad,
    corner,
    fill,
    matrix,
    quad_sums,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.rows.cpu.fp8 import dequantise, rope_of
from hybridattn.ops.rows.cpu.keys import (
    KEY_BLOCK,
    Group,
    KeyBlock,
    KeyedJob,
    Sequence,
    new_group,
    new_key_block,
)

STRIP = 64  # rows that are scored at once
# Rows of one head lie a large power of two apart and evict each other. This many queries repay a copy.
_COPY_FOR_ROWS = 32
_QUAD_COST = 48  # Adding up a row's quads takes as long as this many multiply-adds.
_LOOK_AHEAD = 3  # rows of one head, which no hardware prefetcher foresees


@record
class Operands(Record):
    paired: bool  # Operands are bfloat16 pairs, not float32.
    quads: bool
    narrow: bool  # The block's rows are bfloat16, which the matmuls widen.
    main_depth: int  # in 32-bit words
    rope_depth: int
    queries: Floats  # a [depth, PANEL] matrix for each PANEL rows
    quad_queries: Matrix  # [depth / 4, rows * 4]
    quad_scores: Matrix  # [keys, a strip of rows * 4]
    mains: Matrix  # staged rows
    ropes: Matrix
    values: Matrix
    square: Matrix  # LANES rows on their way to be transposed
    spare: Floats


@record
class Walk(Record):
    """A group of queries on its way through a sequence's blocks of keys."""

    sequence: Sequence
    group: Group
    block: KeyBlock
    upcoming: KeyBlock
    operands: Operands


@step
def set_up_walk(job: KeyedJob, worker: Worker, walk: Walk, rows: int, paired: bool) -> None:
    walk.sequence, walk.group = Sequence(new_record(worker)), new_group(worker, rows)
    walk.block, walk.upcoming = new_key_block(worker), new_key_block(worker)
    walk.operands = _new_operands(job, worker, rows, paired)


@step
def _new_operands(job: KeyedJob, worker: Worker, rows: int, paired: bool) -> Operands:
    operands, main_dim, rope_dim = Operands(new_record(worker)), job.q.width, job.q_rope.width
    operands.paired, operands.quads, operands.narrow = paired, False, False
    operands.main_depth = (main_dim + 1) // 2 if paired else main_dim
    operands.rope_depth = (rope_dim + 1) // 2 if paired else rope_dim
    operands.queries = new_floats(worker, whole_vectors(rows) * packed_depth(operands))
    operands.quad_queries = new_matrix(worker, packed_depth(operands) // 4, 4 * whole_vectors(rows))
    operands.quad_scores = new_matrix(worker, KEY_BLOCK, 4 * min(whole_vectors(rows), STRIP))
    operands.mains = new_matrix(worker, KEY_BLOCK, operands.main_depth)
    operands.ropes = new_matrix(worker, KEY_BLOCK, operands.rope_depth)
    operands.values = new_matrix(worker, KEY_BLOCK if job.v.present else 0, job.value_dim)
    widest = max(max(main_dim, rope_dim), job.value_dim)
    operands.square, operands.spare = new_matrix(worker, LANES, widest), new_floats(worker, widest)
    return operands


@inline
def packed_depth(operands: Operands) -> int:
    return whole_vectors(operands.main_depth) + whole_vectors(operands.rope_depth)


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
    read_row(operands.spare if operands.paired else out, row, width)
    if operands.paired:
        _write_pairs(out, operands.spare, width)


@step
def pack_rows(
    operands: Operands, out: Matrix, tensor: Tensor, sequence: Sequence, group: Group, first: int
) -> None:
    """Transposes LANES of the group's rows of `tensor`. Rows and heads that do not exist are zeros."""
    depth = (tensor.width + 1) // 2 if operands.paired else tensor.width
    token, head = divmod(first, group.heads)
    for lane in range(LANES):
        if first + lane < group.rows and group.first_head + head < tensor.size2:
            source = row_of(tensor, sequence.row, group.first_token + token, group.first_head + head)
            if group.heads == 1 and token + _LOOK_AHEAD < group.tokens:
                prefetch_row(
                    row_of(tensor, sequence.row, group.first_token + token + _LOOK_AHEAD, group.first_head),
                    tensor.width,
                )
            _stage_row(operands, operands.square[lane], source, tensor.width)
        else:
            fill(operands.square[lane], 0.0, depth)
        token, head = (token, head + 1) if head + 1 < group.heads else (token + 1, 0)
    if not operands.quads:
        transpose(out, operands.square, LANES, depth)
        return
    for lane in range(min(LANES, group.rows - first)):
        for quad in range(ceil_div(depth, 4)):
            copy_quad(out[quad] + 4 * lane, operands.square[lane] + 4 * quad)


@inline
def wants_quads(operands: Operands, rows: int) -> bool:
    """Quads change the order of sums, so `rows` must follow from a sequence's own sizes."""
    return (whole_vectors(rows) - rows) * packed_depth(operands) > _QUAD_COST * whole_vectors(rows)


@inline
def _packed_halves(operands: Operands, group: Group, row: int) -> tuple[Matrix, Matrix]:
    """The packed queries from `row` on, and their rope halves."""
    if operands.quads:
        main = corner(operands.quad_queries, 0, 4 * row)
        return main, corner(main, whole_vectors(operands.main_depth) // 4)
    main = panel_of(operands.queries, packed_depth(operands), group.rows, row)
    return main, corner(main, whole_vectors(operands.main_depth))


@step
def pack_queries(job: KeyedJob, operands: Operands, sequence: Sequence, group: Group) -> None:
    for row in range(0, group.rows, LANES):
        main, rope = _packed_halves(operands, group, row)
        pack_rows(operands, main, job.q, sequence, group, row)
        if job.q_rope.present:
            pack_rows(operands, rope, job.q_rope, sequence, group, row)


@inline
def _is_whole(tensor: Tensor, dtype: int) -> bool:
    return not tensor.present or (is_dense(tensor, dtype) and tensor.width % LANES == 0)


@step
def _stage(operands: Operands, out: Matrix, tensor: Tensor, addresses: Ints, count: int, copy: bool) -> None:
    """Makes `addresses` point at whole vectors in the matmul's format."""
    usable = _is_whole(tensor, BFLOAT16 if operands.paired else FLOAT32)
    if tensor.present and (copy or not usable):
        for at in range(count):
            if copy and at + _LOOK_AHEAD < count:
                prefetch_row(Row(addresses[at + _LOOK_AHEAD], tensor.dtype, tensor.step), tensor.width)
            _stage_row(operands, out[at], Row(addresses[at], tensor.dtype, tensor.step), tensor.width)
            addresses[at] = address_of(out[at])


@step
def _stage_fp8(job: KeyedJob, operands: Operands, block: KeyBlock) -> None:
    latent_dim = job.q.width
    for at in range(block.count):
        address, main = block.mains[at], operands.mains[at]
        dequantise(operands.spare if operands.paired else main, address, latent_dim)
        if operands.paired:
            _write_pairs(main, operands.spare, latent_dim)
        _stage_row(operands, operands.ropes[at], rope_of(address, latent_dim), job.q_rope.width)
        block.mains[at], block.ropes[at] = address_of(main), address_of(operands.ropes[at])


@step
def stage_keys(job: KeyedJob, operands: Operands, group: Group, block: KeyBlock) -> None:
    if job.k.dtype == UINT8:
        _stage_fp8(job, operands, block)
        return
    narrow = _is_whole(job.k, BFLOAT16) and _is_whole(job.k_rope, BFLOAT16) and _is_whole(job.v, BFLOAT16)
    operands.narrow = narrow and operands.quads and not BF16_DOT
    if operands.narrow:
        return
    copy = job.v.present and group.rows >= _COPY_FOR_ROWS
    _stage(operands, operands.mains, job.k, block.mains, block.count, copy)
    _stage(operands, operands.ropes, job.k_rope, block.ropes, block.count, False)
    _stage(operands, operands.values, job.v, block.values, block.count, copy and not operands.paired)


@inline
def value_rows(job: KeyedJob, block: KeyBlock) -> Ints:
    return block.values if job.v.present else block.mains


@step
def multiply_keys(
    worker: Worker,
    operands: Operands,
    out: Matrix,
    keys: Ints,
    panel: Matrix,
    shape: tuple[int, int, int],
    mode: int,
) -> None:
    if operands.quads:
        shape = (shape[0], 4 * shape[1], ceil_div(shape[2], 4))
        if operands.paired:
            paired_quad_matmul(worker, out, gathered(keys), panel, shape, mode, out[0])
        elif operands.narrow:
            narrow_quad_matmul(worker, out, gathered(keys), panel, shape, mode, out[0])
        else:
            quad_matmul(worker, out, gathered(keys), panel, shape, mode, out[0])
    elif operands.paired:
        paired_gathered_matmul(worker, out, gathered(keys), panel, shape, mode, out[0])
    else:
        gathered_matmul(worker, out, gathered(keys), panel, shape, mode, out[0])


@step
def score_keys(
    worker: Worker,
    operands: Operands,
    group: Group,
    block: KeyBlock,
    out: Matrix,
    keys: int,
    first_row: int,
    rows: int,
) -> None:
    """out[key, row - first_row] = key . query, for the block's first `keys` and up to a STRIP of rows."""
    width = STRIP if operands.quads else PANEL
    for row in range(0, rows, width):
        (main, rope), columns = _packed_halves(operands, group, first_row + row), min(width, rows - row)
        scores = operands.quad_scores if operands.quads else corner(out, 0, row)
        multiply_keys(
            worker, operands, scores, block.mains, main, (keys, columns, operands.main_depth), STORE
        )
        if operands.rope_depth:
            multiply_keys(
                worker, operands, scores, block.ropes, rope, (keys, columns, operands.rope_depth), ADD
            )
    for key in range(keys if operands.quads else 0):
        for row in range(0, rows, LANES):
            store(out[key] + row, quad_sums(operands.quad_scores[key] + 4 * row))
