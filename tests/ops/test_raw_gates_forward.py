"""The delta rule with a `RawGate` in place of `g`, and with `BetaLogits` in place of `beta`."""

import pytest
import torch
from op_cases import outcome, sample, with_raw_gates
from support import VIEWS, as_views, assert_close, assert_same_bits, kda_inputs, pool_inputs

from hybridattn import BetaLogits, RawGate

per_head_or_not = pytest.mark.parametrize("per_head", [False, True])


@per_head_or_not
@pytest.mark.interpret(dtype=[torch.float32], lower_bound=[-5.0])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_prompts_and_single_tokens(ops, dtype, per_head, lower_bound):
    inputs = kda_inputs(
        [1, 0, 35, 3], heads=1, group=3, key_dim=37, dtype=dtype, per_head=per_head, state=True
    )
    ops.check("kda", with_raw_gates(inputs, lower_bound=lower_bound))


@per_head_or_not
@pytest.mark.interpret(dtype=[torch.float32])
def test_a_pool(ops, dtype, per_head):
    inputs = pool_inputs("kda_update", [1, 20, 4, 1], [4, 0, 2, -1], dtype=dtype, per_head=per_head)
    ops.check_update("kda_update", with_raw_gates(inputs, limit=2))


@per_head_or_not
@pytest.mark.parametrize("biased", [False, True])
def test_a_raw_gate_gives_the_bits_of_kda_gate(cpu_kernels, dtype, per_head, biased):
    inputs = kda_inputs([1, 40, 7], key_dim=128, value_dim=200, dtype=dtype, per_head=per_head, state=True)
    gate = with_raw_gates(inputs)["g"]
    gate = gate if biased else gate._replace(dt_bias=None)
    computed = cpu_kernels.kda_gate(gate.raw, gate.a_log, gate.dt_bias)
    assert_same_bits(cpu_kernels.kda(**inputs | {"g": gate}), cpu_kernels.kda(**inputs | {"g": computed}))


@per_head_or_not
@pytest.mark.parametrize("style", VIEWS)
def test_views_equal_contiguous_copies(kernels, per_head, style):
    inputs = with_raw_gates(kda_inputs([1, 20], per_head=per_head))
    assert_same_bits(kernels.kda(**as_views(inputs, style)), kernels.kda(**inputs))


def test_summaries_take_them_too(ops):
    ops.check("kda_summary", with_raw_gates(sample("kda_summary")))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_minus_infinity_masks_a_token(kernels, lower_bound):
    inputs = with_raw_gates(kda_inputs([1, 20], heads=1, state=True), lower_bound=lower_bound)
    inputs["g"].raw.fill_(-torch.inf)
    inputs["beta"].logits.fill_(-torch.inf)
    assert_close(kernels.kda(**inputs)[1], inputs["initial_state"], 0)


@pytest.mark.parametrize("a_log", [88.5, 95.0, 200.0])
def test_a_rate_past_the_range_of_float32_saturates_the_gate(kernels, a_log):
    raw, a_log = torch.tensor([-3.0, 0.0, 2.0]).view(1, 3, 1), torch.tensor([a_log])
    assert (kernels.kda_gate(raw, a_log) < -1e36).all()
    assert_close(kernels.kda_gate(raw, a_log, lower_bound=-5).flatten(), torch.tensor([0, -2.5, -5]))


@pytest.mark.parametrize(
    ("argument", "spoil", "named"),
    [
        ("g", lambda g: g._replace(raw=g.raw[:, 1:]), "g.raw"),
        ("g", lambda g: RawGate(None, g.a_log), "g.raw"),
        ("g", lambda g: g._replace(a_log=g.a_log[1:]), "a_log"),
        ("g", lambda g: g._replace(dt_bias=g.dt_bias.flatten()), "dt_bias"),
        ("g", lambda g: g._replace(lower_bound=5.0), "lower_bound"),
        ("g", tuple, "g"),
        ("beta", lambda beta: BetaLogits(beta.logits.long()), "beta.logits"),
        ("beta", lambda beta: beta._replace(limit=2.5), "beta.limit"),
        ("beta", lambda beta: beta._replace(limit=None), "beta.limit"),
    ],
)
def test_a_bad_record_is_refused_by_name(ops, argument, spoil, named):
    inputs = with_raw_gates(sample("kda_update"))
    with pytest.raises((TypeError, ValueError), match=f"^{named} "):
        outcome(ops, "kda_update", {**inputs, argument: spoil(inputs[argument])})
