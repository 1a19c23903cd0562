"""Gradients of `kda` and `kda_summary` against float64 autograd."""

import pytest
import torch
from support import (
    VIEWS,
    as_views,
    assert_close,
    assert_same_bits,
    gradients,
    kda_inputs,
    without,
)
from torch.nn.functional import normalize

pytestmark = pytest.mark.interpret(style=["padded"], tokens=[1, 17, 64, 130])


@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 63, 64, 65, 130])
def test_lengths_around_tile_edges(kernels, tokens):
    kernels.check_gradients("kda", kda_inputs((1, tokens), heads=4 if tokens < 3 else 1, state=True))


@pytest.mark.interpret(dtype=[torch.float16])
def test_kimi_linear_head(kernels, dtype):
    inputs = kda_inputs((1, 70), heads=kernels.size(2, 1), key_dim=128, value_dim=128, dtype=dtype)
    kernels.check_gradients("kda", {**inputs, "k": 3 * inputs["k"], "qk_l2norm": True})


@pytest.mark.interpret(dtype=[torch.float32])
@pytest.mark.parametrize("per_head", [False, True])
def test_packed_sequences_with_grouped_value_heads(kernels, dtype, per_head):
    heads = kernels.size(2, 1)
    inputs = kda_inputs([1, 0, 67, 3], heads=heads, group=2, dtype=dtype, per_head=per_head, state=True)
    kernels.check_gradients("kda", inputs)


@pytest.mark.parametrize("through", [[0], [1]], ids=["output", "final state"])
def test_through_one_result_alone(kernels, through):
    kernels.check_gradients("kda", kda_inputs((2, 20), heads=1, state=True), through=through)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(1, 1), (33, 17), (130, 5), (20, 257)])
def test_any_width(kernels, key_dim, value_dim):
    inputs = kda_inputs([1, 35], heads=1, key_dim=key_dim, value_dim=value_dim, state=True)
    kernels.check_gradients("kda", inputs)


@pytest.mark.parametrize("through", [[0], [1], [0, 1]], ids=str)
def test_short_sequences_without_an_initial_state(kernels, through):
    kernels.check_gradients("kda", kda_inputs([2, 0, 16, 33, 1], heads=1), through=through)


def test_a_summary_of_any_width(kernels):
    inputs = kda_inputs([1, 35], heads=1, key_dim=9, value_dim=5, per_head=True)
    kernels.check_gradients("kda_summary", without(inputs, "q"))


@pytest.mark.parametrize("gate", [0, 3, 30])
def test_any_gate_strength(kernels, gate):
    kernels.check_gradients("kda", kda_inputs((1, 70), heads=1, gate=gate, state=True))


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("strongest", [-3000.0, -torch.inf])
def test_strong_gates_among_weak_ones(kernels, per_head, strongest):
    inputs = kda_inputs((1, 70), heads=1, per_head=per_head, state=True)
    inputs["g"][torch.rand_like(inputs["g"]) < 0.1] = strongest
    kernels.check_gradients("kda", inputs)


def test_only_strong_gates(kernels):
    inputs = kda_inputs((1, 70), heads=1, state=True)
    inputs["g"][:] = -3000
    kernels.check_gradients("kda", inputs, floor=0.05)


@pytest.mark.parametrize("beta", [0.0, 0.99, 1.9])
def test_repeated_dense_key(kernels, beta):
    inputs = kda_inputs((1, kernels.size(200, 70)), heads=1, state=True)
    inputs["k"][:] = normalize(torch.randn(32), dim=0)
    inputs["beta"][:], inputs["g"][:] = beta, -0.01
    kernels.check_gradients("kda", inputs)


def test_normalising_zero_and_tiny_vectors(kernels):
    inputs = kda_inputs((1, 8), heads=1)
    inputs["q"][:, 2], inputs["k"][:, 3], inputs["k"][:, 5] = 0, 0, 1e-4
    kernels.check_gradients("kda", {**inputs, "qk_l2norm": True})


@pytest.mark.parametrize(("threads", "lengths"), [(2, [9000]), (5, [333]), (4, [700, 0, 20])], ids=str)
@pytest.mark.parametrize("state", [False, True])
def test_threads_share_one_head(cpu_kernels, threads, lengths, state):
    inputs = kda_inputs(lengths, heads=1, key_dim=20, value_dim=12, gate=0.01, state=state)
    case = (inputs, [torch.randn_like(inputs[name]) for name in ("v", "initial_state")[: 1 + state]])
    found, before = [], torch.get_num_threads()
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            found.append(gradients(cpu_kernels.kda, *case).values())
    finally:
        torch.set_num_threads(before)
    assert_close(*found)


def test_gradient_reaches_across_many_chunks(ops):
    tokens = ops.size(1500, 256)
    inputs = kda_inputs((1, tokens), key_dim=16, value_dim=16, per_head=True)
    inputs["q"][:], inputs["k"][:] = torch.eye(16)[0], torch.eye(16)[0]
    inputs["beta"][:, 0], inputs["beta"][:, 1:], inputs["g"][:] = 1, 0, torch.tensor([0, -0.01])
    seed = torch.zeros_like(inputs["v"])
    seed[:, -1] = 1
    first = gradients(ops.kda, {**inputs, "scale": 1}, [seed])["v"][0, 0]
    assert_close(first[0], 1.0, 1e-4)
    assert_close(first[1], torch.e ** (-0.01 * (tokens - 1)), 1e-4)


def test_no_gradient_crosses_a_packed_boundary(ops):
    inputs = kda_inputs([5, 7, 3], heads=1)
    seed = torch.zeros_like(inputs["v"])
    seed[:, 5:12] = 1
    for name, gradient in gradients(ops.kda, inputs, [seed]).items():
        assert gradient[:, 5:12].any(), name
        assert not gradient[:, :5].any() and not gradient[:, 12:].any(), name


@pytest.mark.parametrize("lengths", [(2, 0), (0, 3), []], ids=str)
def test_no_tokens_pass_the_state_gradient_through(ops, lengths):
    inputs = kda_inputs(lengths, state=True)
    seed = torch.randn_like(inputs["initial_state"])
    assert_same_bits(gradients(ops.kda, inputs, [None, seed])["initial_state"], seed)


def test_gates_get_gradients_in_their_own_dtypes(kernels):
    inputs = kda_inputs((1, 20), heads=1)
    kernels.check_gradients("kda", {**inputs, "g": inputs["g"].half(), "beta": inputs["beta"].bfloat16()})


@pytest.mark.parametrize("style", VIEWS)
def test_views_equal_contiguous_copies(kernels, style):
    inputs = kda_inputs([1, 20], key_dim=20, value_dim=12, state=True)
    case = (inputs, [torch.randn_like(inputs[name]) for name in ("v", "initial_state")])
    assert_same_bits(gradients(kernels.kda, *as_views(case, style)), gradients(kernels.kda, *case))


@pytest.mark.parametrize("per_head", [False, True])
def test_summary(kernels, per_head):
    inputs = kda_inputs([3, 0, 66], heads=1, group=2, key_dim=16, gate=0.01, per_head=per_head)
    kernels.check_gradients("kda_summary", {**without(inputs, "q"), "qk_l2norm": True})
