"""Whatever the kernels cannot follow runs as stock, and the user is told once."""

import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_models import assert_same, build, build_pair, kernels_used, padding, prompts, reasons, shared_pair
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hybridattn

pytestmark = pytest.mark.filterwarnings("ignore:hybridattn. this")
DENSE = {"mlp_layer_types": ["dense", "dense"]}


def on_embeddings(model, **inputs):
    return lambda x: model(inputs_embeds=x, use_cache=False, **inputs).logits


def tangent_by_dual_numbers(run, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.flip(1)))).tangent


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


class RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.bfloat16().float() if op is torch.ops.aten.mm.default else result


def under(mode):
    def transform(run, x):
        with mode():
            return run(x)

    return transform


def flops(run, x):
    with FlopCounterMode(display=False) as counter:
        run(x)
    return counter.get_total_flops()


TRANSFORMS = {
    "jvp": lambda run, x: torch.func.jvp(run, (x,), (x.flip(1),))[1],
    "dual numbers": tangent_by_dual_numbers,
    "grad": lambda run, x: torch.func.grad(lambda x: run(x).square().mean())(x),
    "vmap": lambda run, x: torch.vmap(run)(torch.stack([x, -x])),
    "make_fx": lambda run, x: make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(x)(-x),
    "flops": flops,
    "function mode": under(Doubling),
    "dispatch mode": under(RoundedProducts),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("name", "overrides"), [("qwen3_5", {}), ("youtu", {})])
def test_transforms_tracers_and_modes_see_the_stock_model(name, overrides, transform):
    x, results = torch.randn(1, 5, 64), []
    for model in build_pair(name, attn_implementation="eager", **overrides):
        inputs = {"position_ids": torch.arange(5)[None], "attention_mask": None}
        results.append(TRANSFORMS[transform](on_embeddings(model.requires_grad_(False), **inputs), x))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_an_exported_model_is_the_stock_one(tracer):
    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            return self.model(ids, attention_mask=mask, use_cache=False).logits

    stock, patched = (Logits(x) for x in build_pair("youtu", num_hidden_layers=1))
    ids = prompts()
    example = ids, padding(ids, slice(2))
    traced = (
        torch.jit.trace(patched, example)
        if tracer == "jit"
        else torch.export.export(patched, example).module()
    )
    assert (
        "hybridattn::" not in str(traced.inlined_graph)
        if tracer == "jit"
        else "ops.hybridattn" not in traced.code
    )
    mask = padding(ids, slice(7))
    assert_same(traced(ids.flip(1), mask), stock(ids.flip(1), mask))


def test_a_mode_that_begins_inside_a_pass_is_seen():
    results = []
    for model in build_pair("kimi_linear", **DENSE):
        mode, layer = Doubling(), model.model.layers[1]
        layer.register_forward_pre_hook(lambda *_, mode=mode: (mode.__enter__(), None)[1])
        layer.register_forward_hook(lambda *_, mode=mode: mode.__exit__(None, None, None))
        results.append(model(prompts(), attention_mask=padding(prompts(), slice(4))).logits)
    assert_same(results[1], results[0])


def halved(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, query / 2, *args, **kwargs)


def register_attention(model, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "halved", halved)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "halved", sdpa_mask)
    model.set_attn_implementation("halved")


def replace_sdpa(model, monkeypatch):
    original = torch._C._nn.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *a, **k: original(q / 2, *a, **k))


def replace_eager(model, monkeypatch):
    model.set_attn_implementation("eager")
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setattr(modeling, "eager_attention_forward", halved)


def replace_mask_maker(model, monkeypatch):
    def even_keys(**options):
        mask = sdpa_mask(**options | {"allow_is_causal_skip": False})
        return mask & (torch.arange(mask.shape[-1]) % 2 == 0)

    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", even_keys)


def edit_the_mask_in_a_hook(model, monkeypatch):
    def hide_first_key(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 8:, 6] = False
        return args, kwargs | {"attention_mask": mask}

    model.model.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)


SETTINGS = {
    "registered function": register_attention,
    "replaced sdpa entry": lambda _, patcher: patcher.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved
    ),
    "replaced sdpa": replace_sdpa,
    "replaced eager": replace_eager,
    "replaced mask maker": replace_mask_maker,
    "mask edited by a hook": edit_the_mask_in_a_hook,
    "config not causal": lambda model, _: setattr(model.config, "is_causal", False),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5"])
