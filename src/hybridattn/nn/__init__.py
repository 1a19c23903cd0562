"""Layers for hybrid models. They train on padded or packed batches, and serve through `hybridattn.cache`."""

from hybridattn.mixers import Selection
from hybridattn.nn.convert import from_transformers
from hybridattn.nn.delta import GatedDeltaNet, KimiDeltaAttention
from hybridattn.nn.grouped import GroupedQueryAttention
from hybridattn.nn.indexer import IndexerConfig
from hybridattn.nn.latent import MultiHeadLatentAttention
from hybridattn.nn.rotary import Llama3Scaling, Rope, Yarn

__all__ = [
    "GatedDeltaNet",
    "GroupedQueryAttention",
    "IndexerConfig",
    "KimiDeltaAttention",
    "Llama3Scaling",
    "MultiHeadLatentAttention",
    "Rope",
    "Selection",
    "Yarn",
    "from_transformers",
]
