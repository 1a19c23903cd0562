"""The gate, the convolution, the gated norm and the merge against float64."""

import pytest
import torch
from op_cases import sample
from support import (
    VIEWS,
    as_views,
    assert_close,
    assert_same_bits,
    conv_inputs,
    exact,
    gate_inputs,
    merge_inputs,
    norm_inputs,
    without,
)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize(
    "shape", [(2, 9, 3, 128), (1, 70, 5), (1, 3, 2, 37), (2, 0, 3, 4), (1, 2, 3, 0)], ids=str
)
def test_gate(ops, dtype, shape, lower_bound):
    inputs = {**gate_inputs(shape, dtype=dtype), "lower_bound": lower_bound}
    assert ops.check("kda_gate", inputs, tolerance=1e-5).dtype is torch.float32


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_each_gate_is_accurate_far_into_the_tails(kernels, lower_bound):
    raw = torch.cat([torch.linspace(-40, 40, 161), torch.tensor([100.0, 3000.0])]).view(1, -1, 1)
    inputs = {"raw": raw, "a_log": torch.zeros(1), "lower_bound": lower_bound}
    assert_close(kernels.kda_gate(**inputs) / exact("kda_gate", inputs), 1.0, 1e-5)


@pytest.mark.parametrize("activation", ["silu", None])
@pytest.mark.parametrize("lengths", [(2, 1), (1, 70), [1, 0, 2, 3, 35], (2, 0), []], ids=str)
def test_convolution(ops, dtype, lengths, activation):
    inputs = conv_inputs(lengths, channels=75, dtype=dtype, history=True)
    out, history = ops.check("causal_conv1d", {**inputs, "activation": activation})
    assert out.dtype is history.dtype is dtype


@pytest.mark.parametrize(("channels", "taps"), [(0, 4), (1, 1), (5, 2), (1030, 4), (20, 9)])
def test_convolution_of_any_size(kernels, channels, taps):
    kernels.check(
        "causal_conv1d", conv_inputs([3, kernels.size(300, 20)], channels=channels, taps=taps, bias=False)
    )


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
@pytest.mark.parametrize(
    "shape", [(2, 9, 3, 128), (7, 37), (1,), (2, 3, 4100), (2, 0, 3, 4), (3, 0)], ids=str
)
def test_norm(ops, dtype, shape, activation):
    inputs = {**norm_inputs(shape, dtype=dtype), "activation": activation, "eps": 1e-2}
    assert ops.check("gated_rms_norm", inputs).dtype is dtype


def test_norm_of_zero_rows_and_saturated_gates(kernels, dtype):
    inputs = without(norm_inputs((4, 32), dtype=dtype), "weight")
    inputs["x"][0], inputs["x"][1] = 0, 6e4
    inputs["gate"][2], inputs["gate"][3] = -1000, 1000
    kernels.check("gated_rms_norm", inputs)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(
    ("parts", "shape"), [(1, (3, 1)), (2, (2, 5, 3, 37)), (19, (2, 3, 512)), (2, (0, 3, 4))]
)
def test_merge(ops, dtype, parts, shape, sinks):
    inputs = {**merge_inputs(parts, shape, dtype=dtype), "sinks": torch.randn(3) if sinks else None}
    out, lse = ops.check("merge_attention", inputs)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)


SMALL_OPS = ["kda_gate", "causal_conv1d", "gated_rms_norm", "merge_attention"]


@pytest.mark.parametrize("style", VIEWS)
@pytest.mark.parametrize("name", SMALL_OPS)
def test_views_equal_contiguous_copies(kernels, name, style):
    inputs, op = sample(name, [2, 9]), getattr(kernels, name)
    assert_same_bits(op(**as_views(inputs, style)), op(**inputs))


@pytest.mark.parametrize("name", SMALL_OPS)
def test_side_inputs_may_have_their_own_dtypes(ops, name):
    inputs = sample(name, [2, 9])
    for side, dtype in zip(list(inputs)[1:], [torch.float16, torch.bfloat16, None, torch.float64]):
        inputs[side] = inputs[side].to(dtype)
    ops.check(name, inputs)
