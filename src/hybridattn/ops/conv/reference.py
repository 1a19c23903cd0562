"""The causal convolution in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import sequence_spans, zero_from
from hybridattn.ops.common.pool import advance_pool
from hybridattn.ops.conv.call import Call, Inputs, UpdateCall


def _convolve(inputs: Inputs, x: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Takes some of the tokens `inputs.x`, as [T,C]."""
    tokens = len(x)
    padded = torch.cat([history.double(), x.double()])
    y = torch.stack([tap * padded[w : w + tokens] for w, tap in enumerate(inputs.weight.double().T)]).sum(0)
    if inputs.bias is not None:
        y = y + inputs.bias.double()
    return (y * y.sigmoid() if inputs.silu else y), padded[tokens:]


def causal_conv1d(call: Call) -> tuple[Tensor, Tensor]:
    x, weight, history = call.inputs.x, call.inputs.weight, call.history
    spans = sequence_spans(x, call.inputs.cu_seqlens)
    if history is None:
        history = x.new_zeros(len(spans), weight.shape[1] - 1, x.shape[2])
    outputs, finals = [x.flatten(0, 1)[:0].double()], [history[:0].double()]
    for span, before in zip(spans, history):
        y, after = _convolve(call.inputs, x[span], before)
        outputs.append(y)
        finals.append(after[None])
    zero = zero_from(x, weight, call.inputs.bias, history)
    return (torch.cat(outputs).view(x.shape) + zero).to(x.dtype), (torch.cat(finals) + zero).to(x.dtype)


def causal_conv1d_update(call: UpdateCall) -> Tensor:
    def step(row: int, token: int, history: Tensor) -> tuple[Tensor, Tensor]:
        y, history = _convolve(call.inputs, call.inputs.x[row, token, None], history)
        return y[0], history

    return advance_pool(step, call.inputs.x, call.pool, call.inputs.cu_seqlens)
