"""Ops that write in place, when the written tensor shares memory with an input or with itself."""

import shutil

import numpy as np
import pytest
import torch
from op_cases import outcome, sample
from support import WRITTEN, assert_same_bits, copy_of, ops_called, tensors_in, without

import hybridattn

FLOAT_INPUTS = [
    *[("kda_update", argument) for argument in ("q", "k", "v", "g", "beta")],
    *[("causal_conv1d_update", argument) for argument in ("x", "weight", "bias")],
    ("write_cache", "rows"),
]
MAIN_INPUT = {"kda_update": "v", "causal_conv1d_update": "x", "write_cache": "rows"}
COMPILERS = [
    "aot_eager",
    pytest.param(
        "inductor", marks=pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
    ),
]


def overlapping_sample(name, argument):
    """Inputs in which `argument` ends in the middle of the memory that the op writes first."""
    inputs = sample(name, (3, 2))
    written, shared = inputs[WRITTEN[name]], inputs[argument]
    # The first sequence advances the last slot, and the last rows go to the cache's first page.
    arena = torch.randn(written.numel() + shared.numel())
    inputs[WRITTEN[name]] = arena[shared.numel() :].view_as(written).copy_(written)
    end = len(arena) - (0 if name == "write_cache" else written[0].numel() // 4)
    inputs[argument] = arena[end - shared.numel() : end].view_as(shared).copy_(shared)
    return inputs


def run_in_place(op, name, inputs):
    return tensors_in((op(**inputs), inputs[WRITTEN[name]]))


@pytest.mark.parametrize(("name", "argument"), FLOAT_INPUTS)
def test_an_input_inside_the_written_tensor_gives_the_result_on_copies(ops, name, argument):
    inputs = overlapping_sample(name, argument)
    expected = outcome(ops, name, copy_of(inputs))
    assert_same_bits(run_in_place(getattr(ops, name), name, inputs), expected)


@pytest.mark.parametrize("name", WRITTEN)
def test_slots_inside_the_written_tensor_are_read_before_it_is_written(ops, name):
    inputs = sample(name, (3, 2))
    slots = inputs["slots"].int()
    inputs["slots"] = inputs[WRITTEN[name]].view(-1)[-len(slots) :].view(torch.int32).copy_(slots)
    expected = outcome(ops, name, copy_of(inputs))
    assert_same_bits(run_in_place(getattr(ops, name), name, inputs), expected)


@pytest.mark.parametrize("name", WRITTEN)
def test_overlap_is_found_between_separate_storages(cpu_kernels, name):
    inputs = overlapping_sample(name, MAIN_INPUT[name])
    inputs |= {key: torch.from_numpy(inputs[key].numpy()) for key in (WRITTEN[name], MAIN_INPUT[name])}
    expected = outcome(cpu_kernels, name, copy_of(inputs))
    assert_same_bits(run_in_place(getattr(cpu_kernels, name), name, inputs), expected)


def test_rows_may_begin_before_the_cache_that_they_run_into(cpu_kernels):
    memory = np.arange(41 * 8, dtype=np.float32).reshape(41, 8)
    cache, rows = torch.from_numpy(memory[None, 1:]), torch.from_numpy(memory[:40])
    expected = rows.clone()
    cpu_kernels.write_cache(cache, rows, torch.arange(40))
    assert_same_bits(cache[0], expected)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", WRITTEN)
def test_a_compiled_graph_gives_the_result_on_copies(cpu_kernels, name, compiler):
    inputs = overlapping_sample(name, MAIN_INPUT[name])
    expected, op = outcome(cpu_kernels, name, copy_of(inputs)), getattr(hybridattn, name)
    compiled = torch.compile(lambda **inputs: op(**inputs), fullgraph=True, backend=compiler)
    try:
        assert_same_bits(run_in_place(compiled, name, inputs), expected)
    finally:
        torch.compiler.reset()


def overlapping_itself(tensor):
    """A view whose neighbouring slots or pages share half their memory."""
    return tensor.as_strided(tensor.shape, (tensor.stride(0) // 2, *tensor.stride()[1:]))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_tensor_that_overlaps_itself_is_refused(ops, name, compiled):
    inputs, op = sample(name), getattr(ops, name)
    before, written = copy_of(inputs), WRITTEN[name]
    op = torch.compile(op, backend="aot_eager") if compiled else op
    with pytest.raises(ValueError, match=f"{written} is written in place"):
        op(**without(inputs, written), **{written: overlapping_itself(inputs[written])})
    torch.compiler.reset()
    assert_same_bits(inputs, before)


def test_pools_may_interleave_in_one_allocation(ops):
    """Engines keep each sequence's state and history side by side in one page."""
    delta, conv = sample("kda_update"), sample("causal_conv1d_update")
    expected = outcome(ops, "kda_update", delta), outcome(ops, "causal_conv1d_update", conv)
    pages = torch.cat([delta["states"].flatten(1), conv["histories"].flatten(1)], 1)
    states, histories = pages.split([delta["states"][0].numel(), conv["histories"][0].numel()], 1)
    delta["states"], conv["histories"] = states.view_as(delta["states"]), histories.view_as(conv["histories"])
    outputs = ops.kda_update(**delta), ops.causal_conv1d_update(**conv)
    assert_same_bits((outputs[0], delta["states"], outputs[1], conv["histories"]), expected)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_strided_view_compiles_with_dynamic_sizes(cpu_kernels, name):
    op = getattr(hybridattn, name)
    compiled = torch.compile(lambda **inputs: op(**inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = sample(name)
    expected = outcome(cpu_kernels, name, inputs)
    inputs[WRITTEN[name]] = inputs[WRITTEN[name]].mT.contiguous().mT
    assert_same_bits(run_in_place(compiled, name, inputs), expected)
    with pytest.raises(ValueError, match="is written in place"):
        torch.compile(op, dynamic=True, backend="aot_eager")(
            **inputs | {WRITTEN[name]: overlapping_itself(inputs[WRITTEN[name]])}
        )
    torch.compiler.reset()


def test_only_inputs_that_reach_the_written_tensor_are_copied(cpu_kernels):
    arena = torch.randn(3, 4, 8)

    def write(rows):
        return ops_called(lambda: cpu_kernels.write_cache(arena[1:], rows, torch.arange(4)))

    assert "aten::clone" not in write(arena[0]) | write(torch.randn(4, 8))
    assert "aten::clone" in write(arena[2])
