"""The product of a group of tokens with a block of a weight's outputs, summed in float32."""

from hybridattn.backends.cpu.formats import load_pairs, round_to_pairs
from hybridattn.backends.cpu.language import Floats, Matrix, Record, inline, record, step
from hybridattn.backends.cpu.matmul import (
    ADD,
    STORE,
    fetching_matmul,
    fetching_paired_matmul,
    fetching_paired_quad_matmul,
    fetching_quad_matmul,
    matmul,
    matmul_t,
    paired_matmul,
    paired_matmul_t,
)
from hybridattn.backends.cpu.prefetch import finish_prefetch, queue_bytes, queue_rows, start_prefetch
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, new_floats, new_matrix, new_record, spread_stride
from hybridattn.backends.cpu.tensors import BFLOAT16, FLOAT32, item_bytes, read_row
from hybridattn.backends.cpu.vectors import (
    address_of,
    ceil_div,
    corner,
    fill,
    floats_at,
    load,
    matrix,
    quad_sums,
    store,
    transpose,
)
from hybridattn.ops.linear.cpu.groups import (
    CACHED_PANEL_BYTES,
    MOST_TOKENS,
    Packed,
    Round,
    panel_at,
    quads_at,
    read_words,
    words_in,
)
from hybridattn.ops.linear.cpu.streaming import multiply_few
from hybridattn.ops.linear.cpu.weights import Weights, lies_by_columns, weight_column, weight_row

MOST_OUTPUTS = 512  # of a block that meets a few tokens
_MOST_PANEL_OUTPUTS = 96
_OUTPUT_UNIT = 32  # Blocks are multiples of it, so that two workers seldom write to one cache line.
_DEPTH = 512 if LANES == 16 else 256  # words that are multiplied at once
_ITEMS_PER_WORKER = 4
_HAS_LARGE_CORES = LANES == 16  # With AVX-512 come 32 registers and an L2 cache of 1 MB or more.
_LEAD_ROWS = 24  # a multiple of every register tile's height


@record
class Space(Record):
    """A worker's scratch for products."""

    sums: Floats
    more_sums: Floats
    staged: Floats  # weights that cannot be read where they lie
    square: Matrix  # [LANES, outputs]
    spare: Matrix  # [2, outputs]


@step
def new_space(worker: Worker) -> Space:
    space = Space(new_record(worker))
    sums = _MOST_PANEL_OUTPUTS * spread_stride(MOST_TOKENS)
    space.sums, space.more_sums = new_floats(worker, sums), new_floats(worker, sums)
    space.staged = new_floats(worker, spread_stride(_MOST_PANEL_OUTPUTS) * spread_stride(2 * _DEPTH))
    space.square, space.spare = new_matrix(worker, LANES, MOST_OUTPUTS), new_matrix(worker, 2, MOST_OUTPUTS)
    return space


@step
def block_size(worker: Worker, batch: Round, outputs: int, repeats: int) -> int:
    """An even cut of the outputs, fine enough to share out when each block makes `repeats` items."""
    most = MOST_OUTPUTS
    for index in range(batch.count):
        group = batch.groups[index]
        if not (group.few or (_HAS_LARGE_CORES and batch.in_words and group.tokens <= PANEL)):
            most = _MOST_PANEL_OUTPUTS
    cuts = max(ceil_div(outputs, most), ceil_div(_ITEMS_PER_WORKER * worker.size, repeats))
    return ceil_div(outputs, cuts * _OUTPUT_UNIT) * _OUTPUT_UNIT


