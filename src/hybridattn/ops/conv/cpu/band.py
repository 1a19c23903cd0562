"""Convolves a *band* (a range of channels) along a sequence, for the CPU's forward and backward kernels."""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.passes import whole_row
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    for_each_dtype,
    load_as,
    locate,
    read_row,
    row_of,
)
from hybridattn.backends.cpu.vectors import (
    add_four_products,
    ceil_div,
    fill,
    fma,
    load,
    matrix,
    store,
    transpose,
    whole_vectors,
)
from hybridattn.ops.common.cpu_tokens import Span

_WIDEST_BAND = 384
PREFETCH_TOKENS = 4


@record
class Inputs(Record):
    x: Tensor
    weight: Tensor
    bias: Tensor
    history: Tensor
    cu_seqlens: Tensor
    silu: bool


@record
class Band(Record):
    first: int
    width: int
    widest: int
    taps: int
    flat_weights: Floats  # [width, taps]
    weights: Matrix  # [taps, width]
    bias: Floats
    # `inputs` is a ring buffer. Input `i`, counted from the oldest of the history, is in row `i & mask`.
    mask: int
    inputs: Matrix
    sums: Matrix  # of two tokens
    spare: Floats


@step
def new_band(job: Inputs, worker: Worker, least_bands: int) -> Band:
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
def tap_of(weight: Tensor, band: Band, tap: int) -> Row:
    return Row(locate(weight, band.first, tap), weight.dtype, weight.stride0)


@step
def select_band(job: Inputs, band: Band, index: int) -> None:
    band.first = index * band.widest
    band.width = min(band.widest, job.x.width - band.first)
    if job.weight.stride0 == band.taps * job.weight.step:
        read_row(band.flat_weights, row_of(job.weight, band.first), band.width * band.taps)
        transpose(band.weights, matrix(band.flat_weights, band.taps), band.width, band.taps)
    else:
        for tap in range(band.taps):
            read_row(band.weights[tap], tap_of(job.weight, band, tap), band.width)
    if job.bias.present:
        read_row(band.bias, row_of(job.bias, band.first), band.width)
    else:
        fill(band.bias, 0.0, band.width)


@step
def read_history(job: Inputs, band: Band, slot: int) -> None:
    for age in range(band.taps - 1):
        if slot >= 0:
            read_row(band.inputs[age], row_of(job.history, slot, age, column=band.first), band.width)
        else:
            fill(band.inputs[age], 0.0, band.width)


@for_each_dtype
def _add_four_taps(dtype: int, band: Band, first: int, second: int, oldest: int) -> None:
    """Convolves the two tokens whose inputs lie at the addresses `first` and `second`."""
    ring, mask, weights = band.inputs, band.mask, band.weights
    for c in range(0, band.width, LANES):
        x0, x1 = load(ring[oldest & mask] + c), load(ring[(oldest + 1) & mask] + c)
        x2, x3, x4 = load(ring[(oldest + 2) & mask] + c), load_as(dtype, first, c), load_as(dtype, second, c)
        taps = load(weights[0] + c), load(weights[1] + c), load(weights[2] + c), load(weights[3] + c)
        bias = load(band.bias + c)
        store(ring[(oldest + 3) & mask] + c, x3)
        store(ring[(oldest + 4) & mask] + c, x4)
        store(band.sums[0] + c, add_four_products(bias, (x0, x1, x2, x3), taps))
        store(band.sums[1] + c, add_four_products(bias, (x1, x2, x3, x4), taps))


@step
def convolve(job: Inputs, band: Band, span: Span, oldest: int) -> None:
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
