"""The GPU benchmark's workloads. Each gives our call, its peers' calls, and a float64 sample of the answer.

A peer is a function that imports its library, does its set-up, and returns the call to time. Every call
returns its result in our layout.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

import hybridattn
from hybridattn.testing.accuracy import relative_error
from hybridattn.testing.inputs import kda_inputs, norm_inputs, normal

LATENT, ROPE, PAGE, WIDTH = 512, 64, 64, 128
SCALE = 192**-0.5
# The gate's bias, `a_log` and lower bound. A token's log-decay is near -0.02, -2.5 and -40.
DECAYS = {"slow": (-6.0, 0.0, -5.0), "fast": (0.0, 0.0, -5.0), "unbounded": (0.0, 4.0, None)}


class Problem(NamedTuple):
    run: Callable
    peers: dict[str, Callable]
    error: Callable  # of a result, against float64
    tolerance: float
    flops: float  # useful ones
    traffic: float  # bytes that must cross the memory bus
    graphed: bool = False  # Decode steps are timed in a CUDA graph, as servers run them.


def _bytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def _trained(forward, leaves, seed, leaf=1):
    """Forward and backward. Returns the gradient of one leaf, by default the keys."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    return lambda: torch.autograd.grad(forward(*leaves), leaves, seed)[leaf]


def kda(dtype, tokens, heads, decay, train=False):
    """From raw gates, because FlashKDA takes nothing else."""
    q, k, v, raw, seed = normal(5, 1, tokens, heads, WIDTH, dtype=dtype)
    bias, a_log, bound = DECAYS[decay]
    bias, a_log = torch.full((heads, WIDTH), bias), torch.full((heads,), a_log)
    leaves = (q, k, v, raw, normal(1, tokens, heads, dtype=dtype))

    def ours(q, k, v, raw, beta, backend="triton"):
        used = q.shape[2]
        g = hybridattn.RawGate(raw, a_log[:used], bias[:used], bound)
        return hybridattn.kda(q, k, v, g, hybridattn.BetaLogits(beta), qk_l2norm=True, backend=backend)[0]

    def timed(forward, leaves=leaves, seed=seed):
        return _trained(forward, leaves, seed) if train else partial(forward, *leaves)

    def fla():
        from fla.ops.kda import chunk_kda

        gate = {
            "A_log": a_log,
            "dt_bias": bias.flatten(),
            "lower_bound": bound,
            "safe_gate": bound is not None,
        }
        fused = dict.fromkeys(
            ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
        )
        return timed(lambda *inputs: chunk_kda(*inputs, output_final_state=True, **gate, **fused)[0])

    def flash_kda():
        from flash_kda import fwd

        out, state = torch.empty_like(v), bias.new_empty(1, heads, WIDTH, WIDTH)
        return lambda: (fwd(*leaves, WIDTH**-0.5, out, a_log, bias, bound, final_state=state), out)[1]

    # Later tokens change no earlier output, so a forward pass is checked on a prefix.
    sample = (slice(None), slice(None if train else 8192), slice(1))
    wide = [x[sample].double() for x in (*leaves, seed)]
    expected = timed(partial(ours, backend="reference"), wide[:5], wide[5])()
    return Problem(
        timed(ours),
        {"fla": fla} | ({} if train or bound is None else {"FlashKDA": flash_kda}),
        lambda result: relative_error(result[sample], expected),
        1.2e-2 if train else 6e-3,
        6 * tokens * heads * WIDTH**2 * (3 if train else 1),
        _bytes(*leaves, v) * (3 if train else 1),
    )


def gated_deltanet(dtype, tokens, key_heads, heads, train=False):
    q, k = normal(2, 1, tokens, key_heads, WIDTH, dtype=dtype)
    v, seed = normal(2, 1, tokens, heads, WIDTH, dtype=dtype)
    leaves = (q, k, v, -0.04 * torch.rand(1, tokens, heads), torch.rand(1, tokens, heads))

    def timed(forward, leaves=leaves, seed=seed):
        return _trained(forward, leaves, seed, leaf=2) if train else partial(forward, *leaves)

    def ours(backend):
        return lambda *inputs: hybridattn.kda(*inputs, qk_l2norm=True, backend=backend)[0]

    def peer(module):
        chunked = import_module(module).chunk_gated_delta_rule
        return timed(lambda *x: chunked(*x, output_final_state=True, use_qk_l2norm_in_kernel=True)[0])

    wide = [x[:, :, :1].double() for x in (*leaves, seed)]
    expected = timed(ours("reference"), wide[:5], wide[5])()
    return Problem(
        timed(ours("triton")),
        {"fla": partial(peer, "fla.ops.gated_delta_rule"), "FlashQLA": partial(peer, "flash_qla")},
        lambda result: relative_error(result[:, :, :1], expected),
        1.2e-2 if train else 6e-3,
        6 * tokens * heads * WIDTH**2 * (3 if train else 1),
        _bytes(*leaves, v) * (3 if train else 1),
    )