@step
def _stage_columns(space: Space, weights: Weights, first: int, count: int, paired: bool) -> Matrix:
    staged, even, odd = matrix(space.staged, spread_stride(weights.outputs)), space.spare[0], space.spare[1]
    if not paired:
        for i in range(count):
            read_row(staged[i], weight_column(weights, first + i), weights.outputs)
        return staged
    # Dense bfloat16 columns are interleaved as they are. Others pass through float32.
    direct = count & -2 if weights.dtype == BFLOAT16 and weights.stride == 2 else 0
    direct = direct if weights.outputs % LANES == 0 else 0
    for i in range(0, direct, 2):
        column, pairs = weight_column(weights, first + i).address, staged[i >> 1]
        for at in range(0, weights.outputs, LANES):
            store(pairs + at, load_pairs(column + 2 * at, column + weights.step + 2 * at))
    for i in range(direct, count, 2):
        read_row(even, weight_column(weights, first + i), weights.outputs)
        if i + 1 < count:
            read_row(odd, weight_column(weights, first + i + 1), weights.outputs)
        else:
            fill(odd, 0.0, weights.outputs)
        for at in range(0, weights.outputs, LANES):
            store(staged[i >> 1] + at, round_to_pairs(load(even + at), load(odd + at)))
    return staged


@inline
def _is_words(weights: Weights, count: int, paired: bool) -> bool:
    dtype = BFLOAT16 if paired else FLOAT32
    is_dense = weights.dtype == dtype and weights.step == item_bytes(dtype) and not lies_by_columns(weights)
    return is_dense and (count * weights.step | weights.stride) & 3 == 0


@step
def _as_words(space: Space, weights: Weights, first: int, count: int, paired: bool) -> Matrix:
    """`count` inputs of every output, from `first` on: [outputs, words], or transposed if they lie so."""
    if lies_by_columns(weights):
        return _stage_columns(space, weights, first, count, paired)
    if _is_words(weights, count, paired):
        return matrix(floats_at(weight_row(weights, 0, first).address), weights.stride >> 2)
    staged = matrix(space.staged, spread_stride(count))
    for output in range(weights.outputs):
        read_words(staged[output], weight_row(weights, output, first), count, paired)
    return staged


@step
def _queue_share(worker: Worker, weights: Weights, first: int, count: int, share: int, shares: int) -> None:
    """Queues one of `shares` parts of what `_as_words` will read."""
    lines = count if lies_by_columns(weights) else weights.outputs
    start, end = share * lines // shares, (share + 1) * lines // shares
    if lies_by_columns(weights):
        queue_rows(worker, weight_column(weights, first + start), weights.step, end - start, weights.outputs)
    else:
        queue_rows(worker, weight_row(weights, start, first), weights.stride, end - start, count)


@step
def _multiply_panels(
    worker: Worker, space: Space, sums: Matrix, packed: Packed, weights: Weights, upcoming: Weights
) -> None:
    """Fills `sums` [outputs, tokens]. Each matmul fetches the next panel and some of the next weights."""
    inputs, panels = 2 * _DEPTH if packed.paired else _DEPTH, ceil_div(packed.tokens, PANEL)
    for first in range(0, packed.width, inputs):
        count, word = min(inputs, packed.width - first), words_in(first, packed.paired)
        left = _as_words(space, weights, first, count, packed.paired)
        following, next_first = (weights, first + inputs) if first + inputs < packed.width else (upcoming, 0)
        for panel in range(panels):
            token, words = panel * PANEL, words_in(count, packed.paired)
            _queue_share(worker, following, next_first, min(inputs, packed.width - next_first), panel, panels)
            if panels > 1:
                next_panel = panel_at(packed, 0, words_in(next_first, packed.paired))
                if panel + 1 < panels:
                    next_panel = panel_at(packed, token + PANEL, word)
                queue_bytes(worker, address_of(next_panel[0]), 4 * PANEL * words)
            start_prefetch(worker, weights.outputs * PANEL * words)
            out, right = corner(sums, 0, token), panel_at(packed, token, word)
            shape, mode = (weights.outputs, min(PANEL, packed.tokens - token), words), ADD if first else STORE
            if lies_by_columns(weights) and packed.paired:
                paired_matmul_t(worker, out, left, right, shape, mode, space.sums)
            elif lies_by_columns(weights):
                matmul_t(worker, out, left, right, shape, mode, space.sums)
            elif packed.paired:
                paired_matmul(worker, out, left, right, shape, mode, space.sums)
            else:
                matmul(worker, out, left, right, shape, mode, space.sums)
            finish_prefetch(worker)


