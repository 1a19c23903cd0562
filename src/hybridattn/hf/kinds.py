"""Every kind of patch, and which of them takes a module."""

from torch import nn

from hybridattn.hf.blocks import BLOCKS
from hybridattn.hf.layers.blockwise import BlockSparseAttention
from hybridattn.hf.layers.compressed import CompressedAttention
from hybridattn.hf.layers.delta import DeltaLayer
from hybridattn.hf.layers.grouped import GroupedAttention
from hybridattn.hf.layers.indexer import Indexer
from hybridattn.hf.layers.latent import LatentAttention
from hybridattn.hf.patches import REPLACED_FORWARD, Patch, has_own_forward, install, patch_of

# A model needs one of these to be patched at all. A report lists them even where they stay stock.
LAYERS: tuple[type[Patch], ...] = (
    DeltaLayer,
    LatentAttention,
    Indexer,
    CompressedAttention,
    BlockSparseAttention,
    GroupedAttention,
)


def kind_for(module: nn.Module, kinds: tuple[type[Patch], ...]) -> type[Patch] | None:
    return next((kind for kind in kinds if kind.kind_of(module)), None)


def refusal(module: nn.Module, kind: type[Patch]) -> str | None:
    """Why `module` is not, or would not be, reached by its patch."""
    if has_own_forward(module):
        return REPLACED_FORWARD
    return None if patch_of(module) else kind.unrecognised(module)


def patch_module(module: nn.Module) -> None:
    """Patches `module` itself, and none of its children, if some kind takes it."""
    if patch_of(module) is None:
        for kind in (*LAYERS, *BLOCKS):
            if kind.kind_of(module) and refusal(module, kind) is None and install(module, kind):
                return