def kda_decode(dtype, batch, heads):
    made = kda_inputs(
        (batch, 1), heads=heads, key_dim=WIDTH, value_dim=WIDTH, dtype=dtype, gate=0.6, state=True
    )
    states, slots = made["initial_state"], torch.arange(batch, dtype=torch.int32)
    inputs = [made[name] for name in ("q", "k", "v", "g", "beta")]
    expected, _ = hybridattn.kda(*(x.double() for x in inputs), initial_state=states.double(), qk_l2norm=True)

    def fla():
        from fla.ops.kda import fused_recurrent_kda

        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return lambda: fused_recurrent_kda(*inputs, **options)[0]

    run = partial(hybridattn.kda_update, *inputs, states, slots, qk_l2norm=True, backend="triton")
    error = partial(relative_error, expected=expected)
    return Problem(run, {"fla": fla}, error, 6e-3, 6 * states.numel(), 2 * states.nbytes, graphed=True)


def _streamed(op, inputs, train):
    """An op that reads its leading, large inputs once. It is checked on the first tokens."""
    large = [x for x in inputs if x.ndim > 2]

    def timed(backend, inputs, seed):
        forward = partial(op, backend=backend)
        return _trained(forward, inputs, seed, leaf=0) if train else partial(forward, *inputs)

    seed = torch.randn_like(op(*inputs, backend="triton"))
    wide = [(x[:, :16] if x.ndim > 2 else x).double() for x in (*inputs, seed)]
    expected = timed("reference", wide[:-1], wide[-1])()[:, :8]
    return Problem(
        timed("triton", inputs, seed),
        {},
        lambda result: relative_error(result[:, :8], expected),
        1.2e-2 if train else 6e-3,
        0,
        _bytes(*large, seed) * (2 if train else 1) + (_bytes(*large) if train else 0),
    )


def conv(dtype, tokens, heads, train=False):
    inputs = normal(1, tokens, 3 * heads * WIDTH, dtype=dtype), normal(3 * heads * WIDTH, 4, dtype=dtype)
    return _streamed(lambda *x, backend: hybridattn.causal_conv1d(*x, backend=backend)[0], inputs, train)


def norm(dtype, tokens, heads, train=False):
    inputs = tuple(norm_inputs((1, tokens, heads, WIDTH), dtype=dtype).values())
    return _streamed(hybridattn.gated_rms_norm, inputs, train)


def _paged_cache(dtype, batch, keys):
    kv = normal(batch * keys // PAGE, PAGE, LATENT + ROPE, dtype=dtype)
    table = torch.randperm(len(kv), dtype=torch.int32).view(batch, -1)
    return kv, table, torch.full((batch,), keys, dtype=torch.int32)


def _latent_attention(q, rows):
    """q [n,H,D] over rows [n,S,D], in plain PyTorch."""
    return (SCALE * (q @ rows.mT).float()).softmax(-1).to(q.dtype) @ rows[..., :LATENT]


def _padded_heads(q):
    """FlashMLA's sparse kernels take 64 or 128 heads."""
    return pad(q, (0, 0, 0, -q.shape[-2] % 64))


def mla_decode(dtype, batch, heads, keys, tokens=1):
    q, (kv, table, lengths) = (
        normal(batch, tokens, heads, LATENT + ROPE, dtype=dtype),
        _paged_cache(dtype, batch, keys),
    )

    def flash_mla():
        from flash_mla import flash_mla_with_kvcache, get_mla_metadata

        inputs = (q, kv[:, :, None], table, lengths, LATENT, get_mla_metadata()[0])
        options = {"softmax_scale": SCALE, "causal": tokens > 1, "use_legacy": True}
        return lambda: flash_mla_with_kvcache(*inputs, **options)[0]

    def compiled():
        rows, attend = kv[table].flatten(1, 2), torch.compile(_latent_attention, dynamic=False)
        return lambda: attend(q[:, 0], rows)[:, None]

    expected = hybridattn.mla(q[:1].double(), kv[table[0]].flatten(0, 1)[None].double(), scale=SCALE)
    return Problem(
        partial(hybridattn.mla, q, kv, scale=SCALE, page_table=table, seq_lens=lengths, backend="triton"),
        {"FlashMLA": flash_mla} | ({"compiled PyTorch": compiled} if tokens == 1 else {}),
        lambda result: relative_error(result[:1], expected),
        6e-3,
        2 * batch * tokens * heads * keys * (2 * LATENT + ROPE),
        kv.nbytes,
        graphed=True,
    )


def _sdpa(q, k, v):
    """Several queries are causal from the first key on, and a single one sees every key."""
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*inputs, is_causal=q.shape[1] > 1, enable_gqa=True).transpose(1, 2)


