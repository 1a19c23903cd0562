"""Counts a launch that is too large to simulate, from a sample of its blocks.

A sampled block runs only the instructions that decide its branches, masks and addresses (a program slice).
The others are counted and skipped, so its counts are exact, though it has no results. It writes nothing to
global memory, so a later kernel whose path depends on those results sees what was there before.
"""

import copy
import math
import re
from collections import defaultdict
from functools import lru_cache

from simulator import arithmetic
from simulator.block import run_block
from simulator.memory import SkippedStoreError
from simulator.program import listed

_EFFORT = 60_000  # Once its blocks have taken about this many steps, a launch's sample stops growing.
_PRODUCTS = ("mma", "wgmma")


def sample_blocks(program, metadata, parameters, memory, blocks):
    """The `Block` counts of a sample. It is the same in every run."""
    sampled, effort, stores = [], 0, frozenset()
    for index in _spread(blocks):
        if effort > _EFFORT and len(sampled).bit_count() == 1 and len(sampled) > 1:
            break
        while True:
            sliced = _sliced(program, stores)
            try:
                block = run_block(sliced, metadata, parameters, memory, index, blocks)
                break
            except SkippedStoreError as error:
                stores |= error.places
        sampled.append(block)
        steps = block.issued[[op is not None for op in sliced.code]].sum() / metadata.num_warps
        effort += steps + (block.read.total() + block.written.total()) / 256
    return sampled


def _spread(blocks):
    """All blocks, in an order whose first 2^n are spread evenly over the high and low digits of the index.

    Each is followed by its mirror image, so work that grows linearly with the index averages out exactly.
    """
    stride = next(n for n in range(round(0.618 * blocks), 2 * blocks) if math.gcd(n, blocks) == 1)
    seen = set()
    for step in range(blocks):
        index = (blocks // 4 + step * stride) % blocks
        for each in (index, blocks - 1 - index):
            if each not in seen:
                seen.add(each)
                yield each


def _names(*args):
    return [name for arg in args if arg for part in listed(arg) for name in re.findall(r"[%a-z]\w*", part)]


def _is_shared(op):
    return any(flag.startswith("shared") for flag in op.flags)


def _only_sets_registers(op):
    if op.name == "ld":
        return "global" not in op.flags
    return op.name in arithmetic.HANDLERS or op.name in (*_PRODUCTS, "ldmatrix")


@lru_cache(maxsize=32)
def _sliced(program, stores):
    """A copy with None for each skipped instruction. Of the stores to shared memory, it runs `stores`."""
    code, setters, wanted = [None] * len(program.code), defaultdict(list), []
    for place, op in enumerate(program.code):
        if _only_sets_registers(op):
            for name in _names(*op.args[:1]):
                setters[name].append(place)
            continue
        code[place], args = op, op.args
        if op.name in ("st", "stmatrix") and _is_shared(op) and place not in stores:
            code[place], args = op._replace(name="skipped_store", args=[*args, op.name, place]), args[:1]
        elif op.name in ("ld", "st", "atom", "red") and "global" in op.flags:
            args = [arg for arg in args if arg[0] == "["]
        wanted += _names(op.guard, *args)
    while wanted:
        for place in setters.pop(wanted.pop(), ()):
            op = code[place] = program.code[place]
            wanted += _names(op.guard, *op.args[1:])
    sliced = copy.copy(program)
    sliced.checks_races = False
    if not any(op and op.name in _PRODUCTS for op in code):  # A path that depends on a product needs it all.
        sliced.code = code
    return sliced
