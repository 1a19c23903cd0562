"""What softmax attention means, on cases whose answers come from outside the reference."""

import math

import pytest
import torch
from op_cases import ATTENTION_MAKERS, sample
from support import (
    assert_close,
    assert_same_bits,
    attention_inputs,
    bounds,
    exact,
    ints,
    lay_out,
    mla_inputs,
    norm_inputs,
    poisoned,
    sparse_inputs,
    widen,
    without,
)
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from hybridattn.ops.rows import operands


def average(ops, values, *, queries=1, units=None, page_size=4, **options):
    """Attends with q = 0 over one-channel `values`, so each output is the mean of what its query counts."""
    kv, layout = lay_out([torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, 16)], page_size)
    q, options = torch.zeros(1, queries, 1, 16), {"scale": 1, "value_dim": 16, **layout, **options}
    if units is None:
        out, lse = ops.mla(q, kv, **options, return_lse=True)
    else:
        out, lse = ops.sparse_mla(q, kv, torch.tensor([units]), **options, return_lse=True)
    return out[0, :, 0, 0], lse[0, :, 0]


def assert_means(result, means, counts):
    assert_close(result, (torch.tensor(means), torch.tensor(counts).double().log()), floor=0.1)


def test_stale_rows_of_the_last_page_do_not_count(ops):
    assert_means(average(ops, [1, 2, 3, 4, 5]), [3], [5])


def test_the_causal_mask_counts_from_the_start_of_the_sequence(ops):
    assert_means(average(ops, [1, 2, 3, 4, 5], queries=2), [2.5, 3], [4, 5])


def test_positions_place_queries_anywhere(ops):
    assert_means(
        average(ops, [1, 2, 3], queries=4, positions=ints([[2, 0, 1, 0]])), [2, 1, 1.5, 1], [3, 1, 2, 1]
    )


def test_a_window_includes_the_query_itself(ops):
    assert_means(average(ops, [1, 2, 3, 4, 5], queries=2, window=2), [3.5, 4.5], [2, 2])


@pytest.mark.parametrize("window", [2**31 - 1, 2**32 + 1, 2**70])
def test_a_huge_window_hides_nothing(ops, window):
    assert_means(average(ops, [1, 2, 3], window=window), [2], [3])


def test_left_padding_never_counts_even_for_its_own_queries(ops):
    result = average(ops, [torch.nan, torch.nan, 3, 5], queries=4, seq_starts=ints([2]))
    assert_means(result, [0, 0, 3, 4], [0, 0, 1, 2])


def test_rows_that_left_the_window_may_hold_nan(ops):
    assert_means(average(ops, [torch.nan] * 70 + [1, 3, 5], queries=2, window=2), [2, 4], [2, 2])


def test_a_sink_takes_weight_but_stays_out_of_the_lse(ops):
    assert_means(average(ops, [3, 5], sinks=torch.tensor([math.log(2)])), [2], [2])


def test_a_dominant_sink_does_not_overflow(ops):
    assert_means(average(ops, [3, 5], sinks=torch.tensor([1e4])), [0], [2])


def test_a_unit_listed_twice_counts_twice(ops):
    assert_means(average(ops, [1, 4], units=[[0, 1, 0]]), [2], [3])


def test_negative_future_and_missing_units_are_skipped(ops):
    units = [[-1, 1, 2, -7, 3], [2, 3, 4, 99, -1]]
    assert_means(average(ops, [torch.nan, 2, 5], queries=2, units=units), [2, 5], [1, 1])


@pytest.mark.parametrize("block_size", [1, 4])
def test_huge_units_do_not_wrap_around(ops, block_size):
    units = [[2**30, 2**31, 2**32, 2**62, -(2**32), -(2**63)]]
    assert_means(average(ops, [1, 2], units=units, block_size=block_size), [0], [0])


def test_a_block_counts_only_its_visible_tokens(ops):
    result = average(ops, [9, 9, 9, 1, 3], queries=2, units=[[1], [1]], block_size=3)
    assert_means(result, [1, 2], [1, 2])


def test_a_block_may_be_longer_than_the_sequence(ops):
    assert_means(average(ops, [1, 2, 3], units=[[1, 0]], block_size=1000), [2], [3])


def test_selected_rows_past_the_length_are_not_used(ops):
    options = {"seq_lens": ints([1]), "positions": ints([[0] * 65]), "causal": False}
    assert_means(average(ops, [7, torch.nan], queries=65, units=[[0, 1]] * 65, **options), [7] * 65, [1] * 65)


