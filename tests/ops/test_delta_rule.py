"""The delta rule, its gate and its summaries on cases whose answers are known without the reference."""

import math

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    exact,
    ints,
    kda_inputs,
    tokens_of,
    widen,
    without,
)
from torch.nn.functional import normalize

from hybridattn import Summary

WIDTH = 16


def one_head(values, *, beta, g=0.0, dtype=torch.float32):
    """Tokens with q = k = e0, scale 1, and `values` in channel 0 of v."""
    tokens = len(values)
    q, k, v = torch.zeros(3, 1, tokens, 1, WIDTH, dtype=dtype)
    q[..., 0], k[..., 0], v[0, :, 0, 0] = 1, 1, torch.as_tensor(values)
    g = torch.as_tensor(g, dtype=torch.float32).expand(1, tokens, 1, WIDTH).clone()
    beta = torch.as_tensor(beta, dtype=torch.float32).expand(tokens).clone().view(1, tokens, 1)
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta, "scale": 1}


def first_channel(out):
    return out[0, :, 0, 0]


def test_a_strong_gate_forgets_everything(ops, dtype):
    values = torch.arange(1.0, 65)
    out, _ = ops.kda(**one_head(values, beta=0.5, g=-3000, dtype=dtype))
    assert_close(first_channel(out), values / 2)


def test_a_moderate_gate_keeps_a_little(ops):
    out, _ = ops.kda(**one_head(torch.arange(1.0, 65), beta=0.5, g=-5))
    assert_close(first_channel(out)[1], 1 + math.exp(-5) / 4)


