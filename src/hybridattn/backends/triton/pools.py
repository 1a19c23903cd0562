"""Where a sequence's recurrent state lives. A slot outside the pool counts as padding."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.views import seal, unseal


class Slots(NamedTuple):
    live: Any  # [N]; None gives sequence `n` slot `n`
    fresh: Any  # [N] or None
    saved: Any  # [B,T] or None
    strides: Any  # sealed: those of the three above
    capacity: Any  # sealed


def slots_of(
    pool: Tensor, slots: Tensor | None = None, fresh: Tensor | None = None, save_slots: Tensor | None = None
) -> Slots:
    strides = (
        0 if slots is None else slots.stride(0),
        0 if fresh is None else fresh.stride(0),
        *((0, 0) if save_slots is None else save_slots.stride()),
    )
    return Slots(slots, fresh, save_slots, tuple(map(seal, strides)), seal(pool.shape[0]))


@triton.jit
def find_slot(slots: Slots, sequence: tl.tensor) -> tl.tuple:
    """A sequence's slot, whether it has one, and whether it continues from what the slot holds."""
    slot = sequence
    if slots.live is not None:
        slot = tl.load(slots.live + sequence * unseal(slots.strides[0])).to(tl.int64)
    live = (slot >= 0) & (slot < unseal(slots.capacity))
    resumes = live
    if slots.fresh is not None:
        resumes &= tl.load(slots.fresh + sequence * unseal(slots.strides[1])) == 0
    return slot, live, resumes


@triton.jit
def saved_slot(slots: Slots, row: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The slot that receives the state after a token. It is negative if there is none, or outside `mask`."""
    pointer = slots.saved + row * unseal(slots.strides[2]) + token * unseal(slots.strides[3])
    slot = tl.load(pointer, mask, -1).to(tl.int64)
    return tl.where(slot < unseal(slots.capacity), slot, -1)
