"""`compat.flash_mla` against what FlashMLA defines its calls to compute, worked out in float64."""

import inspect
from math import inf

import pytest
import torch
from support import assert_close, bounds, fp8_rows

from hybridattn.compat import flash_mla
from hybridattn.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

PLAN = get_mla_metadata(torch.tensor([6]), 2, 1)
VARLEN_OPTIONS = "dropout_p=0.0 softmax_scale=None causal=False deterministic=False is_varlen=True"
PACKING = "cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv"
SIGNATURES = {
    "get_mla_metadata": "*args **kwargs",
    "flash_mla_with_kvcache": "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata "
    "num_splits=None softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None "
    "extra_k_cache=None extra_indices_in_kvcache=None topk_length=None extra_topk_length=None",
    "flash_mla_sparse_fwd": "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None",
    "flash_attn_varlen_func": f"q k v {PACKING} {VARLEN_OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen head_dim_qk {VARLEN_OPTIONS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {PACKING} head_dim_qk {VARLEN_OPTIONS}",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(flash_mla, name)).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


def attend_to_rows(q, rows, indices, scale=0.1, sinks=-inf):
    """The output, largest logit and LSE of q [T,H,D], for values 32 wide."""
    chosen = rows.double()[indices.clamp(0, len(rows) - 1)]
    invalid = (indices < 0) | (indices >= len(rows))
    scores = (scale * q.double() @ chosen.mT).masked_fill(invalid[:, None], -inf)
    lse = scores.logsumexp(-1)
    out = scores.softmax(-1) @ chosen[..., :32] * (lse - sinks).sigmoid()[..., None]
    return out.nan_to_num(), scores.amax(-1), lse.masked_fill(lse == -inf, inf)