def _own_values(q, k, v, train=False):
    """Attention with keys and values of its own, beside SDPA. It is checked on the first key head."""
    (batch, tokens, heads, width), (keys, key_heads, value_width) = q.shape, v.shape[1:]
    seed, group = normal(batch, tokens, heads, value_width, dtype=q.dtype), heads // key_heads

    def timed(forward, tensors=(q, k, v, seed)):
        return _trained(forward, tensors[:3], tensors[3]) if train else partial(forward, *tensors[:3])

    sample = [x[:1, :, :used].double() for x, used in zip((q, k, v, seed), (group, 1, 1, group))]
    expected = timed(hybridattn.attention, sample)()
    return Problem(
        timed(partial(hybridattn.attention, backend="triton")),
        {"PyTorch SDPA": lambda: timed(_sdpa)},
        lambda result: relative_error(result[:1, :, : expected.shape[2]], expected),
        1.2e-2 if train else 6e-3,
        batch * tokens * (2 * keys - tokens) * heads * (width + value_width) * (3 if train else 1),
        _bytes(q, k, v, seed),
        graphed=tokens == 1,
    )


def expanded(dtype, tokens, heads, train=False):
    q, k = normal(2, 1, tokens, heads, WIDTH + ROPE, dtype=dtype)
    return _own_values(q, k, normal(1, tokens, heads, WIDTH, dtype=dtype), train)


def grouped(dtype, tokens, heads, key_heads, width, train=False):
    k, v = normal(2, 1, tokens, key_heads, width, dtype=dtype)
    return _own_values(normal(1, tokens, heads, width, dtype=dtype), k, v, train)


def grouped_decode(dtype, batch, heads, key_heads, width, keys):
    k, v = normal(2, batch, keys, key_heads, width, dtype=dtype)
    return _own_values(normal(batch, 1, heads, width, dtype=dtype), k, v)


