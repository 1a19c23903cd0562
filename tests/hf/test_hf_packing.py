"""However a collator marks a pack, its samples are separate, or the call raises."""

from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from hf_models import (
    COMMON,
    INDEXED,
    LINEAR,
    QWEN,
    QWEN_EXPERTS,
    assert_same,
    build_pair,
    padding,
    prompts,
    shared_pair,
)
from torch.utils.flop_counter import FlopCounterMode

import hybridattn

pytestmark = pytest.mark.filterwarnings("ignore:hybridattn. this")
FIRST, SECOND = 12, 10
POSITIONS = torch.cat([torch.arange(FIRST), torch.arange(SECOND)])[None]
SAMPLES = (torch.arange(FIRST + SECOND) >= FIRST).long()[None]
BOUNDS = torch.tensor([0, FIRST, FIRST + SECOND], dtype=torch.int32)
BLOCKS = (SAMPLES.T == SAMPLES).tril()[None, None]

MARKS = {
    "positions and ones": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(SAMPLES)},
    "positions from two": {"position_ids": POSITIONS + 2, "attention_mask": torch.ones_like(SAMPLES).bool()},
    "seq_idx": {"position_ids": POSITIONS, "seq_idx": SAMPLES.int()},
    "seq_idx alone": {"seq_idx": SAMPLES.int()},
    "numbered mask": {"attention_mask": SAMPLES + 1},
    "block mask": {"position_ids": POSITIONS, "attention_mask": BLOCKS},
    "additive block mask": {
        "position_ids": POSITIONS,
        "attention_mask": torch.where(BLOCKS, 0.0, -torch.inf),
    },
}
ON_THREE_AXES = {
    "three axes": {"position_ids": POSITIONS.expand(3, 1, -1)},
    "four axes": {"position_ids": POSITIONS.expand(4, 1, -1), "attention_mask": torch.ones_like(SAMPLES)},
    "three axes and bounds": {"position_ids": POSITIONS.expand(3, 1, -1), "cu_seq_lens_q": BOUNDS},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_separate(stock, patched, marks):
    ids = prompts(1)
    assert_same(patched(ids, **marks).logits[:, FIRST:], stock(ids[:, FIRST:]).logits)


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "lara_mini", "youtu"])
def test_marks(name, mark):
    assert_separate(*shared_pair(name), MARKS[mark])


@pytest.mark.parametrize("mark", [x for x in MARKS if "block" not in x])
def test_marks_with_an_indexer(mark):
    assert_separate(*shared_pair("glm5_next"), MARKS[mark])


@pytest.mark.parametrize("mark", [*ON_THREE_AXES, "positions and ones", "numbered mask"])
@pytest.mark.parametrize("path", ["kernels", "stock attention", "a mode"])
def test_multimodal_positions_on_every_path(mark, path):
    stock, patched = build_pair("qwen3_5")
    if path == "stock attention":
        hybridattn.unpatch(patched.model.layers[1])
    with torch.enable_grad(), FlopCounterMode(display=False) if path == "a mode" else nullcontext():
        assert_separate(stock, patched, (MARKS | ON_THREE_AXES)[mark])


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_a_padded_pack(name):
    stock, patched = shared_pair(name)
    ids, positions = prompts(2, 25), torch.zeros(2, 25, dtype=torch.long)
    mask = torch.zeros_like(ids)
    positions[0, :22] = positions[1, 3:] = POSITIONS
    mask[0, :22] = mask[1, 3:] = 1
    logits = patched(ids, position_ids=positions, attention_mask=mask).logits
    assert_same(logits[:1, 12:22], stock(ids[:1, 12:22]).logits)
    assert_same(logits[1:, 15:], stock(ids[1:, 15:]).logits)
    mask[0, 5] = 0
    with pytest.raises(ValueError, match="padding inside a sequence"):
        patched(ids, position_ids=positions, attention_mask=mask)


