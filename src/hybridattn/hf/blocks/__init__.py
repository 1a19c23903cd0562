"""The kinds of patch for the rest of a model, which treat each token on its own. They serve CPUs only."""

from hybridattn.hf.blocks.adapter import Adapter
from hybridattn.hf.blocks.decoder import DecoderLayer
from hybridattn.hf.blocks.experts import Experts
from hybridattn.hf.blocks.mlp import GatedMlp
from hybridattn.hf.blocks.norm import RmsNorm
from hybridattn.hf.blocks.projection import Projection
from hybridattn.hf.blocks.router import Router
from hybridattn.hf.blocks.streams import GatedStreams, HyperConnection
from hybridattn.hf.patches import Patch

BLOCKS: tuple[type[Patch], ...] = (
    Projection,
    Adapter,
    RmsNorm,
    GatedMlp,
    Experts,
    Router,
    HyperConnection,
    GatedStreams,
    DecoderLayer,
)
