"""The causal convolution's gradients in Triton.

Beside the window of inputs slides a window of their gradients. Each output adds to all of them, and the
oldest is then complete. A run continues past its end until its last input has left the window.
"""

import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.activations import silu_and_slope
from hybridattn.backends.triton.batches import Batch, batch_of, count_tiles, sequence_span
from hybridattn.backends.triton.launch import cdiv, kernel, launch
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.conv.triton import choose_tile, load_filter, load_window, locate_run, slide, weigh


def causal_conv1d_backward(
    grad_out: Tensor,
    grad_final: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_history: Tensor,
) -> None:
    channels, taps, run, lanes = sizes = choose_tile(weight, run=64, lanes=512)
    runs = count_tiles(x, cu_seqlens, run)
    sums = grad_weight.new_empty(runs, taps + 1, channels)
    views = map(view, (x, weight, bias, history, grad_out, grad_final, grad_x, grad_history, sums))
    launch(_gradients, runs * cdiv(channels, lanes), x.device, *views, batch_of(x, cu_seqlens), silu, *sizes)
    totals = sums.sum(0)
    grad_weight.copy_(totals[:taps].T)
    grad_bias.copy_(totals[taps])


@kernel
def _gradients(
    x: View,
    weight: View,
    bias: View | None,
    history: View | None,
    grad_out: View,
    grad_final: View,
    grad_x: View,
    grad_history: View,
    sums: View,
    batch: Batch,
    silu: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    run: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    number, sequence, begin, channel = locate_run(batch, channels, run, lanes)
    row, start, length = sequence_span(batch, sequence)
    present, zeros = channel < channels, tl.full([lanes], 0, tl.float32)
    weights, biases = load_filter(weight, bias, channel, present, taps)
    source = (row, start, sequence, begin == 0, channel, present)
    window = load_window(x, history, source, tl.minimum(begin, length), taps)
    pending, weight_sums, bias_sums = (zeros,) * taps, (zeros,) * taps, zeros
    steps = tl.where((begin > 0) & (begin >= length), 0, tl.minimum(length - begin, run) + taps - 1)
    for step in tl.range(steps.to(tl.int32), num_stages=3):
        offset = begin + step
        index, in_sequence = (row, start + offset, channel), only_if(offset < length, present)
        window = slide(window, tl.load(at(x, index), in_sequence, 0.0))
        seed = tl.load(at(grad_out, index), in_sequence, 0.0).to(tl.float32)
        if silu:
            seed *= silu_and_slope(weigh(window, weights, biases))[1]
        own_seed = tl.where(step < run, seed, 0.0)
        bias_sums += own_seed
        moved = slide(pending, zeros)
        new_pending, new_sums = (), ()
        for tap in tl.static_range(taps):
            new_pending += (moved[tap] + seed * weights[tap],)
            new_sums += (weight_sums[tap] + own_seed * window[tap],)
        pending, weight_sums = new_pending, new_sums

        # The oldest input is now complete, except that the last few also live on in the final history.
        oldest = offset - (taps - 1)
        survives = only_if(offset >= length, present)
        total = pending[0] + tl.load(at(grad_final, (sequence, offset - length, channel)), survives, 0.0)
        tl.store(at(grad_x, (row, start + oldest, channel)), total, only_if(oldest >= begin, present))
        tl.store(at(grad_history, (sequence, offset, channel)), total, only_if(oldest < 0, present))
    for tap in tl.static_range(taps):
        tl.store(at(sums, (number, tap, channel)), weight_sums[tap], present)
    tl.store(at(sums, (number, taps, channel)), bias_sums, present)
