"""Where a sequence's new tokens lie in a batch, for CPU kernels."""

from typing import NamedTuple

from hybridattn.backends.cpu.language import inline
from hybridattn.backends.cpu.tensors import Tensor, integer_at


class Span(NamedTuple):
    row: int
    first: int
    end: int


@inline
def sequence_count(tokens: Tensor, cu_seqlens: Tensor) -> int:
    return cu_seqlens.size0 - 1 if cu_seqlens.present else tokens.size0


@inline
def span_of(tokens: Tensor, cu_seqlens: Tensor, n: int) -> Span:
    if cu_seqlens.present:
        return Span(0, integer_at(cu_seqlens, n), integer_at(cu_seqlens, n + 1))
    return Span(n, 0, tokens.size1)


@inline
def longest_sequence(tokens: Tensor, cu_seqlens: Tensor) -> int:
    """The tokens of the longest sequence, and at least 1."""
    longest = 1
    for n in range(sequence_count(tokens, cu_seqlens)):
        span = span_of(tokens, cu_seqlens, n)
        longest = max(longest, span.end - span.first)
    return longest


@inline
def pool_slots(start: Tensor, slots: Tensor, fresh: Tensor, n: int) -> tuple[int, int]:
    """The slots that sequence `n` starts from (-1 for zeros) and ends in (-1 for padding)."""
    slot = integer_at(slots, n) if slots.present else n
    from_zero = not start.present or (fresh.present and integer_at(fresh, n) != 0)
    return -1 if from_zero else slot, slot


@inline
def save_slot(save_slots: Tensor, row: int, token: int) -> int:
    return integer_at(save_slots, row, token) if save_slots.present else -1
