"""The causal convolution and its gradient on the CPU. A work item is a band of channels."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.maths import fill_smalls, over_sigmoid, silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    close_row,
    for_each_dtype,
    is_streamed,
    item_bytes,
    load_as,
    locate,
    open_row,
    prefetch_row,
    read_row,
    row_of,
    store_result,
    whole_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    ceil_div,
    fill,
    fma,
    load,
    prefetch,
    store,
    whole_vectors,
)
from hybridattn.ops.cpu_tokens import Span, pool_slots, save_slot, sequence_count, span_of

_WIDEST_BAND = 512
_PREFETCH_TOKENS = 2
_FUSED_TAPS = 4  # the newest, which are summed as the token is read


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
    zeros: Floats  # stand for the taps that a short filter lacks
    spare: Floats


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
    band.zeros, band.spare = new_floats(worker, band.widest), new_floats(worker, band.widest)
    return band


@inline
def _tap_of(weight: Tensor, band: Band, tap: int) -> Row:
    return Row(locate(weight, band.first, tap), weight.dtype, weight.stride0)


@step
def _select_band(job: Job, band: Band, index: int) -> None:
    band.first = index * band.widest
    band.width = min(band.widest, job.x.width - band.first)
    fill(band.zeros, 0.0, band.width)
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


@inline
def _tap(band: Band, oldest: int, tap: int) -> tuple[Floats, Floats]:
    """A tap's inputs and weights."""
    return (
        (band.inputs[(oldest + tap) & band.mask], band.weights[tap]) if tap >= 0 else (band.zeros, band.zeros)
    )


@for_each_dtype
def _add_newest(dtype: int, band: Band, address: int, ahead: int, oldest: int, so_far: Floats) -> None:
    (x0, weights0), (x1, weights1) = _tap(band, oldest, band.taps - 4), _tap(band, oldest, band.taps - 3)
    (x2, weights2), (newest, weights3) = _tap(band, oldest, band.taps - 2), _tap(band, oldest, band.taps - 1)
    for c in range(0, band.width, LANES):
        prefetch(ahead + c * item_bytes(dtype))
        x = load_as(dtype, address, c)
        store(newest + c, x)
        total = fma(load(x1 + c), load(weights1 + c), fma(load(x0 + c), load(weights0 + c), load(so_far + c)))
        store(band.sums + c, fma(x, load(weights3 + c), fma(load(x2 + c), load(weights2 + c), total)))


@step
def _convolve(job: Job, band: Band, span: Span, token: int) -> None:
    """Takes in one more token, and leaves its result before the activation in `band.sums`."""
    oldest, so_far = token - span.first, band.bias
    for tap in range(band.taps - _FUSED_TAPS):
        x, weights = _tap(band, oldest, tap)
        for c in range(0, band.width, LANES):
            store(band.sums + c, fma(load(x + c), load(weights + c), load(so_far + c)))
        so_far = band.sums
    row = row_of(job.x, span.row, token, column=band.first)
    source, ahead = whole_row(band.spare, row, band.width), row.address + _PREFETCH_TOKENS * job.x.stride1
    _add_newest(source.dtype, band, source.address, ahead, oldest, so_far)


@for_each_dtype
def _activate(dtype: int, band: Band, silu: bool, address: int, ahead: int, streamed: bool) -> None:
    for c in range(0, band.width if silu else 0, LANES):
        store(band.spare + c, over_sigmoid(load(band.sums + c)))
    for c in range(0, band.width, LANES):
        y = load(band.sums + c)
        store_result(dtype, address, c, y / load(band.spare + c) if silu else y, ahead, streamed)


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
        row = row_of(job.out, span.row, token, column=band.first)
        out = open_row(y, row, band.width)
        ahead = row.address + _PREFETCH_TOKENS * job.out.stride1 - out.address
        _activate(out.dtype, band, job.silu, out.address, ahead, is_streamed(job.out))
        close_row(row, out, band.width)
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
                ahead = token + _PREFETCH_TOKENS
                prefetch_row(row_of(job.grad_out, span.row, ahead, column=band.first), band.width)
                if job.silu:
                    fill_smalls(band.spare, band.sums, band.width)
                    for c in range(0, band.width, LANES):
                        store(
                            grad + c, load(grad + c) * silu_slope(load(band.sums + c), load(band.spare + c))
                        )
                prefetch_row(row_of(job.out, span.row, token, column=band.first), band.width)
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
