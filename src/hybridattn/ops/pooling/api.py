"""`pool_tokens`: one row for each group of consecutive tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.pooling.members import (
    count_sequences,
    halves_of_members,
    list_members,
    pools_in_order,
    result_shape,
    row_width,
)
from hybridattn.ops.pooling.records import (
    ALL_GROUPS,
    MemberGradients,
    Pooled,
    Pooling,
    PoolingBackward,
    Tokens,
)
from hybridattn.ops.rows.layout import check_layout_values, expect_layout
from hybridattn.ops.rows.records import Layout, Visibility


def pool_tokens(
    x: Tensor,
    every: int,
    *,
    logits: Tensor | None = None,
    bias: Tensor | None = None,
    overlap: bool = False,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_starts: Tensor | None = None,
    first_groups: Tensor | None = None,
    groups: int | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Pools each group of `every` tokens into a row: their mean, or a softmax over them for each channel.

    Args:
        x: [N,S,D], or [pages,page_size,D] with a page table and `seq_lens`.
        logits: like `x`. Each channel is weighted by the softmax of its logits over the group.
        bias: [every,D], added to the logits by each token's place in its group.
        overlap: `x`, `logits` and `bias` are 2D wide. A row pools the first halves of the group before it,
            if there is one, together with the second halves of its own.
        seq_lens: [N] tokens in use, left padding included.
        cu_seqlens: [N+1] boundaries of sequences packed in a batch of 1. Those of the result's rows are
            `cu_seqlens // every`, which may leave a row of zeros behind a sequence.
        seq_starts: [N] left padding. Groups count from behind it.
        first_groups: [N] each sequence's first group to pool. To carry on after an earlier call, keep its
            unfinished tokens in `x`, and with overlap the group before them.
        groups: how many rows to return for each sequence. Defaults to all that `x` has room for.

    Returns:
        [N,groups,D], or [1,S // every,D] if packed. The row of a group that is not finished is zero.
    """
    shape = checks.leading("x", x, "N,S,D")
    checks.positive("every", every, checks.LARGEST_BLOCK)
    checks.countable("x", shape[2])
    if shape[2] == 0 or (overlap and shape[2] % 2):
        raise ValueError(f"x must have channels, and an even number with overlap, not {shape[2]}")
    if logits is not None:
        logits = checks.side_input("logits", logits, shape, x)
    if bias is not None:
        if logits is None:
            raise ValueError("bias is added to logits, so it needs them")
        bias = checks.side_input("bias", bias, (every, shape[2]), x)
    sequences = checks.count_sequences(shape[0], cu_seqlens, x.device)
    if cu_seqlens is not None and (page_table is not None or groups is not None):
        raise ValueError("cu_seqlens packs both x and the result, so it excludes page_table and groups")
    if page_table is not None:
        sequences = checks.leading("page_table", page_table, "N,max_pages", checks.INDICES)[0]
    layout = Layout(page_table, seq_lens, None, cu_seqlens)
    expect_layout(x.new_empty(sequences, 0), "x", x, layout, Visibility(seq_starts=seq_starts))
    if first_groups is not None:
        checks.expect("first_groups", first_groups, (sequences,), checks.INDICES, x.device)
    if groups is not None and groups != 0:
        checks.positive("groups", groups)
    tokens = Tokens(x, logits, bias, every, bool(overlap))
    call = Pooling(tokens, layout, seq_starts, first_groups, ALL_GROUPS if groups is None else groups)
    return _POOL(choose_backend(backend, x), call).out


def _check_values(call: Pooling) -> None:
    x = call.tokens.x
    checks.check_packing(x, call.layout.cu_seqlens_k)
    no_queries = x.new_empty(count_sequences(call), 0)
    check_layout_values(no_queries, x, call.layout, Visibility(seq_starts=call.seq_starts))
    if call.first_groups is not None and (lowest := min(call.first_groups.tolist(), default=0)) < 0:
        raise ValueError(f"first_groups cannot be negative, but holds {lowest}")


def _gradient(backend: Backend, call: Pooling, _: None, grads: Pooled) -> dict[str, Tensor | None]:
    tokens, members, shared = call.tokens, list_members(call), call.layout.page_table is not None
    shape, halves = tokens.x.shape, 2 if tokens.overlap else 1
    # A row of the gradients is a token, or half of one. Absent members go to the spare row.
    places = (members * halves + halves_of_members(tokens, members) + 1).masked_fill(members < 0, 0)
    written = torch.arange(1, places.numel() + 1, device=places.device).view_as(places) if shared else places
    backward = PoolingBackward(
        tokens, members, written, grads.out.flatten(0, 1), shared, pools_in_order(call)
    )
    found = _BACKWARD(backend, backward)

    def by_token(rows: Tensor) -> Tensor:
        if shared:
            total = rows.new_zeros(1 + shape[0] * shape[1] * halves, row_width(tokens))
            rows = total.index_add_(0, places.flatten(), rows[1:])
        return rows[1:].view(shape)

    def by_member(rows: Tensor) -> Tensor:
        sums = (
            F.embedding_bag(written.T, rows, mode="sum")
            if written.shape[0]
            else rows[:1].expand(written.shape[1], -1)
        )
        return torch.cat(sums.chunk(halves), 1)

    return {
        "x": by_token(found.grad_x),
        "logits": None if tokens.logits is None else by_token(found.grad_logits),
        "bias": None if tokens.bias is None else by_member(found.grad_logits),
    }


def _allocate_gradients(call: PoolingBackward) -> MemberGradients:
    """Gradients that will be summed are float32."""
    x, logits, bias, _, overlap = call.tokens
    places = call.places.numel() if call.shared else x.shape[0] * x.shape[1] * (2 if overlap else 1)

    def like(source: Tensor, summed: bool) -> Tensor:
        rows = source.new_empty(1 + places, row_width(call.tokens), dtype=torch.float32 if summed else None)
        (rows[:1] if call.covered else rows).zero_()
        return rows

    grad_logits = x.new_empty(0) if logits is None else like(logits, call.shared or bias is not None)
    return MemberGradients(like(x, call.shared), grad_logits)


_POOL = Operator(
    "pool_tokens",
    Pooling,
    Pooled,
    module="pooling.{}",
    allocate=lambda call: Pooled(call.tokens.x.new_empty(*result_shape(call))),
    check_values=_check_values,
    gradient=_gradient,
)
_BACKWARD = Operator(
    "pool_tokens_backward",
    PoolingBackward,
    MemberGradients,
    module="pooling.{}",
    allocate=_allocate_gradients,
)
