"""The calls that `hybridattn check` makes: real head widths, and lengths that fill no tile evenly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.rows.fp8 import fp8_row_bytes

_TOKENS, _HEADS, _WIDTH, _LATENT, _ROPE = 75, 2, 128, 512, 64
_PAGES, _PAGE_SIZE = 12, 16


class Case(NamedTuple):
    op: str
    inputs: dict[str, Any]
    variant: str = ""
    writes: str | None = None  # The argument that changes in place.
    differentiable: bool = True


def cases(dtype: torch.dtype) -> list[Case]:
    torch.manual_seed(0)
    return [*_recurrent_cases(dtype), *_attention_cases(dtype)]


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _recurrent_cases(dtype: torch.dtype) -> list[Case]:
    q, k, v, raw = torch.randn(4, 1, _TOKENS, _HEADS, _WIDTH).to(dtype)
    # Half the channels barely decay, and the others forget at once.
    g = -torch.rand(raw.shape) * torch.tensor([0.05, 30]).repeat(_WIDTH // 2)
    packed, slots = {"cu_seqlens": _ints(0, 1, _TOKENS)}, {"slots": _ints(2, 0)}
    delta = {"k": k, "v": v, "g": g, "beta": torch.rand(1, _TOKENS, _HEADS), "qk_l2norm": True, **packed}
    states = torch.randn(3, _HEADS, _WIDTH, _WIDTH)
    conv = {"x": v.flatten(2), "weight": torch.randn(_HEADS * _WIDTH, 4).to(dtype), **packed}
    histories = torch.randn(3, 3, _HEADS * _WIDTH).to(dtype)
    return [
        Case("kda", {"q": q, **delta, "initial_state": states[:2]}),
        Case("kda", {"q": q, **delta, "g": g[..., 0]}, "one gate a head"),
        Case("kda_update", {"q": q, **delta, "states": states, **slots}, "", "states", False),
        Case("kda_summary", delta),
        Case("kda_gate", {"raw": raw, "a_log": torch.randn(_HEADS), "dt_bias": torch.randn(_HEADS, _WIDTH)}),
        Case("causal_conv1d", {**conv, "history": histories[:2]}),
        Case("causal_conv1d_update", {**conv, "histories": histories, **slots}, "", "histories", False),
        Case("gated_rms_norm", {"x": v, "gate": raw, "weight": torch.randn(_WIDTH).to(dtype)}),
    ]


def _attention_cases(dtype: torch.dtype) -> list[Case]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype)

    def small_integers(*shape: int) -> Tensor:
        """Their products are exact in any order of sums, so selections must be equal."""
        return torch.randint(-3, 4, shape).to(dtype)

    row = _LATENT + _ROPE
    pages = torch.randperm(_PAGES).view(2, -1)
    layout = {"page_table": pages, "seq_lens": _ints(91, 40), "cu_seqlens": _ints(0, 1, 10)}
    cache, rows = normal(_PAGES, _PAGE_SIZE, row), normal(3, row)
    absorbed = {"q": normal(1, 10, 16, row), "kv": cache, "scale": 0.07, "return_lse": True, **layout}
    fp8_cache = _random_fp8_cache()
    queries, keys = normal(2, 1, _TOKENS, _HEADS, _WIDTH + _ROPE)
    expanded = {"q": queries, "k": keys, "v": normal(1, _TOKENS, _HEADS, _WIDTH), "return_lse": True}
    grouped = {"q": normal(1, 10, 4 * _HEADS, _WIDTH)}
    grouped["k"], grouped["v"] = normal(2, _PAGES, _PAGE_SIZE, _HEADS, _WIDTH)
    indices = torch.randint(-1, 40, (1, 10, 24))
    indexer = {
        "q": small_integers(1, 10, 16, _WIDTH),
        "k": small_integers(_PAGES, _PAGE_SIZE, _WIDTH),
        **layout,
    }
    indexer["weights"] = small_integers(1, 10, 16)
    write = {"rows": rows, "slots": _ints(17, -1, 3)}
    return [
        Case("attention", expanded),
        Case("attention", {**grouped, **layout}, "grouped and paged"),
        Case("mla", absorbed),
        Case("mla", {**absorbed, "kv": fp8_cache}, "FP8 cache", differentiable=False),
        Case("sparse_mla", {**absorbed, "indices": indices}),
        Case("merge_attention", {"outputs": normal(3, 10, 16, _WIDTH), "lses": torch.randn(3, 10, 16)}),
        Case("index_topk", {**indexer, "topk": 24}, differentiable=False),
        Case("index_scores", {**indexer, "indices": indices}),
        Case("write_cache", {"cache": cache, **write}, "", "cache", False),
        Case("write_cache", {"cache": fp8_cache, **write}, "FP8 cache", "cache", False),
    ]


def _random_fp8_cache() -> Tensor:
    cache = torch.zeros(_PAGES, _PAGE_SIZE, fp8_row_bytes(_LATENT, _ROPE), dtype=torch.uint8)
    slots = torch.arange(_PAGES * _PAGE_SIZE)
    write_cache(cache, torch.randn(len(slots), _LATENT + _ROPE), slots, backend="reference")
    return cache
