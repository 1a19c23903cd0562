"""Gradients of `attention`, `mla` and `sparse_mla` against float64 autograd."""

import pytest
import torch
from op_cases import ATTENTION_MAKERS, ATTENTION_OPTIONS, attention_options
from support import (
    VIEWS,
    as_views,
    assert_close,
    assert_same_bits,
    attention_inputs,
    bounds,
    fp8_rows,
    gradients,
    ints,
    lay_out,
    mla_inputs,
    poisoned,
    sparse_inputs,
    tensors_in,
    without,
)

import hybridattn
from hybridattn.ops.attention.cpu import partition
from hybridattn.ops.attention.records import Attention
from hybridattn.ops.rows.records import Keys, Layout, Queries, Selection, Visibility

pytestmark = pytest.mark.interpret(style=["padded"])
each_op = pytest.mark.parametrize("name", ATTENTION_MAKERS)


@each_op
def test_ragged_batch_with_empty_rows(kernels, name, dtype):
    kernels.check_gradients(name, ATTENTION_MAKERS[name]([1, 0, 19, 2, 3], [70, 5, 19, 33, 0], dtype=dtype))


@each_op
@pytest.mark.parametrize("through", [[0], [1]], ids=["output", "lse"])
def test_through_one_result_alone(kernels, name, through):
    inputs = ATTENTION_MAKERS[name]((2, 5), [20, 5], heads=2)
    kernels.check_gradients(name, {**inputs, "sinks": torch.randn(2)}, through=through, floor=0.01)


@pytest.mark.parametrize("tokens", [2, 17, 64, 65, 130])
def test_expanded_prefill_around_tile_edges(kernels, tokens):
    kernels.check_gradients("attention", attention_inputs((1, tokens), [tokens], heads=1))


def test_expanded_form_at_deepseek_widths(kernels, dtype):
    tokens = kernels.size(530, 40)
    widths = {"key_dim": 128, "rope": 64, "value_dim": 128}
    kernels.check_gradients("attention", attention_inputs((1, tokens), [tokens + 9], dtype=dtype, **widths))


@pytest.mark.interpret(dtype=[torch.float16])
def test_absorbed_form_at_deepseek_widths(kernels, dtype):
    queries, keys, topk = kernels.size((9, 2500, 600), (2, 70, 40))
    widths = {"heads": 16, "latent": 512, "rope": 64, "dtype": dtype, "page_size": 64}
    kernels.check_gradients("mla", mla_inputs((1, queries), [keys], **widths))
    kernels.check_gradients("sparse_mla", sparse_inputs((1, queries), [keys], topk, **widths))


@pytest.mark.parametrize(("heads", "latent", "rope"), [(1, 1, 0), (3, 33, 7), (70, 20, 2), (2, 270, 0)])
def test_any_width(kernels, heads, latent, rope):
    shape = {"heads": heads, "latent": latent, "rope": rope}
    kernels.check_gradients("mla", mla_inputs((2, 3), [37, 3], **shape))
    kernels.check_gradients("sparse_mla", sparse_inputs((1, 2), [37], 3, block_size=5, **shape))
    widths = {"key_dim": latent, "rope": rope, "value_dim": heads}
    kernels.check_gradients("attention", attention_inputs((2, 3), [37, 3], **widths))


@each_op
@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_options(kernels, name, option):
    inputs = ATTENTION_MAKERS[name]([3, 4], [70, 6], heads=3)
    kernels.check_gradients(name, {**inputs, **attention_options(option)})


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
def test_latent_and_rope_pairs(kernels, name):
    inputs = ATTENTION_MAKERS[name]([1, 5], [20, 9])
    inputs.update(
        {key: (inputs[key][..., :32].clone(), inputs[key][..., 32:].clone()) for key in ("q", "kv")}
    )
    kernels.check_gradients(name, without(inputs, "value_dim"))


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
def test_a_page_that_sequences_share_sums_their_gradients(kernels, name):
    inputs = ATTENTION_MAKERS[name]((3, 4), [20, 18, 17])
    inputs["page_table"][1:, :2] = inputs["page_table"][0, :2]
    kernels.check_gradients(name, inputs)


def test_every_query_selects_the_same_few_keys(kernels):
    inputs = sparse_inputs((1, kernels.size(300, 20)), [400], 8)
    inputs["indices"][:] = ints([3, 3, 0, 7, 3, -1, 0, 9])
    kernels.check_gradients("sparse_mla", inputs)


