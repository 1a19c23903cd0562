"""What only the Triton attention and indexer kernels do. Runs on a GPU, or else in the interpreter."""

import pytest
import torch
from support import (
    Ops,
    assert_close,
    assert_same_bits,
    attention_inputs,
    exact,
    gradients,
    indexer_inputs,
    ints,
    lay_out,
    mla_inputs,
    poisoned,
    sparse_inputs,
    tensors_in,
)

from hybridattn import RecentRows
from hybridattn.ops.attention.triton import forward as attention
from hybridattn.ops.indexer.triton import forward as indexer

NARROW = {"heads": 2, "latent": 16, "rope": 0, "dtype": torch.float16}


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def fenced(cache):
    """The same pages between two pages of NaN."""
    return poisoned((len(cache) + 2, *cache.shape[1:]), cache.dtype)[1:-1].copy_(cache)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("page", [-1, 2, 2**40])
def test_a_page_outside_the_cache_holds_no_keys(ops, page):
    q, kv = torch.randn(1, 1, 2, 16), fenced(torch.randn(2, 4, 16))
    options = {"scale": 0.3, "value_dim": 16, "return_lse": True}
    layout = {"page_table": torch.tensor([[1, page]]), "seq_lens": torch.tensor([2**40])}
    inputs, rest = {"q": q, "kv": kv, **layout, **options}, {"q": q, "kv": kv[1:], **options}
    assert_close(ops.mla(**inputs), exact("mla", rest))
    seed = [torch.randn(1, 1, 2, 16)]
    found, wanted = gradients(ops.mla, inputs, seed), gradients(Ops("reference").mla, rest, seed)
    assert_close((found["q"], found["kv"][1:], found["kv"][0]), (wanted["q"], wanted["kv"], 0.0), 1e-4)
    assert ops.index_topk(q, kv, torch.ones(1, 1, 2), 6, **layout).tolist() == [[[0, 1, 2, 3, -1, -1]]]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("name", "wild", "clamped"),
    [
        ("seq_lens", [2**40], [6]),
        ("seq_lens", [-(2**40)], [0]),
        ("seq_starts", [-(2**31)], [0]),
        ("seq_starts", [2**40], [6]),
        ("positions", [[2**40, 2**31]], [[5, 5]]),
        ("cu_seqlens", [-9, 2**40], [0, 2]),
    ],
    ids=str,
)
def test_lengths_and_positions_are_kept_within_the_cache(ops, name, wild, clamped):
    inputs = {
        "q": torch.randn(1, 2, 2, 16),
        "kv": fenced(torch.randn(1, 6, 16)),
        "scale": 0.3,
        "value_dim": 16,
    }
    assert_close(
        ops.mla(**inputs, **{name: torch.tensor(wild)}), exact("mla", {**inputs, name: ints(clamped)})
    )


@pytest.mark.usefixtures("unchecked")
def test_a_slot_outside_the_cache_writes_nothing(ops):
    cache, rows = fenced(torch.zeros(2, 2, 8)), torch.randn(4, 8)
    expected = cache._base.clone()
    expected[2, 1] = rows[1]
    ops.write_cache(cache, rows, torch.tensor([4, 3, -2, 2**40]))
    assert_same_bits(cache._base, expected)


def test_decoding_in_waves_changes_no_bit(ops, retune):
    inputs = mla_inputs(
        [1, 2, 1], [1040, 20, 2100], heads=2, latent=16, rope=0, dtype=torch.float16, page_size=64
    )
    inputs["sinks"] = torch.randn(2)
    at_once = ops.check("mla", inputs)
    retune(attention, "SCRATCH_BYTES", 1)
    assert_same_bits(ops.mla(**inputs), at_once)


def with_recent_rows():
    inputs = sparse_inputs([2, 1], [900, 40], 1100, **NARROW)
    kv, layout = lay_out(torch.randn(2, 9, 16).half())
    return {**inputs, "recent": RecentRows(kv, 5, **layout), "sinks": torch.randn(2)}


