"""The causal convolution's gradients in Triton.

A window of the inputs' gradients slides along with the window of inputs. Each output adds to all of them,
which completes the oldest. A run continues past its end until its last input has left the window.
"""

import triton
import triton.language as tl

from hybridattn.backends.triton.activations import silu_and_slope
from hybridattn.backends.triton.batches import Batch, count_tiles, sequence_span
from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.conv.call import BackwardCall, Gradients
from hybridattn.ops.conv.triton.forward import (
    choose_tile,
    launch_runs,
    load_burst,
    load_filter,
    load_window,
    locate_run,
    slide,
    weigh,
)

_BURST = tl.constexpr(4)


def causal_conv1d_backward(call: BackwardCall, gradients: Gradients) -> None:
    inputs = call.forward.inputs
    sizes = choose_tile(inputs.weight, run=64)
    runs, taps = count_tiles(inputs.x, inputs.cu_seqlens, sizes["run"]), sizes["taps"]
    sums = gradients.grad_weight.new_empty(runs, taps + 1, sizes["channels"])
    launch_runs(
        _gradients,
        inputs,
        sizes,
        history=view(call.forward.history),
        grad_out=view(call.grad_out),
        grad_final=view(call.grad_final_history),
        grad_x=view(gradients.grad_x),
        grad_history=view(gradients.grad_history),
        sums=view(sums),
    )
    totals = sums.sum(0)
    gradients.grad_weight.copy_(totals[:taps].T)
    gradients.grad_bias.copy_(totals[taps])


@triton.jit
def _add_scaled(totals: tl.tuple, terms: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for tap in tl.static_range(len(totals)):
        result += (tl.fma(terms[tap], factor, totals[tap]),)
    return result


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
    slab: tl.constexpr,
) -> None:
    number, sequence, begin, channel = locate_run(batch, channels, run, slab)
    row, start, length = sequence_span(batch, sequence)
    present, zeros = channel < channels, tl.full([slab], 0, tl.float32)
    weights, biases = load_filter(weight, bias, channel, present, taps)
    source = (row, start, sequence, begin == 0, channel, present)
    window = load_window(x, history, source, tl.minimum(begin, length), taps)
    pending, weight_sums, bias_sums = (zeros,) * taps, (zeros,) * taps, zeros
    steps = tl.where((begin > 0) & (begin >= length), 0, tl.minimum(length - begin, run) + taps - 1)
    for first in range(0, steps.to(tl.int32), _BURST):
        index, left = (row, start + begin + first, channel), length - begin - first
        inputs = load_burst(x, index, present, left, _BURST)
        seeds = load_burst(grad_out, index, present, left, _BURST)
        for step in tl.static_range(_BURST):
            window = slide(window, inputs[step])
            seed = seeds[step].to(tl.float32)
            if silu:
                seed *= silu_and_slope(weigh(window, weights, biases))[1]
            own_seed = tl.where(first + step < run, seed, 0.0)
            bias_sums += own_seed
            weight_sums = _add_scaled(weight_sums, window, own_seed)
            pending = _add_scaled(slide(pending, zeros), weights, seed)

            # The oldest input is now complete, except that the last few also live on in the final history.
            offset, total = begin + first + step, pending[0]
            oldest, due = offset - (taps - 1), first + step < steps
            if due & (offset >= length):
                total += tl.load(at(grad_final, (sequence, offset - length, channel)), present, 0.0)
            tl.store(
                at(grad_x, (row, start + oldest, channel)), total, only_if(due & (oldest >= begin), present)
            )
            if due & (oldest < 0):
                tl.store(at(grad_history, (sequence, offset, channel)), total, present)
    for tap in tl.static_range(taps):
        tl.store(at(sums, (number, tap, channel)), weight_sums[tap], present)
    tl.store(at(sums, (number, taps, channel)), bias_sums, present)
