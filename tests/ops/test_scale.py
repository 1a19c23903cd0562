"""Large offsets and grids, and memory that grows with the output alone."""

import mmap
import re
from pathlib import Path

import pytest
import torch
from op_cases import ALL_OPS, DIFFERENTIABLE, outcome, sample
from support import (
    WRITTEN,
    assert_close,
    assert_same_bits,
    attention_inputs,
    conv_inputs,
    gate_inputs,
    gradients,
    indexer_inputs,
    kda_inputs,
    map_tensors,
    mla_inputs,
    norm_inputs,
    sparse_inputs,
    tensors_in,
)

MEGABYTE = 2**20
MAP_NORESERVE = 0x4000  # Linux's flag, which the mmap module names only from Python 3.13.


class Spreader:
    """Copies float tensors into views that reach past element 2**31. Only the touched pages take memory."""

    def __init__(self, device, axis):
        size = 4 * 2**31 + 64 * MEGABYTE
        if device == "cpu":
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
            self.arena = torch.frombuffer(memory, dtype=torch.float32)
        else:
            self.arena = torch.empty(size // 4, device=device)
        self.axis, self.offset = axis, 0

    def __call__(self, tensor):
        if not tensor.is_floating_point() or tensor.ndim <= self.axis or tensor.shape[self.axis] < 2:
            return tensor
        strides = list(tensor.stride())
        strides[self.axis] = 16 * (2**27 // (tensor.shape[self.axis] - 1) + 1)
        self.offset += MEGABYTE // 2
        return self.arena.as_strided(tensor.shape, strides, self.offset).copy_(tensor)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", ALL_OPS)
def test_offsets_past_two_to_the_31(kernels, name, axis):
    inputs = sample(name, (3, 3))
    # Drop the unused tails, so that the farthest rows are read.
    if name == "attention":
        inputs.update({key: map_tensors(lambda rows: rows[:, :-2], inputs[key]) for key in "kv"})
    elif "page_table" in inputs:
        inputs.update({key: inputs[key][:-1] for key in inputs.keys() & {"k", "kv"}})
    op, spread = getattr(kernels, name), map_tensors(Spreader(kernels.device, axis), inputs)
    assert_same_bits(spread, inputs, name="copy")
    expected = outcome(kernels, name, inputs)
    assert_same_bits((op(**spread), spread.get(WRITTEN.get(name))), expected)
    if name in DIFFERENTIABLE and (axis == 0 or not kernels.interpreted):
        seeds = [torch.randn_like(result) for result in expected]
        assert_close(gradients(op, spread, seeds).values(), gradients(op, inputs, seeds).values())


@pytest.mark.parametrize("width", [128, 112, 100])
@pytest.mark.parametrize("name", ["causal_conv1d", "kda_gate", "gated_rms_norm"])
def test_results_too_large_for_the_caches_equal_their_rows_alone(cpu_kernels, name, width, dtype):
    if name == "kda_gate":
        inputs, keys = gate_inputs((3, 2000, 31, width), dtype=dtype), ["raw"]
    elif name == "gated_rms_norm":
        inputs, keys = norm_inputs((3, 2000, 31, width), dtype=dtype), ["x", "gate"]
    else:
        inputs, keys = conv_inputs((3, 2000), channels=31 * width, dtype=dtype), ["x"]
    rows = [{key: inputs[key][row, None] for key in keys} for row in range(3)]
    alone = [outcome(cpu_kernels, name, inputs | row)[0] for row in rows]
    assert_same_bits(outcome(cpu_kernels, name, inputs)[0], torch.cat(alone))


@pytest.mark.parametrize("latent_dim", [576, 512, 500])
def test_a_write_too_large_for_the_caches_changes_only_its_slots(cpu_kernels, latent_dim, dtype):
    cache, rows = torch.ones(500, 64, 576, dtype=dtype), torch.randn(30_000, 576)
    slots = torch.randperm(32_000)[:30_000].masked_fill(torch.arange(30_000) % 7 == 0, -1)
    expected = cache.clone()
    expected.view(-1, 576)[slots[slots >= 0]] = rows[slots >= 0].to(dtype)
    halves = (rows[:, :latent_dim], rows[:, latent_dim:]) if latent_dim < 576 else rows
    cpu_kernels.write_cache(cache, halves, slots)
    assert_same_bits(cache, expected)


@pytest.mark.parametrize("name", ["kda", "sparse_mla"])
def test_more_than_65535_units_of_work_equal_two_halves(native_kernels, name):
    if name == "kda":
        inputs, axis, split = (
            kda_inputs((2050, 1), heads=32, key_dim=4, value_dim=4),
            0,
            ["q", "k", "v", "g", "beta"],
        )
    else:
        inputs, axis, split = (
            {**sparse_inputs((1, 65600), [50], 4, heads=1), "causal": False},
            1,
            ["q", "indices"],
        )
    halves = [
        outcome(native_kernels, name, {**inputs, **{key: inputs[key].chunk(2, axis)[half] for key in split}})
        for half in (0, 1)
    ]
    assert_close(outcome(native_kernels, name, inputs), [torch.cat(parts, axis) for parts in zip(*halves)])


def peak_growth(device, function):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = peak()
    function()
    return peak() - before


def test_the_memory_probe_sees_a_temporary(native_kernels):
    assert peak_growth(native_kernels.device, lambda: torch.ones(64 * MEGABYTE)) > 200 * MEGABYTE


# At 8,192 tokens, all scores, gathered rows or per-token states would take 512 MB or more.
LARGE = {
    "attention": lambda tokens: attention_inputs((1, tokens), [tokens], key_dim=16),
    "mla": lambda tokens: mla_inputs((1, tokens), [tokens], heads=2, latent=16, rope=0, page_size=64),
    "sparse_mla": lambda tokens: sparse_inputs((1, tokens), [tokens], 384, heads=1, page_size=64),
    "index_topk": lambda tokens: indexer_inputs((1, tokens // 2), [4 * tokens], 64, heads=1, page_size=64),
    "kda": lambda tokens: kda_inputs((1, tokens), heads=1, key_dim=128, value_dim=128),
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_grows_with_the_output(native_kernels, name):
    op = getattr(native_kernels, name)

    def forward_and_backward(inputs):
        results = tensors_in(op(**inputs))
        if name in DIFFERENTIABLE:
            gradients(op, inputs, results)

    forward_and_backward(LARGE[name](128))
    inputs = LARGE[name](8192)
    assert peak_growth(native_kernels.device, lambda: forward_and_backward(inputs)) < 200 * MEGABYTE
