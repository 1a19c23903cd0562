"""The mathematics of each layer, written once: projections in, output out, over an interface to its state.

A host, such as `hybridattn.nn` or `patch`, supplies the projections, the weights and the state.
"""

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
from hybridattn.mixers.state import CarriedState, RowState, StatePools

__all__ = [
    "CalledFilter",
    "CarriedState",
    "DeltaHeads",
    "DeltaProjections",
    "DeltaWeights",
    "Filter",
    "OutputNorm",
    "RowState",
    "Selection",
    "StatePools",
    "delta_mixer",
    "grouped_mixer",
    "latent_mixer",
]
