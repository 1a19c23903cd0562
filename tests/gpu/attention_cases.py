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


def train_compressed(heads):
    """DeepSeek-V4: paged, selected entries, and a flat window, whose loads form a shorter chain."""
    x, bias = meta(2, 512, 2 * LATENT, grad=True), meta(4, 2 * LATENT)
    entries = hybridattn.pool_tokens(x, 4, logits=x, bias=bias, overlap=True)
    q, recent = meta(2, 512, heads, LATENT, grad=True), hybridattn.RecentRows(meta(2, 512, LATENT), 128)
    options = {"every": 4, "positions": _ints(2, 512), "seq_lens": _ints(2), "page_table": _ints(2, 1)}
    _backward(hybridattn.sparse_mla(q, entries, _ints(2, 512, 64), scale=SCALE, recent=recent, **options))


def select_by_key_head(heads, key_heads=4):
    cache, layout = meta(999, 64, key_heads, 128), _served(7, 512)
    options = {"block_size": 128, "relu": False, "head_groups": key_heads, "local_units": 1}
    units = hybridattn.index_topk(
        meta(1, 99, key_heads, 128), meta(999, 64, 128), None, 16, **options, **layout
    )
    selection = {"indices": units, "block_size": 128, "unfinished": True, "unit_starts": _ints(7)}
    hybridattn.attention(meta(1, 99, heads, 128), cache, cache, **selection, **layout)


def train_expanded(heads, tokens=4096, sequences=2, pages=None):
    def rows(*shape):
        return meta(sequences, tokens, *shape, grad=True)

    keys = rows(heads, 128), rows(ROPE)
    # The back end decides the dtype in which the keys' gradients are written.
    _backward(hybridattn.attention(rows(heads, 192), keys, rows(heads, 128), backend="triton"))


def serve_grouped(heads, key_heads=8, width=128, tokens=4096, sequences=7, pages=512):
    cache = meta(999, 64, key_heads, width)
    hybridattn.attention(meta(1, tokens, heads, width), cache, cache, **_served(sequences, pages))


def train_grouped(heads, key_heads=8, width=128, tokens=4096, sequences=2, pages=None):
    q, k, v = (meta(sequences, tokens, count, width, grad=True) for count in (heads, key_heads, key_heads))
    _backward(hybridattn.attention(q, k, v, backend="triton"))


def train_sparse(heads, deterministic=False, tokens=4096, sequences=2, pages=32):
    q, kv = (meta(sequences, tokens, *shape, LATENT + ROPE, grad=True) for shape in ([heads], []))
    out = hybridattn.sparse_mla(q, kv, _ints(sequences, tokens, 64 * pages), scale=SCALE)
    torch.use_deterministic_algorithms(deterministic)
    try:
        _backward(out)
    finally:
        torch.use_deterministic_algorithms(False)


def index(heads, tokens=4096, sequences=7, pages=512, fp8=False):
    q, weights = meta(1, tokens, heads, 128), meta(1, tokens, heads, dtype=torch.float32)
    k = meta(999, 64, 132, dtype=torch.uint8) if fp8 else meta(999, 64, 128)
    hybridattn.index_topk(q, k, weights, min(2048, tokens), **_served(sequences, pages))


def write_and_merge(heads, tokens=4096, sequences=2, pages=None):
    for fp8 in (False, True):
        hybridattn.write_cache(_cache(fp8), meta(tokens, LATENT + ROPE), _ints(tokens))
    lses = meta(sequences, tokens, heads, dtype=torch.float32, grad=True)
    out, _ = hybridattn.merge_attention(meta(*lses.shape, LATENT, grad=True), lses, sinks=meta(heads))
    _backward(out)


def at_sizes(case, tokens, sequences, pages):
    case(16, tokens=tokens, sequences=sequences, pages=pages)
