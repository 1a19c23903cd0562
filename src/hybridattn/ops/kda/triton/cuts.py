"""Decays between a chunk's tokens, as matrix products that hold for any gates.

To be a matrix product, the decay from token `j` to token `i` must be a factor of `i` times a factor of `j`,
and neither may exceed 1 if gates are unbounded. So the chunk is halved again and again. Each pair of tokens
is parted by exactly one cut, and its decay is split at that cut. One product serves all the cuts of a level.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.operands import operand


@triton.jit
def cut_masks(level: tl.tensor, tokens: tl.constexpr) -> tl.tuple:
    """For cuts between runs of `2 ** level` tokens: the pairs parted, and each token's span to its cut.

    Pairs are marked on both sides of the diagonal. Row `i` of the spans marks the gates that token `i` meets.
    """
    i, j = tl.arange(0, tokens)[:, None], tl.arange(0, tokens)[None, :]
    apart = (i ^ j) >> level
    return apart == 1, (apart == 0) & (is_behind_cut(i, level) == (j <= i))


@triton.jit
def is_behind_cut(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (token >> level) & 1 == 1


@triton.jit
def gate_operand(log_decays: tl.tensor, planes: tl.constexpr) -> tl.tuple:
    """Base-2 gates, to be summed over spans by a product with their mask.

    A difference of running sums would lose the weak gates that follow a strong one. A decay of exp(-128) is
    zero already, and -inf would not survive being multiplied by a mask.
    """
    gates = log_decays.to(tl.float32)
    return operand(tl.where(gates < -128, -128.0, gates) * LOG2_E, planes)
