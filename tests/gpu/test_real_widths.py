"""Real models' widths in bfloat16, on just enough tokens to go round each pipelined loop a few times.

Tiles, and the compiler's use of shared memory, follow from the widths. These are short enough to simulate.
"""

import pytest
import torch
from support import (
    IN_INTERPRETER,
    assert_close,
    assert_same_bits,
    attention_inputs,
    exact,
    fp8_rows,
    indexer_inputs,
    kda_inputs,
    lay_out,
    mla_inputs,
    pool_inputs,
    sparse_inputs,
)

pytestmark = pytest.mark.skipif(IN_INTERPRETER, reason="needs a GPU, or the simulator")

BFLOAT16 = {"dtype": torch.bfloat16}
LATENT = {"latent": 512, "rope": 64, "page_size": 64, **BFLOAT16}
QUERIES, KEYS = [1, 17], [300, 200]


@pytest.mark.parametrize(("width", "per_head"), [(128, False), (128, True), (64, False), (256, False)])
def test_delta_rule(ops, width, per_head):
    shape = {"heads": 1, "key_dim": width, "value_dim": width, "per_head": per_head, **BFLOAT16}
    inputs = {**kda_inputs([3, 130], state=True, **shape), "qk_l2norm": True}
    ops.check("kda", inputs)
    ops.check_gradients("kda", inputs)


def test_delta_rule_in_a_pool_with_saved_states(ops):
    inputs = pool_inputs("kda_update", [4, 130], [1, 0], group=1, key_dim=128, value_dim=128, **BFLOAT16)
    inputs["save_slots"] = torch.full((1, 134), -1)
    inputs["save_slots"][0, [1, 70]] = torch.tensor([2, 3])
    ops.check_update("kda_update", inputs)


@pytest.mark.parametrize("window", [None, 250])
def test_dense_latents(ops, window):
    ops.check("mla", {**mla_inputs(QUERIES, KEYS, heads=16, **LATENT), "window": window})


def test_fp8_latents(ops):
    inputs = sparse_inputs([1], [300], 200, heads=64, latent=512, rope=64, **BFLOAT16)
    stored, numbers = fp8_rows(300, 512, 64)
    kv, layout = lay_out([stored], 64)
    expected = exact("sparse_mla", {**inputs, "kv": lay_out([numbers])[0]})
    assert_close(ops.sparse_mla(**{**inputs, "kv": kv, **layout}), expected, 6e-3)


def test_training_sparse_latents(ops):
    inputs = sparse_inputs([2], [300], 150, heads=64, **LATENT)
    ops.check("sparse_mla", inputs)
    ops.check_gradients("sparse_mla", inputs)


def test_training_expanded_keys(ops):
    inputs = attention_inputs([260], [260], heads=1, key_dim=128, rope=64, value_dim=128, **BFLOAT16)
    ops.check("attention", inputs)
    ops.check_gradients("attention", inputs)


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(8, 2, 256), (6, 1, 128)])
def test_training_grouped_queries(ops, heads, key_heads, width):
    shape = {"heads": heads, "key_heads": key_heads, "key_dim": width, "value_dim": width, **BFLOAT16}
    inputs = attention_inputs(QUERIES, KEYS, page_size=64, **shape)
    ops.check("attention", inputs)
    ops.check_gradients("attention", inputs)


def test_sharp_attention_over_fp8_latents_with_any_scales(ops):
    q = torch.randn(1, 2, 16, 576).bfloat16()
    inputs = {"q": q, "kv": fp8_rows(150, 512, 64)[0][None], "scale": 30 / 24}
    ops.check("mla", inputs)
    ops.check_gradients("mla", inputs)


def test_indexer(ops):
    inputs = indexer_inputs([1, 5], [900, 600], 100, heads=64, width=128, page_size=64, **BFLOAT16)
    assert_same_bits(ops.index_topk(**inputs), exact("index_topk", inputs))
