"""The mathematics of each layer, written once: projections in, output out, over an interface to its state.

A host, such as `hybridattn.nn` or `patch`, supplies the projections, the weights and the state.
"""

from hybridattn.mixers.compressed import EntryIndexer, Stream, compressed_mixer
from hybridattn.mixers.convolution import CalledFilter, Filter
from hybridattn.mixers.delta import (
    DeltaHeads,
    DeltaProjections,
    DeltaWeights,
    OutputNorm,
    delta_mixer,
)
from hybridattn.mixers.grouped import grouped_mixer
from hybridattn.mixers.latent import Selection, latent_mixer
from hybridattn.mixers.pooling import pool_groups
from hybridattn.mixers.state import CarriedState, Pool, PooledState, RowState, StatePools

__all__ = [
    "CalledFilter",
    "CarriedState",
    "DeltaHeads",
    "DeltaProjections",
    "DeltaWeights",
    "EntryIndexer",
    "Filter",
    "OutputNorm",
    "Pool",
    "PooledState",
    "RowState",
    "Selection",
    "StatePools",
    "Stream",
    "compressed_mixer",
    "delta_mixer",
    "grouped_mixer",
    "latent_mixer",
    "pool_groups",
]