def _selections(queries, keys, topk, correlated=False):
    """Correlated neighbours share about nine in ten of their keys, as those of a trained indexer do."""
    scores = torch.rand(queries, keys)
    if correlated:
        scores = 0.04 * scores + torch.rand(-(-queries // 64), keys).repeat_interleave(64, 0)[:queries]
    return scores.topk(topk).indices.sort().values.int()


def sparse_prefill(dtype, tokens, heads, keys, topk, train=False, correlated=False):
    q, kv = normal(1, tokens, heads, LATENT + ROPE, dtype=dtype), normal(1, keys, LATENT + ROPE, dtype=dtype)
    indices = _selections(tokens, keys, topk, correlated)[None]
    attend = partial(hybridattn.sparse_mla, scale=SCALE, causal=False)

    def flash_mla():
        from flash_mla import flash_mla_sparse_fwd

        inputs = (_padded_heads(q[0]), kv[0, :, None], indices[0, :, None])
        return lambda: flash_mla_sparse_fwd(*inputs, SCALE, use_legacy=True)[0][None, :, :heads]

    def compiled():
        gathered = torch.compile(lambda q, units: _latent_attention(q, kv[0][units]), dynamic=False)
        return lambda: torch.cat([*map(gathered, q[0].split(512), indices[0].split(512))])[None]

    def timed(backend, q, kv, indices, seed):
        forward = partial(attend, indices=indices, backend=backend)
        return _trained(forward, (q, kv), seed, leaf=0) if train else partial(forward, q, kv)

    seed = normal(1, tokens, heads, LATENT, dtype=dtype)
    expected = timed("reference", q[:, -2:].double(), kv.double(), indices[:, -2:], seed[:, -2:].double())()
    return Problem(
        timed("triton", q, kv, indices, seed),
        {} if train else {"FlashMLA": flash_mla, "compiled PyTorch": compiled},
        lambda result: relative_error(result[:, -2:], expected),
        1.2e-2 if train else 6e-3,
        2 * tokens * heads * topk * (2 * LATENT + ROPE) * (3 if train else 1),
        _bytes(q, seed, kv, indices),
    )


def sparse_fp8_decode(dtype, batch, heads, keys, topk):
    q, (rows, table, lengths) = (
        normal(batch, 1, heads, LATENT + ROPE, dtype=dtype),
        _paged_cache(dtype, batch, keys),
    )
    kv = torch.empty(*rows.shape[:2], hybridattn.fp8_row_bytes(LATENT, ROPE), dtype=torch.uint8)
    hybridattn.write_cache(kv, rows.flatten(0, 1), torch.arange(batch * keys), backend="triton")
    indices = _selections(batch, keys, topk)[:, None]

    def attend(q, backend):
        used = slice(len(q))
        layout = {"page_table": table[used], "seq_lens": lengths[used]}
        return hybridattn.sparse_mla(q, kv, indices[used], scale=SCALE, **layout, backend=backend)

    def flash_mla():
        from flash_mla import flash_mla_with_kvcache, get_mla_metadata

        slots = table[:, None].gather(2, indices.long() // PAGE) * PAGE + indices % PAGE
        inputs = (_padded_heads(q), kv[:, :, None], None, None, LATENT, get_mla_metadata()[0])
        options = {"softmax_scale": SCALE, "indices": slots, "use_legacy": True}
        return lambda: flash_mla_with_kvcache(*inputs, **options)[0][:, :, :heads]

    expected = attend(q[:1].double(), "reference")
    return Problem(
        partial(attend, q, "triton"),
        {"FlashMLA": flash_mla},
        lambda result: relative_error(result[:1], expected),
        6e-3,
        2 * batch * heads * topk * (2 * LATENT + ROPE),
        batch * topk * kv.shape[2],
        graphed=True,
    )


def indexer(dtype, batch, tokens, keys, topk, heads=64):
    q, k = normal(batch, tokens, heads, WIDTH, dtype=dtype), normal(batch, keys, WIDTH, dtype=dtype)
    weights = torch.randn(batch, tokens, heads)
    select = partial(hybridattn.index_topk, topk=topk, causal=False)

    def compiled():
        @torch.compile(dynamic=False)
        def best(q, weights):
            products = torch.einsum("bthk,bsk->bths", q, k)
            return (products.relu() * weights[..., None]).sum(2).topk(topk, sorted=False).indices

        return lambda: torch.cat([*map(best, q.split(128, 1), weights.split(128, 1))], 1)

    expected = select(q[:1, -1:].double(), k[:1].double(), weights[:1, -1:])
    return Problem(
        partial(select, q, k, weights, backend="triton"),
        {"compiled PyTorch": compiled},
        lambda result: 1 - float(torch.isin(expected, result[0, -1]).double().mean()),  # the share missed
        1e-3,
        2 * q.numel() * keys,
        _bytes(q, k),
        graphed=tokens == 1,
    )


def case_name(build, shape):
    sizes = [key if value is True else f"{key}={value}" for key, value in shape.items() if value is not False]
    return " ".join([build.__name__, *sizes])


_LLAMA = {"heads": 32, "key_heads": 8, "width": 128}
CASES = [
    *[(kda, {"tokens": 8192, "heads": 64, "decay": decay}) for decay in DECAYS],
    *[(kda, {"tokens": 65536, "heads": 4, "decay": decay}) for decay in ("slow", "fast")],
    (kda, {"tokens": 1024, "heads": 64, "decay": "slow"}),
    (kda, {"tokens": 4096, "heads": 64, "decay": "slow", "train": True}),
    (gated_deltanet, {"tokens": 8192, "key_heads": 16, "heads": 64}),
    (gated_deltanet, {"tokens": 8192, "key_heads": 16, "heads": 16}),
    *[(kda_decode, {"batch": batch, "heads": 32}) for batch in (1, 128)],
    *[(op, {"tokens": 8192, "heads": 64, "train": train}) for op in (conv, norm) for train in (False, True)],
    *[(mla_decode, {"batch": 128, "heads": heads, "keys": 8192}) for heads in (16, 128)],
    *[(mla_decode, {"batch": 4, "heads": heads, "keys": 8192}) for heads in (16, 128)],
    (mla_decode, {"batch": 1, "heads": 16, "keys": 131072}),
    (mla_decode, {"batch": 1, "heads": 16, "keys": 65536, "tokens": 32}),
    *[(grouped_decode, {"batch": batch, **_LLAMA, "keys": 8192}) for batch in (4, 64)],
    *[(grouped, {"tokens": 8192, **_LLAMA, "train": train}) for train in (False, True)],
    (grouped, {"tokens": 8192, "heads": 8, "key_heads": 2, "width": 256}),
    *[(expanded, {"tokens": 8192, "heads": 16, "train": train}) for train in (False, True)],
    *[
        (sparse_prefill, {"tokens": 4096, "heads": heads, "keys": 32768, "topk": 2048, "correlated": alike})
        for heads in (16, 128)
        for alike in (False, True)
    ],
    (sparse_prefill, {"tokens": 2048, "heads": 64, "keys": 32768, "topk": 2048, "train": True}),
    (sparse_fp8_decode, {"batch": 128, "heads": 128, "keys": 8192, "topk": 2048}),
    (indexer, {"batch": 1, "tokens": 4096, "keys": 32768, "topk": 2048}),
    (indexer, {"batch": 32, "tokens": 1, "keys": 65536, "topk": 2048}),
]
