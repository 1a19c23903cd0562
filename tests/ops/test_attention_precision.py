"""Inputs on which attention goes wrong if it rounds too early, and sizes that its kernels cannot count."""

import math

import pytest
import torch
from support import (
    GRADIENT_TOLERANCE,
    assert_close,
    assert_same_bits,
    attention_inputs,
    exact,
    fp8_rows,
    ints,
    map_tensors,
    mla_inputs,
)

import hybridattn

# The CPU reads the keys of 1 query in one way, and those of 32 in another.
each_path = pytest.mark.parametrize("tokens", [1, 32])


def attend_to(ops, logits, values, dtype, tokens, **options):
    """Every query's output and LSE over keys with those logits and values, in one channel of 16."""
    q, k = torch.zeros(1, tokens, 1, 16), torch.zeros(1, len(logits), 1, 16)
    q[..., 0], k[0, :, 0, 0] = 1, torch.tensor(logits, dtype=torch.float32)
    v = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1).repeat(1, 1, 1, 16)
    options = {"scale": 1, "causal": False, "return_lse": True, **options}
    return ops.attention(q.to(dtype), k.to(dtype), v.to(dtype), **options)


def fp8_row(codes, scale):
    codes = torch.tensor(codes, dtype=torch.float32).to(torch.float8_e4m3fn)
    return torch.cat([codes.view(torch.uint8), torch.tensor([scale]).view(torch.uint8)])


@each_path
@pytest.mark.parametrize(("size", "scale"), [(32, 1.003), (1024, 1.0001)])
def test_an_fp8_scale_is_not_rounded_into_its_key(kernels, dtype, tokens, size, scale):
    kv = torch.stack([fp8_row([1] * 16, scale), fp8_row([-1] + [1] * 15, 1.0)])[None]
    q = torch.zeros(1, tokens, 1, 16, dtype=dtype)
    q[..., 8:] = size
    stored = float(torch.tensor(scale))
    first = 1 / (1 + math.exp(-8 * size * (stored - 1)))
    out = kernels.mla(q, kv, scale=1, causal=False)
    assert_close(out[..., 0].float(), first * stored - (1 - first), 6e-3)


@pytest.mark.parametrize("spread", [3, 30])
def test_sharp_attention_over_fp8_rows_with_any_scales(kernels, dtype, spread):
    q = torch.randn(1, 20, 2, 160).to(dtype)
    inputs = {"q": q, "kv": fp8_rows(100, 144, 16)[0][None], "scale": spread / 160**0.5}
    kernels.check("mla", inputs)
    kernels.check_gradients("mla", inputs)


def test_a_later_fp8_row_with_an_odd_scale_changes_no_earlier_token(kernels, dtype):
    kv = torch.zeros(1, 20, hybridattn.fp8_row_bytes(32, 16), dtype=torch.uint8)
    kernels.write_cache(kv, torch.randn(20, 48), torch.arange(20))
    q = torch.randn(1, 20, 2, 48).to(dtype)
    expected = kernels.mla(q, kv, scale=1)[:, :-1]
    kv[0, -1] = fp8_rows(1, 32, 16)[0]
    assert_same_bits(kernels.mla(q, kv, scale=1)[:, :-1], expected)


@each_path
@pytest.mark.parametrize("keys", [96, 1000])
def test_equal_values_come_back_whatever_their_weights(kernels, dtype, tokens, keys):
    """The weights that multiply the values must be those that are summed. The LSE needs unrounded ones."""
    out, lse = attend_to(kernels, [1] + [0] * (keys - 1), [1.0625] * keys, dtype, tokens, scale=0.6893)
    assert_close(out, 1.0625, 1e-5)
    assert_close(lse, math.log(keys - 1 + math.exp(0.6893)), 1e-5)


@each_path
@pytest.mark.parametrize("keys", [1, 3, 601])
def test_an_infinite_value_gives_infinity(kernels, dtype, tokens, keys):
    for at in {0, keys - 1}:
        values = [math.inf if key == at else 1.0 for key in range(keys)]
        assert (attend_to(kernels, [0] * keys, values, dtype, tokens)[0] == math.inf).all()


