"""Patching, copying, saving and unpatching; and what stays on the stock path."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from hf_models import (
    assert_same,
    assert_same_text,
    build,
    build_pair,
    kernels_used,
    padding,
    prompts,
    reasons,
    shared_pair,
)
from support import ops_called

import hybridattn

HYBRIDS = ("kimi_linear", "glm5_next")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_only_the_patched_instance_uses_the_kernels():
    stock, patched = shared_pair("glm5_next")
    assert kernels_used(patched) == {
        "attend",
        "causal_conv1d",
        "gated_rms_norm",
        "index_topk",
        "joined_linear",
        "kda",
        "linear",
        "merge_streams",
        "mlp",
        "pool_tokens",
        "rms_norm",
    }
    assert kernels_used(stock) == kernels_used(build("glm5_next")) == set()
    assert set(reasons(stock).values()) == {"patch has not been called"}


@pytest.mark.parametrize("name", HYBRIDS)
def test_patching_twice_and_unpatching_once_leaves_no_trace(name):
    model = build(name)

    def fingerprint():
        return [
            (type(x), sorted(vars(x)), len(x._forward_pre_hooks), id(vars(x).get("config")))
            for x in model.modules()
        ]

    expected, before = model(prompts()).logits, fingerprint()
    assert hybridattn.patch(hybridattn.patch(model)) is model
    assert_same(model(prompts()).logits, expected)
    assert hybridattn.unpatch(hybridattn.unpatch(model)) is model
    assert fingerprint() == before
    assert torch.equal(model(prompts()).logits, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_copy_is_patched_and_independent(name, duplicate):
    stock, patched = build_pair(name)
    twin = duplicate(patched)
    for parameter in hybridattn.unpatch(patched).parameters():
        parameter.zero_()
    assert {"attend", "kda"} <= kernels_used(twin)
    assert_same_text(twin, stock)
    assert kernels_used(hybridattn.unpatch(twin)) == set()


def test_projections_are_patched_and_keep_their_class():
    model = hybridattn.patch(build("deepseek_v32"))
    assert [type(x) for x in model.modules()] == [type(x) for x in build("deepseek_v32").modules()]
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            x = torch.randn(1, 2, module.in_features)
            assert "hybridattn::linear" in ops_called(partial(module, x))


def test_a_projection_parametrised_after_patching_stays_so():
    stock, patched = build_pair("deepseek_v3")
    for model in (stock, patched):
        layer = model.model.layers[0].self_attn
        for projection in (layer.o_proj, layer.kv_b_proj):
            torch.nn.utils.parametrize.register_parametrization(projection, "weight", torch.nn.ReLU())
    assert_same_text(patched, stock)
    assert_same_text(hybridattn.unpatch(patched), stock)


def test_saved_files_equal_the_stock_ones(tmp_path):
    stock, patched = build_pair("kimi_linear")
    assert list(patched.state_dict()) == list(stock.state_dict())
    for folder, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / folder)
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / path.name).read_bytes() == path.read_bytes()
    assert_same_text(
        hybridattn.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")), stock
    )


def test_later_changes_to_weights_and_dtype_are_followed():
    stock, patched = build_pair("kimi_linear")
    patched(prompts())
    for model in (stock, patched):
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
        model.to(torch.float16).to(torch.float32)
    assert_same_text(patched, stock)
    assert set(reasons(patched.double()).values()) == {"there are no kernels for torch.float64"}


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model = hybridattn.patch(build("kimi_linear"))
    weight = weakref.ref(model.model.layers[1].self_attn.kv_b_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_nothing_to_patch():
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=2, vocab_size=8, bos_token_id=0, eos_token_id=0
    )
    with pytest.raises(ValueError, match="GPT2LMHeadModel has nothing to patch: it has no KDA"):
        hybridattn.patch(transformers.GPT2LMHeadModel(config))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not str"):
        hybridattn.patch("gpt2")


def test_unknown_variants_stay_stock():
    model = build("kimi_linear")
    delta, latent = (layer.self_attn for layer in model.model.layers)

    class Doubled(type(latent)):
        def expand_kv(self, latent, rope):
            return super().expand_kv(2 * latent, rope)

    latent.__class__ = Doubled
    expected = copy.deepcopy(model)
    assert reasons(hybridattn.patch(model)) == {
        "KDA": None,
        "MLA": "its forward or expand_kv is not transformers' own",
    }
    assert_same_text(model, expected)
    hybridattn.unpatch(model)
    delta.extra_gate = torch.nn.Linear(2, 2)
    with pytest.raises(
        ValueError, match=r"layers\.0\.self_attn is left alone because it is an unknown variant"
    ):
        hybridattn.patch(model)


def test_a_stock_recurrent_layer_still_gets_its_padding_and_no_packed_sequences():
    stock, patched = build_pair("kimi_linear")
    hybridattn.unpatch(patched.model.layers[0])
    assert_same_text(patched, stock)
    with pytest.raises(ValueError, match="would leak"):
        patched(prompts(1, 6), position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("name", ["kimi_linear", "glm_moe_dsa"])
def test_lora_on_every_linear_layer(name, patch_first):
    def adapted(model):
        torch.manual_seed(0)
        targets = {
            key.rpartition(".")[2]
            for key, x in model.named_modules()
            if "self_attn" in key and isinstance(x, torch.nn.Linear)
        }
        return peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=sorted(targets), init_lora_weights=False)
        )

    stock, model = adapted(build(name)), build(name)
    patched = adapted(hybridattn.patch(model)) if patch_first else hybridattn.patch(adapted(model))
    assert set(reasons(patched).values()) == {None}
    assert "attend" in kernels_used(patched)
    assert_same_text(patched, stock)
    merged = patched.merge_and_unload()
    assert "attend" in kernels_used(merged)
    assert_same_text(merged, stock)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_offloading(name, patch_first, tmp_path):
    stock, model = build(name), build(name)
    if patch_first:
        hybridattn.patch(model)
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    if not patch_first:
        hybridattn.patch(model)
    assert set(reasons(model).values()) == {None}
    assert kernels_used(model) >= {"attend", "kda" if name == "kimi_linear" else "index_topk"}
    assert_same_text(model, stock)
    assert_same_text(hybridattn.unpatch(model), stock)
    assert kernels_used(model) == set()


def test_device_hooks_without_offloading_keep_the_kernels():
    stock, model = build("kimi_linear"), build("kimi_linear")
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert {"attend", "kda", "gated_rms_norm"} <= kernels_used(hybridattn.patch(model))
    assert_same_text(model, stock)


def test_a_quantised_projection_is_called():
    class Int8Linear(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight * self.step)

    stock, patched = build_pair("deepseek_v3")
    for model in (stock, patched):
        projection = model.model.layers[0].self_attn.kv_b_proj
        projection.__class__, projection.step = Int8Linear, projection.weight.abs().max() / 127
        projection.weight = torch.nn.Parameter(
            (projection.weight / projection.step).char(), requires_grad=False
        )
    assert reasons(patched) == {"MLA": None}
    assert_same_text(patched, stock)


@pytest.mark.parametrize("child", ["kv_b_proj", "o_norm", "forget_gate", "indexer"])
def test_hooks_on_children_still_act(child):
    stock, patched = build_pair("glm5_next")
    unhooked = stock(prompts()).logits
    for model in (stock, patched):
        module = next(x for name, x in model.named_modules() if name.endswith(child))
        module.register_forward_hook(
            lambda _, __, out: out.where(out % 2 == 0, -1) if child == "indexer" else out * 2
        )
    assert not torch.allclose(stock(prompts()).logits, unhooked)
    assert_same(patched(prompts()).logits, stock(prompts()).logits)


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_output_attentions_after_switching_to_eager(name):
    ids, results = prompts(), []
    for model in build_pair(name):
        model.set_attn_implementation("eager")
        results.append(
            model(ids, attention_mask=padding(ids, slice(20, None)), output_attentions=True).attentions
        )
    assert results[0]
    assert_same(results[1], results[0])


def test_attention_dropout_drops_the_same_weights():
    results = []
    for model in build_pair("youtu", attention_dropout=0.5):
        torch.manual_seed(0)
        results.append(model.train()(prompts()).logits)
    assert_same(results[1], results[0])
    assert reasons(model) == {"MLA": "it is training with attention dropout"}
    assert reasons(model.eval()) == {"MLA": None}


def custom_masks(tokens=22):
    causal = torch.ones(tokens, tokens, dtype=torch.bool).tril()
    prefix = causal.clone()
    prefix[:, :9] = True
    return {
        "prefix": prefix[None, None],
        "additive": torch.where(causal, 0.0, -torch.inf)[None, None],
        "scattered": (torch.rand(2, 1, tokens, tokens) < 0.5) | torch.eye(tokens, dtype=torch.bool),
        "per head": (torch.rand(2, 4, tokens, tokens) < 0.5) | torch.eye(tokens, dtype=torch.bool),
        "bias": torch.randn(2, 1, tokens, tokens),
    }


@pytest.mark.parametrize("kind", custom_masks())
def test_custom_masks(kind):
    stock, patched = shared_pair("deepseek_v3")
    mask = custom_masks()[kind]
    assert_same(*(model(prompts(), attention_mask=mask).logits for model in (patched, stock)))
    assert ("attend" in kernels_used(patched, attention_mask=mask)) == (kind in ("prefix", "additive"))


def test_bidirectional_attention():
    stock, patched = shared_pair("youtu")
    assert_same(*(model(prompts(), is_causal=False).logits for model in (patched, stock)))


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_positional_arguments_embeddings_and_a_bare_forward(name):
    stock, patched = (model.model for model in shared_pair(name))
    ids = prompts()
    mask = padding(ids, slice(5))
    expected = stock(ids, mask).last_hidden_state
    assert_same(patched(ids, mask).last_hidden_state, expected)
    assert_same(patched.forward(ids, mask).last_hidden_state, expected)
    assert_same(
        patched(inputs_embeds=patched.embed_tokens(ids), attention_mask=mask).last_hidden_state, expected
    )


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32", "qwen3_5"])
def test_a_decode_step_compiles_into_one_graph(name):
    stock, patched = build_pair(name, mlp_layer_types=["dense", "dense"])
    compiled, ids = torch.compile(patched, backend="eager", fullgraph=True), prompts()
    mask = padding(ids, slice(5))
    caches = [transformers.StaticCache(model.config, max_cache_len=32) for model in (stock, patched)]
    for model, cache in zip((stock, patched), caches):
        model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache)
    assert_same(
        *(x(ids[:, -1:], attention_mask=mask, cache=c).logits for x, c in zip((stock, compiled), caches))
    )


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32", "mistral"])
def test_a_new_prompt_length_compiles_nothing(name):
    stock, patched = build_pair(name, mlp_layer_types=["dense", "dense"])
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((22, "default"), (35, "fail_on_recompile")):
        ids = prompts(tokens=tokens)
        inputs = {"attention_mask": padding(ids, slice(5)), "use_cache": False}
        with torch.compiler.set_stance(stance):
            assert_same(compiled(ids, **inputs).logits, stock(ids, **inputs).logits)


def test_a_replica_and_a_shallow_copy_run_on_their_own_weights():
    projection, x = hybridattn.patch(build("llama")).lm_head, torch.randn(1, 2, 64)
    replica, shallow = projection._replicate_for_data_parallel(), copy.copy(projection)
    replica.weight, replica.bias = 2 * projection.weight, None
    shallow._parameters = {"weight": 2 * projection.weight, "bias": None}
    for twin in (replica, shallow):
        assert_same(twin(x), 2 * projection(x))
    assert "hybridattn::linear" in ops_called(partial(shallow, x))


def test_a_parametrised_model_is_copied_with_its_patch():
    stock, patched = build_pair("deepseek_v3")
    for model in (stock, patched):
        torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].self_attn.o_proj)
    twin = copy.deepcopy(patched)
    for parameter in patched.parameters():
        parameter.zero_()
    del patched
    assert_same_text(twin, stock)


def doubled(forward, *args, **kwargs):
    return 2 * forward(*args, **kwargs)


def test_a_wrapper_added_after_patching_is_pickled():
    projection, x = hybridattn.patch(build("llama")).lm_head, torch.randn(1, 2, 64)
    projection.forward = partial(doubled, projection.forward)
    assert_same(pickle.loads(pickle.dumps(projection))(x), projection(x))


@pytest.mark.parametrize("bound", [True, False])
def test_wrappers_added_after_patching_outlive_it(bound):
    stock, patched = build_pair("kimi_linear")
    for model in (stock, patched):
        layer = model.model.layers[0].self_attn
        assert list(inspect.signature(layer.forward).parameters)[:2] == ["hidden_states", "cache"]
        layer.forward = (
            partial(doubled, layer.forward) if bound else partial(doubled, layer.forward.__func__, layer)
        )
    assert "kda" in kernels_used(patched)
    for model in (patched, copy.deepcopy(patched)):
        assert_same_text(model, stock)
        assert_same_text(hybridattn.unpatch(model), stock)
        assert kernels_used(model) == set()


def test_a_layer_added_after_patching_gets_a_real_mask():
    stock, patched = build_pair("llama")
    patched(prompts())
    patched.model.layers[1] = copy.deepcopy(stock.model.layers[1])
    assert_same_text(patched, stock)


@pytest.mark.parametrize("name", ["llama", "youtu"])
def test_layers_that_are_compiled_one_by_one_share_a_graph(name):
    stock, patched = build_pair(name, num_hidden_layers=3)
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in patched.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(*(model(prompts(), use_cache=False).logits for model in (patched, stock)))
    assert len(graphs) == 1