@torch.no_grad()
def test_attention_settings_are_honoured(name, setting, monkeypatch):
    stock, patched = build_pair(name)
    ids = prompts()
    mask = padding(ids, slice(4))
    plain = stock(ids, attention_mask=mask).logits
    for model in (stock, patched):
        SETTINGS[setting](model, monkeypatch)
    expected = stock(ids, attention_mask=mask).logits
    assert (expected - plain)[mask.bool()].abs().max() > 1e-2
    assert_same(patched(ids, attention_mask=mask).logits, expected)


@pytest.mark.parametrize("name", ["youtu", "qwen3_5"])
@torch.no_grad()
def test_a_layer_that_is_not_causal(name):
    stock, patched = build_pair(name)
    for model in (stock, patched):
        model.model.layers[1].self_attn.is_causal = False
    assert_same(patched(prompts()).logits, stock(prompts()).logits)


@pytest.mark.parametrize("function", ["torch_chunk_gated_delta_rule", "causal_conv1d_forward"])
@torch.no_grad()
def test_a_replaced_function_of_the_delta_layer_is_called(function, monkeypatch):
    stock, patched = shared_pair("qwen3_5")
    modeling = sys.modules[type(stock).__module__]
    original = getattr(modeling, function)
    monkeypatch.setattr(modeling, function, lambda a, b, *rest, **options: original(a, -b, *rest, **options))
    assert_same(patched(prompts()).logits, stock(prompts()).logits)
    assert reasons(patched)["Gated DeltaNet"] == f"{function} has been replaced"


@torch.no_grad()
def test_global_hooks_see_every_module():
    def calls(model):
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(
            lambda x, *_: seen.append(type(x).__name__)
        ):
            model(prompts())
        return {name: seen.count(name) for name in seen if "Kimi" in name or name == "Linear"}

    stock, patched = shared_pair("kimi_linear")
    assert calls(patched) == calls(stock)


@torch.no_grad()
def test_an_unknown_keyword_falls_back_and_is_told_once():
    stock, patched = build_pair("kimi_linear")
    inputs = {"attention_mask": padding(prompts(), slice(4)), "cp_context": object()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patched(prompts())
        assert not caught
        for _ in range(2):
            assert_same(patched(prompts(), **inputs).logits, stock(prompts(), **inputs).logits)
    assert [str(x.message) for x in caught] == [
        "hybridattn: this KDA layer runs as stock, because it was called with cp_context, "
        "which the kernels do not know"
    ]
    assert not {"kda", "attend"} & kernels_used(patched, **inputs)


def test_an_unsupported_gpu_is_a_reason(monkeypatch):
    from hybridattn.hf import allowed

    monkeypatch.setattr(allowed, "why_unsupported", lambda device: f"{device} is too old")
    with torch._subclasses.FakeTensorMode():
        weight = torch.empty(2, device="cuda")
    assert allowed.placement_obstacle(weight) == "cuda:0 is too old"


@pytest.mark.parametrize("child", ["q_proj", "conv1d", "kv_b_proj", "o_norm"])
@torch.no_grad()
def test_a_freed_weight_raises(child):
    model = hybridattn.patch(build("kimi_linear"))
    next(x for name, x in model.named_modules() if name.endswith(child)).weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        model(prompts(1, 1))


@pytest.mark.parametrize("autocast_first", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@torch.no_grad()
def test_autocast_may_change_between_steps(name, autocast_first):
    stock, patched = shared_pair(name)
    ids, results = prompts(), []
    for model in (stock, patched):
        cache, logits = None, []
        for n, piece in enumerate(ids.split([17, 1, 1, 3], 1)):
            with torch.autocast("cpu", torch.bfloat16, enabled=(n == 0) == autocast_first):
                output = model(piece, cache=cache)
            cache = output.cache
            logits.append(output.logits.float())
        results.append(torch.cat(logits[1:], 1))
    exact = stock(ids).logits[:, 17:]
    assert (results[1] - exact).norm() < 1.5 * (results[0] - exact).norm()
