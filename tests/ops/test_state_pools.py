"""`kda_update` and `causal_conv1d_update`, which advance pools of states in place."""

import math

import pytest
import torch
from support import (
    POOLS,
    TOKEN_INPUTS,
    TOLERANCE,
    VIEWS,
    as_views,
    assert_close,
    assert_same_bits,
    conv_inputs,
    copy_of,
    exact,
    ints,
    kda_inputs,
    pool_inputs,
    tokens_of,
    view_of,
    without,
)

each_op = pytest.mark.parametrize("name", POOLS)


def run_without_pool(name, inputs, start):
    """The exact output and final states, from the op that takes its start states as an argument."""
    tokens = without(inputs, POOLS[name], "slots", "fresh", "save_slots")
    if name == "kda_update":
        return exact("kda", {**tokens, "initial_state": start})
    return exact("causal_conv1d", {**tokens, "history": start})


@each_op
@pytest.mark.interpret(lengths=[(3, 1), [1, 70, 2], [0, 5, 0]])
@pytest.mark.parametrize("lengths", [(3, 1), (3, 4), [1, 70, 2], [0, 5, 0]], ids=str)
def test_each_sequence_advances_its_own_slot_and_nothing_else(ops, name, dtype, lengths):
    inputs = pool_inputs(name, lengths, [4, 0, 2], dtype=dtype)
    pool, before = inputs[POOLS[name]], copy_of(inputs)
    expected = run_without_pool(name, inputs, pool[[4, 0, 2]])
    out = getattr(ops, name)(**inputs)
    assert out.dtype is dtype
    assert_close((out, pool[[4, 0, 2]]), expected, TOLERANCE[dtype])
    before[POOLS[name]][[4, 0, 2]] = pool[[4, 0, 2]]
    assert_same_bits(inputs, before)


@each_op
@pytest.mark.parametrize("tokens", [1, 40])
def test_padding_rows_yield_zeros_and_write_nothing(ops, name, tokens):
    inputs = pool_inputs(name, (3, tokens), [0, -1, -1])
    for token_input in inputs.keys() & TOKEN_INPUTS:
        inputs[token_input][1:] = torch.nan
    inputs["fresh"], inputs["save_slots"] = torch.tensor([False, True, False]), torch.full((3, tokens), -1)
    inputs["save_slots"][2, 0] = 3
    pool = inputs[POOLS[name]]
    before = pool.clone()
    out = getattr(ops, name)(**inputs)
    assert (out[1:] == 0).all() and out.isfinite().all()
    assert pool[0].isfinite().all() and not pool[0].equal(before[0])
    assert_same_bits(pool[1:], before[1:])


@each_op
@pytest.mark.parametrize("flag_dtype", [torch.bool, torch.int32, torch.int64], ids=str)
def test_fresh_sequences_ignore_what_their_slots_held(ops, name, flag_dtype):
    inputs = pool_inputs(name, [1, 40, 0, 2], [3, 2, 1, 0])
    pool = inputs[POOLS[name]]
    start = pool[[3, 2, 1, 0]]
    start[:3], pool[1:4] = 0, torch.nan
    out = getattr(ops, name)(**inputs, fresh=torch.tensor([1, 256, -1, 0]).to(flag_dtype))
    assert_close((out, pool[[3, 2, 1, 0]]), run_without_pool(name, inputs, start))


@each_op
@pytest.mark.parametrize(("tokens", "saved"), [(1, [0]), (4, [0, 1, 2, 3]), (70, [0, 16, 63, 68])], ids=str)
def test_save_slots_receive_the_state_after_their_token(ops, name, tokens, saved):
    inputs = pool_inputs(name, (1, tokens), [5])
    pool, start = inputs[POOLS[name]], inputs[POOLS[name]][5:].clone()
    save_slots = torch.full((1, tokens), -1)
    save_slots[0, saved] = torch.arange(len(saved))
    out = getattr(ops, name)(**inputs, save_slots=save_slots)
    assert_close((out, pool[5:]), run_without_pool(name, inputs, start))
    for slot, token in enumerate(saved):
        assert_close(pool[slot], run_without_pool(name, tokens_of(inputs, slice(token + 1)), start)[1][0])


@each_op
def test_save_slots_in_a_packed_batch(kernels, name):
    inputs = {**pool_inputs(name, [2, 0, 3], [1, 2, 0]), "save_slots": ints([[5, -1, -1, 3, 4]])}
    kernels.check_update(name, {**inputs, "fresh": torch.tensor([True, False, False])})


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_decoding_resumes_from_the_last_accepted_draft_token(ops, kept):
    keys, states = torch.eye(16)[:4].view(1, 4, 1, 16), torch.zeros(5, 1, 16, 16)
    values = torch.arange(1.0, 5).view(1, 4, 1, 1).expand(1, 4, 1, 16)
    zeros = torch.zeros(1, 4, 1)
    ops.kda_update(keys, keys, values, zeros, zeros + 1, states, ints([4]), save_slots=ints([[0, 1, 2, 3]]))
    out = ops.kda_update(keys, keys, values, zeros, zeros, states, ints([kept - 1]), scale=1)
    assert out[0, :, 0, 0].tolist() == [1, 2, 3, 4][:kept] + [0] * (4 - kept)


