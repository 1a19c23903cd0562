"""Qwen4, MiniMax-M3 and DeepSeek-V4, in what the tests of every model type leave out."""

import copy
import pickle
import warnings

import pytest
import torch
from hf_models import assert_same, build, build_pair, kernels_used, padding, prompts, shared_pair
from support import relative_error
from test_hf_parity import WAYS, logits_in_pieces
from test_hf_training import BOUNDS, errors_by_name, gradients, packed_positions, separately
from torch.utils.flop_counter import FlopCounterMode

import hybridattn
from hybridattn.cli.loading import build_preset
from hybridattn.cli.presets import PRESETS
from hybridattn.engine import UnsupportedModelError
from hybridattn.mixers import compressed

SPARSE = ("qwen4", "minimax_m3_vl", "deepseek_v4")
WHOLE = SPARSE[1:]
# A layer that ran as stock would pass any comparison with stock.
pytestmark = pytest.mark.filterwarnings("error:hybridattn")


@pytest.mark.parametrize("name", ["qwen4", "glm5_next", "deepseek_v4"])
@torch.no_grad()
def test_one_op_pools_for_all(name):
    assert kernels_used(shared_pair(name)[1]) >= {"pool_tokens", "index_topk"}


@pytest.mark.parametrize(
    "way", ["beam search", "prompt lookup", "static cache", "chunked prefill", "second turn"]
)
@pytest.mark.parametrize("name", SPARSE)
def test_generate(name, way):
    expected, actual = (WAYS[way](model) for model in shared_pair(name))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("name", SPARSE)
@torch.no_grad()
def test_stock_and_patched_models_take_turns_in_the_middle_of_groups(name):
    stock, patched = shared_pair(name)
    ids, cache, pieces = prompts(tokens=36), None, []
    for n, piece in enumerate(ids.split([5, 1, 1, 2, 9, 1, 11, 6], 1)):
        output = (stock if n % 2 else patched)(piece, cache=cache, use_cache=True)
        cache = output.cache
        pieces.append(output.logits)
    assert_same(torch.cat(pieces, 1), stock(ids).logits)


@pytest.mark.parametrize("hidden", [slice(5), slice(15, None)])
@pytest.mark.parametrize("name", SPARSE)
def test_gradients_match(name, hidden, monkeypatch):
    monkeypatch.setattr(compressed, "_QUERY_TILE", 9)
    stock, patched = (model.train() for model in build_pair(name))
    patched.activation_checkpointing_enable()
    ids = prompts()
    mask = padding(ids, hidden)
    losses = [
        x(ids, attention_mask=mask, use_cache=False).logits[mask.bool()].square().mean()
        for x in (patched, stock)
    ]
    errors = errors_by_name(*map(gradients, (patched, stock), losses))
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", SPARSE)
def test_packed_rows_train_like_their_samples(name):
    stock, patched = (model.train() for model in build_pair(name))
    ids, rows = prompts(2, BOUNDS[-1]), [BOUNDS, (0, 21, BOUNDS[-1])]
    packed = patched(ids, position_ids=torch.cat([packed_positions(row) for row in rows])).logits
    apart = torch.cat([separately(stock, ids[n, None], row) for n, row in enumerate(rows)])
    assert_same(packed, apart)
    errors = errors_by_name(
        gradients(patched, packed.square().mean()), gradients(stock, apart.square().mean())
    )
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", SPARSE)
def test_packed_samples_stay_apart_on_the_stock_path(name):
    stock, patched = shared_pair(name)
    ids = prompts(1, BOUNDS[-1])
    with warnings.catch_warnings(action="ignore"), FlopCounterMode(display=False):
        packed = patched(ids, position_ids=packed_positions(BOUNDS)).logits
    assert_same(packed, separately(stock, ids, BOUNDS))


@pytest.mark.parametrize("name", WHOLE)
def test_a_pack_is_refused_where_a_layer_is_not_patched(name):
    patched = hybridattn.patch(build(name))
    hybridattn.unpatch(patched.model.layers[1])
    with pytest.raises(ValueError, match="would leak"):
        patched(prompts(1, BOUNDS[-1]), position_ids=packed_positions(BOUNDS))


@pytest.mark.parametrize("name", WHOLE)
@torch.no_grad()
def test_padding_between_tokens_runs_as_stock(name):
    stock, patched = build_pair(name)
    ids = prompts()
    mask = padding(ids, slice(2), slice(9, 13))
    with pytest.warns(UserWarning, match="cannot express its attention mask"):
        actual = logits_in_pieces(patched, ids, mask, (8, 20, 21, 22))
    assert_same(actual[mask.bool()], logits_in_pieces(stock, ids, mask, (8, 20, 21, 22))[mask.bool()])


