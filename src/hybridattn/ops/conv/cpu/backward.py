"""The convolution's gradient on the CPU. A work item is a band of channels."""

from hybridattn.backends.cpu.language import Floats, record, step
from hybridattn.backends.cpu.maths import fill_smalls, silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix
from hybridattn.backends.cpu.tensors import (
    Tensor,
    prefetch_row,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    ceil_div,
    fill,
    fma,
    load,
    store,
)
from hybridattn.ops.common.cpu_tokens import sequence_count, span_of
from hybridattn.ops.conv.cpu.band import (
    PREFETCH_TOKENS,
    Band,
    Inputs,
    convolve,
    new_band,
    read_history,
    select_band,
    tap_of,
)


@record
class Job(Inputs):
    grad_x: Tensor
    grad_weight: Tensor
    grad_bias: Tensor
    grad_history: Tensor
    grad_out: Tensor
    grad_final_history: Tensor


@step
def _emit_gradient(job: Job, band: Band, n: int, index: int, gradient: Floats) -> None:
    """Writes the finished gradient of input `index`, with what reaches it through the final history."""
    span, kept = span_of(job.x, job.cu_seqlens, n), band.taps - 1
    if index >= span.end - span.first:
        age = index - (span.end - span.first)
        read_row(band.spare, row_of(job.grad_final_history, n, age, column=band.first), band.width)
        add_scaled(gradient, band.spare, 1.0, band.width)
    if index < kept:
        write_row(row_of(job.grad_history, n, index, column=band.first), gradient, band.width)
    else:
        write_row(
            row_of(job.grad_x, span.row, span.first + index - kept, column=band.first), gradient, band.width
        )
    fill(gradient, 0.0, band.width)


@kernel
def backward(job: Job, worker: Worker) -> None:
    band = new_band(job, worker, 2 * worker.size)
    ring, grad_weights = (
        new_matrix(worker, band.mask + 1, band.widest),
        new_matrix(worker, band.taps, band.widest),
    )
    grad, grad_bias = new_floats(worker, band.widest), new_floats(worker, band.widest)
    if not has_memory(worker):
        return
    for index in claim(worker, ceil_div(job.x.width, band.widest)):
        select_band(job, band, index)
        fill(grad_bias, 0.0, band.width)
        for tap in range(band.taps):
            fill(grad_weights[tap], 0.0, band.width)
        for row in range(band.mask + 1):
            fill(ring[row], 0.0, band.width)
        for n in range(sequence_count(job.x, job.cu_seqlens)):
            span = span_of(job.x, job.cu_seqlens, n)
            read_history(job, band, n if job.history.present else -1)
            for oldest in range(span.end - span.first):
                token, sums = span.first + oldest, band.sums[oldest & 1]
                if not oldest & 1:
                    convolve(job, band, span, oldest)
                read_row(grad, row_of(job.grad_out, span.row, token, column=band.first), band.width)
                ahead = token + PREFETCH_TOKENS
                prefetch_row(row_of(job.grad_out, span.row, ahead, column=band.first), band.width)
                if job.silu:
                    fill_smalls(band.spare, sums, band.width)
                    for c in range(0, band.width, LANES):
                        store(grad + c, load(grad + c) * silu_slope(load(sums + c), load(band.spare + c)))
                prefetch_row(row_of(job.x, span.row, ahead, column=band.first), band.width)
                prefetch_row(row_of(job.grad_x, span.row, token, column=band.first), band.width)
                add_scaled(grad_bias, grad, 1.0, band.width)
                for tap in range(band.taps):
                    x, grad_x = band.inputs[(oldest + tap) & band.mask], ring[(oldest + tap) & band.mask]
                    weight, grad_weight = band.weights[tap], grad_weights[tap]
                    for c in range(0, band.width, LANES):
                        store(grad_weight + c, fma(load(grad + c), load(x + c), load(grad_weight + c)))
                        store(grad_x + c, fma(load(grad + c), load(weight + c), load(grad_x + c)))
                _emit_gradient(job, band, n, oldest, ring[oldest & band.mask])
            for kept in range(span.end - span.first, span.end - span.first + band.taps - 1):
                _emit_gradient(job, band, n, kept, ring[kept & band.mask])
        write_row(row_of(job.grad_bias, band.first), grad_bias, band.width)
        for tap in range(band.taps):
            write_row(tap_of(job.grad_weight, band, tap), grad_weights[tap], band.width)
