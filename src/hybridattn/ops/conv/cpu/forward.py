"""The causal convolution on the CPU. A work item is a band of channels, for some of the tokens."""

from hybridattn.backends.cpu.language import Floats, inline, record, step
from hybridattn.backends.cpu.maths import quick_sigmoid
from hybridattn.backends.cpu.passes import bytes_of, is_streamed, prefetch_two, write_result
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    prefetch_row,
    read_row,
    row_of,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    ceil_div,
    fill,
    load,
    store,
)
from hybridattn.ops.common.cpu_tokens import Span, pool_slots, save_slot, sequence_count, span_of
from hybridattn.ops.conv.cpu.band import (
    PREFETCH_TOKENS,
    Band,
    Inputs,
    convolve,
    new_band,
    read_history,
    select_band,
)

_PIECE = 512  # the most tokens of a sequence that one worker takes at a time


@record
class Job(Inputs):
    out: Tensor
    final_history: Tensor
    slots: Tensor
    fresh: Tensor
    save_slots: Tensor


@step
def _write_history(histories: Tensor, band: Band, slot: int, tokens_seen: int) -> None:
    for age in range(band.taps - 1):
        source = band.inputs[(tokens_seen + age) & band.mask]
        write_row(row_of(histories, slot, age, column=band.first), source, band.width)


@inline
def _apply_silu(band: Band, y: Floats, upcoming: Row) -> None:
    for c in range(0, band.width, PAIR):
        prefetch_two(upcoming.dtype, upcoming.address, c)
        first, second = load(y + c), load(y + c + LANES)
        first, second = first * quick_sigmoid(first), second * quick_sigmoid(second)
        store(y + c, first)
        store(y + c + LANES, second)


@step
def _read_inputs_before(job: Inputs, band: Band, row: int, token: int) -> None:
    for age in range(band.taps - 1):
        read_row(
            band.inputs[age], row_of(job.x, row, token + 1 - band.taps + age, column=band.first), band.width
        )


@step
def _advance(job: Job, band: Band, piece: Span) -> None:
    streamed = is_streamed(job.out, bytes_of(job.out))
    for seen in range(piece.end - piece.first):
        token, y = piece.first + seen, band.sums[seen & 1]
        if not seen & 1:
            convolve(job, band, piece, seen)
        upcoming = row_of(job.x, piece.row, token + PREFETCH_TOKENS, column=band.first)
        if job.silu:
            _apply_silu(band, y, upcoming)
        else:
            prefetch_row(upcoming, band.width)
        out = row_of(job.out, piece.row, token, column=band.first)
        write_result(out, y, band.width, PREFETCH_TOKENS * job.out.stride1, streamed)
        if save_slot(job.save_slots, piece.row, token) >= 0:
            _write_history(job.final_history, band, save_slot(job.save_slots, piece.row, token), seen + 1)


@step
def _run_piece(job: Job, band: Band, n: int, piece: Span) -> None:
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
        read_history(job, band, start)
        _advance(job, band, piece)
        if piece.end < span.end:
            _read_inputs_before(job, band, span.row, span.end)
        _write_history(job.final_history, band, slot, span.end - span.first if piece.end == span.end else 0)


@kernel
def forward(job: Job, worker: Worker) -> None:
    sequences, longest = sequence_count(job.x, job.cu_seqlens), max(_PIECE, job.weight.width)
    pieces = max(sequences, job.x.size0 * job.x.size1 // longest)
    band = new_band(job, worker, ceil_div(2 * worker.size, max(pieces, 1)))
    if not has_memory(worker):
        return
    bands = ceil_div(job.x.width, band.widest)
    stripes = min(pieces, ceil_div(8 * worker.size, max(bands, 1)))
    for item in claim(worker, bands * stripes):
        select_band(job, band, item // stripes)
        turn = 0
        for n in range(sequences):
            span = span_of(job.x, job.cu_seqlens, n)
            for first in range(span.first, max(span.end, span.first + 1), longest):
                if turn % stripes == item % stripes:
                    _run_piece(job, band, n, Span(span.row, first, min(first + longest, span.end)))
                turn += 1
