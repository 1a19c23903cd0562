"""`attention`, `mla` and `sparse_mla` against float64."""

import pytest
import torch
from op_cases import ATTENTION_MAKERS, ATTENTION_OPTIONS, attention_options
from support import (
    VIEWS,
    as_views,
    assert_same_bits,
    attention_inputs,
    ints,
    mla_inputs,
    sparse_inputs,
    without,
)

RAGGED = ([1, 0, 19, 2, 3], [70, 5, 19, 33, 0])
each_op = pytest.mark.parametrize("name", ATTENTION_MAKERS)


@each_op
def test_ragged_batch(ops, name, dtype):
    out, lse = ops.check(name, ATTENTION_MAKERS[name](*RAGGED, dtype=dtype))
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 63, 64, 65, 130])
def test_expanded_prefill_around_tile_edges(kernels, tokens):
    kernels.check("attention", attention_inputs((1, tokens), [tokens], heads=1))


def test_expanded_form_at_deepseek_widths(kernels, dtype):
    tokens = kernels.size(600, 70)
    widths = {"key_dim": 128, "rope": 64, "value_dim": 128}
    kernels.check("attention", attention_inputs((1, tokens), [tokens + 9], dtype=dtype, **widths))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.interpret(dtype=[torch.float16])
def test_decode_at_deepseek_widths(kernels, dtype, heads):
    keys = kernels.size([4500, 64, 1025], [100])
    inputs = mla_inputs((len(keys), 1), keys, heads=heads, latent=512, rope=64, dtype=dtype, page_size=64)
    kernels.check("mla", without(inputs, "value_dim"))


@pytest.mark.parametrize(("block_size", "topk"), [(1, 700), (64, 9)])
def test_sparse_at_deepseek_widths(kernels, dtype, block_size, topk):
    queries, topk = kernels.size((5, topk), (2, topk // 4))
    widths = {"heads": 16, "latent": 512, "rope": 64}
    inputs = sparse_inputs(
        (1, queries), [3000], topk, block_size=block_size, dtype=dtype, page_size=64, **widths
    )
    kernels.check("sparse_mla", inputs)


@each_op
@pytest.mark.parametrize("queries", [1, 3])
def test_thousands_of_keys(kernels, name, queries):
    keys = kernels.size(9001, 2100)
    inputs = ATTENTION_MAKERS[name]((1, queries), [keys], heads=2)
    if name == "sparse_mla":
        inputs["indices"] = torch.randint(-1, keys, (1, queries, keys // 3))
    kernels.check(name, inputs)


@pytest.mark.parametrize(
    ("heads", "latent", "rope"), [(1, 1, 0), (3, 33, 7), (17, 130, 0), (70, 20, 2), (2, 600, 70)]
)
def test_absorbed_form_at_any_width(kernels, heads, latent, rope):
    shape = {"heads": heads, "latent": latent, "rope": rope}
    kernels.check("mla", mla_inputs((2, 3), [37, 3], **shape))
    kernels.check("sparse_mla", sparse_inputs((1, 2), [37], 5, **shape))


@pytest.mark.parametrize(
    ("key_dim", "rope", "value_dim"), [(1, 0, 1), (33, 3, 70), (257, 0, 5), (16, 130, 272)]
)
def test_expanded_form_at_any_width(kernels, key_dim, rope, value_dim):
    kernels.check(
        "attention", attention_inputs([1, 20], [9, 37], key_dim=key_dim, rope=rope, value_dim=value_dim)
    )


@pytest.mark.parametrize("page_size", [None, 1, 3, 16, 100])
@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_units_are_independent_of_pages(kernels, page_size, block_size):
    kernels.check(
        "sparse_mla", sparse_inputs([1, 3], [17, 101], 6, block_size=block_size, page_size=page_size)
    )


@each_op
@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_options(kernels, name, option):
    kernels.check(name, {**ATTENTION_MAKERS[name]([3, 4], [70, 6], heads=3), **attention_options(option)})


@each_op
def test_large_logits_do_not_overflow(kernels, name):
    inputs = ATTENTION_MAKERS[name]((1, 3), [70])
    # Whole numbers make the logits exact, so that only the softmax is under test.
    keys = "k" if name == "attention" else "kv"
    inputs[keys] = tuple(x.round() for x in inputs[keys]) if name == "attention" else inputs[keys].round()
    kernels.check(name, {**inputs, "q": inputs["q"].round(), "scale": 64.0})


@each_op
@pytest.mark.parametrize(("queries", "keys"), [((2, 0), [4, 0]), ((2, 3), [0, 0]), ([0, 0], [3, 0])], ids=str)
def test_no_queries_or_no_keys(ops, name, queries, keys):
    out, lse = ops.check(name, ATTENTION_MAKERS[name](queries, keys))
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@each_op
@pytest.mark.parametrize("style", VIEWS)
def test_views_equal_contiguous_copies(kernels, name, style):
    inputs = ATTENTION_MAKERS[name]([1, 5], [20, 9], heads=3)
    inputs.update(sinks=torch.randn(3), seq_starts=ints([2, 1]), positions=ints([[19, 4, 5, 6, 7, 8]]))
    op = getattr(kernels, name)
    assert_same_bits(op(**as_views(inputs, style)), op(**inputs))


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
@pytest.mark.parametrize("paired", [["q"], ["kv"], ["q", "kv"]], ids="+".join)
def test_latent_and_rope_pairs(ops, name, paired):
    inputs = without(ATTENTION_MAKERS[name]([1, 5], [20, 9]), "value_dim")
    inputs.update({key: (inputs[key][..., :32].clone(), inputs[key][..., 32:].clone()) for key in paired})
    assert ops.check(name, inputs)[0].shape[-1] == 32
