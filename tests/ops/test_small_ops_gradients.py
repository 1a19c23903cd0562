"""Gradients of the gate, the convolution, the gated norm and the merge against float64 autograd."""

import pytest
import torch
from support import (
    assert_close,
    conv_inputs,
    gate_inputs,
    gradients,
    merge_inputs,
    norm_inputs,
    without,
)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("shape", [(2, 9, 3, 128), (1, 70, 5), (1, 3, 2, 37), (2, 0, 3, 4)], ids=str)
def test_gate(kernels, dtype, shape, lower_bound):
    kernels.check_gradients("kda_gate", {**gate_inputs(shape, dtype=dtype), "lower_bound": lower_bound})


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_gate_without_bias_at_zero_and_far_out(kernels, lower_bound):
    inputs = without(gate_inputs((1, kernels.size(3000, 40), 3, 8)), "dt_bias")
    inputs["raw"][:, 0], inputs["raw"][:, 1], inputs["raw"][:, 2] = 0, 200, -200
    kernels.check_gradients("kda_gate", {**inputs, "lower_bound": lower_bound})


@pytest.mark.parametrize("activation", ["silu", None])
@pytest.mark.parametrize("lengths", [(2, 1), (1, 70), [1, 0, 2, 3, 35], (2, 0), []], ids=str)
def test_convolution(kernels, dtype, lengths, activation):
    inputs = conv_inputs(lengths, channels=75, dtype=dtype, history=True)
    kernels.check_gradients("causal_conv1d", {**inputs, "activation": activation})


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (5, 2), (1030, 4), (20, 9)])
def test_convolution_of_any_size(kernels, channels, taps):
    inputs = conv_inputs([3, kernels.size(700, 20)], channels=channels, taps=taps, bias=False)
    kernels.check_gradients("causal_conv1d", inputs)


def test_history_that_survives_a_short_chunk_keeps_its_gradient(ops):
    inputs = {
        "x": torch.full((1, 1, 1), 4.0),
        "weight": torch.ones(1, 4),
        "history": torch.tensor([1.0, 2, 3]).view(1, 3, 1),
        "activation": None,
    }
    out, history = ops.causal_conv1d(**inputs)
    found = gradients(ops.causal_conv1d, inputs, [None, torch.ones(1, 3, 1)])
    assert (out.item(), history.flatten().tolist()) == (10, [2, 3, 4])
    assert (found["x"].item(), found["history"].flatten().tolist()) == (1, [0, 1, 1])


def test_no_convolution_gradient_crosses_a_packed_boundary(ops):
    seed = torch.zeros(1, 9, 24)
    seed[:, 4:6] = 1
    found = gradients(ops.causal_conv1d, conv_inputs([4, 2, 3]), [seed])["x"]
    assert found[0].any(1).tolist() == [False] * 4 + [True] * 2 + [False] * 3


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
@pytest.mark.parametrize("shape", [(2, 9, 3, 128), (7, 37), (2, 3, 4100), (2, 0, 3, 4)], ids=str)
def test_norm(kernels, dtype, shape, activation):
    inputs = {**norm_inputs(shape, dtype=dtype), "activation": activation, "eps": 1e-2}
    kernels.check_gradients("gated_rms_norm", inputs)


def test_norm_without_weight_of_zero_rows_and_saturated_gates(kernels):
    inputs = without(norm_inputs((kernels.size(3000, 8), 32)), "weight")
    inputs["x"][0], inputs["gate"][2], inputs["gate"][3] = 0, -200, 200
    kernels.check_gradients("gated_rms_norm", {**inputs, "activation": "silu", "eps": 1e-2})


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(("parts", "shape"), [(2, (2, 5, 3, 37)), (19, (2, 3, 512)), (2, (0, 3, 4))])
def test_merge(kernels, dtype, parts, shape, sinks):
    inputs = {**merge_inputs(parts, shape, dtype=dtype), "sinks": torch.randn(3) if sinks else None}
    kernels.check_gradients("merge_attention", inputs)


@pytest.mark.parametrize("sinks", [None, [0.5, -torch.inf]], ids=str)
def test_merge_gives_empty_parts_zero_gradients(ops, sinks):
    inputs = merge_inputs(3, (4, 2, 8))
    inputs["lses"][0], inputs["lses"][:, 1] = -torch.inf, -torch.inf
    empty = inputs["lses"].isinf()
    inputs["outputs"][empty] = torch.nan
    found = ops.check_gradients("merge_attention", {**inputs, "sinks": sinks and torch.tensor(sinks)})
    assert_close((found["outputs"][empty], found["lses"][empty]), (0.0, 0.0))
