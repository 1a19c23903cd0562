"""`index_topk`: the exact selection, its tie rule and what a query may see."""

import pytest
import torch
from support import VIEWS, as_views, assert_same_bits, exact, indexer_inputs, ints

from hybridattn import fp8_row_bytes


def check_selection(ops, inputs):
    units = ops.index_topk(**inputs)
    assert_same_bits(units, exact("index_topk", inputs))
    return units


def select_by_score(ops, scores, topk, *, queries=1, **options):
    """The selection where key `s` scores `scores[s]`, for scores of either sign."""
    q = torch.tensor([[1.0], [-1.0]]).expand(1, queries, 2, 1)
    weights = torch.tensor([1.0, -1.0]).expand(1, queries, 2)
    k = torch.as_tensor(scores, dtype=torch.float32).view(1, -1, 1)
    return ops.index_topk(q, k, weights, topk, **options)[0].tolist()


@pytest.mark.parametrize("block_size", [1, 5, 16])
@pytest.mark.parametrize("page_size", [None, 8])
def test_ragged_batch(kernels, dtype, page_size, block_size):
    inputs = indexer_inputs([1, 0, 9, 2, 3], [150, 5, 9, 33, 0], 4, dtype=dtype, page_size=page_size)
    check_selection(kernels, {**inputs, "block_size": block_size})


@pytest.mark.parametrize(("block_size", "topk"), [(1, 300), (64, 7)])
def test_deepseek_widths(kernels, dtype, block_size, topk):
    queries, keys = kernels.size(([1, 37], [9000, 2500]), ([2], [700]))
    inputs = indexer_inputs(queries, keys, topk, heads=64, width=128, dtype=dtype, page_size=64)
    check_selection(kernels, {**inputs, "block_size": block_size})


@pytest.mark.parametrize(("heads", "width"), [(64, 128), (3, 160)])
def test_fp8_keys_select_as_their_values_do(ops, dtype, heads, width):
    inputs = indexer_inputs([1, 3], [150, 40], 9, heads=heads, width=width, dtype=dtype, page_size=16)
    # Small integers times a power of two survive FP8, and give each key a scale of its own.
    keys = inputs["k"].nan_to_num() * 2.0 ** torch.randint(-2, 3, (*inputs["k"].shape[:2], 1)).to(dtype)
    cache = torch.zeros(*keys.shape[:2], fp8_row_bytes(width, 0), dtype=torch.uint8)
    ops.write_cache(cache, keys.flatten(0, 1), torch.arange(keys.shape[0] * 16))
    assert_same_bits(ops.index_topk(**{**inputs, "k": cache}), exact("index_topk", {**inputs, "k": keys}))


def test_the_scale_of_an_fp8_key_keeps_all_its_digits(ops, dtype):
    ones = torch.ones(1, 6, 128).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = 1 + torch.tensor([0.0, 1, 5, 2, 4, 3]).view(1, 6, 1) * 2**-14
    keys = torch.cat([ones, scales.view(torch.uint8)], 2)
    assert keys.shape[2] == 132
    q = torch.ones(1, 1, 2, 128, dtype=dtype)
    assert ops.index_topk(q, keys, torch.ones(1, 1, 2), 2).tolist() == [[[2, 4]]]
    with pytest.raises(ValueError, match="128 bytes are no FP8 key of 128 numbers"):
        ops.index_topk(q, ones, torch.ones(1, 1, 2), 2)


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 33), (70, 20), (2, 260)])
def test_any_width(kernels, heads, width):
    check_selection(kernels, indexer_inputs((2, 3), [70, 11], 10, heads=heads, width=width))


