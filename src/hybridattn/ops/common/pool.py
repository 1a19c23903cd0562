"""A pool of recurrent states that an op advances in place: its record, its checks and its reference."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.overlap import refuse_self_overlap

_FLAGS = (torch.bool, *checks.INDICES)


class Pool(NamedTuple):
    states: Tensor  # [slots,...], written in place
    slots: Tensor  # [N]: the slot that each sequence advances, or -1 for padding
    fresh: Tensor | None  # [N]: whether a sequence starts from zeros
    save_slots: Tensor | None  # [B,T]: a slot that receives the state after a token, or -1


def check_pool(
    name: str, axes: str, pool: Pool, needed: tuple[int, ...], dtypes: Collection[torch.dtype], tokens: Tensor
) -> None:
    """`needed` is the shape [N,...] of the states of the sequences in `tokens`."""
    states, slots, fresh, save_slots = pool
    device, sequences = tokens.device, needed[:1]
    shape = checks.leading(name, states, axes, dtypes)
    if shape[1:] != needed[1:] or states.device != device:
        checks.expect(name, states, (shape[0], *needed[1:]), dtypes, device)
    refuse_self_overlap(name, states)
    checks.expect("slots", slots, sequences, checks.INDICES, device)
    if fresh is not None:
        checks.expect("fresh", fresh, sequences, _FLAGS, device)
    if save_slots is not None:
        checks.expect("save_slots", save_slots, tokens.shape[:2], checks.INDICES, device)


def check_pool_values(pool: Pool, tokens: Tensor, cu_seqlens: Tensor | None) -> None:
    checks.check_packing(tokens, cu_seqlens)
    live, capacity = pool.slots.tolist(), pool.states.shape[0]
    checks.check_slot_values("slots", live, capacity)
    if pool.save_slots is not None:
        saved = pool.save_slots[pool.save_slots != -1].tolist()
        checks.check_slot_values("save_slots (with slots)", saved + live, capacity)


def advance_pool(
    step: Callable[[int, int, Tensor], tuple[Tensor, Tensor]],
    like: Tensor,
    pool: Pool,
    cu_seqlens: Tensor | None,
) -> Tensor:
    """Feeds each token to `step(row, token, state) -> (output, state)`, and returns outputs like `like`."""
    states, slots, fresh, save_slots = pool
    out = torch.zeros_like(like, memory_format=torch.contiguous_format)
    for n, (row, span) in enumerate(checks.sequence_spans(like, cu_seqlens)):
        slot = int(slots[n])
        if slot < 0:
            continue
        state = states[slot].to(torch.float64, copy=True)
        if fresh is not None and fresh[n]:
            state = torch.zeros_like(state)
        for token in range(span.start, span.stop):
            out[row, token], state = step(row, token, state)
            if save_slots is not None and save_slots[row, token] >= 0:
                states[int(save_slots[row, token])] = state
        states[slot] = state
    return out
