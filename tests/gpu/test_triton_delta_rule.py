"""What only the Triton delta rule has: its split into segments, its masks on unchecked values, its limits."""

from functools import cache

import pytest
import torch
from support import (
    VIEWS,
    assert_close,
    assert_same_bits,
    conv_inputs,
    copy_of,
    device_of,
    ints,
    kda_inputs,
    norm_inputs,
    pool_inputs,
    tokens_of,
    view_of,
    without,
)
from torch.nn.functional import normalize

import hybridattn
from hybridattn.backends.triton.device import Device
from hybridattn.ops.kda.triton import tiling as triton_tiling

SMALL = {"heads": 1, "key_dim": 16, "value_dim": 16}


@pytest.fixture
def short_segments(retune):
    """Splits sequences of 64 tokens or more into segments of 32."""
    choose = triton_tiling.choose_tiling
    shortened = cache(lambda *shape: choose(*shape)._replace(segment=32, shortest_split=64))
    retune(triton_tiling, "choose_tiling", shortened)


def lasting(lengths, **options):
    """Inputs whose first state still matters at the end, so that a lost or misplaced segment shows."""
    inputs = kda_inputs(lengths, **{**SMALL, "gate": 0.003, "state": True, **options})
    return {**inputs, "beta": 0.1 * inputs["beta"]}


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([31, 65, 2, 64], {}),
        ((2, 70), {"dtype": torch.float16, "group": 2, "per_head": True}),
        ((1, 97), {"key_dim": 40, "value_dim": 72}),
    ],
    ids=["packed", "rows", "several tiles"],
)
def test_split_sequences_and_their_gradients(ops, lengths, options):
    inputs = lasting(lengths, **options)
    ops.check("kda", inputs)
    ops.check_gradients("kda", inputs)


@pytest.mark.usefixtures("short_segments")
def test_split_summaries(ops):
    inputs = without(lasting((1, 70)), "q", "initial_state")
    ops.check("kda_summary", inputs)
    ops.check_gradients("kda_summary", inputs)


@pytest.mark.usefixtures("short_segments")
def test_split_sequences_in_a_pool(ops):
    inputs = pool_inputs("kda_update", [70, 64, 66], [2, -1, 0], group=1, gate=0.003)
    inputs["fresh"], inputs["save_slots"] = torch.tensor([False, False, True]), torch.full((1, 200), -1)
    inputs["save_slots"][0, [31, 40, 41, 199]] = torch.tensor([1, 5, 4, 3])
    ops.check_update("kda_update", inputs)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("length", [63, 70])
def test_a_sequence_is_split_by_its_own_length(ops, length):
    inputs = lasting([37, length])
    out, states = ops.kda(**inputs)
    alone = {**tokens_of(inputs, slice(37, None)), "cu_seqlens": None}
    alone["initial_state"] = inputs["initial_state"][1:]
    assert_same_bits(ops.kda(**alone), (out[:, 37:], states[1:]))


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_the_scans_of_hopper_and_of_other_cards(ops, retune, stacked, per_head):
    choose = triton_tiling.choose_tiling
    retune(triton_tiling, "choose_tiling", lambda *shape: choose(*shape)._replace(stacked=stacked))
    ops.check("kda", lasting([70, 9], dtype=torch.float16, key_dim=40, value_dim=72, per_head=per_head))


def test_only_few_heads_are_split():
    segments = [
        triton_tiling.choose_tiling(heads, 128, heads, 128, torch.bfloat16, Device(90, 227 * 1024)).segment
        for heads in (4, 16, 32, 64)
    ]
    assert segments == [1024, 1024, 0, 0]


@pytest.mark.parametrize(("beta", "g"), [(1, 0), (1.99, -0.01)])
@pytest.mark.parametrize("per_head", [False, True])
def test_bfloat16_on_nearly_equal_keys(ops, beta, g, per_head):
    # The shared suite leaves bfloat16 out in the interpreter, but these kernels widen their operands there.
    inputs = kda_inputs((1, 100), heads=1, dtype=torch.bfloat16, per_head=per_head, state=True)
    inputs["k"][:] = normalize(torch.randn(32) + 0.01 * torch.randn(100, 1, 32), dim=-1) * 0.995
    inputs["beta"][:], inputs["g"][:] = beta, g
    assert_close(ops.check("kda", inputs)[1], ops.kda(**{**inputs, **as_float32(inputs)})[1], 5e-4)
    ops.check_gradients("kda", inputs)


