"""What the forward kernels share: each program's work, a step of the online softmax, and where results go.

A sequence's own sizes decide how it is served, so its bits are the same in any batch. One with few queries is
decoded: its keys are cut into splits that run side by side and are merged in order. Any other is prefilled in
large tiles of queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.views import at, only_if, unseal
from hybridattn.ops.attention.triton.scores import LOG2_E, Operands, Queries, entries_to_walk, find_query_tile
from hybridattn.ops.attention.triton.tiles import Form
from hybridattn.ops.merge.triton import normalise
from hybridattn.ops.rows.triton.tiles import Layout, Place, Sequence, clamp, open_sequence

FEW_QUERIES = tl.constexpr(16)  # A sequence with no more is decoded.
PARTS = tl.constexpr(128)  # the most partial results of one sequence: its queries times its splits


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    closing: None = None


class Work(NamedTuple):
    """A tile of queries, and one split of its entries."""

    wanted: Any  # false for a program that has nothing to do
    sequence: Any
    token: Any
    head_block: Any
    chunk: Any
    first: Any
    end: Any
    in_wave: Any  # the sequence's row of the partial results
    split: Any
    splits: Any


@triton.jit
def find_work(layout: Layout, listed: tl.tensor, form: Form, tiles: tl.tensor, wave: tl.tensor) -> Work:
    """`tiles` counts those of the batch, or in decoding of one sequence. `wave` is the first sequence."""
    if form.decodes:
        chunk, program = tl.program_id(0) % form.chunks, tl.program_id(0) // form.chunks
        head_block, program = program % form.head_blocks, program // form.head_blocks
        lane, in_wave = program % tiles.to(tl.int32), program // tiles.to(tl.int32)
        sequence = open_sequence(layout, wave + in_wave)
        first, size, splits = cut_keys(layout, sequence, listed, form)
        query_tiles = tl.maximum((sequence.queries + form.tokens - 1) // form.tokens, 1)
        token, split = lane % query_tiles * form.tokens, lane // query_tiles
        wanted = (sequence.queries <= FEW_QUERIES) & (token < sequence.queries) & (split < splits)
        first += split * size
        end = first + tl.minimum(size, 2**31 - 1 - first)
        work = Work(wanted, sequence, token, head_block, chunk, first, end, in_wave, split, splits)
    else:
        number, token, head_block, chunk = find_query_tile(layout, tiles, form)
        sequence, zero = open_sequence(layout, number), token * 0
        wanted = (sequence.queries > FEW_QUERIES) & (token < sequence.queries)
        work = Work(
            wanted, sequence, token, head_block, chunk, zero, zero + (2**31 - 1), zero, zero, zero + 1
        )
    return work


@triton.jit
def cut_keys(layout: Layout, sequence: Sequence, listed: tl.tensor, form: Form) -> tl.tuple:
    """A decoded sequence's first entry, the entries in a split, and its number of splits."""
    if form.block_size > 0:
        first, end = sequence.start * 0, unseal(listed).to(tl.int32)
    else:
        first, end = sequence.start, sequence.length
        if form.window > 0 and layout.positions is None:
            first = tl.maximum(first, tl.maximum(end - sequence.queries, 0) - (form.window - 1))
    most = clamp(PARTS // tl.maximum(sequence.queries, 1), 1, form.most_splits)
    size = tl.maximum(tl.cdiv(end - first, most * form.keys) * form.keys, form.shortest_split)
    return first, size, tl.maximum((end - first - 1) // size + 1, 1)


@triton.jit
def entries_of(x: Operands, work: Work, queries: Queries, form: Form) -> tl.tuple:
    """The range of entries to walk, and the range of keys that any of the queries sees."""
    low, high = tl.min(queries.low, 0), tl.max(queries.high, 0)
    first, end = entries_to_walk(x, low, high, form)
    return tl.maximum(first, work.first), tl.minimum(end, work.end), low, high


@triton.jit
def weigh(logits: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tl.tuple:
    """A tile's weights, the share that earlier ones keep, and the rows' new largest logit and mass."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    anchor = tl.where(higher == -float("inf"), 0.0, higher)
    weights, kept = tl.exp2(logits - anchor[:, None]), tl.exp2(peak - anchor)
    return weights, kept, higher, mass * kept + tl.sum(weights, 1)


@triton.jit
def place_of_part(work: Work, queries: Queries) -> Place:
    return Place(
        work.in_wave, queries.token * work.splits + work.split, queries.place.head, queries.place.live
    )


@triton.jit
def finish_rows(
    results: Results, place: Place, chunk: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tl.tensor:
    """Stores the rows' LSE, and returns the factors that turn their weighted sums into outputs."""
    factor, lse = normalise(peak / LOG2_E, mass, results.sinks, place.head, place.live)
    tl.store(at(results.lse, (place.page, place.row, place.head)), lse, only_if(chunk == 0, place.live))
    return factor
