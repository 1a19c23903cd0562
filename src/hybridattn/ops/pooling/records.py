"""The records of pooling. A *group* is `every` tokens, and its *members* are the tokens that it pools."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.rows.records import Layout

ALL_GROUPS = -1  # as `groups`: all that fit. An actual count would be compiled into graphs.


class Tokens(NamedTuple):
    """What kernels read. With `overlap` W is twice the rows' width D, and otherwise D."""

    x: Tensor  # [pages,page_size,W]
    logits: Tensor | None  # like `x`
    bias: Tensor | None  # [every,W]
    every: int
    overlap: bool


class Pooling(NamedTuple):
    tokens: Tokens
    layout: Layout  # `cu_seqlens_k` packs the tokens
    seq_starts: Tensor | None
    first_groups: Tensor | None
    groups: int  # rows in each batch row of the result, or ALL_GROUPS


class Pooled(NamedTuple):
    out: Tensor  # [B,groups,D]


class PoolingBackward(NamedTuple):
    tokens: Tokens
    members: Tensor  # from `list_members`
    places: Tensor  # like `members`: the row of the gradients that each member writes
    grad_out: Tensor  # [rows,D]
    shared: bool  # A token may be a member twice, so the gradients have a row for each member.
    covered: bool  # Every row of the gradients is written, other than the spare one.


class MemberGradients(NamedTuple):
    """[1 + places,D]. Row 0 is spare, and rows that no member writes are zeros. The second may be empty."""

    grad_x: Tensor
    grad_logits: Tensor
