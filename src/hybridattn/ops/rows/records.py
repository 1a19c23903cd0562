"""The named parts of a call of attention, of the indexer, and of their gradients.

B batch rows of T tokens hold the queries of N sequences. A *key* is a row's number within its sequence.
"""

from typing import NamedTuple

from torch import Tensor

# The limit for a sequence and for a selection. Kernels count keys in 32 bits, and a last tile may overhang.
MOST_KEYS = 2**31 - 2**24


class Queries(NamedTuple):
    main: Tensor  # [B,T,H,K]
    rope: Tensor | None = None  # [B,T,H,P]


class Keys(NamedTuple):
    """The cached rows. Query head `h` uses key head `h // (H / G)`."""

    main: Tensor  # [pages,page_size,G,K], or uint8 [pages,page_size,1,bytes]: FP8 rows with their rope halves
    rope: Tensor | None = None  # [pages,page_size,P], shared by all key heads
    values: Tensor | None = None  # [pages,page_size,G,V]. Without them, the first channels of `main` serve.


class Layout(NamedTuple):
    """Where each sequence's queries and rows lie. By default, sequence `n` has batch row `n` and page `n`."""

    page_table: Tensor | None = None  # [N,max_pages]
    seq_lens: Tensor | None = None  # [N] rows in use, the new tokens' included
    cu_seqlens: Tensor | None = None  # [N+1] boundaries of the queries, packed in one batch row
    cu_seqlens_k: Tensor | None = None  # [N+1] boundaries of the rows, packed in one page


class Visibility(NamedTuple):
    """The range of its sequence's keys that a query sees."""

    causal: bool = True
    window: int = 0  # A key counts if `position - key < window`. 0 sets no limit.
    positions: Tensor | None = None  # [B,T]. By default, queries are their sequence's last tokens.
    seq_starts: Tensor | None = None  # [N] rows of left padding
    # The tokens that a row stands for. Positions count tokens, and all else counts rows: a query is at the
    # last row that is finished, `(position + 1) // every - 1`.
    every: int = 1


class Selection(NamedTuple):
    """Which of the keys that it sees a query attends to. By default, all."""

    indices: Tensor | None = None  # [B,T,topk] or [B,T,G,topk] units of `block_size` consecutive keys
    block_size: int = 1
    mask: Tensor | None = None  # bool [B,T,S] from `selection_mask`; for the CPU's forward pass only
    unit_starts: Tensor | None = None  # [N] the first key of unit 0. By default, key 0.
    unfinished: bool = False  # Whether a query also takes the keys behind the last unit that it sees whole.


class Recent(NamedTuple):
    """A second source of rows, shaped like the call's `Keys`. Each query sees a causal window of them."""

    main: Tensor
    rope: Tensor | None
    window: int
    page_table: Tensor | None
    seq_lens: Tensor | None
    cu_seqlens_k: Tensor | None
    seq_starts: Tensor | None
