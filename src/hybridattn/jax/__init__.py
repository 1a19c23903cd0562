"""Sparse MLA prefill for JAX, as a Pallas kernel for TPUs. Needs the `jax` extra, and never imports torch."""

from hybridattn.jax.api import (
    flat_to_paged_cache,
    prefill_write_and_attend,
    prefill_write_and_attend_ragged,
    sparse_mla_attention,
    units_to_token_ids,
)

__all__ = [
    "flat_to_paged_cache",
    "prefill_write_and_attend",
    "prefill_write_and_attend_ragged",
    "sparse_mla_attention",
    "units_to_token_ids",
]
