"""Adapters, quantisers, sharding and hooks keep the attention kernels, before or after `patch`."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from hf_models import assert_same, assert_same_text, build, build_pair, kernels_used, prompts, reasons
from support import ops_called, relative_error
from torch import nn

import hybridattn
from hybridattn.mixers import derived
from hybridattn.mixers.derived import DerivedMatrix

WIDTHS = {"kv_lora_rank": 64, "v_head_dim": 16}  # which 4-bit kernels take
SMALL = {"mlp_layer_types": ["dense", "dense"], "first_k_dense_replace": 2, **WIDTHS}


def lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def each_projection(model, name="kv_b_proj"):
    return [(layer, getattr(layer, name)) for layer in model.modules() if name in layer._modules]


def qlora(model):
    import bitsandbytes

    for layer, projection in each_projection(model):
        quantised = bitsandbytes.nn.Linear4bit(*projection.weight.shape[::-1], bias=False, quant_type="nf4")
        quantised.load_state_dict(projection.state_dict())
        # Its fast kernel would round a float32 model's activations, on some CPUs only.
        quantised.support_avx512bf16_for_cpu &= projection.weight.dtype is torch.bfloat16
        layer.kv_b_proj = quantised.to("cpu")
    model.is_loaded_in_4bit = True
    return lora(model)


def with_torchao(model, config="Int8WeightOnlyConfig"):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, config)())
    assert all(type(x.weight) is not nn.Parameter for _, x in each_projection(model))
    return model


def compressed(model):
    from compressed_tensors import ModelCompressor, quantization

    weights = quantization.QuantizationArgs(num_bits=4, strategy="channel")
    scheme = quantization.QuantizationScheme(targets=["re:.*kv_b_proj"], weights=weights)
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"all": scheme})
    )
    for _, projection in each_projection(model):
        projection.weight_scale.data = projection.weight.abs().amax(1, keepdim=True) / 7
        projection.weight_zero_point.data.zero_()
    ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized").compress_model(model)
    assert not any(hasattr(x, "weight") for _, x in each_projection(model))
    return model


def hooked(model, name, hook):
    for _, module in each_projection(model, name):
        module.register_forward_hook(hook)
    return model


WRAPPERS = {
    "LoRA": lora,
    "DoRA": lambda model: lora(model, use_dora=True),
    "LoRA with a bias": lambda model: lora(model, lora_bias=True),
    "QLoRA": qlora,
    "torchao": with_torchao,
    "torchao FP8": lambda model: with_torchao(model, "Float8WeightOnlyConfig"),
    "compressed-tensors": compressed,
    "hook on kv_b_proj": lambda model: hooked(model, "kv_b_proj", lambda _, __, out: out.tanh()),
    "hook on conv1d": lambda model: hooked(model, "conv1d", lambda _, __, out: 2 * out),
}


@pytest.mark.filterwarnings("ignore", "error:hybridattn")
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("name", "wrapper"),
    [*(("kimi_linear", x) for x in WRAPPERS), *(("deepseek_v32", x) for x in ("LoRA", "hook on kv_b_proj"))],
)
@torch.no_grad()
def test_wrapped_models_match_stock_on_the_kernels(name, wrapper, patch_first):
    wrap, model = WRAPPERS[wrapper], build(name, **SMALL)
    stock = wrap(copy.deepcopy(model))
    patched = wrap(hybridattn.patch(model)) if patch_first else hybridattn.patch(wrap(model))
    assert set(reasons(patched).values()) == {None}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hybridattn")
        assert_same_text(patched, stock)
    assert kernels_used(patched) >= {"attend", "kda" if name == "kimi_linear" else "index_topk"}


def rows_given_to(projection, run, monkeypatch):
    """How many rows each call of a wrapper is given. A hook would itself change the answer."""
    counts, forward = [], type(projection).forward

    def counting(module, x):
        counts.extend([x[..., 0].numel()] if module is projection else [])
        return forward(module, x)

    with monkeypatch.context() as context:
        context.setattr(type(projection), "forward", counting)
        run()
    return counts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrapper", ["LoRA", "DoRA", "QLoRA", "torchao"])
@torch.no_grad()
def test_decoding_does_not_expand_the_cache(wrapper, dtype, monkeypatch):
    model = hybridattn.patch(WRAPPERS[wrapper](build("youtu", dtype, num_hidden_layers=1, **WIDTHS)))
    cache = model(prompts()).cache
    projection, step = each_projection(model)[0][1], lambda: model(prompts(tokens=1), cache=cache)
    step()
    with monkeypatch.context() as context:
        context.setattr(derived, "_derive", lambda *_: pytest.fail("the matrix was derived again"))
        step()
    # Counting swaps our LoRA kernel for PEFT's code. Its last bits differ, so the matrix is derived anew.
    rows_given_to(projection, step, monkeypatch)
    assert rows_given_to(projection, step, monkeypatch) == [1]


def second_adapter(model):
    torch.manual_seed(1)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False))
    model.set_adapter("second")


CHANGES = {
    "switched": second_adapter,
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "rescaled": lambda model: each_projection(model)[0][1].scale_layer(0.5),
    "edited through .data": lambda model: (
        each_projection(model)[0][1].lora_B["default"].weight.data.mul_(1.01)
    ),
    "one weight edited": lambda model: each_projection(model)[0][1].base_layer.weight.data[20, 3].add_(0.1),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_derived_matrix_is_never_stale(change):
    stock, patched = (lora(model) for model in build_pair("youtu"))
    assert_same_text(patched, stock)
    for model in (stock, patched):
        CHANGES[change](model)
    assert_same_text(patched, stock)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_adapters_train_as_on_stock(name, dropout):
    models, gradients = [lora(x, lora_dropout=dropout).train() for x in build_pair(name, **SMALL)], []
    for model in models:
        for module in model.modules():  # Patched layers call their projections in another order.
            if (
                dropout
                and "lora_dropout" in module._modules
                and module not in dict(each_projection(model)).values()
            ):
                module.eval()
        torch.manual_seed(0)
        model(prompts(), labels=prompts()).loss.backward()
        gradients.append(
            torch.cat(
                [
                    x.grad.flatten()
                    for _, y in each_projection(model)
                    for x in y.parameters()
                    if x.requires_grad
                ]
            )
        )
    assert relative_error(gradients[1], gradients[0]) < 1e-4
    assert "attend" in kernels_used(models[1])


def adapter_gradients(model, autocast=False):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(prompts(), labels=prompts()).loss
    called = ops_called(loss.backward)
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]), called


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(("name", "dropout"), [("llama", 0.0), ("llama", 0.3), ("qwen3_next", 0.0)])
def test_lora_trains_on_the_kernels(name, dropout, patch_first):
    model = build(name)
    stock = lora(copy.deepcopy(model), lora_dropout=dropout).train()
    model = lora(hybridattn.patch(model) if patch_first else model, lora_dropout=dropout).train()
    found, called = adapter_gradients(model if patch_first else hybridattn.patch(model))
    assert relative_error(found, adapter_gradients(stock)[0]) < 1e-4
    fused = ("add_low_rank_backward", "gated_activation_backward", "rms_norm_backward", "rotate")
    assert called >= {f"hybridattn::{op}" for op in fused}
    assert ("hybridattn::train_experts_backward" in called) == (name == "qwen3_next")


@pytest.mark.parametrize("autocast", [False, True])
def test_lora_in_bfloat16_is_as_close_to_float32_as_stock(autocast):
    exact = lora(build("llama").bfloat16().float()).train()
    stock = copy.deepcopy(exact)
    for weight in stock.parameters():
        weight.data = weight.data if autocast or weight.requires_grad else weight.data.bfloat16()
    ours, theirs = (
        adapter_gradients(x, autocast)[0] for x in (hybridattn.patch(copy.deepcopy(stock)), stock)
    )
    expected = adapter_gradients(exact)[0]
    assert relative_error(ours, expected) < 1.1 * relative_error(theirs, expected)


@pytest.mark.parametrize("part", ["lora_A", "lora_B", "lora_dropout"])
def test_a_hook_inside_an_adapter_is_called(part):
    stock, patched = models = [lora(build("llama")) for _ in range(2)]
    for model in models:
        for _, adapter in each_projection(model, "v_proj"):
            getattr(adapter, part)["default"].register_forward_hook(lambda _, __, out: 3 * out)
    assert_same(hybridattn.patch(patched)(prompts()).logits, stock(prompts()).logits)


def test_a_sparse_layers_adapter_gets_its_gradient_under_autocast():
    gradients = []
    for model in map(lora, build_pair("deepseek_v32", num_hidden_layers=1, mlp_layer_types=["dense"])):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(prompts(), labels=prompts()).loss
        gradients += torch.autograd.grad(loss, each_projection(model)[0][1].lora_B["default"].weight)
    assert relative_error(gradients[1], gradients[0]) < 0.2  # Rounding flips a few selections.


class RoundedActivations(nn.Linear):
    """Quantises its input, as FP8 checkpoints and 8-bit kernels do."""

    levels = None

    def forward(self, x):
        scale = x.abs().amax(-1, keepdim=True).float() / (self.levels or 448)
        codes = (x / scale).round() if self.levels else (x / scale).to(torch.float8_e4m3fn).float()
        return super().forward((codes * scale).to(x.dtype))


class Int8Activations(RoundedActivations):
    levels = 127


def observed():
    return nn.Sequential(torch.ao.quantization.MinMaxObserver(), nn.Linear(512, 64, bias=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: RoundedActivations(512, 64, bias=False),
        lambda: Int8Activations(512, 64, bias=False),
        lambda: nn.Linear(512, 64),
        lambda: nn.Sequential(nn.Hardtanh(-8, 8), nn.Linear(512, 64, bias=False)),
        lambda: nn.Sequential(nn.Dropout(0.01), nn.Linear(512, 64, bias=False)),
        observed,
    ],
)
@torch.no_grad()
def test_no_matrix_is_derived_where_none_is_right(make, dtype):
    rows = torch.randn(1, 3, 512, dtype=dtype)
    assert DerivedMatrix().of(make().to(dtype), rows) is None
    plain = nn.Linear(512, 64, bias=False, dtype=dtype)
    assert torch.equal(DerivedMatrix().of(nn.Sequential(plain), rows), plain.weight)


@pytest.mark.parametrize("patch_first", [True, False])
def test_fsdp2(patch_first, tmp_path):
    from torch.distributed.fsdp import fully_shard

    stock, model = build("kimi_linear", **SMALL), build("kimi_linear", **SMALL)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        if patch_first:
            hybridattn.patch(model)
        first, second = model.model.layers
        for module in (first.self_attn, second.self_attn.kv_b_proj, first, second, model):
            fully_shard(module)
        hybridattn.patch(model)
        assert set(reasons(model).values()) == {None}
        losses = [x(prompts(), labels=prompts()).loss for x in (stock, model)]
        called = ops_called(losses[1].backward)
        assert {"hybridattn::attend_backward", "hybridattn::kda_backward"} <= called
        losses[0].backward()
        for ours, theirs in zip(model.parameters(), stock.parameters()):
            assert_same(ours.grad.full_tensor(), theirs.grad)
        with torch.no_grad():
            assert kernels_used(hybridattn.unpatch(model)) == set()
            assert_same(model(prompts()).logits, stock(prompts()).logits)
    finally:
        dist.destroy_process_group()