def test_a_pack_is_found_where_an_adapter_calls_the_forward_itself():
    stock, patched = (model.model for model in build_pair("qwen3_5"))
    adapted = peft.get_peft_model(patched, peft.LoraConfig(target_modules=["q_proj"]))
    ids = prompts(1)
    packed = adapted(ids, position_ids=POSITIONS).last_hidden_state
    assert_same(packed[:, FIRST:], stock(ids[:, FIRST:]).last_hidden_state)


def image_positions():
    """An image of 2 x 3 tokens, text, another image, and text."""
    image = torch.stack(torch.meshgrid(*map(torch.arange, (1, 2, 3)), indexing="ij")).flatten(1)
    text = torch.arange(5).expand(3, -1)
    return torch.cat([image, text + 3, image + 8, text + 11], 1)[:, None]


@pytest.mark.parametrize("masked", [False, True])
def test_images_are_no_packs_but_may_be_in_one(masked):
    stock, patched = shared_pair("qwen3_5")
    ids, positions = prompts(1), image_positions()
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids) if masked else None}
    output, expected = patched(ids, **inputs), stock(ids, **inputs).logits
    assert_same(output.logits, expected)
    assert output.cache is not None
    assert_same(patched(ids.repeat(1, 2), position_ids=positions.repeat(1, 1, 2)).logits[:, 22:], expected)


@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("hidden", [slice(5), slice(17, None)])
def test_padding_is_no_pack(hidden, filler):
    stock, patched = shared_pair("qwen3_5")
    ids = prompts()
    mask = padding(ids, hidden)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)}
    output = patched(ids, **inputs)
    assert_same(output.logits, stock(ids, **inputs).logits)
    assert output.cache is not None


def test_a_pack_is_refused_where_it_would_leak():
    _, patched = shared_pair("qwen3_5")
    ids = prompts(1)
    with pytest.raises(ValueError, match="cannot share a cache"):
        patched(ids, position_ids=POSITIONS, cache=transformers.DynamicCache(config=patched.config))
    with pytest.raises(ValueError, match="not causal"):
        patched(ids, position_ids=POSITIONS, is_causal=False)
    with pytest.raises(RuntimeError, match="cannot be kept apart"):
        torch.vmap(lambda x: patched(ids, position_ids=x, use_cache=False).logits)(POSITIONS[None])


def test_a_pack_is_refused_by_a_model_with_another_module_that_mixes_tokens():
    indexer = {f"indexer_{key}": 4 for key in ("n_heads", "budget", "compress_ratio")}
    fields = {**COMMON, **QWEN, **QWEN_EXPERTS, **indexer, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    fields |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
    fields |= {"layer_types": [LINEAR, INDEXED], "hc_lowrank": 8, "eos_token_id": 1}
    model = hybridattn.patch(transformers.AutoModel.from_config(transformers.Qwen4ExpTextConfig(**fields)))
    assert model(prompts(1)).last_hidden_state.isfinite().all()
    with pytest.raises(ValueError, match=r"would leak through layers\.0\.ple"):
        model(prompts(1), position_ids=POSITIONS)


def test_a_compiled_call_with_a_mask_stays_one_graph_and_refuses_a_pack():
    stock, patched = build_pair("youtu", num_hidden_layers=1)
    compiled, ids = torch.compile(patched, backend="eager", fullgraph=True), prompts(1)
    inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    assert_same(compiled(ids, position_ids=torch.arange(22)[None], **inputs).logits, stock(ids).logits)
    with pytest.raises(RuntimeError, match="cannot be kept apart"):
        compiled(ids, position_ids=POSITIONS, **inputs)


def test_a_compiled_hybrid_refuses_a_pack_that_only_its_mask_marks():
    stock, patched = build_pair("qwen3_5")
    compiled, ids = torch.compile(patched, backend="eager", fullgraph=True), prompts(1)
    causal = torch.ones(1, 1, 22, 22, dtype=torch.bool).tril()
    assert_same(compiled(ids, attention_mask=causal, use_cache=False).logits, stock(ids).logits)
    causal[..., 12:, :12] = False
    with pytest.raises(RuntimeError, match="cannot be kept apart"):
        compiled(ids, attention_mask=causal, use_cache=False)
