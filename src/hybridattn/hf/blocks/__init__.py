"""The kinds of patch for the rest of a model, which treat each token on its own."""

from hybridattn.hf.blocks.projection import Projection
from hybridattn.hf.patches import Patch

BLOCKS: tuple[type[Patch], ...] = (Projection,)
