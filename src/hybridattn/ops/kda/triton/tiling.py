"""Tile sizes of the Triton delta rule: a pure function of widths, head count, dtype and GPU."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.triton.device import Device, describe
from hybridattn.backends.triton.launch import cdiv, tile_width

WIDEST_KEY = 512
SHORTEST_CHUNKED = 9  # Shorter sequences go token by token.
SEGMENT = 1024
# Summaries more than double the work, so they pay only where a sequence leaves most of a GPU idle.
MOST_PROGRAMS_TO_SPLIT = 32
FEWEST_SEGMENTS = 4


class Tiling(NamedTuple):
    """What is compiled into the kernels. Nothing here depends on a length or on the batch."""

    heads: int  # value heads
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    per_head: bool  # whether a head has one gate, not one for each key channel
    planes: int  # of an operand: 2 in bfloat16, or 1 in float32
    reader_heads: int  # Value heads with one gate each share the readers of their key head.
    reader_planes: int  # With one gate a head, bfloat16 inputs need only one.
    chunk: int  # tokens
    levels: int  # log2(chunk)
    key_tile: int  # covers the whole key
    key_levels: int  # log2(key_tile)
    key_slab: int  # key channels that are prepared at once
    prepare_stages: int
    value_tile: int  # state columns that one program scans
    value_tiles: int
    padded_values: int
    value_slab: int  # state columns that a chunk's gradients take in at once
    step_tile: int  # state columns that one program advances token by token
    step_warps: int
    segment: int  # tokens; 0 if no sequence is split
    shortest_split: int
    chain_slab: int  # rows of a segment's transition that are applied at once
    summary_tiles: int  # value tiles that cover a segment's map
    stacked: bool  # whether a scan finds its output in the same products as its updates
    bulk_loads: bool  # whether the scans use the copy engine
    scan_warps: int
    scan_stages: int
    reverse_stages: int  # The reverse scan also passes the state through shared memory.
    gradient_warps: int
    gradient_stages: int

    @property
    def plane_dtype(self) -> torch.dtype:
        return torch.float32 if self.planes == 1 else torch.bfloat16


def tiling_for(k: Tensor, v: Tensor, per_head: bool) -> Tiling:
    key_heads, key_dim, heads, value_dim = map(int, (*k.shape[2:], *v.shape[2:]))
    return choose_tiling(key_heads, key_dim, heads, value_dim, k.dtype, describe(k.device), per_head)


@cache
def choose_tiling(
    key_heads: int,
    key_dim: int,
    heads: int,
    value_dim: int,
    dtype: torch.dtype,
    device: Device,
    per_head: bool = False,
) -> Tiling:
    if key_dim > WIDEST_KEY:
        raise ValueError(f"k has {key_dim} channels, but the Triton kernels take at most {WIDEST_KEY}")
    planes = 1 if dtype is torch.float32 else 2
    key_tile = tile_width(key_dim)
    chunk = 32 if key_tile <= 128 else 16
    reader_planes = 1 if per_head and dtype is torch.bfloat16 else planes
    prepared_bytes = 2 * (3 * key_tile * reader_planes + 2 * chunk * planes)  # for each token, in bfloat16
    # A program's part of the state stays in registers, 16 columns to a warp.
    value_tile = min(tile_width(value_dim), 64 if key_tile <= 128 else 16)
    value_tiles = cdiv(value_dim, value_tile)

    def count_stages(workspace: int) -> int:
        if planes == 1 or key_tile > 128:
            return 1
        buffers = (device.shared_memory - workspace) // (chunk * (prepared_bytes + 2 * value_tile))
        # Warp-group products read a stage while later ones load; older instructions copy it to registers.
        return min(buffers + (device.architecture not in range(90, 120)), 3)

    return Tiling(
        heads=heads,
        group=heads // key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        per_head=per_head,
        planes=planes,
        reader_heads=key_heads if per_head else heads,
        reader_planes=reader_planes,
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        key_tile=key_tile,
        key_levels=key_tile.bit_length() - 1,
        key_slab=min(key_tile, 32 if per_head else 16),
        prepare_stages=2,
        value_tile=value_tile,
        value_tiles=value_tiles,
        padded_values=value_tiles * value_tile,
        value_slab=min(value_tile, chunk),
        step_tile=min(tile_width(value_dim, least=1), max(2048 // key_tile, 16)),
        step_warps=cdiv(key_tile, 128),
        segment=SEGMENT if heads * value_tiles <= MOST_PROGRAMS_TO_SPLIT else 0,
        shortest_split=FEWEST_SEGMENTS * SEGMENT,
        chain_slab=min(key_tile, 8192 * planes // key_tile),
        summary_tiles=value_tiles + cdiv(key_tile, value_tile),
        # A warp-group product with 64 columns takes little longer than one with 32. Other cards would spill.
        stacked=device.architecture == 90 and count_stages(0) > 1,
        bulk_loads=device.architecture >= 90 and count_stages(0) > 1,
        scan_warps=value_tile // 16 if key_tile <= 128 else 4,
        scan_stages=count_stages(20 * 1024),
        reverse_stages=count_stages(44 * 1024),
        gradient_warps=8 if key_tile >= 128 else 4,
        gradient_stages=2 if device.architecture < 100 else 1,
    )
