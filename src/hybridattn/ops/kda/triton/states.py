"""Reads and writes states where they lie: as [K,V], as [V,K], or with any other strides."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.views import View, at, constant, view


class States(NamedTuple):
    stored: View  # [slots,HV,K,V], or [slots,HV,V,K] if `transposed`
    transposed: Any  # a constant: whether the keys are the contiguous axis


def states_of(states: Tensor | None) -> States | None:
    if states is None:
        return None
    *_, key_stride, value_stride = states.stride()
    transposed = bool(value_stride != 1 and key_stride == 1)
    return States(view(states.transpose(2, 3) if transposed else states), constant(transposed))


def layout_of(states: Tensor | None) -> tuple[int, bool, bool] | None:
    """What the kernels compile in about `states`."""
    if (described := states_of(states)) is None:
        return None
    stored = described.stored
    return stored.alignment.value, described.transposed.value, stored.pointer.data_ptr() % 16 == 0


@triton.jit
def state_cells(
    states: States, slot: tl.tensor, head: tl.tensor, key: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Pointers into one head's state. `key` and `column` broadcast together."""
    return at(states.stored, (slot, head, column, key) if states.transposed else (slot, head, key, column))
