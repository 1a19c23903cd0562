"""The causal convolution and its gradient on the CPU. A work item is a band of channels."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.maths import fill_smalls, sigmoid, silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import Row, Tensor, locate, prefetch_row, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import add_scaled, ceil_div, fill, fma, load, store, whole_vectors
from hybridattn.ops.cpu_tokens import Span, pool_slots, save_slot, sequence_count, span_of

_WIDEST_BAND = 256
_PREFETCH_TOKENS = 4


@record
class Job(Record):
    x: Tensor
    weight: Tensor
    bias: Tensor
    history: Tensor
    cu_seqlens: Tensor
    silu: bool
    out: Tensor  # y, or the gradient of x


@record
class ForwardJob(Job):
    final: Tensor
    slots: Tensor
    fresh: Tensor
    save_slots: Tensor


@record
class BackwardJob(Job):
    grad_weight: Tensor
    grad_bias: Tensor
    grad_history: Tensor
    grad_out: Tensor
    grad_final: Tensor


@record
class Band(Record):
    first: int
    width: int
    widest: int
    taps: int
    weights: Matrix  # [taps, width]
    bias: Floats
    # Rings hold the last inputs. Input `i`, counted from the oldest of the history, is in row `i & mask`.
    mask: int
    inputs: Matrix
    sums: Floats
    smalls: Floats  # for the activation


@step
def _new_band(job: Job, worker: Worker) -> Band:
    band = Band(new_record(worker))
    band.widest = min(max(whole_vectors(ceil_div(job.x.width, 2 * worker.size)), 64), _WIDEST_BAND)
    band.taps, band.mask = job.weight.width, 0
    while band.mask < band.taps - 1:
        band.mask = 2 * band.mask + 1
    band.weights = new_matrix(worker, band.taps, band.widest)
    band.inputs = new_matrix(worker, band.mask + 1, band.widest)
    band.bias, band.sums = new_floats(worker, band.widest), new_floats(worker, band.widest)
    band.smalls = new_floats(worker, band.widest)
    return band


@inline
def _tap_of(weight: Tensor, band: Band, tap: int) -> Row:
    return Row(locate(weight, band.first, tap), weight.dtype, weight.stride0)


@step
def _select_band(job: Job, band: Band, index: int) -> None:
    band.first = index * band.widest
    band.width = min(band.widest, job.x.width - band.first)
    for tap in range(band.taps):
        read_row(band.weights[tap], _tap_of(job.weight, band, tap), band.width)
    if job.bias.present:
        read_row(band.bias, row_of(job.bias, band.first), band.width)
    else:
        fill(band.bias, 0.0, band.width)


@step
def _read_history(job: Job, band: Band, slot: int) -> None:
    for age in range(band.taps - 1):
        if slot >= 0:
            read_row(band.inputs[age], row_of(job.history, slot, age, column=band.first), band.width)
        else:
            fill(band.inputs[age], 0.0, band.width)


@step
def _write_history(histories: Tensor, band: Band, slot: int, tokens_seen: int) -> None:
    for age in range(band.taps - 1):
        source = band.inputs[(tokens_seen + age) & band.mask]
        write_row(row_of(histories, slot, age, column=band.first), source, band.width)


@step
def _convolve(job: Job, band: Band, span: Span, token: int) -> None:
    """Takes in one more token, and leaves its result before the activation in `band.sums`."""
    oldest = token - span.first
    newest = band.inputs[(oldest + band.taps - 1) & band.mask]
    read_row(newest, row_of(job.x, span.row, token, column=band.first), band.width)
    if token + _PREFETCH_TOKENS < span.end:
        prefetch_row(row_of(job.x, span.row, token + _PREFETCH_TOKENS, column=band.first), band.width)
    so_far = band.bias
    for tap in range(0, band.taps - 1, 2):
        x, following = band.inputs[(oldest + tap) & band.mask], band.inputs[(oldest + tap + 1) & band.mask]
        for c in range(0, band.width, LANES):
            total = fma(load(x + c), load(band.weights[tap] + c), load(so_far + c))
            store(band.sums + c, fma(load(following + c), load(band.weights[tap + 1] + c), total))
        so_far = band.sums
    for c in range(0, band.width if band.taps & 1 else 0, LANES):
        store(band.sums + c, fma(load(newest + c), load(band.weights[band.taps - 1] + c), load(so_far + c)))
    if token + _PREFETCH_TOKENS < span.end:
        prefetch_row(row_of(job.out, span.row, token + _PREFETCH_TOKENS, column=band.first), band.width)
    if job.silu:
        fill_smalls(band.smalls, band.sums, band.width)


@step
def _advance(job: ForwardJob, band: Band, n: int) -> None:
    span, y = span_of(job.x, job.cu_seqlens, n), band.sums
    start, slot = pool_slots(job.history, job.slots, job.fresh, n)
    if slot < 0:
        fill(y, 0.0, band.width)
        for token in range(span.first, span.end):
            write_row(row_of(job.out, span.row, token, column=band.first), y, band.width)
        return
    _read_history(job, band, start)
    for token in range(span.first, span.end):
        _convolve(job, band, span, token)
        if job.silu:
            for c in range(0, band.width, LANES):
                store(y + c, load(y + c) * sigmoid(load(y + c), load(band.smalls + c)))
        write_row(row_of(job.out, span.row, token, column=band.first), y, band.width)
        if save_slot(job.save_slots, span.row, token) >= 0:
            _write_history(
                job.final, band, save_slot(job.save_slots, span.row, token), token + 1 - span.first
            )
    _write_history(job.final, band, slot, span.end - span.first)


@kernel
def forward(job: ForwardJob, worker: Worker) -> None:
    band = _new_band(job, worker)
    if not has_memory(worker):
        return
    sequences, bands = sequence_count(job.x, job.cu_seqlens), ceil_div(job.x.width, band.widest)
    stripes = min(sequences, ceil_div(4 * worker.size, max(bands, 1)))
    for item in claim(worker, bands * stripes):
        _select_band(job, band, item % bands)
        for n in range(item // bands, sequences, stripes):
            _advance(job, band, n)


@step
def _emit_gradient(job: BackwardJob, band: Band, n: int, index: int, gradient: Floats) -> None:
    """Writes the finished gradient of input `index`, with what reaches it through the final history."""
    span, kept = span_of(job.x, job.cu_seqlens, n), band.taps - 1
    if index >= span.end - span.first:
        age = index - (span.end - span.first)
        read_row(band.sums, row_of(job.grad_final, n, age, column=band.first), band.width)
        add_scaled(gradient, band.sums, 1.0, band.width)
    if index < kept:
        write_row(row_of(job.grad_history, n, index, column=band.first), gradient, band.width)
    else:
        write_row(
            row_of(job.out, span.row, span.first + index - kept, column=band.first), gradient, band.width
        )
    fill(gradient, 0.0, band.width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    band = _new_band(job, worker)
    ring, grad_weights = (
        new_matrix(worker, band.mask + 1, band.widest),
        new_matrix(worker, band.taps, band.widest),
    )
    grad, grad_bias = new_floats(worker, band.widest), new_floats(worker, band.widest)
    if not has_memory(worker):
        return
    for index in claim(worker, ceil_div(job.x.width, band.widest)):
        _select_band(job, band, index)
        fill(grad_bias, 0.0, band.width)
        for tap in range(band.taps):
            fill(grad_weights[tap], 0.0, band.width)
        for row in range(band.mask + 1):
            fill(ring[row], 0.0, band.width)
        for n in range(sequence_count(job.x, job.cu_seqlens)):
            span = span_of(job.x, job.cu_seqlens, n)
            _read_history(job, band, n if job.history.present else -1)
            for oldest in range(span.end - span.first):
                token = span.first + oldest
                _convolve(job, band, span, token)
                read_row(grad, row_of(job.grad_out, span.row, token, column=band.first), band.width)
                if job.silu:
                    for c in range(0, band.width, LANES):
                        store(
                            grad + c, load(grad + c) * silu_slope(load(band.sums + c), load(band.smalls + c))
                        )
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
            write_row(_tap_of(job.grad_weight, band, tap), grad_weights[tap], band.width)
