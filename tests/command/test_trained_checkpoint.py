"""`hybridattn compare` on trained weights: the MLA checkpoint that `examples/smollm_as_mla.py` makes."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from command_support import compare

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "smollm_as_mla.py"))
QUESTION = "Paris lies on the Seine, and Rome on the Tiber. What is the capital of France?"


@pytest.fixture(scope="module")
def source(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(EXAMPLE["SOURCE"], dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(EXAMPLE["SOURCE"])


@pytest.mark.parametrize(
    ("dtype", "judged_against", "rounding"), [("float32", "stock", 1e-4), ("bfloat16", "float32", 0.05)]
)
def test_the_patched_model_chats_like_stock(source, checkpoint, dtype, judged_against, rounding):
    options = ["--dtype", dtype, "--steps", 4, "--new-tokens", 8, "--json"]
    finished = compare(checkpoint, "--chat", "--prompt", QUESTION, *options)
    assert finished.exit_code == 0, finished.output
    result = json.loads(finished.stdout)
    assert (result["agree"], result["judged_against"]) == (True, judged_against)
    assert sum(layer["patched"] and layer["kind"] == "MLA" for layer in result["layers"]) == 30
    stock, patched = result["stock"], result["patched"]
    assert "Paris" in patched["continuation"] and patched["continuation"] == stock["continuation"]
    assert patched["perplexity"] == pytest.approx(stock["perplexity"], rel=rounding)

    # The recast model is still SmolLM2.
    model, tokenizer = source
    chat = [{"role": "user", "content": QUESTION}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        assert stock["perplexity"] == pytest.approx(
            model(ids, labels=ids).loss.exp().item(), rel=0.01 + rounding
        )
