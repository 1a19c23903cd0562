"""For kernels that make one pass over tensors far larger than the caches, two vectors at a time."""

from hybridattn.backends.cpu.language import Floats, Vec, inline
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.tensors import (
    FETCH_DISTANCE,
    FLOAT32,
    Row,
    Tensor,
    for_each_dtype,
    is_dense,
    item_bytes,
    load_as,
    read_row,
    store_two_as,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    address_of,
    floats_at,
    fma,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
    whole_pairs,
)

_CACHED_BYTES = 32 << 20  # A larger result has left the caches before anything reads it.


@inline
def prefetch_two(dtype: int, address: int, index: int) -> None:
    """Fetches two vectors of a dense row."""
    prefetch(address + index * item_bytes(dtype))
    if PAIR * item_bytes(dtype) > 64:
        prefetch(address + index * item_bytes(dtype) + 64)


@inline
def is_streamed(result: Tensor, written: int) -> bool:
    """Whether to use non-temporal stores: `written` bytes are many, and rows are whole cache lines."""
    starts = result.address | result.stride0 | result.stride1 | (result.stride2 if result.axes == 4 else 0)
    whole = is_dense(result, result.dtype) and starts & 63 == 0 and result.width & 31 == 0
    return whole and written > _CACHED_BYTES


@inline
def bytes_of(contiguous: Tensor) -> int:
    return contiguous.size0 * contiguous.stride0


@inline
def store_result(
    dtype: int, address: int, index: int, first: Vec, second: Vec, ahead: int, streamed: bool
) -> None:
    """Stores two vectors of a dense row. Unless `streamed`, prefetches the output `ahead` bytes on."""
    if not streamed:
        prefetch_two(dtype, address + ahead, index)
    store_two_as(dtype, address, index, first, second, streamed)


@inline
def _is_whole_pairs(row: Row, count: int) -> bool:
    return row.step == item_bytes(row.dtype) and count & (PAIR - 1) == 0


@for_each_dtype
def _store_pairs(dtype: int, out: int, source: Floats, count: int, ahead: int, streamed: bool) -> None:
    for c in range(0, count, PAIR):
        store_result(dtype, out, c, load(source + c), load(source + c + LANES), ahead, streamed)


@inline
def write_result(row: Row, source: Floats, count: int, ahead: int, streamed: bool) -> None:
    """`write_row`, with the prefetching or the non-temporal stores of `store_result`."""
    if _is_whole_pairs(row, count):
        _store_pairs(row.dtype, row.address, source, count, ahead, streamed)
    else:
        write_row(row, source, count)


@inline
def open_row(spare: Floats, row: Row, count: int) -> Row:
    """A row that `store_result` can write: `row` if it is dense pairs of vectors, otherwise `spare`.

    Call `close_row` afterwards, which copies `spare` out.
    """
    return row if _is_whole_pairs(row, count) else Row(address_of(spare), FLOAT32, 4)


@inline
def close_row(row: Row, opened: Row, count: int) -> None:
    if opened.address != row.address:
        write_row(row, floats_at(opened.address), count)


@inline
def whole_row(spare: Floats, row: Row, count: int) -> Row:
    """A row that `load_as` can read: `row` if it is dense pairs of vectors, otherwise a copy in `spare`."""
    opened = open_row(spare, row, count)
    if opened.address != row.address:
        read_row(spare, row, count)
    return opened


@for_each_dtype
def _read_pairs(dtype: int, out: Floats, address: int, count: int) -> None:
    """Leaves a vector of partial sums of squares behind the row."""
    even = odd = splat(0.0)
    for c in range(0, count, PAIR):
        prefetch_two(dtype, address + FETCH_DISTANCE, c)
        first, second = load_as(dtype, address, c), load_as(dtype, address, c + LANES)
        even, odd = fma(first, first, even), fma(second, second, odd)
        store(out + c, first)
        store(out + c + LANES, second)
    store(out + whole_pairs(count), even + odd)


@inline
def read_with_squares(out: Floats, row: Row, count: int) -> float:
    """`read_row` that returns the sum of squares. `out` needs room for whole pairs and one more vector."""
    if count & (PAIR - 1):
        store(out + (whole_pairs(count) - LANES), splat(0.0))
    source = whole_row(out, row, count)
    _read_pairs(source.dtype, out, source.address, count)
    return lane_sum(load(out + whole_pairs(count)))
