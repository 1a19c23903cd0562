"""The ports in docs/migrating.md, against what fla and FlashMLA define their functions to compute."""

import pytest
import torch
from support import assert_close, bounds, fp8_rows
from torch.nn.functional import conv1d, silu, softplus

import hybridattn
from hybridattn import BetaLogits, RawGate


@pytest.mark.parametrize(("lower_bound", "allow_neg_eigval"), [(None, False), (-5.0, True)])
def test_chunk_kda_with_everything_in_the_kernel_and_values_first(lower_bound, allow_neg_eigval):
    q, k, v, raw = torch.randn(4, 1, 9, 2, 16)
    logits, a_log, dt_bias, state = (
        torch.randn(1, 9, 2),
        torch.randn(2),
        torch.randn(32),
        torch.randn(1, 2, 16, 16),
    )
    g = RawGate(raw, a_log, dt_bias.view(raw.shape[2:]), lower_bound)
    beta = BetaLogits(logits, limit=2) if allow_neg_eigval else BetaLogits(logits)
    out, final_state = hybridattn.kda(q, k, v, g, beta, initial_state=state.mT, qk_l2norm=True)

    z, rate = (raw.double().flatten(2) + dt_bias).view_as(raw), a_log.double().exp()[:, None]
    decay = (-rate * softplus(z) if lower_bound is None else lower_bound * (rate * z).sigmoid()).exp()
    q, k = (x.double() * (x.double().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    strength = logits.double().sigmoid()[..., None] * (2 if allow_neg_eigval else 1)
    for t in range(9):
        state = state * decay[:, t, :, None]
        update = strength[:, t] * (v[:, t] - torch.einsum("bhvk,bhk->bhv", state, k[:, t]))
        state = state + torch.einsum("bhv,bhk->bhvk", update, k[:, t])
        assert_close(out[:, t], torch.einsum("bhvk,bhk->bhv", state, q[:, t] / 4))
    assert_close(final_state.mT, state)


def test_short_convolution_with_its_cache():
    x, weight, cache = torch.randn(2, 5, 8), torch.randn(8, 1, 4), torch.randn(2, 8, 4)
    seen = torch.cat([cache, x.mT], 2).double()
    out, history = hybridattn.causal_conv1d(x, weight[:, 0], history=cache[..., 1:].mT)
    assert_close(out, silu(conv1d(seen, weight.double(), groups=8)[..., -5:]).mT)
    assert_close(history, seen[..., -3:].mT, 0)


def test_fused_rms_norm_gated_with_its_defaults():
    x, g, weight = torch.randn(3, 32) / 100, torch.randn(3, 32), torch.randn(32)
    expected = torch.rms_norm(x.double(), [32], weight.double(), 1e-5) * silu(g.double())
    assert_close(hybridattn.gated_rms_norm(x, g, weight, eps=1e-5, activation="silu"), expected)


def attend_to_rows(q, rows, indices, sinks):
    """FlashMLA's sparse attention for q [T,H,D], with scale 0.1 and values 32 wide. It has no causal mask."""
    chosen = rows.double()[indices.clamp(0, len(rows) - 1)]
    invalid = (indices < 0) | (indices >= len(rows))
    scores = (0.1 * q.double() @ chosen.mT).masked_fill(invalid[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1) @ chosen[..., :32] * (lse - sinks).sigmoid()[..., None], lse


OPTIONS = {"scale": 0.1, "value_dim": 32, "causal": False, "return_lse": True}


def test_flash_mla_sparse_fwd():
    q, kv, sinks = torch.randn(12, 3, 48), torch.randn(9, 1, 48), torch.randn(3)
    indices = torch.randint(-1, 11, (12, 1, 8))
    out, lse = hybridattn.sparse_mla(q[None], kv[None, :, 0], indices[None, :, 0], sinks=sinks, **OPTIONS)
    assert_close((out[0], lse[0]), attend_to_rows(q, kv[:, 0], indices[:, 0], sinks))


def test_sparse_decoding_from_an_fp8_cache_and_an_extra_one():
    (rows, numbers), q, sinks = fp8_rows(48, 32, 16), torch.randn(2, 2, 3, 48), torch.randn(3)
    indices = torch.randint(24, (2, 2, 2, 5))
    parts = [
        hybridattn.sparse_mla(q, cache.view(1, 24, -1).expand(len(q), -1, -1), chosen, **OPTIONS)
        for cache, chosen in zip(rows.view(2, 6, 4, 1, -1), indices)
    ]
    out, _ = hybridattn.merge_attention(*zip(*parts), sinks=sinks)
    joined = torch.cat([indices[0], indices[1] + 24], -1).flatten(0, 1)
    assert_close(out.flatten(0, 1), attend_to_rows(q.flatten(0, 1), numbers, joined, sinks)[0])


def test_flash_mla_with_kvcache_sees_every_key_by_default():
    q, k_cache = torch.randn(1, 3, 2, 48), torch.randn(3, 4, 1, 48)
    layout = {"page_table": torch.tensor([[2, 0]]), "seq_lens": torch.tensor([6])}
    out, lse = hybridattn.mla(q, k_cache.squeeze(2), **layout, **OPTIONS)
    every_key = torch.tensor([8, 9, 10, 11, 0, 1]).expand(3, -1)
    assert_close((out[0], lse[0]), attend_to_rows(q[0], k_cache.view(12, 48), every_key, -torch.inf))


def test_flash_attn_varlen_func_with_its_defaults():
    q, k, v, queries, keys = (
        torch.randn(5, 2, 16),
        torch.randn(7, 2, 16),
        torch.randn(7, 2, 8),
        [3, 2],
        [2, 5],
    )
    packing = {"cu_seqlens": bounds(queries), "cu_seqlens_k": bounds(keys)}
    out = hybridattn.attention(q[None], k[None], v[None], **packing, causal=False)
    for found, *own in zip(out[0].split(queries), q.split(queries), k.split(keys), v.split(keys)):
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.double().transpose(0, 1) for x in own)
        )
        assert_close(found, expected.transpose(0, 1))
