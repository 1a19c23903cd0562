"""Products with a few tokens: one pass over the weights, with a vector of inputs on the lanes."""

from hybridattn.backends.cpu.language import Matrix, Vec, inline, specialised, step
from hybridattn.backends.cpu.matmul import paired_fma
from hybridattn.backends.cpu.target import BF16_DOT, LANES, REGISTERS
from hybridattn.backends.cpu.tensors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    for_each_dtype,
    item_bytes,
    load_as,
)
from hybridattn.backends.cpu.vectors import ceil_div, fill, fma, load, prefetch, splat, store, store_lane_sums
from hybridattn.ops.linear.cpu.groups import Packed, token_rows, words_in
from hybridattn.ops.linear.cpu.weights import Weights, lies_by_columns

_PAIRS = 0  # in place of a dtype: bfloat16 weights that are multiplied two to a lane
_TILE_TOKENS = REGISTERS // 8
# Zen 5 reads steady streams a tenth faster when left to its own prefetcher. Zen 3 needs help.
FINDS_STREAMS = LANES == 16

Four = tuple[Vec, Vec, Vec, Vec]
Place = tuple[int, int, int, int, int]


@inline
def _add_products(kind: int, weights: Four, x: Vec, sums: Four) -> Four:
    a, b, c, d = weights
    if kind == _PAIRS:
        return (
            paired_fma(a, x, sums[0]),
            paired_fma(b, x, sums[1]),
            paired_fma(c, x, sums[2]),
            paired_fma(d, x, sums[3]),
        )
    return fma(a, x, sums[0]), fma(b, x, sums[1]), fma(c, x, sums[2]), fma(d, x, sums[3])


@inline
def _dot_tile(kind: int, tokens: int, sums: Matrix, packed: Packed, weights: Weights, at: Place) -> None:
    """Four outputs that lie `apart`, for 1, 2 or 4 tokens. `ahead` is fetched, and advances by `pace`."""
    output, apart, token, ahead, pace = at
    dtype, x, zero = FLOAT32 if kind == _PAIRS else kind, token_rows(packed), splat(0.0)
    row, gap = weights.address + output * weights.stride, apart * weights.stride
    last = weights.address + (weights.outputs - 1) * weights.stride
    rows = min(row + gap, last), min(row + 2 * gap, last), min(row + 3 * gap, last)
    first = second = third = fourth = (zero, zero, zero, zero)
    for word in range(0, words_in(packed.width, kind == _PAIRS), LANES):
        if not FINDS_STREAMS:
            for line in range(0, 4 * LANES * item_bytes(dtype), 64):
                prefetch(ahead + line)
            ahead += pace
        loaded = (
            load_as(dtype, row, word),
            load_as(dtype, rows[0], word),
            load_as(dtype, rows[1], word),
            load_as(dtype, rows[2], word),
        )
        first = _add_products(kind, loaded, load(x[token] + word), first)
        if tokens > 1:
            second = _add_products(kind, loaded, load(x[token + 1] + word), second)
        if tokens > 2:
            third = _add_products(kind, loaded, load(x[token + 2] + word), third)
            fourth = _add_products(kind, loaded, load(x[token + 3] + word), fourth)
    store_lane_sums(sums[token] + output, apart, first)
    if tokens > 1:
        store_lane_sums(sums[token + 1] + output, apart, second)
    if tokens > 2:
        store_lane_sums(sums[token + 2] + output, apart, third)
        store_lane_sums(sums[token + 3] + output, apart, fourth)


@specialised(FLOAT32, BFLOAT16, FLOAT16, *[_PAIRS] * BF16_DOT)
def _dot_rows(kind: int, sums: Matrix, packed: Packed, weights: Weights) -> None:
    """For a weight with dense rows. Four at a time meet every token.

    They come from the block's quarters as four long streams, or lie together while the next four are fetched.
    """
    tiles = packed.tokens // _TILE_TOKENS + (packed.tokens % _TILE_TOKENS + 1) // 2
    pace = ceil_div(4 * LANES * item_bytes(FLOAT32 if kind == _PAIRS else kind), tiles)
    share, quarter = pace * (words_in(packed.width, kind == _PAIRS) // LANES), ceil_div(weights.outputs, 4)
    for turn in range(quarter):
        output, apart = (turn, quarter) if FINDS_STREAMS else (4 * turn, 1)
        token, ahead = 0, weights.address + (output + 4) * weights.stride
        while _TILE_TOKENS == 4 and token + 4 <= packed.tokens:
            _dot_tile(kind, 4, sums, packed, weights, (output, apart, token, ahead, pace))
            token, ahead = token + 4, ahead + share
        while token + 2 <= packed.tokens:
            _dot_tile(kind, 2, sums, packed, weights, (output, apart, token, ahead, pace))
            token, ahead = token + 2, ahead + share
        if token < packed.tokens:
            _dot_tile(kind, 1, sums, packed, weights, (output, apart, token, ahead, pace))


@for_each_dtype
def _add_columns(dtype: int, sums: Matrix, packed: Packed, weights: Weights) -> None:
    """For a weight with dense columns, taken four at a time."""
    for token in range(packed.tokens):
        fill(sums[token], 0.0, weights.outputs)
    # Short pieces of long columns form no stream, so more of them must be on their way.
    piece = weights.outputs * item_bytes(dtype)
    lead = max(4, 4096 // piece) if piece < weights.step else 4
    for first in range(0, packed.width, 4):
        column, step = weights.address + first * weights.step, weights.step
        for token in range(packed.tokens):
            x, out = token_rows(packed)[token] + first, sums[token]
            x0, x1, x2, x3 = splat(x[0]), splat(x[1]), splat(x[2]), splat(x[3])
            for at in range(0, weights.outputs, LANES):
                if token == 0:
                    for ahead in range(lead, lead + 4):
                        prefetch(column + ahead * step + at * item_bytes(dtype))
                total = fma(load_as(dtype, column, at), x0, load(out + at))
                total = fma(load_as(dtype, column + step, at), x1, total)
                total = fma(load_as(dtype, column + 2 * step, at), x2, total)
                store(out + at, fma(load_as(dtype, column + 3 * step, at), x3, total))


@step
def multiply_few(sums: Matrix, packed: Packed, weights: Weights) -> None:
    """Fills `sums` [tokens, outputs]."""
    if lies_by_columns(weights) and weights.stride == item_bytes(weights.dtype):
        _add_columns(weights.dtype, sums, packed, weights)
    else:
        _dot_rows(_PAIRS if packed.paired else weights.dtype, sums, packed, weights)