@each_path
def test_an_infinite_value_behind_padding_gives_infinity(kernels, dtype, tokens):
    out, _ = attend_to(kernels, [0] * 3, [math.nan, math.inf, 1], dtype, tokens, seq_starts=ints([1]))
    assert (out == math.inf).all()


@each_path
@pytest.mark.parametrize("scale", [1, -1, 0.3])
@pytest.mark.parametrize("gap", [0, 1100], ids=["together", "in different splits"])
def test_large_logits_keep_their_difference(kernels, tokens, scale, gap):
    logits = [math.copysign(x, scale) for x in (100_001, *[0] * gap, 100_000)]
    out, _ = attend_to(kernels, logits, [1] + [0] * (gap + 1), torch.float32, tokens, scale=scale)
    assert_close(out, 1 / (1 + math.exp(-abs(scale))))


@each_path
def test_a_large_sink_keeps_its_difference(kernels, tokens):
    out, _ = attend_to(kernels, [100_001, 100_000], [1, 0], torch.float32, tokens, sinks=torch.tensor([1e5]))
    assert_close(out, math.e / (math.e + 2))
    parts = torch.tensor([1.0, 0.0]).view(2, 1, 1), torch.tensor([[100_001.0], [100_000.0]])
    assert_close(kernels.merge_attention(*parts, sinks=torch.tensor([1e5]))[0], math.e / (math.e + 2))


def test_large_logits_keep_their_difference_in_the_indexers_target(kernels):
    q, kv = torch.ones(1, 1, 1, 1), torch.tensor([100_001.0, 100_000.0]).view(1, 2, 1)
    inputs = {"scores": torch.tensor([[[0.0, 3.0]]]), "q": q, "kv": kv, "indices": ints([[[0, 1]]])}
    assert_close(
        kernels.indexer_kl_loss(**inputs, scale=0.3), exact("indexer_kl_loss", inputs | {"scale": 0.3})
    )


@pytest.mark.parametrize("offset", [100, 10_000, -100_000])
@pytest.mark.parametrize("name", ["attention", "mla"])
def test_gradients_at_large_logits(kernels, name, offset):
    """Whole numbers make the logits exact. All are near `offset`, and the keys' last channel says so."""
    q, k = torch.randint(-1, 2, (1, 20, 2, 17)).float(), torch.randint(-1, 2, (1, 120, 17)).float()
    q[..., -1], k[..., -1] = offset, 1
    rows = (
        {"kv": k, "value_dim": 16} if name == "mla" else {"k": k[:, :, None], "v": torch.randn(1, 120, 1, 8)}
    )
    kernels.check_gradients(name, {"q": q, **rows, "scale": 0.75})


def test_the_key_gradient_where_one_key_takes_all_the_weight(kernels):
    q, kv = 1e4 * torch.randn(1, 4, 4, 48), torch.randn(1, 40, 48, requires_grad=True)
    seed, wide = torch.randn(1, 4, 4, 32), kv.detach().double().requires_grad_()
    kernels.mla(q, kv, scale=48**-0.5, value_dim=32).backward(seed)
    hybridattn.mla(q.double(), wide, scale=48**-0.5, value_dim=32).backward(seed.double())
    assert_close(kv.grad, wide.grad, GRADIENT_TOLERANCE[torch.float32])


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_short_gradients_of_values_with_a_large_mean(kernels, dtype, sinks):
    """The gradient of a logit is then a small difference of two large products."""
    inputs = attention_inputs([1, 40], [70, 40], value_dim=32, dtype=dtype)
    inputs.update(v=inputs["v"] + 30, sinks=torch.tensor([-4.0, -6.0]) if sinks else None)
    kernels.check_gradients("attention", inputs, through=[0])


def test_bfloat16_gradients_of_keys_with_a_large_mean(cpu_kernels):
    """The mean cancels out of a query's gradient only if the logits' gradients still sum to zero."""
    inputs = attention_inputs((1, 40), [200], dtype=torch.bfloat16)
    keys = map_tensors(lambda k: k + 30, inputs["k"])
    cpu_kernels.check_gradients("attention", {**inputs, "k": keys}, through=[0])


