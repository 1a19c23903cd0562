"""The rotary embedding on the CPU. A work item is a run of tokens, with all their heads."""

from hybridattn.backends.cpu.language import Matrix, Record, record, step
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
    rotated_q: Tensor
    rotated_k: Tensor


@step
def _rotate_heads(job: Job, out: Tensor, x: Tensor, b: int, t: int, angles: Matrix, spare: Matrix) -> None:
    """`angles` holds the cosines of the two halves, and then their sines."""
    half, kept = job.cos.width // 2, x.width - job.cos.width
    first, second, pitch = spare[0], spare[1], 2 * x.step if job.interleaved else x.step
    for head in range(x.size1):
        start = row_of(x, b, head, t).address
        read_row(first, Row(start, x.dtype, pitch), half)
        read_row(second, Row(start + (1 if job.interleaved else half) * x.step, x.dtype, pitch), half)
        for at in range(0, half, LANES):
            real, imaginary = load(first + at), load(second + at)
            store(first + at, real * load(angles[0] + at) - imaginary * load(angles[2] + at))
            store(second + at, fma(imaginary, load(angles[1] + at), real * load(angles[3] + at)))
        write_row(row_of(out, b, head, t), first, half)
        write_row(row_of(out, b, head, t, half), second, half)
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