@pytest.mark.parametrize("per_head", [False, True])
def test_one_key_reflected_again_and_again(ops, per_head):
    """With beta 2 nothing fades, so overlaps that all came out a little small would add up."""
    inputs = kda_inputs((1, 2048), **SMALL, dtype=torch.bfloat16, per_head=per_head) | {"qk_l2norm": True}
    inputs["k"][:], inputs["beta"][:], inputs["g"][:] = torch.randn(16), 2, -1e-5
    ops.check("kda", inputs)


@pytest.mark.parametrize(("beta", "state"), [(0.5, 0), (1, 30)])
def test_gradients_that_mostly_cancel(ops, beta, state):
    """Where queries and keys are all alike, states rounded to bfloat16 would give errors of 1e-2."""
    inputs = kda_inputs((1, 96), heads=1, dtype=torch.float16, state=True)
    inputs["q"][:], inputs["k"][:] = torch.randn(32) + 0.01 * torch.randn(2, 1, 96, 1, 32)
    inputs["beta"][:], inputs["g"][:] = beta, -0.01
    inputs["initial_state"] *= state
    ops.check_gradients("kda", {**inputs, "qk_l2norm": True}, through=[0])


@pytest.mark.parametrize("gate", [-5.0, -5.4, -7.0, -20.0])
@pytest.mark.parametrize("size", [1.0, 1e-12, 1e-30, 1e36])
def test_blocks_that_decay_to_the_end_of_float32(ops, gate, size):
    """Around -5.3 a token, or sooner for small queries, a block's last tokens need the cuts."""
    inputs = kda_inputs((1, 40), **SMALL, dtype=torch.bfloat16, state=True)
    inputs["g"][..., 1:], inputs["q"] = gate, inputs["q"] * size
    ops.check("kda", inputs)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("first", [5, 15, 16, 27])
def test_later_strong_gates_change_no_earlier_bits(ops, per_head, first):
    inputs = kda_inputs((1, 40), heads=1, dtype=torch.float16, per_head=per_head, state=True)
    before = ops.kda(**inputs)[0]
    inputs["g"][:, first:] = -200
    assert_same_bits(ops.check("kda", inputs)[0][:, :first], before[:, :first])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("keys", "values"), [(1e17, 1e36), (1e17, 1e-30), (1e-15, 1)])
def test_one_gate_a_head_keeps_products_in_range_until_their_factors(ops, dtype, keys, values):
    inputs = kda_inputs((1, 40), heads=1, group=2, dtype=dtype, per_head=True, state=True)
    sizes = {"q": keys, "k": keys, "v": values, "initial_state": values}
    ops.check(
        "kda", inputs | {name: inputs[name] * size for name, size in sizes.items()} | {"qk_l2norm": True}
    )


@pytest.mark.parametrize("style", [*VIEWS, "transposed"])
def test_no_pool_is_copied(ops, style):
    inputs = pool_inputs("kda_update", [1, 20], [2, 0])
    inputs = {name: x.to(device_of("triton")) if torch.is_tensor(x) else x for name, x in inputs.items()}
    pool = inputs["states"]
    inputs["states"] = pool.mT.contiguous().mT if style == "transposed" else view_of(pool, style)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        hybridattn.kda_update(**inputs, backend="triton")
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert list(pool.shape) not in copied


def as_float32(inputs):
    return {name: inputs[name].float() for name in "qkv"}


@pytest.mark.parametrize(("name", "pool"), [("kda_update", "states"), ("causal_conv1d_update", "histories")])
@pytest.mark.usefixtures("unchecked")
def test_unchecked_slots_and_bounds_stay_inside_their_tensors(ops, name, pool):
    wild = pool_inputs(name, [2, 12, 1, 12], [4, 5, -7, 0], pool_size=6)
    wild["save_slots"] = torch.full((1, 27), 4)
    tame = {**copy_of(wild), "slots": ints([-1, -1, -1, 0]), "save_slots": torch.full((1, 27), -1)}
    wild["cu_seqlens"][[0, -1]] = ints([-5, 10**6])
    memory = wild[pool]
    outputs = [getattr(ops, name)(**{**inputs, pool: inputs[pool][:4]}) for inputs in (wild, tame)]
    assert_same_bits((outputs[0], memory), (outputs[1], tame[pool]))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("kda", lambda: kda_inputs((1, 1), key_dim=513), "k has 513 channels"),
        ("causal_conv1d", lambda: conv_inputs((1, 1), taps=65), "weight has 65 taps"),
        ("gated_rms_norm", lambda: norm_inputs((1, 2**16 + 1)), "x has 65537 channels"),
    ],
)
def test_sizes_past_the_limits_are_refused(ops, name, make, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(**make())


def test_the_longest_filter(ops):
    ops.check("causal_conv1d", conv_inputs([66], channels=3, taps=64, history=True))
