"""Inputs for the tests that run over several ops."""

import torch
from support import (
    POOLS,
    WRITTEN,
    attention_inputs,
    conv_inputs,
    copy_of,
    gate_inputs,
    indexer_inputs,
    kda_inputs,
    lay_out,
    merge_inputs,
    mla_inputs,
    norm_inputs,
    pool_inputs,
    sequence_lengths,
    sparse_inputs,
    tensors_in,
    token_axes,
    without,
)

import hybridattn

ATTENTION_MAKERS = {
    "attention": lambda queries, keys, **options: attention_inputs(queries, keys, rope=16, **options),
    "mla": lambda queries, keys, **options: mla_inputs(queries, keys, page_size=8, **options),
    "sparse_mla": lambda queries, keys, **options: sparse_inputs(queries, keys, 12, page_size=8, **options),
}
# For three heads, and packed queries [3, 4] over [70, 6] keys.
ATTENTION_OPTIONS = {
    "not causal": {"causal": False},
    "window": {"window": 9},
    "window, not causal": {"window": 2, "causal": False},
    "sinks": {"sinks": [3.0, -torch.inf, -1.0]},
    "seq_starts": {"seq_starts": [41, 3]},
    "positions": {"positions": [[69, 0, 30, 5, 5, 0, 0]]},
    "every": {"every": 4, "positions": [[282, 0, 30, 3, 23, 2, 7]]},
    "negative scale": {"scale": -0.3},
    "zero scale": {"scale": 0},
}


def attention_options(name):
    return {key: torch.tensor(x) if isinstance(x, list) else x for key, x in ATTENTION_OPTIONS[name].items()}


def two_source_inputs(queries, tokens, *, sparse, window=7, page_size=8, **options):
    """Inputs of `mla` or `sparse_mla`: a row for every 4 of each sequence's `tokens`, and a recent window."""
    rows, options = [count // 4 for count in tokens], {"page_size": page_size, **options}
    inputs = sparse_inputs(queries, rows, 5, **options) if sparse else mla_inputs(queries, rows, **options)
    q, counts = inputs["q"], sequence_lengths(queries)
    recent = [torch.randn(count, q.shape[3]).to(q.dtype) for count in tokens]
    for own, count in zip(recent, counts):
        own[: max(len(own) - count - window + 1, 0)] = torch.nan
    kv, layout = lay_out(recent, page_size and page_size - 3)
    positions = torch.cat([torch.arange(end - count, end) for count, end in zip(counts, tokens)])
    recent, sinks = hybridattn.RecentRows(kv, window, **layout), torch.randn(q.shape[2])
    return {**inputs, "every": 4, "positions": positions.view(q.shape[:2]), "recent": recent, "sinks": sinks}


def selected_inputs(queries, keys, *, shared=False, **options):
    """Inputs of `attention` with a selection of units of 4 keys, and the unfinished one."""
    inputs = attention_inputs(queries, keys, heads=6, key_heads=2, **options)
    shape = (*inputs["q"].shape[:2], *(() if shared else (2,)), 3)
    starts = torch.arange(1, len(keys) + 1) % 3
    selection = {"block_size": 4, "unfinished": True, "unit_starts": starts}
    return {**inputs, "indices": torch.randint(-1, 6, shape), **selection}


def pooling_inputs(lengths, *, dtype=torch.float32):
    axes, cu_seqlens = token_axes(lengths)
    x, logits = (2 * torch.randn(2, *axes, 40)).to(dtype)
    return {
        "x": x,
        "every": 2,
        "logits": logits,
        "bias": torch.randn(2, 40),
        "overlap": True,
        "cu_seqlens": cu_seqlens,
    }


DIFFERENTIABLE = (
    "kda",
    "kda_summary",
    "kda_gate",
    "causal_conv1d",
    "gated_rms_norm",
    "merge_attention",
    "pool_tokens",
    *ATTENTION_MAKERS,
)
ALL_OPS = (*DIFFERENTIABLE, "index_topk", *WRITTEN)


def sample(name, lengths=(3, 5), *, cached=15, dtype=torch.float32):
    """Inputs of any op, with its optional tensors, for `lengths` new tokens behind `cached` keys."""
    axes, counts = token_axes(lengths)[0], sequence_lengths(lengths)
    keys, tokens = [count + cached for count in counts], sum(counts)
    if name in ATTENTION_MAKERS:
        return {**ATTENTION_MAKERS[name](lengths, keys, heads=3, dtype=dtype), "sinks": torch.randn(3)}
    if name in POOLS:
        slots = list(range(len(counts), 0, -1))
        inputs = pool_inputs(name, lengths, slots, pool_size=len(counts) + 1, dtype=dtype)
        return {**inputs, "fresh": torch.arange(len(counts)) % 3 == 1, "save_slots": torch.full(axes, -1)}
    return {
        "kda": lambda: kda_inputs(lengths, dtype=dtype, value_dim=24, state=True),
        "kda_summary": lambda: without(
            kda_inputs(lengths, key_dim=16, value_dim=8, gate=1e-3, dtype=dtype), "q"
        ),
        "kda_gate": lambda: gate_inputs((*axes, 3, 20), dtype=dtype),
        "causal_conv1d": lambda: conv_inputs(lengths, dtype=dtype, history=True),
        "gated_rms_norm": lambda: norm_inputs((*axes, 3, 20), dtype=dtype),
        "merge_attention": lambda: {**merge_inputs(3, (*axes, 2, 20), dtype=dtype), "sinks": torch.randn(2)},
        "pool_tokens": lambda: pooling_inputs(lengths, dtype=dtype),
        "index_topk": lambda: indexer_inputs(lengths, keys, 6, dtype=dtype, page_size=8),
        "write_cache": lambda: {
            "cache": torch.randn(tokens // 4 + 1, 4, 24).to(dtype),
            "rows": torch.randn(tokens, 24).to(dtype),
            "slots": tokens // 4 * 4 + 3 - torch.arange(tokens),
        },
    }[name]()


def outcome(ops, name, inputs):
    """An op's results, followed by a copy of the argument that it writes, which is itself left unchanged."""
    written = {WRITTEN[name]: copy_of(inputs[WRITTEN[name]])} if name in WRITTEN else {}
    return tensors_in((getattr(ops, name)(**{**inputs, **written}), written))


def with_raw_gates(inputs, *, lower_bound=None, limit=1.0):
    """The inputs of a delta rule, with random records in place of `g` and `beta`."""
    dtype = inputs["v"].dtype
    gate = gate_inputs(inputs["g"].shape, dtype=dtype)
    g = hybridattn.RawGate(gate["raw"], gate["a_log"] / 2 - 2, gate["dt_bias"], lower_bound)
    return {
        **inputs,
        "g": g,
        "beta": hybridattn.BetaLogits(torch.randn_like(inputs["beta"]).to(dtype), limit),
    }