def test_an_empty_selection_gives_zeros(ops):
    out, lse = ops.sparse_mla(**sparse_inputs((1, 2), [5], 0))
    assert (out == 0).all() and (lse == -torch.inf).all()


def test_padding_queries_may_hold_nan(ops):
    inputs = sparse_inputs([4, 2], [2, 0], 3, page_size=4)
    inputs["q"][:, 2:], inputs["indices"][:, 2:] = torch.nan, -1
    out, _ = ops.check("sparse_mla", {**inputs, "positions": ints([[0, 1, 0, 0, 0, 0]])})
    assert (out[:, 2:] == 0).all()


@pytest.mark.parametrize("block_size", [1, 3, 8])
def test_selecting_every_unit_equals_dense_attention(ops, block_size):
    inputs = mla_inputs([1, 8, 9, 3], [1, 8, 9, 40], page_size=8)
    indices = torch.randperm(-(-40 // block_size)).expand(1, 21, -1)
    assert_close(ops.sparse_mla(**inputs, indices=indices, block_size=block_size), exact("mla", inputs))


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
@pytest.mark.parametrize("chunks", [[17], [1, 16], [8, 1, 8], [7, 9, 1]], ids=str)
def test_any_chunking_equals_one_prefill(ops, name, chunks):
    whole = ATTENTION_MAKERS[name]((1, 17), [17])
    row = torch.arange(17)
    slots = whole["page_table"][0, row // 8] * 8 + row % 8
    rows, cache, outputs = whole["kv"].flatten(0, 1)[slots], poisoned(whole["kv"].shape, torch.float32), []
    for new in row.split(chunks):
        ops.write_cache(cache, rows[new], slots[new])
        step = {key: whole[key][:, new] for key in whole.keys() & {"q", "indices"}}
        outputs.append(getattr(ops, name)(**{**whole, **step, "kv": cache, "seq_lens": new[-1:] + 1})[0])
    assert_close(torch.cat(outputs, 1), exact(name, whole)[0])


def test_expanded_form_equals_pytorch(ops):
    q, k, v = torch.randn(2, 9, 3, 24), torch.randn(2, 9, 3, 24), torch.randn(2, 9, 3, 10)
    heads_first = [x.double().transpose(1, 2) for x in (q, k, v)]
    for causal in (True, False):
        expected = scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)
        assert_close(ops.attention(q, k, v, causal=causal), expected)


def test_gated_norm_equals_pytorch(ops):
    inputs = norm_inputs((5, 24))
    x, gate, weight = widen(inputs).values()
    normed = rms_norm(x, [24], weight, eps=1e-6)
    assert_close(ops.gated_rms_norm(**inputs), normed * gate.sigmoid())
    assert_close(ops.gated_rms_norm(**inputs, activation="silu"), normed * gate * gate.sigmoid())


def test_absorbed_and_expanded_forms_agree(ops):
    """Fails if the default scale ignores the rope half, heads share an output, or rope enters values."""
    heads, latent, rope, key_dim, value_dim = 3, 40, 8, 16, 12
    rows, k_rope = torch.randn(1, 20, latent), torch.randn(1, 20, rope)
    q, q_rope = torch.randn(1, 6, heads, key_dim), torch.randn(1, 6, heads, rope)
    up_k, up_v = (torch.randn(heads, width, latent) / latent**0.5 for width in (key_dim, value_dim))
    k, v = (torch.einsum("hdr,bsr->bshd", up, rows) for up in (up_k, up_v))
    expanded = ops.attention((q, q_rope), (k, k_rope), v)
    absorbed_q = torch.einsum("bthd,hdr->bthr", q, up_k)
    weighted = ops.mla((absorbed_q, q_rope), (rows, k_rope), scale=(key_dim + rope) ** -0.5)
    assert_close(torch.einsum("hdr,bthr->bthd", up_v, weighted), expanded)


@pytest.mark.parametrize("scale", [0.135234, 0.114721])
def test_the_given_scale_is_the_only_one(ops, scale):
    q, kv = torch.zeros(1, 1, 1, 576), torch.zeros(1, 2, 576)
    q[..., 575], kv[0, 1, 575], kv[0, 1, 0] = 10, 1, 1
    out, lse = ops.mla(q, kv, scale=scale, return_lse=True)
    assert out.shape[-1] == 512
    assert_close((out[..., 0], lse), (1 / (1 + math.exp(-10 * scale)), math.log1p(math.exp(10 * scale))))


def test_every_way_to_pass_the_rotary_key_agrees(ops):
    inputs = attention_inputs((1, 5), [9], rope=8)
    (k, k_rope), q = inputs["k"], inputs["q"]
    whole_k = torch.cat([k, k_rope[:, :, None].expand(-1, -1, 2, -1)], -1)
    expected = exact("attention", {**inputs, "k": whole_k})
    for keys in (whole_k, (k, k_rope), [k, k_rope[:, :, None]], (whole_k, k_rope[..., :0])):
        assert_close(ops.attention(**{**inputs, "k": keys}), expected)
    for keys in (whole_k, (k, k_rope)):
        assert_close(ops.attention(**{**inputs, "q": q.split([32, 8], -1), "k": keys}), expected)


def test_keys_are_packed_like_the_queries_by_default(ops):
    inputs = attention_inputs([3, 0, 5], [3, 0, 5])
    assert_same_bits(ops.attention(**without(inputs, "cu_seqlens_k")), ops.attention(**inputs))


def test_queries_and_keys_are_packed_independently(ops):
    packed, batched = attention_inputs([2, 2], [7, 3]), attention_inputs((2, 2), [7, 3])
    ops.check("attention", {**without(packed, "cu_seqlens"), "q": batched["q"], "seq_lens": ints([5, 3])})
    ops.check("attention", {**batched, "q": packed["q"], "cu_seqlens": bounds([3, 1])})


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
def test_packed_rows_equal_a_flat_cache(ops, name):
    flat = mla_inputs([2, 3], [7, 4]) if name == "mla" else sparse_inputs([2, 3], [7, 4], 3)
    packed = {"kv": torch.cat([flat["kv"][0, :7], flat["kv"][1, :4]])[None], "cu_seqlens_k": bounds([7, 4])}
    assert_close(getattr(ops, name)(**without(flat, "seq_lens") | packed), exact(name, flat))


@pytest.mark.parametrize("name", [*ATTENTION_MAKERS, "index_topk"])
def test_widths_are_checked_once_for_all_lengths(cpu_kernels, name, monkeypatch):
    op = getattr(cpu_kernels, name)
    op(**sample(name, (1, 1)))
    checked, check = [], operands._widths
    monkeypatch.setattr(operands, "_widths", lambda *args: checked.append(args) or check(*args))
    op(**sample(name, [2, 7], cached=90))
    assert not checked
    inputs = sample(name, (1, 1))
    with pytest.raises(TypeError, match="q must have dtype"):
        op(**{**inputs, "q": inputs["q"].int()})
    assert checked


def test_a_batch_of_no_sequences(ops):
    kv, nothing = torch.randn(2, 4, 16), ints([])
    layout = {"cu_seqlens": ints([0]), "seq_lens": nothing, "positions": nothing.view(1, 0)}
    out = ops.mla(torch.empty(1, 0, 2, 16), kv, scale=1, value_dim=8, page_table=nothing.view(0, 2), **layout)
    assert out.shape == (1, 0, 2, 8)


def test_a_cache_of_no_rows(ops):
    out, lse = ops.mla(torch.ones(2, 1, 2, 16), torch.empty(2, 0, 16), scale=1, value_dim=8, return_lse=True)
    assert (out == 0).all() and (lse == -torch.inf).all()


def merge_scalars(ops, parts, **options):
    outputs, lses = torch.tensor(parts, dtype=torch.float32).T
    out, lse = ops.merge_attention(list(outputs.reshape(-1, 1, 1)), list(lses.reshape(-1, 1)), **options)
    return out[0], lse


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([(0, 0), (1, math.log(3))], (0.75, math.log(4))),
        ([(0, -math.inf), (0, -math.inf)], (0.0, -math.inf)),
        ([(math.nan, -math.inf), (5, 0)], (5.0, 0.0)),
        ([(1, 1e4), (3, 1e4), (9, -1e4)], (2.0, 1e4 + math.log(2))),
    ],
    ids=["natural logarithms", "no keys at all", "an empty part", "large logits"],
)
def test_merging_by_hand(ops, parts, expected):
    assert_close(merge_scalars(ops, parts), expected, floor=0.1)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_merged_shards_equal_the_whole_and_count_a_sink_once(ops, with_sinks):
    inputs = {**without(mla_inputs((1, 2), [30]), "seq_lens"), "causal": False}
    kv, sinks = inputs["kv"][:, :30], 3 + torch.randn(4) if with_sinks else None
    shards = [ops.mla(**{**inputs, "kv": shard}) for shard in kv.split([11, 0, 19], 1)]
    assert_close(
        ops.merge_attention(*zip(*shards), sinks=sinks), exact("mla", {**inputs, "kv": kv, "sinks": sinks})
    )
