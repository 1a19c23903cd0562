"""The causal convolution and its gradient on the CPU. A work item is a band of channels, for some tokens."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import fill_smalls, quick_sigmoid, silu_slope
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    bytes_of,
    for_each_dtype,
    is_streamed,
    load_as,
    locate,
    prefetch_row,
    prefetch_two,
    read_row,
    row_of,
    whole_row,
    write_result,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    add_scaled,
    ceil_div,
    fill,
    fma,
    load,
    matrix,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.cpu_tokens import Span, pool_slots, save_slot, sequence_count, span_of

_WIDEST_BAND = 384
_PREFETCH_TOKENS = 4
_PIECE = 512  # the most tokens of a sequence that one worker takes at a time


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
    flat_weights: Floats  # [width, taps]
    weights: Matrix  # [taps, width]
    bias: Floats
    # Rings hold the last inputs. Input `i`, counted from the oldest of the history, is in row `i & mask`.
    mask: int
    inputs: Matrix
    sums: Matrix  # of two tokens
    spare: Floats


@step
def _new_band(job: Job, worker: Worker, least_bands: int) -> Band:
    band = Band(new_record(worker))
    bands = max(ceil_div(job.x.width, _WIDEST_BAND), least_bands)
    band.widest = max(ceil_div(job.x.width, 32 * bands), 2) * 32  # whole cache lines
    band.taps, band.mask = job.weight.width, 0
    while band.mask < band.taps:
        band.mask = 2 * band.mask + 1
    band.flat_weights = new_floats(worker, band.taps * band.widest + LANES)
    band.weights = new_matrix(worker, whole_vectors(band.taps), band.widest)
    band.inputs, band.sums = (
        new_matrix(worker, band.mask + 1, band.widest),
        new_matrix(worker, 2, band.widest),
    )
    band.bias, band.spare = new_floats(worker, band.widest), new_floats(worker, band.widest)
    return band


@inline
def _tap_of(weight: Tensor, band: Band, tap: int) -> Row:
    return Row(locate(weight, band.first, tap), weight.dtype, weight.stride0)


@step
def _select_band(job: Job, band: Band, index: int) -> None:
    band.first = index * band.widest
    band.width = min(band.widest, job.x.width - band.first)
    if job.weight.stride0 == band.taps * job.weight.step:
        read_row(band.flat_weights, row_of(job.weight, band.first), band.width * band.taps)
        transpose(band.weights, matrix(band.flat_weights, band.taps), band.width, band.taps)
    else:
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
def _dot(so_far: Vec, a: tuple[Vec, Vec, Vec, Vec], b: tuple[Vec, Vec, Vec, Vec]) -> Vec:
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], so_far))))


@for_each_dtype
def _add_four_taps(dtype: int, band: Band, first: int, second: int, oldest: int) -> None:
    """Reads two tokens' inputs from those addresses."""
    ring, mask, weights = band.inputs, band.mask, band.weights
    for c in range(0, band.width, LANES):
        x0, x1 = load(ring[oldest & mask] + c), load(ring[(oldest + 1) & mask] + c)
        x2, x3, x4 = load(ring[(oldest + 2) & mask] + c), load_as(dtype, first, c), load_as(dtype, second, c)
        taps = load(weights[0] + c), load(weights[1] + c), load(weights[2] + c), load(weights[3] + c)
        bias = load(band.bias + c)
        store(ring[(oldest + 3) & mask] + c, x3)
        store(ring[(oldest + 4) & mask] + c, x4)
        store(band.sums[0] + c, _dot(bias, (x0, x1, x2, x3), taps))
        store(band.sums[1] + c, _dot(bias, (x1, x2, x3, x4), taps))


@step
def _convolve(job: Job, band: Band, span: Span, oldest: int) -> None:
    """Takes in the span's next two tokens, and leaves their results before the activation in `band.sums`."""
    token = span.first + oldest
    first = row_of(job.x, span.row, token, column=band.first)
    second = row_of(job.x, span.row, min(token + 1, span.end - 1), column=band.first)
    if band.taps == 4:
        first, second = (
            whole_row(band.sums[0], first, band.width),
            whole_row(band.sums[1], second, band.width),
        )
        _add_four_taps(first.dtype, band, first.address, second.address, oldest)
        return
    for i in range(min(2, span.end - token)):
        read_row(band.inputs[(oldest + i + band.taps - 1) & band.mask], second if i else first, band.width)
        for tap in range(band.taps):
            x, so_far = band.inputs[(oldest + i + tap) & band.mask], band.sums[i] if tap else band.bias
            for c in range(0, band.width, LANES):
                store(band.sums[i] + c, fma(load(x + c), load(band.weights[tap] + c), load(so_far + c)))


