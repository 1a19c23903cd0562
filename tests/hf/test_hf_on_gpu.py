"""Patched models on a GPU, against stock ones on the CPU, which uses no TF32."""

import pytest
import torch
from hf_models import MAIN, assert_same, build_pair, padding, prompts
from support import assert_close, device_of, ops_called

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = device_of("triton")


@pytest.mark.parametrize("name", [*MAIN, "qwen4", "minimax_m3_vl", "deepseek_v4"])
def test_generation_matches(name):
    stock, patched = build_pair(name)
    patched.to(DEVICE)
    ids = prompts(tokens=40)
    mask = padding(ids, slice(5))

    def logits(model):
        options = {
            "max_new_tokens": 6,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        output = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), **options)
        return torch.stack(output.logits).cpu()

    assert_same(logits(patched), logits(stock))
    assert any(op.startswith("hybridattn::") for op in ops_called(lambda: logits(patched)))


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "deepseek_v32", "qwen4", "deepseek_v4"])
def test_gradients_match(name):
    def gradients(model):
        ids = prompts(tokens=40).to(model.device)
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        return [x.grad.cpu() for x in model.parameters() if x.grad is not None]

    stock, patched = build_pair(name)
    assert_close(gradients(patched.to(DEVICE)), gradients(stock), 1e-4)
