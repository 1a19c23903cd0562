"""The rotary embedding on the CPU. A work item is a run of tokens, with all their heads."""

from hybridattn.backends.cpu.language import Matrix, Record, inline, record, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_matrix
from hybridattn.backends.cpu.tensors import Row, Tensor, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import ceil_div, corner, fma, load, store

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


@step
def _rotate_heads(job: Job, out: Tensor, x: Tensor, b: int, t: int, angles: Matrix, spare: Matrix) -> None:
    """`angles` holds the cosines of the two halves, and then their sines."""
    half, kept, first, second = job.cos.width // 2, x.width - job.cos.width, spare[0], spare[1]
    sign = -1.0 if job.transposed else 1.0
    first_sines, second_sines = (angles[3], angles[2]) if job.transposed else (angles[2], angles[3])
    for head in range(x.size1):
        sources = _halves(row_of(x, b, head, t), half, job.interleaved and not job.transposed)
        read_row(first, sources[0], half)
        read_row(second, sources[1], half)
        for at in range(0, half, LANES):
            real, imaginary = load(first + at), load(second + at)
            store(first + at, real * load(angles[0] + at) - imaginary * sign * load(first_sines + at))
            store(second + at, fma(imaginary, load(angles[1] + at), real * sign * load(second_sines + at)))
        results = _halves(row_of(out, b, head, t), half, job.interleaved and job.transposed)
        write_row(results[0], first, half)
        write_row(results[1], second, half)
        read_row(first, row_of(x, b, head, t, 2 * half), kept)
        write_row(row_of(out, b, head, t, 2 * half), first, kept)


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, half = job.q.size0 * job.q.size2, job.cos.width // 2
    angles = new_matrix(worker, 6, job.q.width)
    if not has_memory(worker):
        return
    for item in claim(worker, ceil_div(tokens, _ITEM_TOKENS)):
        for token in range(item * _ITEM_TOKENS, min((item + 1) * _ITEM_TOKENS, tokens)):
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