@inline
def _apply_silu(band: Band, y: Floats, upcoming: Row) -> None:
    for c in range(0, band.width, PAIR):
        prefetch_two(upcoming.dtype, upcoming.address, c)
        first, second = load(y + c), load(y + c + LANES)
        first, second = first * quick_sigmoid(first), second * quick_sigmoid(second)
        store(y + c, first)
        store(y + c + LANES, second)


@step
def _read_inputs_before(job: Job, band: Band, row: int, token: int) -> None:
    for age in range(band.taps - 1):
        read_row(
            band.inputs[age], row_of(job.x, row, token + 1 - band.taps + age, column=band.first), band.width
        )


@step
def _advance(job: ForwardJob, band: Band, piece: Span) -> None:
    streamed = is_streamed(job.out, bytes_of(job.out))
    for seen in range(piece.end - piece.first):
        token, y = piece.first + seen, band.sums[seen & 1]
        if not seen & 1:
            _convolve(job, band, piece, seen)
        upcoming = row_of(job.x, piece.row, token + _PREFETCH_TOKENS, column=band.first)
        if job.silu:
            _apply_silu(band, y, upcoming)
        else:
            prefetch_row(upcoming, band.width)
        out = row_of(job.out, piece.row, token, column=band.first)
        write_result(out, y, band.width, _PREFETCH_TOKENS * job.out.stride1, streamed)
        if save_slot(job.save_slots, piece.row, token) >= 0:
            _write_history(job.final, band, save_slot(job.save_slots, piece.row, token), seen + 1)


@step
def _run_piece(job: ForwardJob, band: Band, n: int, piece: Span) -> None:
    span, (start, slot) = span_of(job.x, job.cu_seqlens, n), pool_slots(job.history, job.slots, job.fresh, n)
    if slot < 0:
        fill(band.spare, 0.0, band.width)
        for token in range(piece.first, piece.end):
            write_row(row_of(job.out, span.row, token, column=band.first), band.spare, band.width)
    elif piece.first > span.first:
        _read_inputs_before(job, band, span.row, piece.first)
        _advance(job, band, piece)
    else:
        # Only the first piece touches the sequence's slot, so that nothing overwrites it before it is read.
        _read_history(job, band, start)
        _advance(job, band, piece)
        if piece.end < span.end:
            _read_inputs_before(job, band, span.row, span.end)
        _write_history(job.final, band, slot, span.end - span.first if piece.end == span.end else 0)


@kernel
def forward(job: ForwardJob, worker: Worker) -> None:
    sequences, longest = sequence_count(job.x, job.cu_seqlens), max(_PIECE, job.weight.width)
    pieces = max(sequences, job.x.size0 * job.x.size1 // longest)
    band = _new_band(job, worker, ceil_div(2 * worker.size, max(pieces, 1)))
    if not has_memory(worker):
        return
    bands = ceil_div(job.x.width, band.widest)
    stripes = min(pieces, ceil_div(8 * worker.size, max(bands, 1)))
    for item in claim(worker, bands * stripes):
        _select_band(job, band, item // stripes)
        turn = 0
        for n in range(sequences):
            span = span_of(job.x, job.cu_seqlens, n)
            for first in range(span.first, max(span.end, span.first + 1), longest):
                if turn % stripes == item % stripes:
                    _run_piece(job, band, n, Span(span.row, first, min(first + longest, span.end)))
                turn += 1


@step
def _emit_gradient(job: BackwardJob, band: Band, n: int, index: int, gradient: Floats) -> None:
    """Writes the finished gradient of input `index`, with what reaches it through the final history."""
    span, kept = span_of(job.x, job.cu_seqlens, n), band.taps - 1
    if index >= span.end - span.first:
        age = index - (span.end - span.first)
        read_row(band.spare, row_of(job.grad_final, n, age, column=band.first), band.width)
        add_scaled(gradient, band.spare, 1.0, band.width)
    if index < kept:
        write_row(row_of(job.grad_history, n, index, column=band.first), gradient, band.width)
    else:
        write_row(
            row_of(job.out, span.row, span.first + index - kept, column=band.first), gradient, band.width
        )
    fill(gradient, 0.0, band.width)


@kernel
def backward(job: BackwardJob, worker: Worker) -> None:
    band = _new_band(job, worker, 2 * worker.size)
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
                token, sums = span.first + oldest, band.sums[oldest & 1]
                if not oldest & 1:
                    _convolve(job, band, span, oldest)
                read_row(grad, row_of(job.grad_out, span.row, token, column=band.first), band.width)
                ahead = token + _PREFETCH_TOKENS
                prefetch_row(row_of(job.grad_out, span.row, ahead, column=band.first), band.width)
                if job.silu:
                    fill_smalls(band.spare, sums, band.width)
                    for c in range(0, band.width, LANES):
                        store(grad + c, load(grad + c) * silu_slope(load(sums + c), load(band.spare + c)))
                prefetch_row(row_of(job.x, span.row, ahead, column=band.first), band.width)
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