def test_gradients_of_sharp_attention(kernels, dtype):
    inputs = mla_inputs((1, 2), [50], heads=2, dtype=dtype)
    for _ in range(kernels.size(20, 2)):
        kernels.check_gradients("mla", {**inputs, "q": 4 * torch.randn_like(inputs["q"])}, through=[0])


@each_path
@pytest.mark.parametrize("size", [1e-36, 1e37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_near_the_ends_of_the_range(cpu_kernels, dtype, tokens, size):
    inputs = attention_inputs((1, tokens), [700], heads=4, key_heads=2, dtype=dtype)
    inputs["v"] = (inputs["v"] + 3) * size
    cpu_kernels.check("attention", inputs)


def test_small_values_in_gradients_and_merges(cpu_kernels):
    for dtype in (torch.float32, torch.bfloat16):
        inputs = attention_inputs((1, 20), [100], dtype=dtype)
        cpu_kernels.check_gradients("attention", {**inputs, "v": inputs["v"] * 1e-35}, through=[0])
    parts = {"outputs": 1e-37 * torch.randn(3, 5, 2, 16), "lses": 3 * torch.randn(3, 5, 2)}
    cpu_kernels.check("merge_attention", parts)


@pytest.mark.parametrize("tokens", [2, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_later_token_does_not_flip_the_sign_of_a_zero(cpu_kernels, dtype, tokens):
    results = []
    for later in (1, -1):
        logits, values = [0, -80] + [0] * (tokens - 1), [-0.0, -1e-20] + [later] * (tokens - 1)
        results.append(attend_to(cpu_kernels, logits, values, dtype, tokens, causal=True)[0][:, 0])
    assert_same_bits(*results)


@pytest.mark.parametrize("name", ["attention", "mla", "sparse_mla", "index_topk", "index_scores"])
@pytest.mark.parametrize("layout", ["flat", "seq_lens", "paged"])
def test_more_keys_than_kernels_can_count_are_refused(kernels, name, layout):
    keys = 2**31 + 5
    q, rows = torch.ones(1, 1, 1, 16), torch.ones(16).expand(1, 2**20 if layout == "paged" else keys, 16)
    weights, indices = torch.ones(1, 1, 1), ints([[[0]]])
    arguments, options = {
        "attention": ((q, rows[:, :, None], rows[:, :, None]), {}),
        "mla": ((q, rows), {"scale": 1, "value_dim": 16}),
        "sparse_mla": ((q, rows, indices), {"scale": 1, "value_dim": 16}),
        "index_topk": ((q, rows, weights, 1), {}),
        "index_scores": ((q, rows, weights, indices), {}),
    }[name]
    if layout != "flat":
        options["seq_lens"] = torch.tensor([keys])
    if layout == "paged":
        options["page_table"] = torch.zeros(1, 2049, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"^(k|kv|seq_lens) .* at most 2130706432"):
        getattr(kernels, name)(*arguments, **options)


def test_a_short_sequence_may_lie_in_a_huge_cache(cpu_kernels):
    rows = torch.full((16,), 3.0).expand(2, 2**33, 16)
    layout = {"seq_lens": ints([5, 5]), "seq_starts": torch.tensor([0, 2**32 + 1])}
    out = cpu_kernels.mla(torch.ones(2, 1, 1, 16), rows, scale=1, value_dim=16, **layout)
    assert out[:, 0, 0, 0].tolist() == [3, 0]


def test_other_sizes_past_the_kernels_counters_are_refused(ops):
    q, k, weights = torch.ones(1, 1, 1, 16), torch.ones(1, 4, 16), torch.ones(1, 1, 1)
    with pytest.raises(ValueError, match="topk must be at most"):
        ops.index_topk(q, k, weights, 2**31)
    with pytest.raises(ValueError, match="scale must be at most"):
        ops.mla(q, k, scale=1e39, value_dim=16)
    q, weights = map_tensors(lambda x: x.expand(1, 2**31, *x.shape[2:]), (q, weights))
    with pytest.raises(ValueError, match="q has 2147483648 tokens"):
        ops.index_topk(q, k, weights, 1, causal=False)