def test_one_call_decays_the_state_once(ops):
    inputs, states = kda_inputs((1, 1), heads=1, key_dim=7, value_dim=9), torch.ones(1, 1, 7, 9)
    inputs["g"][:], inputs["beta"][:] = -math.log(2), 0
    ops.kda_update(**inputs, states=states, slots=ints([0]))
    assert_close(states, 0.5)


@each_op
def test_token_by_token_equals_one_call(ops, name):
    inputs = pool_inputs(name, (2, ops.size(70, 6)), [3, 1])
    pool = inputs[POOLS[name]]
    expected = run_without_pool(name, inputs, pool[[3, 1]])
    steps = [getattr(ops, name)(**tokens_of(inputs, slice(t, t + 1))) for t in range(expected[0].shape[1])]
    assert_close((torch.cat(steps, 1), pool[[3, 1]]), expected)


@each_op
@pytest.mark.parametrize("style", VIEWS)
def test_a_strided_pool_is_written_in_place_and_its_gaps_survive(ops, name, style):
    inputs = pool_inputs(name, [1, 20], [2, 0])
    inputs.update(fresh=torch.tensor([False, True]), save_slots=ints([[4] + [-1] * 20]))
    views = as_views(inputs, style)
    assert_same_bits(getattr(ops, name)(**views), getattr(ops, name)(**inputs))
    assert_same_bits(views[POOLS[name]]._base, view_of(inputs[POOLS[name]], style)._base)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(128, 128), (32, 80), (48, 24)])
@pytest.mark.parametrize("lengths", [[1], [1, 1, 2, 3, 7, 16, 40, 0]], ids=str)
def test_a_pool_stored_as_values_by_keys_gives_the_same_bits(kernels, lengths, key_dim, value_dim):
    slots = list(range(len(lengths)))
    inputs = pool_inputs("kda_update", lengths, slots, pool_size=10, key_dim=key_dim, value_dim=value_dim)
    inputs.update(fresh=ints(slots) == 1, save_slots=torch.full((1, sum(lengths)), -1))
    inputs["save_slots"][0, min(8, sum(lengths) - 1)] = 9
    transposed = {**inputs, "states": inputs["states"].mT.contiguous().mT}
    assert_same_bits(kernels.kda_update(**transposed), kernels.kda_update(**inputs))
    assert_same_bits(transposed["states"], inputs["states"])


@each_op
@pytest.mark.parametrize("lengths", [(0, 1), []], ids=str)
def test_an_empty_batch(ops, name, lengths):
    inputs = pool_inputs(name, lengths, [])
    before = copy_of(inputs)
    assert getattr(ops, name)(**inputs).numel() == 0
    assert_same_bits(inputs, before)


def test_decode_at_kimi_linear_widths(kernels, dtype):
    widths = {"heads": kernels.size(32, 2), "key_dim": 128, "value_dim": 128}
    inputs = pool_inputs("kda_update", (2, 1), [1, 0], dtype=dtype, **widths)
    kernels.check_update("kda_update", {**inputs, "qk_l2norm": True})


def test_float32_histories_serve_narrower_inputs(kernels, dtype):
    inputs = pool_inputs("causal_conv1d_update", [1, 5], [1, 0], dtype=dtype)
    kernels.check_update("causal_conv1d_update", {**inputs, "histories": inputs["histories"].float()})


@pytest.mark.parametrize("taps", [4, 3])
def test_convolutions_long_enough_to_be_shared_among_workers(cpu_kernels, taps):
    lengths = [513, 0, 1024, 2, 1539, 600]
    inputs = without(conv_inputs(lengths, channels=40, taps=taps), "history")
    save_slots = torch.full((1, sum(lengths)), -1)
    save_slots[0, [511, 512, 1025, 2565]] = torch.arange(5, 9)
    pool = {"histories": torch.randn(9, taps - 1, 40), "slots": ints([4, 3, 2, 1, 0, -1])}
    cpu_kernels.check_update("causal_conv1d_update", inputs | pool | {"save_slots": save_slots})


def test_packed_convolutions_share_no_history(ops):
    x, weight = torch.tensor([7.0, 1, 2]).view(1, 3, 1), torch.ones(1, 3)
    out, history = ops.causal_conv1d(x, weight, activation=None, cu_seqlens=ints([0, 1, 3]))
    assert (out.flatten().tolist(), history[..., 0].tolist()) == ([7, 1, 3], [[0, 7], [1, 2]])


def test_convolution_equals_pytorch(ops):
    inputs = conv_inputs((2, 9))
    x, weight, bias = (inputs[name].double() for name in ("x", "weight", "bias"))
    expected = torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=24)[..., :9].mT
    assert_close(ops.causal_conv1d(**inputs)[0], torch.nn.functional.silu(expected))
