"""The calls that `hybridattn check` makes: real head widths, and lengths that fill no tile evenly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.attention.api import RecentRows
from hybridattn.ops.cache_write.api import write_cache
from hybridattn.ops.gate.api import RawGate
from hybridattn.ops.kda.api import BetaLogits
from hybridattn.ops.rows.fp8 import fp8_row_bytes
from hybridattn.testing import inputs as make

_TOKENS, _HEADS, _WIDTH, _LATENT, _ROPE = 75, 2, 128, 512, 64
_PAGE_SIZE = 16


class Case(NamedTuple):
    op: str
    inputs: dict[str, Any]
    variant: str = ""
    writes: str | None = None  # The argument that changes in place.
    differentiable: bool = True
    # For a CPU kernel that is no public op: its call, and its formula in float64.
    functions: tuple[Callable[..., Any], Callable[..., Any]] | None = None


def cases(dtype: torch.dtype) -> list[Case]:
    torch.manual_seed(0)
    return [*_recurrent_cases(dtype), *_attention_cases(dtype)]


def _recurrent_cases(dtype: torch.dtype) -> list[Case]:
    lengths, shape = [1, _TOKENS - 1], (1, _TOKENS, _HEADS, _WIDTH)
    delta = make.kda_inputs(lengths, heads=_HEADS, key_dim=_WIDTH, value_dim=_WIDTH, dtype=dtype, gate=1)
    # Half the channels barely decay, and the others forget at once.
    delta["g"] *= torch.tensor([0.03, 20]).repeat(_WIDTH // 2)
    delta |= {"k": 3 * delta["k"], "qk_l2norm": True}
    gate = make.gate_inputs(shape, dtype=dtype)
    raw = {"g": RawGate(**gate), "beta": BetaLogits(make.normal(*shape[:3], dtype=dtype))}
    conv = make.conv_inputs(lengths, channels=_HEADS * _WIDTH, dtype=dtype)
    states, histories = (
        make.normal(3, _HEADS, _WIDTH, _WIDTH),
        make.normal(3, 3, _HEADS * _WIDTH, dtype=dtype),
    )
    slots = {"slots": make.ints([2, 0])}
    return [
        Case("kda", {**delta, "initial_state": states[:2]}),
        Case("kda", {**delta, "g": delta["g"][..., 0]}, "one gate a head"),
        Case("kda", delta | raw, "raw gates"),
        Case("kda_update", {**delta, "states": states, **slots}, "", "states", False),
        Case("kda_summary", {name: value for name, value in delta.items() if name != "q"}),
        Case("kda_gate", gate),
        Case("causal_conv1d", {**conv, "history": histories[:2]}),
        Case("causal_conv1d_update", {**conv, "histories": histories, **slots}, "", "histories", False),
        Case("gated_rms_norm", make.norm_inputs(shape, dtype=dtype)),
    ]


def _attention_cases(dtype: torch.dtype) -> list[Case]:
    queries, keys, row = [1, 9], [91, 40], _LATENT + _ROPE
    paged: dict[str, Any] = {"heads": 16, "page_size": _PAGE_SIZE, "dtype": dtype}
    absorbed = make.sparse_inputs(queries, keys, 24, latent=_LATENT, rope=_ROPE, **paged)
    selection = {name: absorbed.pop(name) for name in ("indices", "block_size")}
    expanded = make.attention_inputs(
        (1, _TOKENS), [_TOKENS], heads=_HEADS, key_dim=_WIDTH + _ROPE, value_dim=_WIDTH, dtype=dtype
    )
    grouped = make.attention_inputs(
        queries, keys, key_heads=_HEADS, key_dim=_WIDTH, value_dim=_WIDTH, **paged
    )
    indexer = make.indexer_inputs(queries, keys, 24, width=_WIDTH, **paged)
    scored = {name: value for name, value in indexer.items() if name != "topk"}
    cache = make.normal(*absorbed["kv"].shape, dtype=dtype)
    fp8_cache = _quantised(cache)
    write = {"rows": make.normal(3, row, dtype=dtype), "slots": make.ints([17, -1, 3])}
    recent = RecentRows(make.normal(2, 50, row, dtype=dtype), window=20)
    compressed = {"every": 4, "positions": torch.arange(10)[None] * 15, "recent": recent}
    pages = {name: absorbed[name] for name in ("page_table", "seq_lens")}
    tokens, logits = make.normal(2, 1, _TOKENS, 2 * _WIDTH, dtype=dtype)
    return [
        Case("attention", expanded),
        Case("attention", grouped, "grouped and paged"),
        Case("mla", absorbed),
        Case("mla", {**absorbed, "kv": fp8_cache}, "FP8 cache", differentiable=False),
        Case("sparse_mla", absorbed | selection),
        Case("sparse_mla", absorbed | selection | compressed, "two sources"),
        Case("pool_tokens", {"x": tokens, "every": 4, "logits": logits, "overlap": True}),
        Case("pool_tokens", {"x": absorbed["kv"], "every": 4, **pages}, "paged means"),
        Case("merge_attention", make.merge_inputs(3, (10, 16, _WIDTH), dtype=dtype)),
        Case("index_topk", indexer, differentiable=False),
        Case("index_scores", {**scored, "indices": selection["indices"]}),
        Case("write_cache", {"cache": cache, **write}, "", "cache", False),
        Case("write_cache", {"cache": fp8_cache, **write}, "FP8 cache", "cache", False),
    ]


def _quantised(cache: Tensor) -> Tensor:
    fp8_cache = torch.zeros(*cache.shape[:2], fp8_row_bytes(_LATENT, _ROPE), dtype=torch.uint8)
    rows = cache.flatten(0, 1)
    write_cache(fp8_cache, rows, torch.arange(len(rows)), backend="reference")
    return fp8_cache
