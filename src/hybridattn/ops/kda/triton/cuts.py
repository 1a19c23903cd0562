"""Decays between a chunk's tokens, as matrix products that hold for any gates.

To be a matrix product, the decay from token `j` to token `i` must be a factor of `i` times a factor of `j`,
and neither may exceed 1 if gates are unbounded. So the chunk is halved again and again. Any two tokens
are parted by exactly one cut, and their decay is split at that cut. One product serves a level's cuts.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.operands import operand


@triton.jit
def cut_masks(level: tl.tensor, tokens: tl.constexpr) -> tl.tuple:
    """For cuts between runs of `2 ** level` tokens: which tokens are parted, and each one's span to its cut.

    The first mask is symmetric. Row `i` of the second marks the gates between token `i` and its cut.
    """
    i, j = tl.arange(0, tokens)[:, None], tl.arange(0, tokens)[None, :]
    apart = (i ^ j) >> level
    return apart == 1, (apart == 0) & (is_behind_cut(i, level) == (j <= i))


@triton.jit
def is_behind_cut(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (token >> level) & 1 == 1


@triton.jit
def base_two(log_decays: tl.tensor) -> tl.tensor:
    """Finite base-2 gates. A decay of exp(-128) is zero already, and -inf times a mask's zero is NaN."""
    gates = log_decays.to(tl.float32)
    return tl.maximum(gates, -128.0, tl.PropagateNan.ALL) * LOG2_E


@triton.jit
def gate_operand(log_decays: tl.tensor, planes: tl.constexpr) -> tl.tuple:
    """Base-2 gates, to be summed over spans by a product with their mask.

    A difference of running sums would lose the weak gates that follow a strong one.
    """
    return operand(base_two(log_decays), planes)
