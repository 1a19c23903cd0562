"""Prepared chunks of tokens, which leave the scan nothing but matrix products: their format and numbering.

With `w = beta k`, and `D(j, i)` the decay from after token `j` through token `i`, a chunk computes:

    Z  = inverse (V - reads S)      reads[i]   =  k[i] D(start, i)    inverse = (I + A)^-1
    O  = queries S + scores Z       queries[i] =  q[i] D(start, i)    A[i,j] = k[i] D(j, i) w[j], j < i
    S' = decay S + writes^T Z       writes[j]  =  w[j] D(j, end)      scores[i,j] = q[i] D(j, i) w[j], j <= i

Z holds the *updates* to the state, and `V - reads S` the *misses*: what the old state leaves unexplained.
Since `scores Z` is a product with `inverse` too, the scan is given `answers = scores inverse`.

Where a head has one gate, a token's reads, queries and writes are its k and q times one number each. The scan
then multiplies by k and q themselves, and applies those *factors* to the results.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import (
    Batch,
    count_sequences,
    count_tiles,
    find_tile,
    first_tile,
    sequence_span,
)
from hybridattn.ops.kda.triton.tokens import Tokens

# The rows of a chunk's factors, where a head has one gate. The fourth starts with the chunk's decay.
READ_FACTORS, QUERY_FACTORS, WRITE_FACTORS, DECAY = map(tl.constexpr, range(4))
FACTOR_ROWS = tl.constexpr(7)  # The others serve the preparation.


class Chunks(NamedTuple):
    """Operands, each [chunk number,heads,planes,rows,columns] and zero past a sequence's end."""

    readers: Any  # reads above queries; with one gate a head, k above q for each key head
    writes: Any  # with one gate a head, the readers again
    solvers: Any  # inverse above answers
    factors: Any  # float32 [chunk number,HV,...]: each channel's decay, or [FACTOR_ROWS,chunk]


def count_chunks(tokens: Tokens, shortest: int) -> int:
    k, cu_seqlens, chunk = tokens.k, tokens.cu_seqlens, tokens.tiling.chunk
    if cu_seqlens is None:
        return count_tiles(k, None, chunk) if k.shape[1] >= shortest else 0
    return k.shape[1] // chunk + min(count_sequences(k, cu_seqlens), k.shape[1] // max(shortest, 1))


def allocate_chunks(tokens: Tokens, shortest: int) -> Chunks:
    """Room for the sequences of at least `shortest` tokens."""
    tiling, count = tokens.tiling, max(count_chunks(tokens, shortest), 1)
    new_planes = partial(tokens.k.new_empty, count, dtype=tiling.plane_dtype)
    new_factors = partial(tokens.k.new_empty, count, tiling.heads, dtype=torch.float32)
    readers = new_planes(tiling.reader_heads, tiling.reader_planes, 2 * tiling.chunk, tiling.key_tile)
    solvers = new_planes(tiling.heads, tiling.planes, 2 * tiling.chunk, tiling.chunk)
    if tiling.per_head:
        return Chunks(readers, readers, solvers, new_factors(FACTOR_ROWS.value, tiling.chunk))
    writes = new_planes(tiling.heads, tiling.planes, tiling.chunk, tiling.key_tile)
    return Chunks(readers, writes, solvers, new_factors(tiling.key_tile))


@triton.jit
def first_chunk(batch: Batch, sequence: tl.tensor, shortest: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Chunks are numbered like tiles, less the numbers of many sequences too short to be chunked."""
    number = first_tile(batch, sequence, tiling.chunk)
    if batch.bounds is not None:
        _row, start, _length = sequence_span(batch, sequence)
        number -= tl.maximum(sequence - start // tl.maximum(shortest, 1), 0)
    return number


@triton.jit
def find_chunk(batch: Batch, tile: tl.tensor, shortest: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """A tile's batch row, first token, count of tokens and chunk number. The count of an idle tile is 0."""
    sequence, offset = find_tile(batch, tile, tiling.chunk)
    row, start, length = sequence_span(batch, sequence)
    count = tl.where((offset >= length) | (length < shortest), 0, tl.minimum(length - offset, tiling.chunk))
    number = first_chunk(batch, sequence, shortest, tiling) + offset // tiling.chunk
    return row, start + offset, count.to(tl.int32), number
