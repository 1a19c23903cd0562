"""The serving cache of hybrid models: latent pages, recurrent states, prefix reuse and rollback."""

from hybridattn.cache.batch import Batch, BatchBuffers, LayerCache
from hybridattn.cache.errors import CacheFullError, OutOfPagesError, OutOfSlotsError
from hybridattn.cache.hybrid import HybridCache, Usage
from hybridattn.cache.storage import DeltaSpec, DeltaStore, Footprint, LatentSpec, LatentStore

__all__ = [
    "Batch",
    "BatchBuffers",
    "CacheFullError",
    "DeltaSpec",
    "DeltaStore",
    "Footprint",
    "HybridCache",
    "LatentSpec",
    "LatentStore",
    "LayerCache",
    "OutOfPagesError",
    "OutOfSlotsError",
    "Usage",
]
