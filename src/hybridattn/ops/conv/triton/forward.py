"""The causal convolution in Triton.

A program slides a window of registers over a run of tokens, so it reads each input once, and a run of one
token costs one token. Only a sequence's first run reaches back into the history, and it alone writes the new
one, which makes updating a pool in place safe.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.activations import silu_and_slope
from hybridattn.backends.triton.batches import Batch, batch_of, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.pools import Slots, find_slot, saved_slot, slots_of
from hybridattn.backends.triton.views import View, at, only_if, view
from hybridattn.ops.conv.call import Call, Inputs, Results, UpdateCall, UpdateResults

MOST_TAPS = 64
_BURST = tl.constexpr(8)


def choose_tile(weight: Tensor, *, run: int) -> dict[str, int]:
    """The kernels' sizes by name. A program takes `run` tokens and a `slab` of channels."""
    channels, taps = map(int, weight.shape)
    if taps > MOST_TAPS:
        raise ValueError(f"weight has {taps} taps, but the Triton kernels take at most {MOST_TAPS}")
    slab = min(tile_width(channels), 512 if taps <= 4 else 128)
    return {"channels": channels, "taps": taps, "run": max(run, taps), "slab": slab}


def launch_runs(function: Any, inputs: Inputs, sizes: dict[str, int], **own: Any) -> None:
    x, cu_seqlens = inputs.x, inputs.cu_seqlens
    launch(
        function,
        count_tiles(x, cu_seqlens, sizes["run"]) * cdiv(sizes["channels"], sizes["slab"]),
        x.device,
        x=view(x),
        weight=view(inputs.weight),
        bias=view(inputs.bias),
        batch=batch_of(x, cu_seqlens),
        silu=inputs.silu,
        **sizes,
        **own,
    )


@planned
def causal_conv1d(call: Call, results: Results) -> None:
    _run(call.inputs, call.history, results.final_history, slots_of(results.final_history), results.out)


@planned
def causal_conv1d_update(call: UpdateCall, results: UpdateResults) -> None:
    pool = call.pool
    slots = slots_of(pool.states, pool.slots, pool.fresh, pool.save_slots)
    _run(call.inputs, pool.states, pool.states, slots, results.out)


def _run(inputs: Inputs, before: Tensor | None, after: Tensor, slots: Slots, y: Tensor) -> None:
    sizes = choose_tile(inputs.weight, run=32)
    launch_runs(_convolve, inputs, sizes, before=view(before), after=view(after), y=view(y), slots=slots)


@triton.jit
def locate_run(batch: Batch, channels: tl.constexpr, run: tl.constexpr, slab: tl.constexpr) -> tl.tuple:
    """This program's run number, its sequence, its first token in that sequence, and its channels."""
    tiles: tl.constexpr = (channels + slab - 1) // slab
    program = program_index()
    sequence, begin = find_tile(batch, program // tiles, run)
    return program // tiles, sequence, begin, (program % tiles).to(tl.int32) * slab + tl.arange(0, slab)


@triton.jit
def load_filter(
    weight: View, bias: View | None, channel: tl.tensor, present: tl.tensor, taps: tl.constexpr
) -> tl.tuple:
    weights: tl.tuple = ()
    for tap in tl.static_range(taps):
        weights += (tl.load(at(weight, (channel, tap)), present, 0.0).to(tl.float32),)
    biases = tl.full(channel.shape, 0, tl.float32)
    if bias is not None:
        biases = tl.load(at(bias, (channel,)), present, 0.0).to(tl.float32)
    return weights, biases


@triton.jit
def load_window(
    x: View, history: View | None, source: tl.tuple, position: tl.tensor, taps: tl.constexpr
) -> tl.tuple:
    """The window as the token before `position` left it, oldest first. Its oldest input is never needed."""
    row, start, slot, resumes, channel, present = source
    window: tl.tuple = (tl.full(channel.shape, 0, tl.float32),)
    for age in tl.static_range(taps - 1, 0, -1):
        offset = position - age
        value = tl.load(at(x, (row, start + offset, channel)), only_if(offset >= 0, present), 0.0).to(
            tl.float32
        )
        if history is not None:
            pointers = at(history, (slot, taps - 1 + offset, channel))
            older = tl.load(pointers, only_if(resumes & (offset < 0), present), 0.0).to(tl.float32)
            value = tl.where(offset < 0, older, value)
        window += (value,)
    return window


@triton.jit
def load_burst(
    tensor: View, index: tl.tuple, present: tl.tensor, left: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The next `size` tokens, zero past the `left` that remain. Single loads would leave memory idle."""
    row, token, channel = index
    tokens: tl.tuple = ()
    for step in tl.static_range(size):
        tokens += (tl.load(at(tensor, (row, token + step, channel)), only_if(step < left, present), 0.0),)
    return tokens


@triton.jit
def slide(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    moved: tl.tuple = ()
    for tap in tl.static_range(1, len(window)):
        moved += (window[tap],)
    moved += (newest.to(tl.float32),)
    return moved


@triton.jit
def weigh(window: tl.tuple, weights: tl.tuple, biases: tl.tensor) -> tl.tensor:
    total = biases
    for tap in tl.static_range(len(window)):
        total = tl.fma(window[tap], weights[tap], total)
    return total


@triton.jit
def _store_window(
    history: View, slot: tl.tensor, channel: tl.tensor, window: tl.tuple, mask: tl.tensor
) -> None:
    for tap in tl.static_range(1, len(window)):
        tl.store(at(history, (slot, tap - 1, channel)), window[tap], mask)


@kernel
def _convolve(
    x: View,
    weight: View,
    bias: View | None,
    before: View | None,
    after: View,
    y: View,
    batch: Batch,
    slots: Slots,
    silu: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    run: tl.constexpr,
    slab: tl.constexpr,
) -> None:
    _number, sequence, begin, channel = locate_run(batch, channels, run, slab)
    row, start, length = sequence_span(batch, sequence)
    if (begin > 0) & (begin >= length):
        return
    slot, live, resumes = find_slot(slots, sequence)
    present = channel < channels
    source = (row, start, slot, resumes, channel, present)
    weights, biases = load_filter(weight, bias, channel, present, taps)
    window = load_window(x, before, source, begin, taps)
    steps = tl.minimum(length - begin, run).to(tl.int32)
    for first in range(0, steps, _BURST):
        inputs = load_burst(x, (row, start + begin + first, channel), present, steps - first, _BURST)
        for step in tl.static_range(_BURST):
            if first + step < steps:
                token = start + begin + first + step
                window = slide(window, inputs[step])
                result = weigh(window, weights, biases)
                if silu:
                    result = silu_and_slope(result)[0]
                tl.store(at(y, (row, token, channel)), tl.where(live, result, 0.0), present)
                if slots.saved is not None:
                    saved = saved_slot(slots, row, token, live)
                    _store_window(after, saved, channel, window, only_if(saved >= 0, present))
    if (begin == 0) & live:
        if length > run:
            window = load_window(x, None, source, length, taps)
        tl.debug_barrier()  # Every warp has read the slot before any writes it.
        _store_window(after, slot, channel, window, present)
