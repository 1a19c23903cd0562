"""Prepares every chunk of tokens in parallel. One warp takes a chunk, so it waits for no other."""

from hybridattn.backends.triton.batches import count_tiles
from hybridattn.backends.triton.launch import launch
from hybridattn.ops.kda.triton.chunks import Chunks, allocate_chunks
from hybridattn.ops.kda.triton.per_channel import prepare_per_channel
from hybridattn.ops.kda.triton.per_head import prepare_per_head
from hybridattn.ops.kda.triton.tokens import Tokens


def prepare_chunks(tokens: Tokens, shortest: int) -> Chunks:
    """Prepares the sequences of at least `shortest` tokens."""
    tiling, chunks = tokens.tiling, allocate_chunks(tokens, shortest)
    launch(
        prepare_per_head if tiling.per_head else prepare_per_channel,
        count_tiles(tokens.k, tokens.cu_seqlens, tiling.chunk) * tiling.reader_heads,
        tokens.k.device,
        **tokens.arguments,
        **chunks._asdict(),
        shortest=shortest,
        num_warps=1,
        num_stages=1,
        # The compiler would fuse other multiplies with adds in a packed batch, which changes bits.
        enable_fp_fusion=False,
    )
    return chunks
