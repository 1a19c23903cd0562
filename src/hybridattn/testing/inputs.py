"""Random legal inputs for each op, as keyword arguments. Whatever an op must not read is filled with NaN."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

Inputs = dict[str, Any]
Lengths = tuple[int, int] | list[int]  # (B, T), or the length of each packed sequence

# The argument that holds each op's pool.
POOLS = {"kda_update": "states", "causal_conv1d_update": "histories"}
_MOST_DRAWN = 4_000_037  # A prime, so that repeated numbers line up with no axis.


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Standard normal numbers. Drawing a billion would outlast a benchmark, so large tensors repeat them."""
    count = torch.Size(shape).numel()
    if count <= _MOST_DRAWN:
        return torch.randn(shape).to(dtype)
    return torch.randn(_MOST_DRAWN).to(dtype).repeat(-(-count // _MOST_DRAWN))[:count].view(shape)


def ints(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype)


def bounds(lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
    """The `cu_seqlens` of sequences with those lengths."""
    return ints([0, *accumulate(lengths)], dtype)


def poisoned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory that spoils any result that depends on it. 255 is NaN in every field of an FP8 row."""
    filler = torch.nan if dtype.is_floating_point else {torch.uint8: 255, torch.bool: True}.get(dtype, 2**30)
    return torch.full(shape, filler, dtype=dtype)


def token_axes(lengths: Lengths) -> tuple[tuple[int, int], Tensor | None]:
    """The [B,T] axes and `cu_seqlens`."""
    return (lengths, None) if isinstance(lengths, tuple) else ((1, sum(lengths)), bounds(lengths))


def sequence_lengths(lengths: Lengths) -> list[int]:
    return [lengths[1]] * lengths[0] if isinstance(lengths, tuple) else lengths


def kda_inputs(
    lengths: Lengths,
    *,
    heads: int = 2,
    group: int = 1,
    key_dim: int = 32,
    value_dim: int = 32,
    dtype: torch.dtype = torch.float32,
    per_head: bool = False,
    gate: float = 0.1,
    state: bool = False,
) -> Inputs:
    """`gate` is the typical size of the log-decay."""
    axes, cu_seqlens = token_axes(lengths)
    value_axes = (*axes, heads * group)
    inputs = {
        "q": normal(*axes, heads, key_dim, dtype=dtype),
        "k": (0.99 * normalize(normal(*axes, heads, key_dim), dim=-1)).to(dtype),
        "v": normal(*value_axes, value_dim, dtype=dtype),
        "g": -gate * softplus(normal(*value_axes) if per_head else normal(*value_axes, key_dim)),
        "beta": torch.rand(value_axes),
        "cu_seqlens": cu_seqlens,
    }
    if state:
        inputs["initial_state"] = normal(len(sequence_lengths(lengths)), heads * group, key_dim, value_dim)
    return inputs


def conv_inputs(
    lengths: Lengths,
    *,
    channels: int = 24,
    taps: int = 4,
    dtype: torch.dtype = torch.float32,
    bias: bool = True,
    history: bool = False,
) -> Inputs:
    axes, cu_seqlens = token_axes(lengths)
    inputs = {
        "x": normal(*axes, channels, dtype=dtype),
        "weight": normal(channels, taps, dtype=dtype),
        "bias": normal(channels, dtype=dtype) if bias else None,
        "cu_seqlens": cu_seqlens,
    }
    if history:
        inputs["history"] = normal(len(sequence_lengths(lengths)), taps - 1, channels, dtype=dtype)
    return inputs


def pool_inputs(
    name: str, lengths: Lengths, slots: list[int], *, pool_size: int = 6, **options: Any
) -> Inputs:
    """Inputs of `kda_update` or `causal_conv1d_update`."""
    if name == "kda_update":
        options = {"heads": 1, "group": 2, "value_dim": 24, **options}
        inputs = kda_inputs(lengths, **options)
        heads, value_dim = inputs["v"].shape[2:]
        pool = normal(pool_size, heads, inputs["k"].shape[3], value_dim)
    else:
        inputs = conv_inputs(lengths, **options)
        channels, taps = inputs["weight"].shape
        pool = normal(pool_size, taps - 1, channels, dtype=inputs["x"].dtype)
    return {**inputs, POOLS[name]: pool, "slots": ints(slots)}


def gate_inputs(shape: tuple[int, ...], *, dtype: torch.dtype = torch.float32) -> Inputs:
    return {"raw": (3 * normal(*shape)).to(dtype), "a_log": normal(shape[2]), "dt_bias": normal(*shape[2:])}


def norm_inputs(shape: tuple[int, ...], *, dtype: torch.dtype = torch.float32) -> Inputs:
    x, gate = normal(2, *shape, dtype=dtype)
    return {"x": x, "gate": gate, "weight": normal(shape[-1], dtype=dtype)}


def merge_inputs(parts: int, shape: tuple[int, ...], *, dtype: torch.dtype = torch.float32) -> Inputs:
    return {"outputs": normal(parts, *shape, dtype=dtype), "lses": 3 * normal(parts, *shape[:-1])}


def lay_out(sequences: Sequence[Tensor], page_size: int | None = None) -> tuple[Tensor, Inputs]:
    """Puts each sequence's rows in a flat cache or in shuffled pages. Returns the cache and its keywords."""
    lengths = [len(rows) for rows in sequences]
    row_shape, dtype = sequences[0].shape[1:], sequences[0].dtype
    if page_size is None:
        cache = poisoned((len(sequences), max(lengths) + 2, *row_shape), dtype)
        for room, rows in zip(cache, sequences):
            room[: len(rows)] = rows
        return cache, {"seq_lens": ints(lengths)}
    counts = [-(-length // page_size) for length in lengths]
    # The first and the last page belong to nobody.
    cache = poisoned((sum(counts) + 2, page_size, *row_shape), dtype)
    table = torch.full((len(sequences), max(counts) + 2), -1, dtype=torch.int32)
    table[:, -1] = 2**30
    for entries, pages, rows in zip(table, (1 + torch.randperm(sum(counts))).split(counts), sequences):
        entries[: len(pages)] = pages
        row = torch.arange(len(rows))
        cache[pages[row // page_size], row % page_size] = rows
    return cache, {"seq_lens": ints(lengths), "page_table": table}


def mla_inputs(
    queries: Lengths,
    keys: list[int],
    *,
    heads: int = 4,
    latent: int = 32,
    rope: int = 16,
    dtype: torch.dtype = torch.float32,
    page_size: int | None = None,
) -> Inputs:
    """Inputs of `mla`. `keys` holds each sequence's length."""
    axes, cu_seqlens = token_axes(queries)
    kv, layout = lay_out([normal(length, latent + rope, dtype=dtype) for length in keys], page_size)
    q = normal(*axes, heads, latent + rope, dtype=dtype)
    options = {"scale": 1.5 * (latent + rope) ** -0.5, "value_dim": latent, "return_lse": True}
    return {"q": q, "kv": kv, "cu_seqlens": cu_seqlens, **layout, **options}


def sparse_inputs(
    queries: Lengths, keys: list[int], topk: int, *, block_size: int = 1, **options: Any
) -> Inputs:
    """Inputs of `sparse_mla`, with unordered units: some repeated, negative, future or past the end."""
    inputs = mla_inputs(queries, keys, **options)
    units = [
        torch.randint(-1, -(-length // block_size) + 1, (count, topk), dtype=torch.int32)
        for count, length in zip(sequence_lengths(queries), keys)
    ]
    return {
        **inputs,
        "indices": torch.cat(units).view(*inputs["q"].shape[:2], topk),
        "block_size": block_size,
    }


def attention_inputs(
    queries: Lengths,
    keys: list[int],
    *,
    heads: int = 2,
    key_heads: int | None = None,
    key_dim: int = 32,
    rope: int = 0,
    value_dim: int = 16,
    dtype: torch.dtype = torch.float32,
    page_size: int | None = None,
) -> Inputs:
    """Inputs of `attention`. Unpaged keys are packed where queries are. With a `rope`, keys are a pair."""
    (axes, cu_seqlens), key_heads = token_axes(queries), key_heads or heads
    packed = cu_seqlens is not None and page_size is None
    layout = {"cu_seqlens_k": bounds(keys)} if packed else {"seq_lens": ints(keys)}
    if cu_seqlens is not None:
        layout = {"cu_seqlens": cu_seqlens, **layout}
    if page_size is not None:
        # Every tensor takes the same pages. Place 0 is for the rows that no sequence uses.
        places, paging = lay_out((1 + torch.arange(sum(keys), dtype=torch.float64)).split(keys), page_size)
        places, layout = places.nan_to_num(0).long(), layout | paging

    def rows(*shape: int) -> Tensor:
        sequences = [normal(length, *shape, dtype=dtype) for length in keys]
        if page_size is not None:
            return torch.cat([poisoned((1, *shape), dtype), *sequences])[places]
        return torch.cat(sequences)[None] if packed else lay_out(sequences)[0]

    q = (1.5 * normal(*axes, heads, key_dim + rope)).to(dtype)
    k = (rows(key_heads, key_dim), rows(rope)) if rope else rows(key_heads, key_dim)
    return {"q": q, "k": k, "v": rows(key_heads, value_dim), **layout, "return_lse": True}


def indexer_inputs(
    queries: Lengths,
    keys: list[int],
    topk: int,
    *,
    heads: int = 4,
    width: int = 32,
    dtype: torch.dtype = torch.float32,
    page_size: int | None = None,
) -> Inputs:
    """Inputs of `index_topk`: small integers, so scores are exact in any order of sums, and often tie."""
    axes, cu_seqlens = token_axes(queries)
    k, layout = lay_out([torch.randint(-3, 4, (length, width)).to(dtype) for length in keys], page_size)
    q = torch.randint(-3, 4, (*axes, heads, width)).to(dtype)
    weights = torch.randint(-2, 4, (*axes, heads)).float()
    return {"q": q, "k": k, "weights": weights, "topk": topk, "cu_seqlens": cu_seqlens, **layout}
