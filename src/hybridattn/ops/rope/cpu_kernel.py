"""The rotary embedding on the CPU. A work item is a run of tokens, with all their heads."""

from hybridattn.backends.cpu.language import Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.passes import is_streamed, prefetch_two, store_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim_runs, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    Row,
    Tensor,
    count_rows,
    for_each_dtype,
    is_dense,
    load_as,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import PAIR, alternate_lanes, corner, fma, load, store

_ITEM_TOKENS = 8


@record
class Job(Record):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool
    transposed: bool
    rotated_q: Tensor
    rotated_k: Tensor


@inline
def _halves(row: Row, half: int, interleaved: bool) -> tuple[Row, Row]:
    pitch, gap = (2 * row.step, row.step) if interleaved else (row.step, half * row.step)
    return Row(row.address, row.dtype, pitch), Row(row.address + gap, row.dtype, pitch)


@inline
def _turn(job: Job, angles: Matrix, at: int, real: Vec, imaginary: Vec) -> tuple[Vec, Vec]:
    """`angles` holds the cosines of the two halves, and then their sines."""
    sign = -1.0 if job.transposed else 1.0
    first_sines, second_sines = (angles[3], angles[2]) if job.transposed else (angles[2], angles[3])
    return (
        real * load(angles[0] + at) - imaginary * sign * load(first_sines + at),
        fma(imaginary, load(angles[1] + at), real * sign * load(second_sines + at)),
    )


@inline
def _load_parts(dtype: int, job: Job, x: int, at: int) -> tuple[Vec, Vec]:
    if job.interleaved:
        return alternate_lanes(load_as(dtype, x, 2 * at), load_as(dtype, x, 2 * at + LANES))
    return load_as(dtype, x, at), load_as(dtype, x, at + job.cos.width // 2)


@for_each_dtype
def _rotate_dense(dtype: int, job: Job, out: int, x: int, angles: Matrix, streamed: bool) -> None:
    """For one head whose halves are whole pairs of vectors."""
    half = job.cos.width // 2
    for at in range(0, half, PAIR):
        prefetch_two(dtype, x + FETCH_DISTANCE, 2 * at)
        prefetch_two(dtype, x + FETCH_DISTANCE, 2 * at + PAIR)
        low, high = _load_parts(dtype, job, x, at), _load_parts(dtype, job, x, at + LANES)
        low, high = _turn(job, angles, at, low[0], low[1]), _turn(job, angles, at + LANES, high[0], high[1])
        store_result(dtype, out, at, low[0], high[0], FETCH_DISTANCE, streamed)
        store_result(dtype, out, half + at, low[1], high[1], FETCH_DISTANCE, streamed)


@step
def _rotate_any(job: Job, out: Row, x: Row, angles: Matrix, spare: Matrix) -> None:
    half, first, second = job.cos.width // 2, spare[0], spare[1]
    sources = _halves(x, half, job.interleaved and not job.transposed)
    read_row(first, sources[0], half)
    read_row(second, sources[1], half)
    for at in range(0, half, LANES):
        real, imaginary = _turn(job, angles, at, load(first + at), load(second + at))
        store(first + at, real)
        store(second + at, imaginary)
    results = _halves(out, half, job.interleaved and job.transposed)
    write_row(results[0], first, half)
    write_row(results[1], second, half)


@step
def _rotate_heads(job: Job, out: Tensor, x: Tensor, b: int, t: int, angles: Matrix, spare: Matrix) -> None:
    turned, kept = job.cos.width, x.width - job.cos.width
    dense = is_dense(x, x.dtype) and is_dense(out, x.dtype) and turned % (2 * PAIR) == 0
    streamed = kept == 0 and is_streamed(out, count_rows(out) * out.width * out.step)
    for head in range(x.size1):
        result, source = row_of(out, b, head, t), row_of(x, b, head, t)
        if dense and not (job.interleaved and job.transposed):
            _rotate_dense(x.dtype, job, result.address, source.address, angles, streamed)
        else:
            _rotate_any(job, result, source, angles, spare)
        if kept:
            read_row(spare[0], row_of(x, b, head, t, turned), kept)
            write_row(row_of(out, b, head, t, turned), spare[0], kept)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, half = job.q.size0 * job.q.size2, job.cos.width // 2
    angles = new_matrix(worker, 6, job.q.width)
    if not has_memory(worker):
        return
    for token in claim_runs(worker, tokens, _ITEM_TOKENS):
        b, t = token // job.q.size2, token % job.q.size2
        for part in range(4):
            table = job.cos if part < 2 else job.sin
            read_row(
                angles[part],
                row_of(table, b % table.size0, t, 0, 0 if job.interleaved else part % 2 * half),
                half,
            )
        _rotate_heads(job, job.rotated_q, job.q, b, t, angles, corner(angles, 4))
        _rotate_heads(job, job.rotated_k, job.k, b, t, angles, corner(angles, 4))