@each_op
@pytest.mark.parametrize(("stripes", "shards"), [(3, 1), (1, 3)])
@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_any_partition_of_the_cpus_work(cpu_kernels, name, stripes, shards, option, monkeypatch):
    def choose(call, *sizes):
        cut = partition.choose_partition(call, *sizes)
        return cut._replace(stripes=stripes, shards=shards, clears=cut.clears and shards == 1)

    monkeypatch.setattr("hybridattn.ops.attention.cpu.choose_partition", choose)
    for dtype in (torch.float32, torch.bfloat16):
        inputs = ATTENTION_MAKERS[name]([3, 4], [450, 6], heads=3, dtype=dtype)
        cpu_kernels.check_gradients(name, {**inputs, **attention_options(option)})


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "keys"), [(1, 20, 1, 5000), (2048, 10, 2, 2048), (1500, 1, 1, 1500)]
)
def test_sixteen_cores_find_work_in_one_sequence(tokens, heads, key_heads, keys):
    q, k = torch.empty(1, tokens, heads, 256), torch.empty(1, keys, key_heads, 256)
    call = Attention(Queries(q), Keys(k, None, k), Layout(), Visibility(), Selection(), None, 1.0, 256)
    cut = partition.choose_partition(call, q.nbytes, 2 * k.nbytes, 16)
    assert key_heads * cut.stripes * cut.shards >= 12


def test_queries_get_gradients_over_fp8_rows(kernels):
    inputs = mla_inputs((1, 3), [20])
    kv, layout = lay_out([fp8_rows(20, 32, 16)[0]], 8)
    kernels.check_gradients("mla", {**inputs, **layout, "kv": kv})


def test_backward_does_not_follow_negative_units(ops):
    kv = poisoned((1, 4, 24), torch.float32)[:, 1:3]
    kv[0, 0] = torch.randn(24)
    inputs = {"q": torch.zeros(1, 2, 1, 24), "kv": kv, "indices": ints([[[0, -1], [-1, -1]]])}
    found = gradients(ops.sparse_mla, {**inputs, "scale": 1, "value_dim": 16}, [torch.ones(1, 2, 1, 16)])
    expected = torch.zeros(1, 2, 24)
    expected[0, 0, :16] = 1
    assert_close(found["q"], 0.0, floor=1)
    assert_close(found["kv"], expected)


@each_op
def test_rows_that_no_query_sees_get_zero_gradient_and_may_hold_nan(ops, name):
    inputs = {**ATTENTION_MAKERS[name]((1, 3), [40]), "seq_starts": ints([5]), "return_lse": False}
    if name == "attention":
        for rows in tensors_in((inputs["k"], inputs["v"])):
            rows[:, :5] = torch.nan
    else:
        inputs["kv"][inputs["page_table"][0, 0], :5] = torch.nan
    found = ops.check_gradients(name, inputs)
    cache = "v" if name == "attention" else "kv"
    assert not found[cache][inputs[cache].isnan()].any()


@each_op
@pytest.mark.parametrize(("queries", "keys"), [((2, 0), [4, 0]), ((2, 3), [0, 0])], ids=str)
def test_no_queries_or_no_keys_give_zero_gradients(ops, name, queries, keys):
    inputs = {**ATTENTION_MAKERS[name](queries, keys, heads=2), "sinks": torch.tensor([0, -torch.inf])}
    assert not any(gradient.any() for gradient in ops.check_gradients(name, inputs).values())


@pytest.mark.parametrize("queries", [[], [2, 1]], ids=str)
def test_packed_keys_may_be_an_empty_tensor(ops, queries):
    q, k = torch.randn(1, sum(queries), 2, 16), torch.empty(1, 0, 2, 16)
    inputs = {
        "q": q,
        "k": k,
        "v": k,
        "cu_seqlens": bounds(queries),
        "cu_seqlens_k": bounds([0] * len(queries)),
    }
    assert_same_bits(gradients(ops.attention, inputs, [q]), (torch.zeros_like(q), k, k))


@each_op
@pytest.mark.parametrize("style", VIEWS)
def test_views_give_the_same_gradients(kernels, name, style):
    inputs, op = ATTENTION_MAKERS[name]([1, 5], [20, 9], heads=3), getattr(kernels, name)
    case = (inputs, [torch.randn_like(result) for result in op(**inputs)])
    found, expected = gradients(op, *as_views(case, style)), gradients(op, *case)
    assert_close(found.values(), expected.values())


def test_backward_raises_if_fp8_rows_wanted_gradients():
    cache = torch.zeros(1, 4, hybridattn.fp8_row_bytes(16, 0), dtype=torch.uint8)
    hybridattn.write_cache(cache, torch.randn(4, 16, requires_grad=True), torch.arange(4))
    out = hybridattn.mla(torch.randn(1, 1, 2, 16, requires_grad=True), cache[:, :3], scale=1.0)
    with pytest.raises(RuntimeError, match="FP8 cache get no gradient"):
        out.sum().backward()
