"""Whole blocks of rows of a contiguous scratch tensor.

Where a GPU has a bulk copy engine, one thread asks it for a block. Otherwise every thread copies its share,
and stalls while the memory system is busy.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybridattn.backends.triton.tracing import untraced

Blocks: TypeAlias = tl.tensor  # or a tensor descriptor


def blocks_of(scratch: Tensor, rows: int, bulk: bool) -> Any:
    """Describes `scratch` for `load_block`. All its axes but the last count as rows."""
    return _descriptor_of(scratch, rows, int(scratch.shape[-1])) if bulk else scratch


@untraced
def _descriptor_of(scratch: Tensor, rows: int, width: int) -> TensorDescriptor:
    height = scratch.numel() // width
    if height >= 2**31:
        raise ValueError(f"the call needs {height} rows of scratch, but a GPU's copy engine counts to 2**31")
    return TensorDescriptor(scratch, [height, width], [width, 1], [rows, width])


@triton.jit
def load_block(blocks: Blocks, first: tl.tensor, rows: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    if isinstance(blocks, tl.tensor):
        cells = tl.arange(0, rows)[:, None] * width + tl.arange(0, width)[None, :]
        block = tl.load(blocks + first * width + cells)
    else:
        block = blocks.load([first.to(tl.int32), 0])
    return block
