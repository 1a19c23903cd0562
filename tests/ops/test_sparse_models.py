"""What compressed and block-sparse models add: pooled rows, a second source, and selections for key heads."""

from itertools import pairwise

import pytest
import torch
from op_cases import pooling_inputs, selected_inputs, two_source_inputs
from support import as_views, assert_close, assert_same_bits, bounds, fp8_rows, indexer_inputs, ints

import hybridattn
from hybridattn import RecentRows

pytestmark = pytest.mark.interpret(page_size=[8])

RAGGED = [1, 0, 19, 2], [130, 5, 19, 2]


def softmax_over(q, k, v, seen):
    return (q @ k.T).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def test_both_sources_share_one_softmax(ops):
    q, entries, recent = torch.randn(11, 16), torch.randn(2, 16), torch.randn(11, 16)
    t = torch.arange(11)[:, None]
    seen = torch.cat([torch.arange(2) < (t + 1) // 4, (t >= t.T) & (t - t.T < 3)], 1)
    out = ops.mla(
        q[None, :, None],
        entries[None],
        scale=1,
        value_dim=16,
        every=4,
        positions=t.T,
        recent=RecentRows(recent[None], 3),
    )
    rows = torch.cat([entries, recent]).double()
    assert_close(out[0, :, 0], softmax_over(q.double(), rows, rows, seen))


def test_units_count_from_their_start_and_the_unfinished_one_is_added(ops):
    q, k, v = torch.randn(3, 16), torch.randn(13, 16), torch.randn(13, 16)
    seen = torch.zeros(3, 13, dtype=torch.bool)
    seen[:, 1:5], seen[0, 9:11], seen[1, 9:12] = True, True, True
    options = {"block_size": 4, "unit_starts": ints([1]), "unfinished": True, "scale": 1}
    out = ops.attention(*(x[None, :, None] for x in (q, k, v)), indices=ints([[[0]] * 3]), **options)
    assert_close(out[0, :, 0], softmax_over(q.double(), k.double(), v.double(), seen))


@pytest.mark.parametrize("page_size", [None, 8])
@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
def test_two_sources(kernels, name, page_size):
    for dtype in kernels.dtypes[:2]:
        inputs = two_source_inputs(*RAGGED, sparse=name == "sparse_mla", page_size=page_size, dtype=dtype)
        kernels.check(name, inputs)
    kernels.check_gradients(name, inputs)


def test_two_sources_behind_left_padding(kernels):
    inputs, starts = two_source_inputs((2, 13), [13, 13], sparse=False, page_size=None), ints([0, 5])
    inputs["recent"].kv[1, :5] = torch.nan
    inputs["positions"] = (inputs["positions"] - starts[:, None]).clamp(min=0)
    inputs["recent"] = inputs["recent"]._replace(seq_starts=starts)
    kernels.check("mla", inputs)
    kernels.check_gradients("mla", inputs, through=[0])


def test_two_sources_of_fp8_rows(kernels):
    inputs = two_source_inputs((1, 3), [20], sparse=True, page_size=None, dtype=kernels.dtypes[1])
    entries, recent = (fp8_rows(count, 32, 16)[0][None] for count in (5, 20))
    kernels.check("sparse_mla", {**inputs, "kv": entries, "recent": RecentRows(recent, 7)})


def test_a_sequence_of_two_sources_has_the_same_bits_alone(kernels):
    counts = [1, kernels.size(40, 3), 2]
    inputs = two_source_inputs(
        counts, [kernels.size(9000, 300), 70, 2], sparse=False, dtype=kernels.dtypes[1]
    )
    expected, recent = kernels.mla(**inputs), inputs["recent"]
    for n, (first, end) in enumerate(pairwise(bounds(counts).tolist())):
        alone = {key: inputs[key][:, first:end] for key in ("q", "positions")}
        alone |= {key: inputs[key][n : n + 1] for key in ("seq_lens", "page_table")}
        own = recent._replace(seq_lens=recent.seq_lens[n : n + 1], page_table=recent.page_table[n : n + 1])
        found = kernels.mla(**{**inputs, **alone, "cu_seqlens": None, "recent": own})
        assert_same_bits(found, [x[:, first:end] for x in expected])


def test_two_sources_with_large_logits(kernels):
    inputs = two_source_inputs([3], [40], sparse=False)
    kernels.check_gradients("mla", {**inputs, "scale": 3.0}, floor=1.0)


def test_two_sources_at_real_widths_over_several_splits(kernels):
    heads = kernels.size(64, 2)
    inputs = two_source_inputs(
        [2], [9000], sparse=False, window=128, heads=heads, latent=512, rope=0, dtype=kernels.dtypes[1]
    )
    kernels.check("mla", inputs)


@pytest.mark.parametrize("page_size", [None, 8])
@pytest.mark.parametrize("shared", [True, False])
def test_selections_of_key_heads(kernels, shared, page_size):
    for dtype in kernels.dtypes[:2]:
        inputs = selected_inputs(
            [1, 0, 18, 2], [130, 5, 19, 2], shared=shared, page_size=page_size, dtype=dtype
        )
        kernels.check("attention", inputs)
    kernels.check_gradients("attention", inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"relu": False, "head_groups": 6, "local_units": 1, "block_size": 17, "weights": None},
        {"head_groups": 2, "local_units": 3},
        {"head_groups": 1, "local_units": 2, "causal": False},
        {"every": 4, "positions": ints([[520, 0, 2, 3, 77, 9]]), "weights": None},
    ],
    ids=lambda options: ",".join(options),
)
def test_options_of_the_indexer(kernels, options):
    for _ in range(2):  # A GPU's second call runs a plan.
        inputs = indexer_inputs([1, 4, 1], [130, 19, 2], 3, heads=6, page_size=8)
        kernels.check("index_topk", {**inputs, **options})


