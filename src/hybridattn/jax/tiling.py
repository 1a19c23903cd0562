"""Block sizes of the kernel, chosen from static shapes so that they fit a TPU core's memories.

Keys are counted at four sizes. A *group* is the one or two rows that share a memory tile, and is the least
that a DMA can move. A *read* is one DMA: a selected unit, or an equal part of a long one. A *tile* is the
reads of one softmax update. A *step* is the tiles that are fetched together.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

LANES = 128
SUBLANES = 8
# Tiles set the order of sums, so no hint and no batch size may change them.
TILE_ROWS = 256

# A kernel may use 16 MiB of vector memory by default, and a core has 1 MiB of scalar memory.
# These shares count both halves of each double buffer, and leave room for the compiler's own values.
KEY_BUFFER_BYTES = 5 << 20
QUERY_BUFFER_BYTES = 5 << 20
PLAN_BUFFER_BYTES = 512 << 10
PLAN_BYTES_PER_READ = 2 * 2 * 4
MAX_READS = PLAN_BUFFER_BYTES // PLAN_BYTES_PER_READ

DEFAULT_TILES_PER_STEP = 2
MAX_BLOCK_QUERIES = 16
MAX_BLOCK_HEADS = 128


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def rows_per_read(read_block: int) -> int:
    """The longest equal part of a unit that fits in a tile."""
    return next(rows for rows in range(min(read_block, TILE_ROWS), 0, -1) if read_block % rows == 0)


@dataclass(frozen=True)
class Tiling:
    groups_per_read: int
    reads_per_tile: int
    tiles_per_step: int
    block_queries: int
    block_heads: int

    @property
    def reads_per_step(self) -> int:
        return self.reads_per_tile * self.tiles_per_step


def choose_tiling(
    q: jax.Array, pool: jax.Array, *, units: int, read_block: int, block_units: int | None
) -> Tiling:
    """Sizes for queries `[T,H,D]` that each select `units` units of `pool [pages,groups,packing,D_pad]`."""
    heads = q.shape[1]
    packing, width = pool.shape[2:]
    read_rows = rows_per_read(read_block)
    reads_per_unit = read_block // read_rows
    reads = units * reads_per_unit

    # A read of odd length starts or ends inside a group, never both, so rounding up always covers it.
    groups_per_read = pl.cdiv(read_rows, packing)
    reads_per_tile = TILE_ROWS // (groups_per_read * packing)
    tiles_wanted = DEFAULT_TILES_PER_STEP
    if block_units is not None:
        tiles_wanted = pl.cdiv(block_units * reads_per_unit, reads_per_tile)
    tiles_that_fit = KEY_BUFFER_BYTES // (2 * TILE_ROWS * width * pool.dtype.itemsize)

    block_heads = round_up(pl.cdiv(heads, pl.cdiv(heads, MAX_BLOCK_HEADS)), SUBLANES)
    bytes_per_query = 2 * block_heads * width * (q.dtype.itemsize + jnp.dtype(jnp.float32).itemsize)
    queries_that_fit = min(QUERY_BUFFER_BYTES // bytes_per_query, MAX_READS // round_up(reads, LANES))
    return Tiling(
        groups_per_read=groups_per_read,
        reads_per_tile=reads_per_tile,
        tiles_per_step=max(1, min(tiles_wanted, tiles_that_fit)),
        # A power of two divides the usual token buckets, so that the output needs no trimming.
        block_queries=min(MAX_BLOCK_QUERIES, 1 << max(0, queries_that_fit.bit_length() - 1)),
        block_heads=block_heads,
    )
