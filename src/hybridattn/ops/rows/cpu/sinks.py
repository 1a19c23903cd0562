"""What CPU kernels do with an attention sink."""

import math

from hybridattn.backends.cpu.language import step
from hybridattn.backends.cpu.tensors import Tensor, float_at


@step
def share_of_keys(sinks: Tensor, head: int, peak: float, log_total: float) -> float:
    """The share of the softmax that the keys keep beside the head's sink. Their LSE is `peak + log_total`.

    `peak` is subtracted from the sink first: if both are large, forming the LSE would round away their gap.
    """
    if not sinks.present or peak == -math.inf:
        return 1.0
    return 1 / (1 + math.exp(float_at(sinks, head) - peak - log_total))
