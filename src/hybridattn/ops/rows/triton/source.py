"""Where a sequence's queries and key rows come from: a batch row, a packed range, or a table of pages."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import Batch, batch_of, sequence_span
from hybridattn.backends.triton.views import at, constant, seal, unseal, view
from hybridattn.ops.rows.records import Layout
from hybridattn.ops.rows.triton.tiles import Place


class Source(NamedTuple):
    """A `Layout` as kernels take it. Nobody has checked its values, so they are clamped as they are read."""

    queries: Batch
    keys: Batch  # With a page table, the rows as each sequence numbers them.
    page_table: Any
    pages: Any  # sealed
    seq_lens: Any
    page_size: Any  # a constant, or None without a page table


class Sequence(NamedTuple):
    number: Any
    query_page: Any  # its row of the batch
    query_row: Any  # its first token in that row
    queries: Any  # how many it has
    key_page: Any  # Without a page table, this and the next are where its first key lies.
    key_row: Any
    length: Any  # in keys


def source_of(q: Tensor, k: Tensor, layout: Layout) -> Source:
    queries, page_table = batch_of(q, layout.cu_seqlens), layout.page_table
    keys = batch_of(k, layout.cu_seqlens_k)
    return Source(
        queries,
        keys._replace(sequences=queries.sequences, tokens=seal(room_for_keys(k, layout))),
        view(page_table),
        seal(k.shape[0]),
        view(layout.seq_lens),
        None if page_table is None else constant(int(k.shape[1])),
    )


def room_for_keys(k: Tensor, layout: Layout) -> int:
    """All that the host knows of a sequence's length: it is no more than this."""
    return k.shape[1] if layout.page_table is None else k.shape[1] * layout.page_table.shape[1]


@triton.jit
def clamp(number: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The result has 32 bits, as all numbers of keys do. That halves the cost of masks."""
    return tl.minimum(tl.maximum(number, low), high).to(tl.int32)


@triton.jit
def open_sequence(source: Source, number: tl.tensor) -> Sequence:
    query_page, query_row, queries = sequence_span(source.queries, number)
    key_page, key_row, length = sequence_span(source.keys, number)
    length = length.to(tl.int32)
    if source.seq_lens is not None:
        length = clamp(tl.load(at(source.seq_lens, (number,))), 0, length)
    return Sequence(number, query_page, query_row, queries.to(tl.int32), key_page, key_row, length)


@triton.jit
def place_queries(sequence: Sequence, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> Place:
    return Place(sequence.query_page, sequence.query_row + token, head, live)


@triton.jit
def place_keys(
    source: Source, sequence: Sequence, key: tl.tensor, key_head: tl.tensor, live: tl.tensor
) -> Place:
    """A key whose page lies outside the cache is not live."""
    if source.page_table is None:
        page, row = sequence.key_page, sequence.key_row + key
    else:
        key = key.to(tl.uint32)  # Unsigned numbers are divided by shifting.
        page = tl.load(at(source.page_table, (sequence.number, key // source.page_size)), live, -1)
        row = key % source.page_size
        live = (page >= 0) & (page < unseal(source.pages))
    return Place(page, row, key_head, live)
