"""The serving cache of hybrid models: pages, windows, recurrent states, prefix reuse and rollback."""

from hybridattn.cache.batch import Batch, LayerCache, RowLayout
from hybridattn.cache.errors import CacheFullError, OutOfPagesError, OutOfSlotsError, SavedSequenceError
from hybridattn.cache.hybrid import HybridCache, Usage
from hybridattn.cache.parts import DraftLog, LayerSpec, LayerStore, PagedRows, Slot, Spec
from hybridattn.cache.saved import SavedSequence
from hybridattn.cache.sizes import Footprint
from hybridattn.cache.storage import (
    DeltaSpec,
    DeltaStore,
    KeyValueSpec,
    KeyValueStore,
    LatentSpec,
    LatentStore,
)
from hybridattn.cache.transfer import BatchBuffers

__all__ = [
    "Batch",
    "BatchBuffers",
    "CacheFullError",
    "DeltaSpec",
    "DeltaStore",
    "DraftLog",
    "Footprint",
    "HybridCache",
    "KeyValueSpec",
    "KeyValueStore",
    "LatentSpec",
    "LatentStore",
    "LayerCache",
    "LayerSpec",
    "LayerStore",
    "OutOfPagesError",
    "OutOfSlotsError",
    "PagedRows",
    "RowLayout",
    "SavedSequence",
    "SavedSequenceError",
    "Slot",
    "Spec",
    "Usage",
]