@step
def _multiply_run(
    worker: Worker, space: Space, out: Matrix, packed: Packed, token: int, rows: Weights, ahead: Floats
) -> None:
    """Multiplies the panel at `token` with a run of words, and fetches as many from `ahead` on."""
    words, tokens = words_in(packed.width, packed.paired), min(PANEL, packed.tokens - token)
    left = matrix(floats_at(rows.address), words)
    if not packed.quads:
        right, shape = panel_at(packed, token, 0), (rows.outputs, tokens, words)
        if packed.paired:
            fetching_paired_matmul(worker, out, left, right, shape, STORE, ahead)
        else:
            fetching_matmul(worker, out, left, right, shape, STORE, ahead)
        return
    quads, shape = matrix(space.staged, PANEL), (rows.outputs, 4 * tokens, words // 4)
    if packed.paired:
        fetching_paired_quad_matmul(worker, quads, left, quads_at(packed, 0), shape, STORE, ahead)
    else:
        fetching_quad_matmul(worker, quads, left, quads_at(packed, 0), shape, STORE, ahead)
    for output in range(rows.outputs):
        store(out[output], quad_sums(quads[output]))


@step
def _stream_weights(
    worker: Worker, space: Space, sums: Matrix, packed: Packed, weights: Weights, upcoming: Weights
) -> None:
    """Fills `sums` [outputs, tokens] from weights that are one run of words, fetched a few rows ahead."""
    last_rows = max(weights.outputs - _LEAD_ROWS, 0)
    for token in range(0, packed.tokens, PANEL):
        for first, end in ((0, last_rows), (last_rows, weights.outputs)):
            ahead = weight_row(weights, _LEAD_ROWS, 0).address
            if end == weights.outputs:
                ahead = weights.address if token + PANEL < packed.tokens else upcoming.address
            start = weight_row(weights, first, 0).address
            rows = Weights(start, weights.dtype, weights.stride, weights.step, end - first)
            _multiply_run(worker, space, corner(sums, first, token), packed, token, rows, floats_at(ahead))


@inline
def _can_stream(packed: Packed, weights: Weights) -> bool:
    words = words_in(packed.width, packed.paired)
    stays_cached = 4 * words * min(packed.tokens, PANEL) <= CACHED_PANEL_BYTES
    is_one_run = _is_words(weights, packed.width, packed.paired) and weights.stride == 4 * words
    return _HAS_LARGE_CORES and is_one_run and stays_cached


@step
def multiply(
    worker: Worker, space: Space, room: Floats, packed: Packed, weights: Weights, upcoming: Weights
) -> Matrix:
    """The sums, in `room`: [tokens, outputs] for a few tokens, and otherwise [outputs, tokens].

    Panels fetch the start of the `upcoming` weights on the way.
    """
    sums = matrix(room, spread_stride(weights.outputs if packed.few else packed.tokens))
    if packed.few:
        multiply_few(sums, packed, weights)
    elif packed.quads or _can_stream(packed, weights):
        _stream_weights(worker, space, sums, packed, weights, upcoming)
    else:
        _multiply_panels(worker, space, sums, packed, weights, upcoming)
    return sums


@inline
def sums_of_token(space: Space, sums: Matrix, few: bool, token: int, outputs: int) -> Floats:
    """One token's part of what `multiply` returned. Tokens must be asked for in order."""
    if few:
        return sums[token]
    if token % LANES == 0:
        transpose(space.square, corner(sums, 0, token), outputs, LANES)
    return space.square[token % LANES]