@pytest.mark.parametrize("size", [1e-3, 1, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_prefill(dtype, size):
    q, kv = (size * torch.randn(12, 3, 48)).to(dtype), torch.randn(90, 1, 48).to(dtype)
    indices, lengths = torch.randint(-1, 99, (12, 1, 200)).int(), torch.randint(201, (12,)).int()
    lengths[0], sinks = 0, torch.tensor([0.5, -inf, inf])
    out, largest, lse = flash_mla_sparse_fwd(q, kv, indices, 0.1, 32, sinks, lengths)
    counted = indices[:, 0].masked_fill(torch.arange(200) >= lengths[:, None], -1)
    expected = attend_to_rows(q, kv[:, 0], counted, sinks=sinks)
    assert_close(out, expected[0])
    torch.testing.assert_close((largest, lse), expected[1:], check_dtype=False, rtol=3e-5, atol=1e-6)


def test_sparse_prefill_has_gradients():
    q, kv = torch.randn(5, 3, 48, requires_grad=True), torch.randn(9, 1, 48, requires_grad=True)
    indices = torch.randint(9, (5, 1, 4))
    found, expected = (
        flash_mla_sparse_fwd(q, kv, indices, 0.1, 32),
        attend_to_rows(q, kv[:, 0], indices[:, 0]),
    )
    assert_close(
        *(torch.autograd.grad(o.square().sum() + lse.sum(), (q, kv)) for o, _, lse in (found, expected))
    )


@pytest.mark.parametrize("padded_pages", [False, True])
@pytest.mark.parametrize("extra", [False, True])
def test_sparse_decoding_from_an_fp8_cache(extra, padded_pages):
    (rows, numbers), q, sinks = fp8_rows(48, 32, 16), torch.randn(3, 2, 3, 48), torch.randn(3)
    caches = rows.view(2, 6, 4, 1, -1)
    if padded_pages:
        caches = torch.cat([caches, caches], 2)[:, :, :4]
    caches = caches.view(torch.float8_e4m3fn)
    indices, lengths = torch.randint(24, (2, 3, 2, 5)), torch.tensor([[5, 2, 0], [1, 0, 0]])
    options = {"indices": indices[0], "topk_length": lengths[0], "attn_sink": sinks, "is_fp8_kvcache": True}
    if extra:
        options.update(
            extra_k_cache=caches[1], extra_indices_in_kvcache=indices[1], extra_topk_length=lengths[1]
        )
    out, lse = flash_mla_with_kvcache(q, caches[0], None, None, 32, *PLAN, **options)

    indices[1] += 24
    indices = indices.masked_fill(torch.arange(5) >= lengths[..., None, None], -1)
    joined = torch.cat(list(indices[: 1 + extra]), -1).flatten(0, 1)
    expected, _, expected_lse = attend_to_rows(q.flatten(0, 1), numbers, joined, 48**-0.5, sinks)
    assert_close(out.flatten(0, 1), expected)
    torch.testing.assert_close(lse, expected_lse.view(3, 2, 3).mT.float())


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_dense_decoding(options, key_heads):
    q, k_cache = torch.randn(2, 3, 4, 48), torch.randn(3, 4, key_heads, 48)
    pages, lengths = torch.tensor([[2, 0], [1, 1]]).int(), torch.tensor([6, 0]).int()
    out, lse = flash_mla_with_kvcache(q, k_cache, pages, lengths, 32, *PLAN, **options)
    seen = torch.tensor([8, 9, 10, 11, 0, 1]).expand(3, -1)
    if options:
        seen = (seen + 1).tril(3) - 1
    for head in range(4):
        rows = k_cache.flatten(0, 1)[:, head * key_heads // 4]
        expected, _, expected_lse = attend_to_rows(q[0, :, head, None], rows, seen, 48**-0.5)
        assert_close((out[0, :, head], lse[0, head]), (expected[:, 0], expected_lse[:, 0]))
    assert lse.is_contiguous() and (lse[1] == inf).all() and not out[1].any()


@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_dense_prefill_in_its_three_forms(options):
    qkv, packing = torch.randn(7, 2, 40, requires_grad=True), bounds([2, 5])
    q, k, v = qkv.split([16, 16, 8], 2)
    seen = torch.block_diag(torch.ones(2, 2), torch.ones(5, 5)).tril(0 if options else 7).bool()
    scores = (torch.einsum("thk,shk->ths", q.double(), k.double()) / 4).masked_fill(~seen[:, None], -inf)
    expected = torch.einsum("ths,shv->thv", scores.softmax(-1), v.double())
    for out, lse in (
        flash_mla.flash_attn_varlen_func(q, k, v, packing, packing, 5, 5, **options),
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 16:], packing, packing, 5, 5, 16, **options),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, packing, 5, 16, **options),
    ):
        assert_close((out, lse), (expected, scores.logsumexp(-1)))
        assert_close(
            *(torch.autograd.grad(x.square().sum(), qkv, retain_graph=True) for x in (out, expected))
        )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_splits": torch.zeros(2)}, "num_splits"),
        ({"is_fp8_kvcache": True}, "is_fp8_kvcache"),
        ({"topk_length": torch.tensor([1])}, "topk_length"),
        ({"extra_topk_length": torch.tensor([1])}, "extra_topk_length"),
        ({"extra_k_cache": torch.zeros(1, 4, 1, 512)}, "extra_indices_in_kvcache"),
        ({"indices": torch.zeros(1, 1, 1).int(), "causal": True}, "causal"),
        ({"k_cache": torch.zeros(1, 4, 1, 528, dtype=torch.uint8), "is_fp8_kvcache": True}, "512 wide"),
    ],
)
def test_decoding_ignores_no_option(options, named):
    call = {"q": torch.zeros(1, 1, 2, 512), "k_cache": torch.zeros(1, 4, 1, 512), "head_dim_v": 512}
    call.update(
        block_table=torch.tensor([[0]]), cache_seqlens=torch.tensor([2]), tile_scheduler_metadata=PLAN[0]
    )
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=named):
        flash_mla_with_kvcache(**call | options)


@pytest.mark.parametrize("name", ["dropout_p", "deterministic"])
def test_prefill_ignores_no_option(name):
    with pytest.raises(NotImplementedError, match=name):
        flash_mla.flash_attn_varlen_qkvpacked_func(torch.zeros(2, 1, 48), bounds([2]), 2, 16, **{name: 0.5})
