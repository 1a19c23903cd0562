"""What CPU kernels do with an attention sink."""

import math

from hybridattn.backends.cpu.language import step
from hybridattn.backends.cpu.tensors import Tensor, float_at


@step
def share_of_keys(sinks: Tensor, head: int, lse: float) -> float:
    """The part of a softmax that keys with this LSE hold beside the head's sink."""
    if not sinks.present or lse == -math.inf:
        return 1.0
    return 1 / (1 + math.exp(float_at(sinks, head) - lse))
