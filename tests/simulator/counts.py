"""What one launch does: the bytes that it moves, its tensor-core work, its instructions and its blocks."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simulator.formats import TYPES

_COPIES = ("mov", "cvta")  # ptxas removes nearly all of them


class Counts(NamedTuple):
    kernel: str
    blocks: int
    simulated_blocks: int  # If these are fewer than `blocks`, all below is scaled up from them.
    writing_blocks: float  # The others found nothing to do.
    read: Counter  # bytes of global memory, by argument; threads that share an address count once
    written: Counter
    sizes: dict  # bytes that each argument spans
    tensor_flops: float  # as 16-bit work: a TF32 product counts twice, and an FP8 product half
    opcodes: Counter  # PTX instructions that warps issue, by name

    @property
    def moved_bytes(self):
        return self.read.total() + self.written.total()

    @property
    def uncached_bytes(self):
        """The most that crosses the memory bus if the cache serves every repeated access of this launch."""
        return sum(
            min(moved[name], self.sizes[name]) for moved in (self.read, self.written) for name in moved
        )

    @property
    def instructions(self):
        return sum(count for name, count in self.opcodes.items() if name not in _COPIES)


class Block(NamedTuple):
    issued: np.ndarray  # how many times a warp came to each instruction
    read: Counter
    written: Counter


def scaled_up(program, simulated, blocks, sizes):
    """The `Counts` of a launch of `blocks` blocks, from a list of those that were simulated."""
    scale = blocks / len(simulated)
    issued = scale * sum(block.issued for block in simulated)
    opcodes, read, written = Counter(), Counter(), Counter()
    for op, count in zip(program.code, issued.tolist()):
        opcodes[op.name] += count
    for block in simulated:
        read.update({name: scale * count for name, count in block.read.items()})
        written.update({name: scale * count for name, count in block.written.items()})
    writing = scale * sum(bool(block.written) for block in simulated)
    flops = float(issued @ _tensor_flops(program))
    return Counts(program.name, blocks, len(simulated), writing, read, written, sizes, flops, +opcodes)


@lru_cache(maxsize=32)
def _tensor_flops(program):
    """One warp's share of each instruction's work."""
    flops = np.zeros(len(program.code))
    for place, op in enumerate(program.code):
        if op.name in ("mma", "wgmma") and (shape := re.search(r"\.m(\d+)n(\d+)k(\d+)", op.text)):
            rows, columns, depth = map(int, shape.groups())
            operand, warps = (op.flags[-2], 1) if op.name == "mma" else (op.type, 4)
            flops[place] = rows * columns * depth * TYPES[operand].itemsize / warps
    return flops
