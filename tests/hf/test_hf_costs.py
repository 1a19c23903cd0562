"""What a patched model must not do: copy or expand its cache to decode, or make anything T x S."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from hf_models import assert_same, build, padding, prompts, shared_pair
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hybridattn
from hybridattn.hf import growing, patches
from hybridattn.hf.batch import stack


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class LargestAllocation(TorchDispatchMode):
    """Counts the elements of the largest new tensor that any op returns."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if not any(result.alias_info for result in op._schema.returns):
            sizes = [x.numel() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
        return results


@pytest.mark.parametrize(
    "name", ["kimi_linear", "deepseek_v3", "deepseek_v32", "glm5_next", "qwen3_5", "gpt_oss"]
)
def test_a_padded_prompt_makes_nothing_quadratic_and_decoding_nothing_cache_sized(name, monkeypatch):
    for module in (
        patches,
        stack,
        growing,
    ):  # Otherwise the counting mode itself would make the model run as stock.
        monkeypatch.setattr(module, "unfollowed_mode", lambda: None)
    _, patched = shared_pair(name)
    tokens = 1200
    ids = prompts(1, tokens + 2)
    mask = padding(ids, slice(5))
    with LargestAllocation() as prefill:
        cache = patched(ids[:, :tokens], attention_mask=mask[:, :tokens], use_cache=True).cache
    assert prefill.elements < tokens * tokens / 2
    patched(ids[:, -2:-1], attention_mask=mask[:, :-1], cache=cache)
    with LargestAllocation() as decode:
        patched(ids[:, -1:], attention_mask=mask, cache=cache)
    assert decode.elements < 2 * tokens


def test_the_cache_outgrows_its_buffer():
    stock, patched = shared_pair("deepseek_v32")
    ids, cache = prompts(1, 600), None
    for piece in ids.split([10, 250, 6, 1, 332, 1], 1):
        output = patched(piece, cache=cache)
        cache = output.cache
    assert_same(output.logits, stock(ids).logits[:, -1:])


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@pytest.mark.parametrize(
    "fork", [shallow_copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
@pytest.mark.parametrize("cropped", [0, 4])
def test_forks_of_a_cache_do_not_overwrite_each_other(fork, cropped):
    stock, patched = shared_pair("deepseek_v3")
    ids = prompts()
    cache = patched(ids[:, :18]).cache
    twin = fork(cache)
    cache.crop(-cropped)
    patched(ids[:, :2], cache=cache)
    patched(ids[:, 18:20], cache=twin)
    patched(ids[:, :2], cache=cache)
    assert_same(patched(ids[:, 20:], cache=twin).logits, stock(ids).logits[:, 20:])


def test_keys_read_from_the_cache_survive_a_crop():
    _, patched = shared_pair("deepseek_v3")
    cache = patched(prompts()).cache
    held = cache.layers[0].keys
    expected = held.clone()
    patched(prompts(tokens=2), cache=cache)
    cache.crop(-6)
    patched(prompts(tokens=6), cache=cache)
    assert torch.equal(held, expected)


def test_a_cache_moves_between_inference_mode_no_grad_and_autograd():
    stock, patched = shared_pair("deepseek_v3")
    ids = prompts()
    with torch.inference_mode():
        cache = patched(ids[:, :18]).cache
    patched(ids[:, 18:19], cache=cache)
    with torch.enable_grad():
        loss = patched(ids[:, 19:21], cache=cache).logits.sum()
    assert_same(patched(ids[:, 21:], cache=cache).logits, stock(ids).logits[:, 21:])
    assert torch.autograd.grad(loss, patched.model.layers[0].self_attn.kv_b_proj.weight)[0].isfinite().all()


@pytest.mark.parametrize("name", ["deepseek_v3", "kimi_linear"])
def test_a_cache_of_another_batch_size_is_refused(name):
    model = hybridattn.patch(build(name))
    cache = model(prompts(2)).cache
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)size|sequences"):
        model(prompts(1, 1), cache=cache)


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32", "qwen3_5"])
def test_a_caches_tensors_are_contiguous_and_edits_to_them_count(name):
    ids, results = prompts(), []
    for model in shared_pair(name):
        cache = model(ids[:, :18]).cache
        model(ids[:, 18:19], cache=cache)
        tensors = []
        for layer in cache.layers:
            tensors += [getattr(layer, key) for key in ("keys", "values") if hasattr(layer, key)]
            for key in ("conv_states", "recurrent_states", "compressed_states"):
                tensors += getattr(layer, key, {}).values()
        safetensors.torch.save({str(n): x for n, x in enumerate(tensors)})
        for tensor in tensors:
            tensor.mul_(0.5)
        results.append(torch.cat([model(x, cache=cache).logits for x in ids[:, 19:].split(1, 1)], 1))
    assert_same(results[1], results[0])
