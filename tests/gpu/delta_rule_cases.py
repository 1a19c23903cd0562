"""Calls of the delta rule and its small ops at real models' shapes, for `ahead_of_time`."""

import torch
from ahead_of_time import meta
from simulator.launch import simulated

import hybridattn

# Key heads, value heads, head width, and whether a head has one gate.
MODELS = {
    "Kimi Linear": (32, 32, 128, False),
    "Kimi Linear, an eighth of its heads": (4, 4, 128, False),
    "Qwen3.5": (16, 32, 128, True),
    "wide heads": (2, 2, 256, False),
    "widest heads": (1, 1, 512, False),
}


def _bounds(sequences):
    return meta(sequences + 1, dtype=torch.int32)


def _tokens(model, batch, tokens, dtype=torch.bfloat16, grad=False):
    key_heads, heads, width, per_head = MODELS[model]
    q, k, v = (meta(batch, tokens, n, width, dtype=dtype, grad=grad) for n in (key_heads, key_heads, heads))
    g = meta(*v.shape[: 3 if per_head else 4], dtype=torch.float32, grad=grad)
    return q, k, v, g, meta(*v.shape[:3], dtype=torch.float32, grad=grad)


def _backward(*results):
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def serve(model, tokens=8192, sequences=7, dtype=torch.bfloat16, speculate=False):
    inputs, (_, heads, width, _) = _tokens(model, 1, tokens, dtype), MODELS[model]
    hybridattn.kda_update(
        *inputs,
        meta(64, heads, width, width, dtype=torch.float32),
        meta(sequences, dtype=torch.int32),
        fresh=meta(sequences, dtype=torch.bool),
        cu_seqlens=_bounds(sequences),
        save_slots=meta(1, tokens, dtype=torch.int32) if speculate else None,
        qk_l2norm=True,
    )


def train(model, tokens=8192, sequences=2, dtype=torch.bfloat16):
    _backward(*hybridattn.kda(*_tokens(model, sequences, tokens, dtype, grad=True), qk_l2norm=True))


def prefill_bytes(model, tokens=2048):
    """The bytes that cross the memory bus for a token and value head, from raw gates."""
    q, k, v, g, beta = (torch.zeros(x.shape, dtype=torch.bfloat16) for x in _tokens(model, 1, tokens))
    gate, logits = hybridattn.RawGate(g, torch.zeros(v.shape[2])), hybridattn.BetaLogits(beta)
    with simulated(90, sampled=True) as launches:
        hybridattn.kda(q, k, v, gate, logits, qk_l2norm=True, backend="triton")
    return sum(launch.uncached_bytes for launch in launches) / beta.numel()


def small_ops(model, tokens=8192, sequences=7):
    _, _, v, g, _ = _tokens(model, 1, tokens, grad=True)
    heads, width = v.shape[2:]
    a_log, dt_bias = meta(heads, dtype=torch.float32), meta(*g.shape[2:], dtype=torch.float32)
    _backward(hybridattn.kda_gate(meta(*g.shape, grad=True), a_log, dt_bias))
    _backward(hybridattn.gated_rms_norm(v, torch.empty_like(v), meta(width)))
    x, weight = v.flatten(2), meta(heads * width, 4)
    _backward(*hybridattn.causal_conv1d(x, weight, cu_seqlens=_bounds(sequences)))
    pool, slots = meta(64, 3, heads * width), meta(sequences, dtype=torch.int32)
    hybridattn.causal_conv1d_update(x.detach(), weight, pool, slots, cu_seqlens=_bounds(sequences))
