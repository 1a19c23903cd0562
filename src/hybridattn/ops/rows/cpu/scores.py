"""The product of keys and queries. Packed queries lie on the lanes, and keys are the broadcast operand."""

from hybridattn.backends.cpu.language import Ints, Matrix, inline, step
from hybridattn.backends.cpu.matmul import (
    ADD,
    STORE,
    gathered,
    gathered_matmul,
    narrow_quad_matmul,
    paired_gathered_matmul,
    paired_quad_matmul,
    quad_matmul,
    streamed_bfloat16_quad_matmul,
    streamed_quad_matmul,
)
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker
from hybridattn.backends.cpu.vectors import ceil_div, corner, quad_sums, store
from hybridattn.ops.rows.cpu.job import KeyedJob
from hybridattn.ops.rows.cpu.keys import KeyBlock
from hybridattn.ops.rows.cpu.staging import Operands, packed_halves, stage_keys
from hybridattn.ops.rows.cpu.visibility import KEY_BLOCK, STRIP, Cohort


@step
def multiply_rows(
    worker: Worker,
    operands: Operands,
    out: Matrix,
    rows: Ints,
    packed: Matrix,
    shape: tuple[int, int, int],
    mode: int,
) -> None:
    """Staged rows times packed queries, by the matmul for their format. `shape` is (keys, queries, words)."""
    left, unused = gathered(rows), out[0]
    if operands.quads:
        shape = (shape[0], 4 * shape[1], ceil_div(shape[2], 4))
        if operands.fetching and (operands.paired or operands.narrow):
            streamed_bfloat16_quad_matmul(worker, out, left, packed, shape, mode, unused)
        elif operands.fetching:
            streamed_quad_matmul(worker, out, left, packed, shape, mode, unused)
        elif operands.paired:
            paired_quad_matmul(worker, out, left, packed, shape, mode, unused)
        elif operands.narrow:
            narrow_quad_matmul(worker, out, left, packed, shape, mode, unused)
        else:
            quad_matmul(worker, out, left, packed, shape, mode, unused)
    elif operands.paired:
        paired_gathered_matmul(worker, out, left, packed, shape, mode, unused)
    else:
        gathered_matmul(worker, out, left, packed, shape, mode, unused)


@step
def _multiply_halves(
    worker: Worker, operands: Operands, cohort: Cohort, out: Matrix, keys: int, first_row: int, rows: int
) -> None:
    (main, rope), shape = packed_halves(operands, cohort, first_row), (keys, rows, operands.main_depth)
    multiply_rows(worker, operands, out, operands.mains, main, shape, STORE)
    if operands.rope_depth:
        multiply_rows(worker, operands, out, operands.ropes, rope, (keys, rows, operands.rope_depth), ADD)
    for term in range(operands.remainder_terms):
        multiply_rows(worker, operands, out, operands.remainders + term * KEY_BLOCK, main, shape, ADD)


@inline
def _add_quads(operands: Operands, out: Matrix, keys: int, rows: int) -> None:
    for key in range(keys):
        for row in range(0, rows, LANES):
            store(out[key] + row, quad_sums(operands.quad_scores[key] + 4 * row))


@step
def score_keys(
    worker: Worker, operands: Operands, cohort: Cohort, out: Matrix, keys: int, first_row: int, rows: int
) -> None:
    """out[key, row - first_row] = key . query, for the first `keys` staged keys and up to a STRIP of rows."""
    width = STRIP if operands.quads else PANEL
    for row in range(0, rows, width):
        scores = operands.quad_scores if operands.quads else corner(out, 0, row)
        _multiply_halves(worker, operands, cohort, scores, keys, first_row + row, min(width, rows - row))
    if operands.quads:
        _add_quads(operands, out, keys, rows)


@step
def score_key_heads(
    job: KeyedJob, worker: Worker, operands: Operands, cohort: Cohort, block: KeyBlock, out: Matrix
) -> None:
    """Stages and scores a streamed block. The query rows of all its key heads share `out`'s lanes."""
    rows = cohort.tokens * cohort.heads
    for key_head in range(cohort.key_heads):
        stage_keys(job, operands, cohort, block, key_head)
        # A key head's last vector may run into the next head's columns, which that head then overwrites.
        scores = corner(operands.quad_scores, 0, 4 * key_head * rows)
        _multiply_halves(worker, operands, cohort, scores, block.count, key_head * rows, rows)
    _add_quads(operands, out, block.count, cohort.rows)
