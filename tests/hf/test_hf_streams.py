"""Hyper-connections and the grouped norms of models with several residual streams."""

import copy

import pytest
import torch
from hf_models import assert_same, build, build_pair, kernels_used, prompts
from support import relative_error
from torch import nn

import hybridattn

KERNELS = {
    "deepseek_v4": "merge_streams",
    "glm5_next": "merge_streams",
    "hy_v4": "merge_streams",
    "qwen4": "gated_mean",
    "qwen4_exp": "gated_mean",
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def connections_of(model):
    return [x for x in model.modules() if hasattr(x, "input_norm") or hasattr(x, "hc_norm")]


def lively(name, **fields):
    """The usual start leaves every stream with nearly the same weight."""
    model = build(name, **fields)
    for connection in connections_of(model):
        for parameter in connection.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


@pytest.mark.parametrize(("name", "kernel"), KERNELS.items())
def test_every_connection_runs_on_a_kernel_and_equals_stock(name, kernel):
    stock = lively(name)
    patched, ids = hybridattn.patch(copy.deepcopy(stock)), prompts()
    rows = [row for row in hybridattn.patch_report(patched) if row.kind == "streams" and row.patched]
    assert len(rows) == len(connections_of(stock))
    assert kernel in kernels_used(patched)
    assert_same(patched(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("name", KERNELS)
def test_bfloat16_keeps_stocks_dtypes_and_accuracy(name):
    stock = connections_of(lively(name, dtype=torch.bfloat16))[0]
    model = hybridattn.patch(build(name, dtype=torch.bfloat16))
    patched, exact = connections_of(model)[0], copy.deepcopy(stock).float()
    patched.load_state_dict(stock.state_dict())
    x = torch.randn(2, 30, *((stock.hc_mult, 64) if hasattr(stock, "hc_mult") else (128,))).bfloat16()
    for ours, theirs, expected in zip(patched(x), stock(x), exact(x.float()), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert relative_error(ours, expected) <= 1.05 * relative_error(theirs, expected) + 1e-6


def double(_module, _inputs, output):
    return 2 * output


CHANGES = [
    ("deepseek_v4", lambda x: x.input_norm.register_forward_hook(double)),
    ("deepseek_v4", lambda x: setattr(x, "input_norm", nn.Identity())),
    ("deepseek_v4", lambda x: setattr(x.input_norm, "variance_epsilon", 0.5)),
    ("deepseek_v4", lambda x: setattr(x, "hc_eps", 0.2)),
    ("deepseek_v4", lambda x: setattr(x, "hc_eps", torch.tensor(0.2))),
    ("deepseek_v4", lambda x: setattr(x, "hc_sinkhorn_iters", 9)),
    ("deepseek_v4", lambda x: setattr(x, "fn", nn.Parameter(2 * x.fn.T.contiguous().T))),
    ("hy_v4", lambda x: setattr(x, "hc_post_magnitude", 0.7)),
    ("qwen4", lambda x: x.input_mix_weight_up.register_forward_hook(double)),
    ("qwen4", lambda x: setattr(x.hc_norm, "group_size", 32)),
    ("qwen4", lambda x: setattr(x.hc_norm, "group_size", None)),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_a_change_after_patching_is_honoured(name, change):
    stock = lively(name)
    patched, ids = hybridattn.patch(copy.deepcopy(stock)), prompts()
    before = patched(ids).logits
    for model in (stock, patched):
        change(connections_of(model)[2])  # The first one's streams are all alike.
    assert relative_error(stock(ids).logits, before) > 1e-4
    assert_same(patched(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("name", ["deepseek_v4", "qwen4"])
def test_a_connection_can_be_trained_alone(name):
    gradients, ids = [], prompts()
    for model in build_pair(name):
        trained = connections_of(model.requires_grad_(False))[2].requires_grad_()
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in trained.parameters()]))
    assert relative_error(*gradients) < 1e-4


def test_deepseek_v4_leaves_what_a_hook_has_kept_unrotated():
    kept, ids = [], prompts()
    for model in build_pair("deepseek_v4"):
        norm = model.model.layers[0].self_attn.q_b_norm
        norm.register_forward_hook(lambda _module, _inputs, out: kept.append(out))
        model(ids)
    theirs, ours = kept
    assert_same(ours.flatten().sort().values, theirs.flatten().sort().values)
