"""What CPU kernels do with an attention sink."""

import math

from hybridattn.backends.cpu.language import step
from hybridattn.backends.cpu.tensors import Tensor, float_at


@step
def share_of_keys(sinks: Tensor, head: int, peak: float, log_total: float) -> float:
    """The part of a softmax that keys hold beside the head's sink, if their LSE is `peak + log_total`.

    The two come apart because their sum would round away what a large sink differs by.
    """
    if not sinks.present or peak == -math.inf:
        return 1.0
    return 1 / (1 + math.exp(float_at(sinks, head) - peak - log_total))