@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("mla", lambda: mla_inputs([1, 2, 1, 1], [1300, 600, 9, 0], page_size=64, **NARROW)),
        ("mla", lambda: {**mla_inputs((1, 3), [1400], **NARROW), "positions": ints([[3, 700, 1399]])}),
        ("attention", lambda: attention_inputs([1], [1100], heads=4, key_heads=2, dtype=torch.float16)),
        ("sparse_mla", with_recent_rows),
    ],
    ids=["several runs, one and none", "empty splits", "grouped", "selected and recent"],
)
def test_who_merges_a_run_changes_no_bit(ops, in_each_schedule, op, make):
    inputs = make()
    large, *smaller = in_each_schedule(lambda: ops.check(op, inputs))
    for found in smaller:
        assert_same_bits(found, large)


@pytest.mark.parametrize(
    "queries", [[1, 35, 0, 1, 17, 1, 1], [65, 20]], ids=["among decodes", "beside a prefill"]
)
def test_a_short_prefill_on_a_long_cache_has_the_same_bits_alone(ops, queries):
    keys = [2100 if count > 16 else 5 for count in queries]
    inputs = mla_inputs(queries, keys, page_size=64, **NARROW)
    together, tokens = ops.check("mla", inputs), slice(queries[0], queries[0] + queries[1])
    own = {name: inputs[name][1:2] for name in ("seq_lens", "page_table")}
    alone = ops.mla(**{**inputs, **own, "q": inputs["q"][:, tokens], "cu_seqlens": None})
    assert_same_bits(alone, [result[:, tokens] for result in together])


def test_splits_start_at_the_window(ops):
    inputs = mla_inputs((1, 2), [5000], heads=9, latent=16, rope=0, dtype=torch.float16)
    inputs["kv"][0, :3899] = torch.nan
    ops.check("mla", {**inputs, "window": 1100})


def test_more_splits_than_are_merged_at_once(ops):
    inputs = mla_inputs((1, 1), [9300], heads=2, latent=16, rope=0, dtype=torch.float16)
    ops.check("mla", {**inputs, "sinks": torch.randn(2)})


def test_rows_between_two_windows_may_hold_nan(ops):
    inputs = {**attention_inputs((1, 2), [40], heads=1), "positions": ints([[5, 30]]), "window": 4}
    for rows in tensors_in((inputs["k"], inputs["v"])):
        rows[0, 6:27] = torch.nan
    ops.check("attention", inputs)
    ops.check_gradients("attention", inputs)


def test_indexing_in_waves_that_cut_sequences(ops, retune):
    inputs = indexer_inputs([1, 0, 4, 2], [150, 5, 20, 33], 4, dtype=torch.float16, page_size=8)
    retune(indexer, "SCRATCH_BYTES", 6000)  # three queries
    assert_same_bits(ops.index_topk(**inputs), exact("index_topk", inputs))


def test_a_top_k_above_the_selection_kernel_s_tile(ops):
    inputs = indexer_inputs((1, 1), [4500], 4200, dtype=torch.float16)
    assert_same_bits(ops.index_topk(**inputs), exact("index_topk", inputs))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_sums_do_not_depend_on_the_order_of_their_terms(ops):
    inputs = {**sparse_inputs((1, 4), [9], 6, heads=2, page_size=4), "causal": False}
    seed = torch.randn(1, 4, 2, 32)
    reversed_queries = {**inputs, "q": inputs["q"].flip(1), "indices": inputs["indices"].flip(1)}
    found = gradients(ops.sparse_mla, inputs, [seed])["kv"]
    assert_same_bits(gradients(ops.sparse_mla, reversed_queries, [seed.flip(1)])["kv"], found)
    assert_close(found, gradients(Ops("reference").sparse_mla, inputs, [seed])["kv"], 1e-5)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_sums_keep_tiny_huge_and_nan_gradients_apart(ops):
    inputs = mla_inputs((3, 1), [4, 4, 4], heads=2, page_size=4)
    seed = torch.randn(3, 1, 2, 32) * torch.tensor([1e-25, 1e25, torch.nan]).view(3, 1, 1, 1)
    found, wanted = (gradients(op, inputs, [seed])["kv"] for op in (ops.mla, Ops("reference").mla))
    tiny, huge, spoilt = inputs["page_table"][:, 0]
    assert_close((found[tiny], found[huge]), (wanted[tiny], wanted[huge]))
    assert found[spoilt].isnan().all()
