"""The convolution's gradient on the CPU. A work item is a band of channels, taken a run of tokens at a time.

Inputs are counted from the oldest of the history, so result `t` is made of inputs `t` to `t + taps - 1`. With
`d` the gradient before the activation:  grad_x[i] = sum_j w[j] d[i - j],  grad_w[j] = sum_t d[t] x[t + j].
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.maths import quick_silu_slope
from hybridattn.backends.cpu.passes import bytes_of, is_streamed, write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import Tensor, read_row, row_of, write_row
from hybridattn.backends.cpu.vectors import (
    add_four_products,
    add_scaled,
    ceil_div,
    fill,
    fma,
    load,
    prefetch,
    scale_row,
    splat,
    store,
)
from hybridattn.ops.common.cpu_tokens import Span, sequence_count, span_of
from hybridattn.ops.conv.cpu.band import Band, Inputs, new_band, read_history, select_band, tap_of

_RUN = 8  # tokens. A band's rows for so many stay in the L1 cache.


@record
class Job(Inputs):
    grad_x: Tensor
    grad_weight: Tensor
    grad_bias: Tensor
    grad_history: Tensor
    grad_out: Tensor
    grad_final_history: Tensor


@record
class Run(Record):
    band: Band
    tokens: int
    # Both start with `taps - 1` rows from before the run.
    inputs: Matrix
    slopes: Matrix  # d. A token's row starts as its gradient, and is left with that of the input it finishes.
    grad_weights: Matrix
    grad_bias: Floats
    # The band's rows of the next run, which are fetched behind the arithmetic.
    next_x: int
    next_grad: int


@inline
def _through_activation(job: Job, grad: Vec, total: Vec) -> Vec:
    return grad * quick_silu_slope(total) if job.silu else grad


@step
def _differentiate_four_taps(job: Job, run: Run) -> None:
    """Takes a vector of channels through the run, with all that it needs in registers."""
    band, inputs, slopes, sums = run.band, run.inputs, run.slopes, run.grad_weights
    for c in range(0, band.width, LANES):
        w0, w1 = load(band.weights[0] + c), load(band.weights[1] + c)
        w2, w3 = load(band.weights[2] + c), load(band.weights[3] + c)
        x0, x1, x2 = load(inputs[0] + c), load(inputs[1] + c), load(inputs[2] + c)
        d3, d2, d1 = load(slopes[0] + c), load(slopes[1] + c), load(slopes[2] + c)
        s0 = s1 = s2 = s3 = total = splat(0.0)
        next_x, next_grad = run.next_x + c * job.x.step, run.next_grad + c * job.grad_out.step
        for t in range(run.tokens):
            prefetch(next_x + t * job.x.stride1)
            prefetch(next_grad + t * job.grad_out.stride1)
            x3 = load(inputs[t + 3] + c)
            before = add_four_products(load(band.bias + c), (x0, x1, x2, x3), (w0, w1, w2, w3))
            d0 = _through_activation(job, load(slopes[t + 3] + c), before)
            s0, s1, s2, s3, total = (
                fma(d0, x0, s0),
                fma(d0, x1, s1),
                fma(d0, x2, s2),
                fma(d0, x3, s3),
                total + d0,
            )
            store(slopes[t + 3] + c, fma(d0, w0, fma(d1, w1, fma(d2, w2, d3 * w3))))
            x0, x1, x2, d3, d2, d1 = x1, x2, x3, d2, d1, d0
        for row, (x, d) in enumerate(((x0, d3), (x1, d2), (x2, d1))):
            store(inputs[row] + c, x)
            store(slopes[row] + c, d)
        for tap, term in enumerate((s0, s1, s2, s3)):
            store(sums[tap] + c, load(sums[tap] + c) + term)
        store(run.grad_bias + c, load(run.grad_bias + c) + total)


@inline
def _exchange(place: Floats, value: Vec) -> Vec:
    old = load(place)
    store(place, value)
    return old


@step
def _differentiate_any_taps(job: Job, run: Run) -> None:
    """Leaves the same as `_differentiate_four_taps`, by moving the earlier rows along at every token."""
    band, inputs, slopes, kept = run.band, run.inputs, run.slopes, run.band.taps - 1
    for t in range(run.tokens):
        for c in range(0, band.width, LANES):
            x = load(inputs[kept + t] + c)
            before = fma(x, load(band.weights[kept] + c), load(band.bias + c))
            for tap in range(kept):
                before = fma(load(inputs[tap] + c), load(band.weights[tap] + c), before)
            d = _through_activation(job, load(slopes[kept + t] + c), before)
            store(run.grad_bias + c, load(run.grad_bias + c) + d)
            finished, slope = splat(0.0), d
            for tap in range(kept, -1, -1):
                store(run.grad_weights[tap] + c, fma(d, x, load(run.grad_weights[tap] + c)))
                finished = fma(slope, load(band.weights[kept - tap] + c), finished)
                if tap:
                    x, slope = _exchange(inputs[tap - 1] + c, x), _exchange(slopes[tap - 1] + c, slope)
            store(slopes[kept + t] + c, finished)


@step
def _emit_gradient(job: Job, band: Band, n: int, span: Span, index: int, gradient: Floats) -> None:
    """Writes the finished gradient of input `index`, with what reaches it through the final history."""
    kept, tokens = band.taps - 1, span.end - span.first
    if index >= tokens:
        read_row(band.spare, row_of(job.grad_final_history, n, index - tokens, column=band.first), band.width)
        add_scaled(gradient, band.spare, 1.0, band.width)
    if index < kept:
        write_row(row_of(job.grad_history, n, index, column=band.first), gradient, band.width)
    else:
        row = row_of(job.grad_x, span.row, span.first + index - kept, column=band.first)
        streamed = is_streamed(job.grad_x, bytes_of(job.grad_x))
        write_result(row, gradient, band.width, _RUN * job.grad_x.stride1, streamed)


@step
def _finish_sequence(job: Job, run: Run, n: int, span: Span) -> None:
    """The last inputs meet no further token, so their gradients are in the rows of d that were kept."""
    band, kept, gradient = run.band, run.band.taps - 1, run.band.sums[0]
    for age in range(kept):
        fill(gradient, 0.0, band.width)
        for tap in range(age + 1, band.taps):
            slopes, weights = run.slopes[kept + age - tap], band.weights[tap]
            for c in range(0, band.width, LANES):
                store(gradient + c, fma(load(slopes + c), load(weights + c), load(gradient + c)))
        _emit_gradient(job, band, n, span, span.end - span.first + age, gradient)


@step
def _differentiate_sequence(job: Job, run: Run, n: int) -> None:
    band, span, kept = run.band, span_of(job.x, job.cu_seqlens, n), run.band.taps - 1
    read_history(job, band, n if job.history.present else -1)
    for age in range(kept):
        scale_row(run.inputs[age], band.inputs[age], 1.0, band.width)
        fill(run.slopes[age], 0.0, band.width)
    for first in range(span.first, span.end, _RUN):
        run.tokens = min(_RUN, span.end - first)
        for t in range(run.tokens):
            read_row(run.inputs[kept + t], row_of(job.x, span.row, first + t, column=band.first), band.width)
            grad = row_of(job.grad_out, span.row, first + t, column=band.first)
            read_row(run.slopes[kept + t], grad, band.width)
        run.next_x = row_of(job.x, span.row, first + run.tokens, column=band.first).address
        run.next_grad = row_of(job.grad_out, span.row, first + run.tokens, column=band.first).address
        if band.taps == 4:
            _differentiate_four_taps(job, run)
        else:
            _differentiate_any_taps(job, run)
        for t in range(run.tokens):
            _emit_gradient(job, band, n, span, first - span.first + t, run.slopes[kept + t])
    _finish_sequence(job, run, n, span)


@kernel
def backward(job: Job, worker: Worker) -> None:
    run = Run(new_record(worker))
    run.band = band = new_band(job, worker, 2 * worker.size)
    run.inputs = new_matrix(worker, band.taps + _RUN, band.widest)
    run.slopes = new_matrix(worker, band.taps + _RUN, band.widest)
    run.grad_weights, run.grad_bias = (
        new_matrix(worker, band.taps, band.widest),
        new_floats(worker, band.widest),
    )
    if not has_memory(worker):
        return
    for index in claim(worker, ceil_div(job.x.width, band.widest)):
        select_band(job, band, index)
        fill(run.grad_bias, 0.0, band.width)
        for tap in range(band.taps):
            fill(run.grad_weights[tap], 0.0, band.width)
        for n in range(sequence_count(job.x, job.cu_seqlens)):
            _differentiate_sequence(job, run, n)
        write_row(row_of(job.grad_bias, band.first), run.grad_bias, band.width)
        for tap in range(band.taps):
            write_row(tap_of(job.grad_weight, band, tap), run.grad_weights[tap], band.width)