def test_prefill_that_outgrows_the_top_k(kernels):
    tokens = kernels.size(700, 40)
    check_selection(kernels, indexer_inputs((1, tokens), [tokens], tokens // 3))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("block_size", [1, 4])
def test_positions_and_left_padding(kernels, block_size, causal):
    inputs = indexer_inputs([3, 4], [70, 6], 3)
    inputs["k"][0, :41], inputs["k"][1, :3] = torch.nan, torch.nan
    inputs.update(seq_starts=ints([41, 3]), positions=ints([[69, 0, 50, 5, 3, 0, 0]], torch.int64))
    check_selection(kernels, {**inputs, "block_size": block_size, "causal": causal})


@pytest.mark.parametrize("heads", [1, 3, 4])
def test_a_spoilt_query_leaves_its_neighbours_alone(kernels, heads):
    """On a CPU, tokens with few heads share a vector."""
    inputs = indexer_inputs((1, kernels.size(70, 5)), [200], 6, heads=heads)
    clean = kernels.index_topk(**inputs)
    inputs["q"][0, 1], inputs["weights"][0, 3] = torch.inf, torch.nan
    others = [0, 2, *range(4, clean.shape[1])]
    assert_same_bits(kernels.index_topk(**inputs)[:, others], clean[:, others])


@pytest.mark.parametrize("style", VIEWS)
def test_views(kernels, style):
    check_selection(kernels, as_views(indexer_inputs([1, 3], [40, 9], 5, page_size=4), style))


def test_real_valued_scores_select_the_best_keys(ops, dtype):
    q, k, weights = (
        torch.randn(1, 3, 8, 64).to(dtype),
        torch.randn(1, 500, 64).to(dtype),
        torch.randn(1, 3, 8),
    )
    units = ops.index_topk(q, k, weights, 100, causal=False).long()
    scores = torch.einsum("bth,bths->bts", weights.double(), (q.double() @ k.double().mT).relu())
    assert (units.diff() > 0).all()
    worst_chosen, best_left = scores.gather(2, units).amin(2), scores.scatter(2, units, -torch.inf).amax(2)
    assert (worst_chosen >= best_left - 1e-5 * scores.abs().amax()).all()


def test_scores_one_bit_apart_are_told_apart(ops):
    order = torch.randperm(64)
    assert select_by_score(ops, 1 + order * 2.0**-23, 5) == [(order >= 59).nonzero()[:, 0].tolist()]


def test_ties_go_to_the_lowest_units(ops):
    scores = torch.zeros(8192)
    scores[-10:] = 1
    assert select_by_score(ops, scores, 2048) == [[*range(2038), *range(8182, 8192)]]


def test_zeros_of_either_sign_tie(kernels):
    # In float32 the even keys score -0, by underflow.
    q, weights = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1), -1e-30)
    k = torch.tensor([1e-30, -1.0, 1e-30, -1.0]).view(1, 4, 1)
    assert kernels.index_topk(q, k, weights, 2).tolist() == [[[0, 1]]]


def test_negative_scores_rank_by_value(ops):
    assert select_by_score(ops, [-3, -1, -7, -2, -5], 2) == [[1, 3]]


def test_queries_behind_a_prefix_see_the_whole_context_and_no_future(ops):
    assert select_by_score(ops, range(8), 2, queries=2) == [[5, 6], [6, 7]]


def test_a_unit_scores_its_best_visible_token(ops):
    scores = [3, 3, 0, 4, 1, 9]
    assert select_by_score(ops, scores, 1, queries=4, block_size=2) == [[0], [1], [1], [2]]


def test_everything_is_chosen_when_it_fits_whatever_it_scores(ops):
    assert select_by_score(ops, [torch.nan, -1, 2], 4, queries=2) == [[0, 1, -1, -1], [0, 1, 2, -1]]


def test_a_token_that_scores_nan_is_not_visible(ops):
    nan = torch.nan
    assert select_by_score(ops, [nan, -1, nan, nan, -2], 3) == [[1, 4, -1]]
    assert select_by_score(ops, [nan, nan, nan, 5, 1, 1], 1, block_size=2) == [[1]]


def test_infinite_scores_are_ordinary_scores(ops):
    inf = torch.inf
    assert select_by_score(ops, [-inf, 1, inf, -inf, torch.nan], 3) == [[0, 1, 2]]


@pytest.mark.parametrize(("queries", "keys"), [((2, 0), [4, 0]), ((2, 3), [0, 0])], ids=str)
def test_no_queries_or_no_keys(ops, queries, keys):
    assert_same_bits(ops.index_topk(**indexer_inputs(queries, keys, 2)), torch.full((*queries, 2), -1).int())