def test_each_key_channel_decays_by_its_own_gate(ops):
    inputs = one_head([0.0] * 64, beta=0, g=[0, -3000] * (WIDTH // 2))
    start = torch.randn(1, 1, WIDTH, WIDTH)
    _, state = ops.kda(**inputs, initial_state=start)
    assert_close(state[:, :, ::2], start[:, :, ::2])
    assert_close(state[:, :, 1::2], 0.0, floor=1e-20)


def test_the_state_decays_before_it_predicts(ops):
    # Predicting from the undecayed state would give 0.5 + (0 - 1) / 2 = 0.
    out, _ = ops.kda(
        **one_head([0.0], beta=0.5, g=-math.log(2)), initial_state=torch.ones(1, 1, WIDTH, WIDTH)
    )
    assert_close(first_channel(out), 0.25)


@pytest.mark.parametrize("tokens", [16, 64, 16384])
def test_a_repeated_key_returns_its_latest_value(ops, tokens):
    inputs = one_head(torch.randn(ops.size(tokens, min(tokens, 200))), beta=1)
    inputs["q"][:] = inputs["k"][:] = normalize(torch.randn(WIDTH), dim=0)
    assert_close(ops.kda(**inputs)[0], inputs["v"])


def test_beta_is_not_rounded_to_the_inputs_dtype(ops, dtype):
    _, state = ops.kda(**one_head([1.0], beta=0.622459, dtype=dtype))
    assert_close(state[0, 0, 0, 0], 0.622459)


@pytest.mark.parametrize("call_length", [1, 256])
def test_slow_decay_is_not_rounded_away(ops, dtype, call_length):
    calls = ops.size(4096 // call_length, 8 if call_length == 1 else 1)
    inputs, states = (
        one_head([0.0] * call_length, beta=0, g=-1e-4, dtype=dtype),
        torch.ones(1, 1, WIDTH, WIDTH),
    )
    for _ in range(calls):
        ops.kda_update(**inputs, states=states, slots=ints([0]))
    # Thousands of calls each round the same decay to float32, the same way.
    assert_close(states, math.exp(-1e-4 * calls * call_length), 1e-4 if calls > 1000 else 1e-5)


def test_single_tokens_do_not_add_up_the_rounding_of_their_decay(kernels):
    # Half way between two float32 numbers, so a rounded decay would be off by 3e-8 at every token.
    g, calls = math.log(1 - 10000.5 * 2**-24), 100
    inputs, states = one_head([0.0], beta=0, g=g), torch.rand(1, 1, WIDTH, WIDTH) + 1
    expected = states.double() * math.exp(g * calls)
    for _ in range(calls):
        kernels.kda_update(**inputs, states=states, slots=ints([0]))
    assert_close(states, expected, 1e-6)


@pytest.mark.parametrize(("g", "calls"), [(-3e-8, 1600), (-1e-6, 1600), (-1e-5, 10_000)])
def test_the_range_in_which_a_barely_decaying_state_keeps_its_bound(cpu_kernels, g, calls):
    inputs, states = one_head([0.0], beta=0, g=g), torch.linspace(1, 2, WIDTH**2).view(1, 1, WIDTH, WIDTH)
    expected, slots = states.double() * math.exp(g * calls), ints([0])
    for _ in range(calls):
        cpu_kernels.kda_update(**inputs, states=states, slots=slots)
    assert (states / expected - 1).abs().max() <= 1e-4


@pytest.mark.parametrize("call_length", [2, 7, 16])
def test_short_calls_do_not_add_up_the_rounding_of_their_decay(cpu_kernels, call_length):
    # Half way between two float32 numbers, so a rounded decay would be off by 3e-8 in every call.
    g = math.log(1 - 1000.5 * 2**-24) / call_length
    inputs, states = one_head([0.0] * call_length, beta=0, g=g), torch.rand(1, 1, WIDTH, WIDTH) + 1
    expected = states.double() * math.exp(g * call_length * 1000)
    for _ in range(1000):
        cpu_kernels.kda_update(**inputs, states=states, slots=ints([0]))
    assert_close(states, expected, 1e-5)


@pytest.mark.parametrize(("lower_bound", "expected"), [(-5, -2.5), (None, -math.log(2))])
def test_gate_formulas(ops, lower_bound, expected):
    g = ops.kda_gate(torch.zeros(1, 1, 1, 4), torch.zeros(1), torch.zeros(1, 4), lower_bound=lower_bound)
    assert_close(g, expected)


@pytest.mark.parametrize(("lower_bound", "expected"), [(-5, -4.5), (None, -2 * math.log(4))])
def test_gate_rate_is_inside_the_sigmoid_and_outside_the_softplus(ops, lower_bound, expected):
    raw, bias = torch.full((1, 1, 1), math.log(3) - 1), torch.ones(1)
    assert_close(ops.kda_gate(raw, torch.tensor([math.log(2)]), bias, lower_bound=lower_bound), expected)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("normalised", ["q", "k"])
@pytest.mark.parametrize(("size", "expected"), [(1e-3, 0.5**0.5), (0, 0.0)])
def test_norm_adds_epsilon_under_the_root(ops, tokens, normalised, size, expected):
    inputs = one_head([1.0] * tokens, beta=1, g=-3000)
    inputs[normalised] *= size
    assert_close(first_channel(ops.kda(**inputs, qk_l2norm=True)[0]), expected)


def test_default_scale_comes_from_the_key_width(ops):
    inputs = without(one_head([1.0], beta=1), "scale")
    assert_close(first_channel(ops.kda(**{**inputs, "v": inputs["v"][..., :4]})[0]), WIDTH**-0.5)


def test_state_is_key_by_value_in_prefill_and_decode(ops):
    inputs = one_head([0.0] * 65, beta=[1] + [0] * 64)
    inputs["v"][0, 0, 0, 1] = 1
    out, state = ops.kda(**inputs)
    decoded = ops.kda_update(**one_head([0.0], beta=0), states=state, slots=ints([0]))
    for row in (out[0, 64, 0], state[0, 0, 0], decoded[0, 0, 0]):
        assert_close(row, torch.eye(WIDTH)[1])


def test_neighbouring_value_heads_share_a_key_head(ops):
    grouped = kda_inputs((1, 9), heads=2, group=2)
    spelled_out = {**grouped, "q": grouped["q"][:, :, [0, 0, 1, 1]], "k": grouped["k"][:, :, [0, 0, 1, 1]]}
    assert_close(ops.kda(**grouped), exact("kda", spelled_out))


def test_padding_with_zero_beta_and_gate_leaves_the_state_alone(ops):
    inputs = one_head([1000, 1000, 2], beta=[0, 0, 0.5])
    assert_close(first_channel(ops.kda(**inputs)[0])[2], 1.0)
    inputs["g"][:, 2] = -math.log(2)
    out, _ = ops.kda(**inputs, initial_state=torch.full((1, 1, WIDTH, WIDTH), 8.0))
    assert_close(first_channel(out)[2], 3.0)


def test_packed_sequences_share_no_state(ops):
    out, _ = ops.kda(**one_head([7, 0], beta=[1, 0]), cu_seqlens=ints([0, 1, 2]))
    assert first_channel(out).tolist() == [7, 0]


def test_a_continuation_of_several_tokens_remembers(ops):
    _, state = ops.kda(**one_head([7], beta=1))
    assert_close(first_channel(ops.kda(**one_head([0, 0], beta=0), initial_state=state)[0]), 7.0)


@pytest.mark.parametrize("cut", [1, 2, 63, 64, 65])
def test_cutting_a_sequence_changes_nothing(ops, cut):
    inputs = kda_inputs((1, 130), heads=1, key_dim=WIDTH, value_dim=WIDTH)
    early, state = ops.kda(**tokens_of(inputs, slice(cut)))
    late, state = ops.kda(**tokens_of(inputs, slice(cut, None)), initial_state=state)
    assert_close((torch.cat([early, late], 1), state), exact("kda", inputs))


def test_the_reference_equals_the_chunk_form():
    inputs = widen(kda_inputs((1, 12), heads=1, key_dim=5, value_dim=7, state=True))
    q, k, v, g, beta = (inputs[name][0, :, 0] for name in ("q", "k", "v", "g", "beta"))
    start, total = inputs["initial_state"][0, 0], g.cumsum(0)
    between = (total[:, None] - total).exp()
    key_products, query_products = (torch.einsum("ic,jc,ijc->ij", x, k, between) for x in (k, q))
    system = torch.eye(12) + beta[:, None] * key_products.tril(-1)
    updates = torch.linalg.solve(system, beta[:, None] * (v - (k * total.exp()) @ start))
    out = (q * total.exp()) @ start + query_products.tril() @ updates
    state = total[-1].exp()[:, None] * start + (k * between[-1]).T @ updates
    assert_close(exact("kda", {**inputs, "scale": 1}), (out[None, :, None], state[None, None]))


def test_summary_of_one_token(ops):
    inputs = without(kda_inputs((1, 1), heads=1, key_dim=5, value_dim=7), "q")
    k, v, g, beta = (inputs[name][0, 0, 0].double() for name in ("k", "v", "g", "beta"))
    summary = ops.kda_summary(**inputs)
    assert_close(summary.transition[0, 0], (torch.eye(5) - beta * k.outer(k)) * g.exp())
    assert_close(summary.write[0, 0], beta * k.outer(v))


def test_summary_of_no_tokens_is_the_identity(ops):
    transition, write = ops.kda_summary(**without(kda_inputs((2, 0), value_dim=5), "q"))
    assert_same_bits((transition, write), (torch.eye(32).expand(2, 2, -1, -1), torch.zeros(2, 2, 32, 5)))


@pytest.mark.parametrize("per_head", [False, True])
def test_summary_maps_start_states_to_final_states(ops, dtype, per_head):
    inputs = kda_inputs([1, 0, 70], heads=1, group=2, dtype=dtype, gate=0.01, per_head=per_head, state=True)
    inputs["qk_l2norm"] = True
    summary = ops.check("kda_summary", without(inputs, "q", "initial_state"))
    tolerance = None if dtype is torch.float32 else 6e-3
    assert_close(summary.apply(inputs["initial_state"]), exact("kda", inputs)[1], tolerance)


def test_summaries_compose_in_order_and_associatively(ops):
    inputs = without(kda_inputs((2, 30), heads=1, gate=0.01), "q")
    first, second, third = (ops.kda_summary(**tokens_of(inputs, slice(n, n + 10))) for n in (0, 10, 20))
    whole = exact("kda_summary", inputs)
    assert_close(first.then(second).then(third), whole)
    assert_close(first.then(second.then(third)), whole)


def test_autocast_does_not_narrow_summaries():
    summary = Summary(torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 4))
    with torch.autocast("cpu"):
        composed = summary.then(summary)
    assert_same_bits(composed, summary.then(summary))
