"""What a mixer asks of its state. The base classes keep nothing, and so serve calls without a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from hybridattn.ops.rows.operands import Rows
from hybridattn.ops.rows.packed import longest_packed


class StatePools(NamedTuple):
    """A delta layer's state, advanced in place. The fields are arguments of the two `_update` ops."""

    histories: Tensor  # [slots,W-1,C]
    states: Tensor  # [slots,HV,K,V]
    slots: Tensor
    fresh: Tensor | None = None
    cu_seqlens: Tensor | None = None
    save_slots: Tensor | None = None
    # A callback that keeps the convolution's input and output [B,T,C], g and beta for a rollback.
    record: Callable[[Tensor, Tensor, Tensor, Tensor], None] | None = None


class CarriedState:
    """A delta layer's state, read before the call and handed back after it, so that gradients can pass.

    Attributes:
        cu_seqlens: [N+1] boundaries of the sequences packed in a batch of 1.
        history: [N,W-1,C], the convolution's inputs before the call. None stands for zeros.
        state: [N,HV,K,V], the recurrent state before the call. None stands for zeros.
        stepped: `keep_states` wants the state after each of this many last tokens, and the one before them.
    """

    def __init__(
        self,
        *,
        cu_seqlens: Tensor | None = None,
        history: Tensor | None = None,
        state: Tensor | None = None,
        stepped: int = 0,
    ) -> None:
        self.cu_seqlens, self.history, self.state, self.stepped = cu_seqlens, history, state, stepped

    def keep_inputs(self, streams: list[Tensor]) -> None:
        """Is given the convolution's inputs [B,T,C], whole or in parts. It must leave `history` as it is."""

    def keep_states(self, states: list[Tensor]) -> None:
        """Is given the states that `stepped` asks for, oldest first. The last is the final state."""


class RowState:
    """The rows that an attention layer's queries can see.

    Each `append_` method takes the call's new rows, and returns all the rows that `layout` describes.

    Attributes:
        layout: layout keywords of the attention ops, such as `seq_lens`, `page_table` and `cu_seqlens_k`.
        max_seq_len: no sequence is longer. None if only the room in the rows is known.
        host_lengths: for packed queries over pages, each sequence's new tokens and all its tokens. With them,
            each sequence of a step takes the form of MLA that suits it.
    """

    def __init__(
        self,
        layout: dict[str, Any] | None = None,
        max_seq_len: int | None = None,
        host_lengths: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> None:
        self.layout = {} if layout is None else layout
        self.max_seq_len, self.host_lengths = max_seq_len, host_lengths

    @staticmethod
    def uncached(cu_seqlens: Tensor | None, tokens: int) -> "RowState":
        """The state of a call whose queries see only each other."""
        if cu_seqlens is None:
            return RowState()
        return RowState(
            {"cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens}, longest_packed(cu_seqlens, tokens)
        )

    def append_latents(self, latent: Tensor, k_rope: Tensor) -> Rows:
        """Takes [B,T,R] and [B,T,P], where P may be 0."""
        return latent, k_rope

    def append_rows(self, rows: Tensor) -> Tensor:
        """Takes [B,T,D], for a state that holds one kind of row."""
        return rows

    def append_index_keys(self, k: Tensor) -> Tensor:
        """Takes [B,T,K]."""
        return k

    def append_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [B,T,G,K] and [B,T,G,V]."""
        return k, v


# Is given the members [B,F,span,D] of F groups, oldest first, and where each group starts in its sequence
# [B,F]. Returns one row for each group, [B,F,K]. With overlap, the group before it is among the members.
Pool = Callable[[Tensor, Tensor], Tensor]


class PooledState:
    """Rows that each stand for a group of tokens, and the members of the groups that are not yet finished.

    Attributes:
        every: the tokens of a group.
        layout: layout keywords of the attention ops. Its `seq_lens` counts finished groups.
        seen: [B,T], the real tokens up to each new one and with it. It is 0 for padding.
        earlier: no sequence had more tokens before the call.
    """

    every: int
    layout: dict[str, Any]
    seen: Tensor
    earlier: int

    def append(self, rows: Tensor, pool: Pool) -> Tensor:
        """Takes the new tokens' `rows` [B,T,D], and returns the pooled rows of all finished groups."""
        raise NotImplementedError
