"""Kimi Delta Attention, Multi-head Latent Attention and sparse MLA at hardware speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridattn import cache, distributed, nn
    from hybridattn.engine import Engine
    from hybridattn.hf import patch, patch_report, unpatch
    from hybridattn.ops.attention.api import RecentRows, attention, mla, sparse_mla
    from hybridattn.ops.cache_write.api import write_cache
    from hybridattn.ops.conv.api import causal_conv1d, causal_conv1d_update
    from hybridattn.ops.gate.api import RawGate, kda_gate
    from hybridattn.ops.indexer.api import index_topk
    from hybridattn.ops.indexer_loss.api import index_scores, indexer_kl_loss
    from hybridattn.ops.kda.api import BetaLogits, Summary, kda, kda_summary, kda_update
    from hybridattn.ops.latent_attention.api import latent_attention
    from hybridattn.ops.merge.api import merge_attention
    from hybridattn.ops.norm.api import gated_rms_norm
    from hybridattn.ops.pooling.api import pool_tokens
    from hybridattn.ops.rows.fp8 import fp8_row_bytes

__version__ = "0.1.0"

__all__ = [
    "BetaLogits",
    "Engine",
    "RawGate",
    "RecentRows",
    "Summary",
    "attention",
    "cache",
    "causal_conv1d",
    "causal_conv1d_update",
    "distributed",
    "fp8_row_bytes",
    "gated_rms_norm",
    "index_scores",
    "index_topk",
    "indexer_kl_loss",
    "kda",
    "kda_gate",
    "kda_summary",
    "kda_update",
    "latent_attention",
    "merge_attention",
    "mla",
    "nn",
    "patch",
    "patch_report",
    "pool_tokens",
    "sparse_mla",
    "unpatch",
    "write_cache",
]

# Names load on first use, so that `hybridattn.jax` runs without PyTorch and the ops without transformers.
_NAMES_BY_MODULE = {
    "engine": ("Engine",),
    "hf": ("patch", "patch_report", "unpatch"),
    "ops.attention.api": ("RecentRows", "attention", "mla", "sparse_mla"),
    "ops.cache_write.api": ("write_cache",),
    "ops.conv.api": ("causal_conv1d", "causal_conv1d_update"),
    "ops.rows.fp8": ("fp8_row_bytes",),
    "ops.gate.api": ("RawGate", "kda_gate"),
    "ops.indexer.api": ("index_topk",),
    "ops.indexer_loss.api": ("index_scores", "indexer_kl_loss"),
    "ops.kda.api": ("BetaLogits", "Summary", "kda", "kda_summary", "kda_update"),
    "ops.latent_attention.api": ("latent_attention",),
    "ops.merge.api": ("merge_attention",),
    "ops.norm.api": ("gated_rms_norm",),
    "ops.pooling.api": ("pool_tokens",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
