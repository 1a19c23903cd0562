"""`kda` against float64."""

import pytest
import torch
from support import VIEWS, as_views, assert_same_bits, kda_inputs
from torch.nn.functional import normalize


@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 17, 63, 64, 65, 130])
def test_lengths_around_tile_edges(kernels, tokens):
    kernels.check("kda", kda_inputs((1, tokens), heads=1, state=True))


@pytest.mark.parametrize("tokens", [1, 70])
def test_kimi_linear_head(ops, dtype, tokens):
    inputs = kda_inputs(
        (1, tokens), heads=ops.size(3, 1), key_dim=128, value_dim=128, dtype=dtype, state=True
    )
    out, state = ops.check("kda", {**inputs, "k": 3 * inputs["k"], "qk_l2norm": True})
    assert (out.dtype, state.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("tokens", [1, 70])
def test_gated_deltanet_with_grouped_value_heads(kernels, dtype, tokens):
    kernels.check("kda", kda_inputs((1, tokens), group=2, value_dim=48, dtype=dtype, per_head=True))


def test_packed_sequences_of_every_kind(kernels, dtype):
    kernels.check("kda", kda_inputs([1, 0, 67, 3, 20, 0], heads=1, group=2, dtype=dtype, state=True))


@pytest.mark.parametrize(
    ("key_dim", "value_dim"), [(1, 1), (2, 3), (33, 17), (129, 5), (20, 257), (272, 144)]
)
def test_any_width(kernels, key_dim, value_dim):
    kernels.check("kda", kda_inputs([1, 35], heads=1, key_dim=key_dim, value_dim=value_dim, state=True))


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("gate", [0, 1e-4, 1, 3, 10, 3000])
def test_any_gate_strength(kernels, gate, per_head):
    kernels.check("kda", kda_inputs((1, 70), heads=1, gate=gate, per_head=per_head, state=True))


@pytest.mark.parametrize("strongest", [-3000.0, -1e30, -torch.inf])
@pytest.mark.parametrize("per_head", [False, True])
def test_rare_strong_gates_leave_the_weak_ones_accurate(kernels, per_head, strongest):
    # A running sum of g loses the weak gates that follow a strong one.
    inputs = kda_inputs((1, 90), heads=1, per_head=per_head, state=True)
    inputs["g"][:, [3, 37, 64]] = strongest
    kernels.check("kda", inputs)


def test_gate_strength_differs_by_channel(kernels, dtype):
    inputs = kda_inputs((1, 70), heads=1, dtype=dtype, gate=1, state=True)
    inputs["g"] *= torch.logspace(-4, 3.5, 32)
    kernels.check("kda", inputs)


@pytest.mark.parametrize(
    ("beta", "g", "float32_tolerance"),
    [(1, 0, 1e-5), (0.99, -0.01, 1e-5), (1.99, -0.01, 1e-4), (1.99, 0, 1e-4), (2, -0.01, 1e-4)],
)
def test_repeated_dense_key(kernels, dtype, beta, g, float32_tolerance):
    inputs = kda_inputs((1, kernels.size(300, 80)), heads=1, dtype=dtype)
    inputs["k"][:] = 0.995 * normalize(torch.randn(32), dim=0)
    inputs["beta"][:], inputs["g"][:] = beta, g
    kernels.check("kda", inputs, tolerance=float32_tolerance if dtype is torch.float32 else None)


def test_long_sequence_with_few_heads_keeps_old_state(kernels):
    inputs = kda_inputs(
        (1, kernels.size(5000, 300)), heads=1, key_dim=16, value_dim=16, gate=2e-4, state=True
    )
    inputs["beta"] *= 0.01
    kernels.check("kda", inputs)


@pytest.mark.parametrize("lengths", [(0, 5), (2, 0), [], [0, 0]], ids=str)
def test_no_tokens_leave_the_state_as_it_was(ops, lengths):
    inputs = kda_inputs(lengths, state=True)
    out, state = ops.kda(**inputs)
    assert out.shape == inputs["v"].shape
    assert_same_bits(state, inputs["initial_state"])


@pytest.mark.parametrize("style", VIEWS)
def test_views_equal_contiguous_copies(kernels, style):
    inputs = kda_inputs([1, 20], key_dim=20, value_dim=12, state=True)
    assert_same_bits(kernels.kda(**as_views(inputs, style)), kernels.kda(**inputs))


def test_expanded_inputs_equal_contiguous_copies(kernels):
    inputs = kda_inputs((2, 20), state=True)
    for name, axis in {"q": 2, "k": 0, "v": 1, "g": 3, "beta": 1, "initial_state": 0}.items():
        inputs[name] = inputs[name].narrow(axis, 0, 1).expand_as(inputs[name])
    dense = {name: x if x is None else x.contiguous() for name, x in inputs.items()}
    assert_same_bits(kernels.kda(**inputs), kernels.kda(**dense))


@pytest.mark.parametrize(
    ("g_dtype", "beta_dtype"), [(torch.bfloat16, torch.float16), (torch.float64, torch.bfloat16)]
)
def test_gates_may_have_their_own_dtypes(ops, g_dtype, beta_dtype):
    inputs = kda_inputs([1, 20], heads=1)
    inputs.update(
        g=inputs["g"].to(g_dtype), beta=inputs["beta"].to(beta_dtype), cu_seqlens=inputs["cu_seqlens"].long()
    )
    ops.check("kda", inputs)


def test_state_beyond_float16_range_stays_right(kernels):
    inputs = kda_inputs([1, 70], heads=1, dtype=torch.float16, state=True)
    inputs["initial_state"] *= 1e5
    kernels.check("kda", {**inputs, "scale": 1e-4})