def test_groups_of_index_heads_that_straddle_strips(kernels):
    inputs = indexer_inputs([5], [kernels.size(700, 40)], 4, heads=72, dtype=kernels.dtypes[1])
    kernels.check("index_topk", {**inputs, "head_groups": 3, "local_units": 1, "relu": False})


def test_local_units_displace_better_ones_and_signs_count(ops):
    q, k = torch.tensor([1.0, -1.0]).view(1, 1, 2, 1), torch.tensor([4.0, 2, 3, 1, 2.5]).view(1, 5, 1)
    chosen = ops.index_topk(q, k, None, 2, relu=False, head_groups=2, local_units=1)
    assert chosen.tolist() == [[[[0, 4], [3, 4]]]]


def test_the_indexer_takes_packed_keys(ops):
    inputs = indexer_inputs([9, 6], [9, 6], 3)
    packed = torch.cat([inputs["k"][0, :9], inputs["k"][1, :6]])[None]
    found = ops.index_topk(**{**inputs, "k": packed, "seq_lens": None}, cu_seqlens_k=bounds([9, 6]))
    assert_same_bits(found, ops.index_topk(**inputs))


def test_pooling_is_a_mean_or_a_softmax_over_overlapping_groups(ops):
    x, logits, bias = torch.randn(1, 7, 10), torch.randn(1, 7, 10), torch.randn(3, 10)
    assert_close(ops.pool_tokens(x, 3), x[:, :6].double().view(1, 2, 3, 10).mean(2))
    a, s = x[0, :6].double(), (logits[0, :6] + bias.repeat(2, 1)).double()
    second = torch.cat([a[:3, :5], a[3:, 5:]]) * torch.cat([s[:3, :5], s[3:, 5:]]).softmax(0)
    expected = torch.stack([(a[:3, 5:] * s[:3, 5:].softmax(0)).sum(0), second.sum(0)])
    assert_close(ops.pool_tokens(x, 3, logits=logits, bias=bias, overlap=True)[0], expected)


@pytest.mark.parametrize("lengths", [(2, 13), [7, 0, 3, 9]], ids=["flat", "packed"])
@pytest.mark.parametrize("change", [{}, {"overlap": False}, {"logits": None, "bias": None}], ids=str)
def test_pooling(kernels, lengths, change):
    for dtype in kernels.dtypes[:2]:
        inputs = {**pooling_inputs(lengths, dtype=dtype), **change}
        kernels.check("pool_tokens", inputs)
        kernels.check_gradients("pool_tokens", inputs)


