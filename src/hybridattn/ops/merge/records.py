"""What the launchers of the merge and of its gradient take, and what they fill."""

from typing import NamedTuple

from torch import Tensor


class Merge(NamedTuple):
    outputs: Tensor  # [parts,rows,H,V]
    lses: Tensor  # [parts,rows,H]
    sinks: Tensor | None  # [H]


class Merged(NamedTuple):
    out: Tensor  # [rows,H,V]
    lse: Tensor  # float32 [rows,H]


class MergeBackward(NamedTuple):
    forward: Merge
    grad_out: Tensor
    grad_lse: Tensor


class MergeGradients(NamedTuple):
    grad_outputs: Tensor
    grad_lses: Tensor
    grad_sinks: Tensor  # float32 [rows,H], still to be summed over the rows