@pytest.mark.parametrize(
    ("name", "path"), [("minimax_m3_vl", "indexer"), ("deepseek_v4", "compressor.indexer")]
)
@torch.no_grad()
def test_a_hook_on_an_indexer_is_called(name, path):
    stock, patched = build_pair(name)
    calls = []
    patched.model.layers[1].self_attn.get_submodule(path).register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match=f"its {path} has a hook"):
        assert_same(patched(prompts()).logits, stock(prompts()).logits)
    assert calls == [1]


@pytest.mark.parametrize("name", SPARSE)
@torch.no_grad()
def test_attention_weights_come_from_stock(name):
    stock, patched = build_pair(name, attn_implementation="eager")
    with pytest.warns(UserWarning, match="output_attentions"):
        actual = patched(prompts(), output_attentions=True).attentions
    assert_same(actual, stock(prompts(), output_attentions=True).attentions)


@pytest.mark.parametrize("name", WHOLE)
@torch.no_grad()
def test_pickles_and_compiled_models(name):
    stock, patched = shared_pair(name)
    loaded = pickle.loads(pickle.dumps(hybridattn.patch(build(name))))
    assert hybridattn.patch_report(loaded) == hybridattn.patch_report(patched)
    compiled = torch.compile(loaded, backend="eager", fullgraph=True)
    assert_same(compiled(prompts(), use_cache=False).logits, stock(prompts()).logits)


@torch.no_grad()
def test_queries_exist_only_in_tiles_and_no_mask_is_made(monkeypatch):
    monkeypatch.setattr(compressed, "_QUERY_TILE", 7)
    stock, patched = build_pair("deepseek_v4")
    layer, tiles, masks = patched.model.layers[1].self_attn, [], []
    layer.q_b_proj.register_forward_pre_hook(lambda _, args: tiles.append(args[0].shape[1]))
    original = layer.forward.__self__.extent
    monkeypatch.setattr(layer.forward.__self__, "extent", lambda *x: masks.append(x[1].mask) or original(*x))
    ids = prompts()
    mask = padding(ids, slice(9))
    actual, expected = (logits_in_pieces(x, ids, mask, (3, 22))[mask.bool()] for x in (patched, stock))
    assert_same(actual, expected)
    assert tiles == [3, 7, 7, 5]
    assert [x["sliding_attention"].numel() for x in masks] == [0, 0]


@torch.no_grad()
def test_per_layer_embeddings_run_patched_but_are_not_served():
    fields = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 1}
    stock, patched = build_pair("qwen4_exp", **fields)
    assert_same(*(logits_in_pieces(x, prompts(), None, (14, 15, 22)) for x in (patched, stock)))
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.ple"):
        hybridattn.Engine(patched, pages=8)


@pytest.mark.parametrize("name", SPARSE)
@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_stock(name):
    # Budgets above the length keep rounding from flipping a selection, which would swamp the comparison.
    stock, patched = build_pair(
        name, dtype=torch.bfloat16, indexer_budget=32, index_topk=8, index_topk_blocks=8
    )
    exact, ids = copy.deepcopy(stock).float(), prompts(8, 20)
    truth, ours, theirs = (
        logits_in_pieces(x, ids, None, (18, 19, 20)).float() for x in (exact, patched, stock)
    )
    assert (ours - truth).norm() < 1.25 * (theirs - truth).norm()


# Each head and index head has its real width, as have groups, blocks and windows. Fewer units are kept.
REAL_WIDTHS = {
    "qwen4": {
        "indexer_budget": 128,
        "indexer_n_heads": 24,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
    "minimax-m3": {"index_topk_blocks": 2, "dense_intermediate_size": 32},
    "deepseek-v4": {"index_topk": 32, "q_lora_rank": 64, "o_lora_rank": 16, "num_attention_heads": 16},
}


@pytest.mark.parametrize("preset", REAL_WIDTHS)
@torch.no_grad()
def test_real_widths(preset):
    fields = PRESETS[preset].config | {"hidden_size": 128, "intermediate_size": 32} | REAL_WIDTHS[preset]
    model = build_preset(PRESETS[preset]._replace(config=fields), torch.float32).eval()
    ids, ends = prompts(1, 300), (130, 298, 299, 300)
    expected = logits_in_pieces(model, ids, None, ends)
    actual = logits_in_pieces(hybridattn.patch(model), ids, None, ends)
    assert_same(actual, expected)
    assert relative_error(actual, expected) < 1e-5