def test_pooling_gives_a_sequence_the_same_bits_in_every_layout(ops):
    inputs = {**pooling_inputs((1, 14)), "every": 3, "bias": torch.randn(3, 40)}
    whole = ops.pool_tokens(**inputs)

    def pool(move, **layout):
        return ops.pool_tokens(
            **{**inputs, "x": move(inputs["x"]), "logits": move(inputs["logits"]), **layout}
        )

    def behind_nan(x):
        return torch.cat([torch.full_like(x[:, :4], torch.nan), x], 1)

    assert_same_bits(pool(behind_nan, seq_starts=ints([4]))[:, :4], whole)
    assert_same_bits(pool(behind_nan, cu_seqlens=bounds([4, 14]))[:, 1:5], whole)
    paging = {"page_table": ints([[1, 0]]), "seq_lens": ints([14]), "first_groups": ints([2]), "groups": 3}
    later = pool(lambda x: x.view(2, 7, -1).flip(0), **paging)
    assert_same_bits(later, torch.cat([whole[:, 2:], torch.zeros_like(whole[:, :1])], 1))


@pytest.mark.parametrize("logits_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("paged", [False, True])
def test_pooling_of_whole_vectors_in_odd_groups(cpu_kernels, paged, logits_dtype):
    x, logits = torch.randn(2, 3, 11, 128)
    logits[0, 2] = -torch.inf
    inputs = {"x": x.bfloat16(), "logits": logits.to(logits_dtype), "bias": torch.randn(5, 128)}
    inputs |= {"every": 5, "overlap": True}
    if paged:  # The sequences share a page, whose gradients add up.
        inputs |= {"page_table": ints([[0, 1], [0, 2]]), "seq_lens": ints([22, 16])}
    cpu_kernels.check("pool_tokens", inputs)
    cpu_kernels.check_gradients("pool_tokens", inputs)


@pytest.mark.parametrize("group", [12, 16, 20])
def test_a_token_has_the_same_bits_whether_or_not_its_neighbours_select_alike(cpu_kernels, group, dtype):
    q, (k, v) = torch.randn(1, 6, 2 * group, 128).to(dtype), torch.randn(2, 1, 300, 2, 128).to(dtype)
    units = torch.stack([torch.randperm(70)[:40] for _ in range(6)])[None].int()
    units[:, :3, 30:] = -1
    inputs = {"q": q, "k": k, "v": v, "indices": units, "block_size": 4}
    apart = cpu_kernels.check("attention", inputs)
    cpu_kernels.check_gradients("attention", inputs)
    for token in (1, 4):
        alike = cpu_kernels.attention(**inputs | {"indices": units[:, [token] * 6]})
        assert_same_bits(alike[:, token], apart[:, token])


def test_views_of_either_source_give_the_same_result(kernels):
    inputs = two_source_inputs([1, 5], [30, 9], sparse=True, dtype=kernels.dtypes[1])
    stepped = {**inputs, "recent": as_views(inputs["recent"], "stepped")}
    assert_same_bits(kernels.sparse_mla(**stepped), kernels.sparse_mla(**inputs))


def test_bad_options_are_refused_by_name():
    two, selected = two_source_inputs([2], [9], sparse=False), selected_inputs([2], [9])
    pooling, indexing, recent = pooling_inputs((1, 7)), indexer_inputs([2], [9], 3), two["recent"]
    for op, inputs, change, message in [
        ("mla", two, {"positions": None}, "positions is required"),
        ("mla", two, {"positions": ints([[0, 11]])}, "positions holds 11"),
        ("mla", two, {"recent": recent._replace(window=0)}, "recent.window"),
        ("mla", two, {"recent": recent._replace(kv=recent.kv[..., 1:])}, "recent.kv must have shape"),
        ("mla", two, {"recent": recent._replace(page_table=recent.page_table + 99)}, "in recent, page_table"),
        ("attention", selected, {"indices": None}, "need indices"),
        ("attention", selected, {"indices": selected["indices"][:, :, :1]}, "indices must have shape"),
        ("attention", selected, {"unit_starts": ints([-1])}, "unit_starts"),
        ("index_topk", indexing, {"head_groups": 3}, "must divide"),
        ("index_topk", indexing, {"local_units": 4}, "local_units"),
        ("pool_tokens", pooling, {"logits": None}, "bias"),
        ("pool_tokens", pooling, {"seq_lens": ints([8])}, "seq_lens"),
        ("pool_tokens", pooling, {"first_groups": ints([-1])}, "first_groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(hybridattn, op)(**{**inputs, **change})
