"""The Triton launchers of the indexer."""

from hybridattn.ops.indexer.triton.forward import index_topk

__all__ = ["index_topk"]
