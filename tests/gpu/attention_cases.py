"""Calls of attention, the indexer and cache writes at real models' shapes, for `ahead_of_time`."""

import torch
from ahead_of_time import meta

import hybridattn

LATENT, ROPE, SCALE = 512, 64, 192**-0.5


def _ints(*shape):
    return meta(*shape, dtype=torch.int32)


def _served(sequences, pages):
    layout = {"seq_lens": _ints(sequences), "page_table": _ints(sequences, pages)}
    return {**layout, "cu_seqlens": _ints(sequences + 1)}


def _cache(fp8):
    return meta(999, 64, 656, dtype=torch.uint8) if fp8 else meta(999, 64, LATENT + ROPE)


def _backward(result):
    result.backward(torch.empty_like(result))


def serve_dense(heads, tokens=4096, sequences=7, pages=512):
    q = meta(1, tokens, heads, LATENT + ROPE)
    hybridattn.mla(q, _cache(False), scale=SCALE, **_served(sequences, pages))


def serve_sparse(heads, fp8=True, tokens=4096, sequences=7, pages=512):
    q, units = meta(1, tokens, heads, LATENT + ROPE), _ints(1, tokens, min(2048, 64 * pages))
    hybridattn.sparse_mla(q, _cache(fp8), units, scale=SCALE, **_served(sequences, pages))


def serve_with_every_option(heads):
    """int64 units and pages are prefetched too, so this takes the most shared memory."""
    layout = {name: index.long() for name, index in _served(7, 512).items()}
    options = {"seq_starts": _ints(7), "positions": _ints(1, 99), "sinks": meta(heads), "window": 4096}
    q, units = meta(1, 99, heads, LATENT + ROPE), _ints(1, 99, 2048).long()
    hybridattn.sparse_mla(q, _cache(False), units, scale=SCALE, **layout, **options)


def train_expanded(heads, tokens=4096, sequences=2, pages=None):
    def rows(*shape):
        return meta(sequences, tokens, *shape, grad=True)

    _backward(hybridattn.attention(rows(heads, 192), (rows(heads, 128), rows(ROPE)), rows(heads, 128)))


def serve_grouped(heads, key_heads=8, width=128, tokens=4096, sequences=7, pages=512):
    cache = meta(999, 64, key_heads, width)
    hybridattn.attention(meta(1, tokens, heads, width), cache, cache, **_served(sequences, pages))


def train_grouped(heads, key_heads=8, width=128, tokens=4096, sequences=2, pages=None):
    q, k, v = (meta(sequences, tokens, count, width, grad=True) for count in (heads, key_heads, key_heads))
    _backward(hybridattn.attention(q, k, v))


def train_sparse(heads, deterministic=False, tokens=4096, sequences=2, pages=32):
    q, kv = (meta(sequences, tokens, *shape, LATENT + ROPE, grad=True) for shape in ([heads], []))
    out = hybridattn.sparse_mla(q, kv, _ints(sequences, tokens, 64 * pages), scale=SCALE)
    torch.use_deterministic_algorithms(deterministic)
    try:
        _backward(out)
    finally:
        torch.use_deterministic_algorithms(False)


def index(heads, tokens=4096, sequences=7, pages=512):
    q, weights = meta(1, tokens, heads, 128), meta(1, tokens, heads, dtype=torch.float32)
    hybridattn.index_topk(q, meta(999, 64, 128), weights, min(2048, tokens), **_served(sequences, pages))


def write_and_merge(heads, tokens=4096, sequences=2, pages=None):
    for fp8 in (False, True):
        hybridattn.write_cache(_cache(fp8), meta(tokens, LATENT + ROPE), _ints(tokens))
    lses = meta(sequences, tokens, heads, dtype=torch.float32, grad=True)
    out, _ = hybridattn.merge_attention(meta(*lses.shape, LATENT, grad=True), lses, sinks=meta(heads))
    _backward(out)


def at_sizes(case, tokens, sequences, pages):
    case(16, tokens=tokens, sequences=sequences, pages=pages)
