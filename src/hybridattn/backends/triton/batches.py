"""Finds sequences and their tiles on the device, so that nothing reads `cu_seqlens` on the host.

Tiles of a sequence start at its own first token. In a packed batch, sequence `n` owns the tile numbers from
`cu_seqlens[n] // tile + n` on. That leaves it room for all its tiles without a table or a prefix sum, at the
price of at most one idle number for each sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.launch import cdiv
from hybridattn.backends.triton.views import seal, unseal


class Batch(NamedTuple):
    bounds: Any  # `cu_seqlens`, or None
    bounds_stride: Any  # sealed: encoded by `views.seal`, so that its value never recompiles
    sequences: Any  # sealed
    tokens: Any  # sealed; the size of the token axis


def count_sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def batch_of(tokens: Tensor, cu_seqlens: Tensor | None) -> Batch:
    """Describes the sequences in a [B,T,...] tensor."""
    stride = 0 if cu_seqlens is None else cu_seqlens.stride(0)
    return Batch(cu_seqlens, seal(stride), seal(count_sequences(tokens, cu_seqlens)), seal(tokens.shape[1]))


def count_tiles(tokens: Tensor, cu_seqlens: Tensor | None, tile: int) -> int:
    """How many tile numbers there are, idle ones included. Even an empty sequence has one."""
    sequences = count_sequences(tokens, cu_seqlens)
    if cu_seqlens is None:
        return sequences * max(cdiv(tokens.shape[1], tile), 1)
    return tokens.shape[1] // tile + sequences if sequences else 0


@triton.jit
def _bound(batch: Batch, sequence: tl.tensor) -> tl.tensor:
    # Index values on a GPU are unchecked, so they are clamped to the token axis.
    bound = tl.load(batch.bounds + sequence * unseal(batch.bounds_stride)).to(tl.int64)
    return tl.minimum(tl.maximum(bound, 0), unseal(batch.tokens))


@triton.jit
def sequence_span(batch: Batch, sequence: tl.tensor) -> tl.tuple:
    """A sequence's batch row, first token and length."""
    zero = sequence.to(tl.int64) * 0
    if batch.bounds is None:
        row, start, length = zero + sequence, zero, unseal(batch.tokens)
    else:
        row, start = zero, _bound(batch, sequence)
        length = tl.maximum(_bound(batch, sequence + 1) - start, 0)
    return row, start, length


@triton.jit
def first_tile(batch: Batch, sequence: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """The number of a sequence's first tile."""
    if batch.bounds is None:
        number = sequence * tl.maximum((unseal(batch.tokens) + tile - 1) // tile, 1)
    else:
        number = _bound(batch, sequence) // tile + sequence
    return number


@triton.jit
def find_tile(batch: Batch, number: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The sequence that owns a tile number, and the tile's first token counted from that sequence's start.

    The number is idle if that token is not below the sequence's length.
    """
    if batch.bounds is None:
        sequence = number // tl.maximum((unseal(batch.tokens) + tile - 1) // tile, 1)
    else:
        sequence = _search(batch, number, tile, 1)
    return sequence, tl.maximum(number - first_tile(batch, sequence, tile), 0) * tile


@triton.jit
def find_sequence(batch: Batch, row: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The sequence that holds the token at `[row, token]`."""
    return row if batch.bounds is None else _search(batch, token, 1, 0)


@triton.jit
def _search(batch: Batch, number: tl.tensor, tile: tl.constexpr, gap: tl.constexpr) -> tl.tensor:
    """The last sequence `n` with `cu_seqlens[n] // tile + gap * n <= number`."""
    high = unseal(batch.sequences)
    low = high * 0
    while high - low > 1:
        middle = (low + high) // 2
        reached = _bound(batch, middle) // tile + gap * middle <= number
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low
