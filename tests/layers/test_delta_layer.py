"""The delta mixer over each kind of state, and with parts that must be called."""

import copy

import pytest
import torch
from serving.tiny_hybrid import HIDDEN, TinyHybrid, gdn_layer, kda_layer
from support import assert_close

from hybridattn.mixers import CarriedState, delta_mixer

every_layer = pytest.mark.parametrize("make", [kda_layer, gdn_layer])


class Doubled(torch.nn.Module):
    """Wraps a convolution as an adapter does: its `weight` is not the whole story."""

    def __init__(self, conv, padding):
        super().__init__()
        self.base, self.weight = conv, conv.weight
        conv.padding = (padding,)

    def forward(self, x):
        return 2 * self.base(x)


def wrapped_and_merged(layer, how):
    merged = copy.deepcopy(layer)
    merged.conv1d.weight.detach().mul_(2)
    if how == "hook":
        layer.conv1d.register_forward_hook(lambda _module, _inputs, out: 2 * out)
    else:
        layer.conv1d = Doubled(layer.conv1d, 3 if how == "padded wrapper" else 0)
    return layer, merged


@every_layer
@pytest.mark.parametrize("how", ["hook", "wrapper", "padded wrapper"])
@pytest.mark.parametrize("bounds", [None, [0, 1, 1, 3, 12]])
def test_a_wrapped_convolution_counts_in_both_passes(make, how, bounds):
    layers = wrapped_and_merged(make(), how)
    x = torch.randn(2 if bounds is None else 1, 12, HIDDEN, requires_grad=True)
    outputs = [layer(x, cu_seqlens=bounds and torch.tensor(bounds)) for layer in layers]
    assert_close(*outputs)
    (dx, dw), (expected_dx, merged_dw) = (
        torch.autograd.grad(out.square().sum(), [x, layer.conv1d.weight])
        for out, layer in zip(outputs, layers)
    )
    assert_close((dx, dw), (expected_dx, 2 * merged_dw), 1e-4)


@every_layer
def test_a_wrapped_convolution_serves_from_reused_slots_and_takes_drafts_back(make):
    model, merged = (
        TinyHybrid(layer, dtype=torch.float32) for layer in wrapped_and_merged(make(), "wrapper")
    )
    merged.embedding = model.embedding
    cache = model.cache(max_sequences=2, max_drafts=2)
    model.serve(cache, [9] * 7)
    first, second = cache.add(), cache.add()
    model.feed(cache, {first: [1], second: [2, 3, 4, 5, 6]}, drafts={second: 2})
    cache.rollback({second: 1})
    outputs = model.feed(cache, {first: [7, 8], second: [9]})
    merged.expect_fresh(outputs[first], [1, 7, 8])
    merged.expect_fresh(outputs[second], [2, 3, 4, 5, 9])


def test_a_hook_on_the_forget_gate_or_a_projection_counts():
    layer, x = kda_layer(), torch.randn(1, 9, HIDDEN)
    merged = copy.deepcopy(layer).requires_grad_(False)
    merged.forget_gate.A_log += 3
    merged.v_proj.weight *= -1
    layer.forget_gate.register_forward_hook(lambda _module, _inputs, g: g * torch.e**3)
    layer.v_proj.register_forward_pre_hook(lambda _module, inputs: -inputs[0])
    assert_close(layer(x), merged(x))


class Recorder(CarriedState):
    def keep_inputs(self, streams):
        self.inputs = torch.cat(streams, 2)

    def keep_states(self, states):
        self.states = states


@every_layer
@pytest.mark.parametrize("stepped", [2, 9, 20])
def test_a_carried_state_resumes_after_any_of_its_stepped_tokens(make, stepped):
    layer, x = make(), torch.randn(2, 9, HIDDEN)

    def mix(x, state):
        return delta_mixer(layer._projections(x), layer._weights(), state)

    expected, kept = mix(x, CarriedState()), Recorder(stepped=stepped)
    assert_close(mix(x, kept), expected)
    assert len(kept.states) == min(stepped + 1, 9)
    for back in 1, 2:
        resumed = CarriedState(history=kept.inputs[:, -back - 3 : -back], state=kept.states[-back - 1])
        assert_close(mix(x[:, -back:], resumed), expected[:, -back:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_heads": 3}, ValueError, "no multiple of the 3 key_heads"),
        ({"value_dim": 0}, ValueError, "value_dim must be at least 1"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        gdn_layer(**options)
