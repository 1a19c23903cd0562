"""Context parallelism: one sequence across the processes of a `torch.distributed` group.

Each rank holds consecutive tokens, in rank order; shards may be uneven or empty. `cu_seqlens`, start states
and weights describe the whole batch and are the same on every rank. Every rank makes the same calls, and
calls `backward()` if any does. Gradients are those of the sum of all ranks' losses.
"""

from hybridattn.distributed.decode import index_topk_decode, mla_decode, sparse_mla_decode
from hybridattn.distributed.prefill import gather_keys, index_topk, latent_attention, mla, sparse_mla
from hybridattn.distributed.recurrent import causal_conv1d, kda
from hybridattn.distributed.shards import shard

__all__ = [
    "causal_conv1d",
    "gather_keys",
    "index_topk",
    "index_topk_decode",
    "kda",
    "latent_attention",
    "mla",
    "mla_decode",
    "shard",
    "sparse_mla",
    "sparse_mla_decode",
]
