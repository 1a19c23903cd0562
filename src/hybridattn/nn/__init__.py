"""Layers for hybrid models. They train on padded or packed batches, and serve through `hybridattn.cache`."""

from hybridattn.mixers import Selection
from hybridattn.nn.convert import from_transformers
from hybridattn.nn.delta import KimiDeltaAttention
from hybridattn.nn.indexer import IndexerConfig
from hybridattn.nn.latent import MultiHeadLatentAttention
from hybridattn.nn.rotary import Rope, Yarn

__all__ = [
    "IndexerConfig",
    "KimiDeltaAttention",
    "MultiHeadLatentAttention",
    "Rope",
    "Selection",
    "Yarn",
    "from_transformers",
]
