"""The causal convolution in float64."""

import torch
from torch import Tensor

from hybridattn.ops.common.checks import sequence_spans, zero_from
from hybridattn.ops.common.pool import advance_pool


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, silu: bool
) -> tuple[Tensor, Tensor]:
    tokens = len(x)
    padded = torch.cat([history.double(), x.double()])
    y = torch.stack([tap * padded[w : w + tokens] for w, tap in enumerate(weight.double().T)]).sum(0)
    if bias is not None:
        y = y + bias.double()
    return (y * y.sigmoid() if silu else y), padded[tokens:]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    spans = sequence_spans(x, cu_seqlens)
    if history is None:
        history = x.new_zeros(len(spans), weight.shape[1] - 1, x.shape[2])
    outputs, finals = [x.flatten(0, 1)[:0].double()], [history[:0].double()]
    for span, before in zip(spans, history):
        y, after = _convolve(x[span], weight, bias, before, silu)
        outputs.append(y)
        finals.append(after[None])
    zero = zero_from(x, weight, bias, history)
    return (torch.cat(outputs).view(x.shape) + zero).to(x.dtype), (torch.cat(finals) + zero).to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    histories: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    cu_seqlens: Tensor | None,
    save_slots: Tensor | None,
    silu: bool,
) -> Tensor:
    def step(row: int, token: int, history: Tensor) -> tuple[Tensor, Tensor]:
        y, history = _convolve(x[row, token, None], weight, bias, history, silu)
        return y[0], history

    return advance_pool(step, x, histories, slots, fresh, cu_seqlens, save_slots)
