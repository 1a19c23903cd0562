"""The reference's way of advancing a pool of states in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from hybridattn.ops.common.checks import sequence_spans


def advance_pool(
    step: Callable[[int, int, Tensor], tuple[Tensor, Tensor]],
    like: Tensor,
    pool: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    cu_seqlens: Tensor | None,
    save_slots: Tensor | None,
) -> Tensor:
    """Feeds each token to `step(row, token, state) -> (output, state)`, and returns outputs like `like`."""
    out = torch.zeros_like(like, memory_format=torch.contiguous_format)
    for n, (row, span) in enumerate(sequence_spans(like, cu_seqlens)):
        slot = int(slots[n])
        if slot < 0:
            continue
        state = pool[slot].to(torch.float64, copy=True)
        if fresh is not None and fresh[n]:
            state = torch.zeros_like(state)
        for token in range(span.start, span.stop):
            out[row, token], state = step(row, token, state)
            if save_slots is not None and save_slots[row, token] >= 0:
                pool[int(save_slots[row, token])] = state
        pool[slot] = state
    return out
