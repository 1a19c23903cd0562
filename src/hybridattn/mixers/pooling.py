"""Pooling for the groups that a `PooledState` hands over."""

from typing import Any

from torch import Tensor

from hybridattn.ops.pooling.api import pool_tokens


def pool_groups(
    x: Tensor, logits: Tensor | None = None, bias: Tensor | None = None, *, starts: Tensor | None = None
) -> Tensor:
    """The members [B,F,span,W] of each group to its row [B,F,D]. The other arguments are `pool_tokens`'s.

    Args:
        starts: [B,F], where each group starts in its sequence. Give it where groups overlap, so that the
            first half of `span` is the group before.
    """
    logits = None if logits is None else logits.flatten(0, 1)
    if starts is None:
        rows = pool_tokens(x.flatten(0, 1), x.shape[2], logits=logits, bias=bias)
    else:
        every, follows = x.shape[2] // 2, (starts.flatten() > 0).long()
        place: dict[str, Any] = {"seq_starts": (1 - follows) * every, "first_groups": follows, "groups": 1}
        rows = pool_tokens(x.flatten(0, 1), every, logits=logits, bias=bias, overlap=True, **place)
    return rows.view(*x.shape[:2], -1)
