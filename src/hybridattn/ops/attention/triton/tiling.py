"""Chooses the attention kernels' tiles: a pure function of widths, heads and the GPU, never of a length."""

from functools import cache
from typing import Any, Literal, NamedTuple

from hybridattn.backends.triton.device import Device
from hybridattn.backends.triton.launch import cdiv, tile_width

Job = Literal["decode", "short prefill", "prefill", "query gradients", "key gradients", "selected gradients"]

_SMALLEST = 16
_ENOUGH_PROGRAMS = 256  # for one sequence to fill a GPU
_HOPPER_SMS = 132
_MOST_SPLITS = 128
_SCRATCH = 3 * 1024  # shared memory for reductions and for prefetched indices
_SECOND_INDEX = 512  # and more where both units and pages are prefetched


class Shape(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    rope_dim: int
    value_dim: int
    itemsize: int
    own_values: bool  # Otherwise the first channels of a key are its value.
    fp8: bool
    paged: bool
    selects: bool
    windowed: bool
    integer_sums: bool = False  # of key gradients, which then take twice the room

    @property
    def group(self) -> int:
        return self.heads // self.key_heads


class Tiling(NamedTuple):
    """What is compiled into a kernel. A tile of queries holds `tokens` x `tile_heads` of one key head."""

    heads: Any
    key_heads: Any
    group: Any  # query heads for each key head
    own_values: Any
    rows: Any  # of a tile of queries, unused ones included
    tokens: Any
    tile_heads: Any
    group_blocks: Any  # blocks of `tile_heads` that cover a group
    head_blocks: Any  # and that cover all heads
    keys: Any  # in a tile
    key_tile: Any  # channels, like the next two
    rope_tile: Any
    value_tile: Any
    slabs: Any  # programs that share a result too wide for one tile
    splits_keys: Any  # whether the job is split-KV
    most_splits: Any  # of a sequence's keys, times its tiles of queries
    shortest_split: Any
    few_programs: Any  # With no more runs of splits in a batch, each split has a program.
    halved_programs: Any  # With no more splits, each has two.
    on_hopper: Any  # whether the kernel is one of those in Gluon
    few_rows: Any  # whether a product has under 16 rows for each warp
    warps: Any
    stages: Any


@cache
def choose_tiling(shape: Shape, job: Job, device: Device) -> Tiling:
    widest = (512 if shape.own_values else 1024) // shape.itemsize
    key_tile, rope_tile = _channels(shape.key_dim, widest), min(tile_width(shape.rope_dim), 64)
    value_tile = _channels(shape.value_dim, widest) if shape.own_values else key_tile
    slabs = cdiv(shape.value_dim, value_tile)
    if job.endswith("gradients"):
        slabs = max(slabs, cdiv(shape.key_dim, key_tile), cdiv(shape.rope_dim, rope_tile))
    query_width = key_tile + (rope_tile if shape.rope_dim else 0)
    in_slabs = shape.key_dim > key_tile or shape.rope_dim > rope_tile or shape.value_dim > value_tile
    latent = key_tile == 512 and not (shape.own_values or in_slabs)
    on_hopper = latent and device.architecture == 90 and _has_latent_kernel(shape, job)
    if on_hopper:
        rows, keys, warps, prefetched, rope_tile = 64, 64, 8 if job == "query gradients" else 4, 0, 64
    elif job == "selected gradients":
        # With more heads in a tile there are fewer atomic sums. `key_tile` is the slab of any gradient.
        most_rows = (64 if shape.itemsize == 2 else 16) * (2 if device.shared_memory > 128 * 1024 else 1)
        rows, key_tile = min(tile_width(shape.group), most_rows), 256 // shape.itemsize
        keys, warps, prefetched = 32 if shape.integer_sums else 64, 4, 1
    else:
        rows, keys, warps, prefetched = _fit(shape, job, device, query_width, value_tile, in_slabs)
    if job in ("query gradients", "key gradients") and shape.itemsize == 4:
        # Large float32 scores must round alike in both kernels, so both multiply tiles of one shape.
        other: Job = "query gradients" if job == "key gradients" else "key gradients"
        other_rows, other_keys, _, _ = _fit(shape, other, device, query_width, value_tile, in_slabs)
        rows, keys, warps = min(rows, other_rows), min(keys, other_keys), 4

    # Under a selection each token has keys of its own, so a tile holds one token.
    tile_heads = rows if shape.selects else min(rows, shape.group)
    group_blocks = cdiv(shape.group, tile_heads)
    most_splits = min(cdiv(_ENOUGH_PROGRAMS, shape.key_heads * group_blocks), _MOST_SPLITS)
    # Triton spreads its stages evenly over a chain of loads: unit, page, row.
    chain = 1 if job in ("key gradients", "selected gradients") else 1 + shape.paged + shape.selects
    return Tiling(
        heads=shape.heads,
        key_heads=shape.key_heads,
        group=shape.group,
        own_values=shape.own_values,
        rows=rows,
        tokens=rows // tile_heads,
        tile_heads=tile_heads,
        group_blocks=group_blocks,
        head_blocks=shape.key_heads * group_blocks,
        keys=keys,
        key_tile=key_tile,
        rope_tile=rope_tile,
        value_tile=value_tile,
        slabs=slabs,
        splits_keys=job in ("decode", "short prefill"),
        most_splits=most_splits,
        shortest_split=_shortest_split(shape.group, on_hopper),
        few_programs=_HOPPER_SMS * 3 // 2 if on_hopper else _ENOUGH_PROGRAMS,
        halved_programs=_HOPPER_SMS // 2 if on_hopper else 0,
        on_hopper=on_hopper,
        few_rows=64 <= (keys if job == "key gradients" else rows) < 16 * warps,
        warps=warps,
        stages=1 + prefetched * chain,
    )


def _has_latent_kernel(shape: Shape, job: Job) -> bool:
    """Whether one of Hopper's kernels for latents does this job."""
    if job.endswith("gradients"):
        return job == "query gradients" and shape.selects and not (shape.fp8 or shape.integer_sums)
    return not shape.windowed


def _shortest_split(group: int, on_hopper: bool) -> int:
    """A split writes a result for each head, which too few keys would not repay."""
    return 1024 if group >= 64 else 512 if group > 16 or on_hopper else 256


def _channels(width: int, widest: int) -> int:
    return tile_width(width) if width <= widest else widest // 2


def _fit(
    shape: Shape, job: Job, device: Device, query_width: int, value_tile: int, in_slabs: bool
) -> tuple[int, int, int, int]:
    """Query rows and keys of a tile, warps, and how many steps ahead to load.

    A program keeps one side of the scores, and sums for it, while tiles of the other side stream past.
    """
    key_width = query_width + (value_tile if shape.own_values else 0)
    if job.endswith("gradients"):
        summed = key_width if job == "key gradients" else query_width
        query_width += value_tile
    else:
        summed = value_tile
    most_rows = 128
    if shape.selects or job == "decode":
        most_rows = tile_width(shape.group)
    if job == "key gradients":
        most_kept, most_streamed, kept_width, streamed_width = 128, min(most_rows, 32), key_width, query_width
    else:
        most_kept, most_streamed, kept_width, streamed_width = most_rows, 64, query_width, key_width

    if in_slabs or (job == "key gradients" and shape.integer_sums and summed > 128):
        most_kept = _SMALLEST
    # TF32 products split each operand in two, and further slabs need tiles of their own.
    copies = (2 if shape.itemsize == 4 else 1) * (2 if in_slabs else 1)

    hopper = device.architecture == 90 and shape.itemsize == 2
    if summed <= (320 if shape.itemsize == 2 else 128):  # A warp's registers hold the sums of 16 whole rows.
        kept = min(most_kept, 128 if hopper or summed <= 128 else 64)
    else:  # Warps divide the channels. Only Hopper's warp-group products do that well for more rows.
        kept = 64 if hopper and most_kept >= 64 else _SMALLEST
    if shape.fp8 or shape.itemsize == 4 or (summed > 128 and not hopper) or (summed > 320 and kept < 64):
        most_streamed = min(most_streamed, 32)
    if shape.own_values and shape.paged and summed > 128:  # Each key in a page has pointers of its own.
        most_streamed = min(most_streamed, 32)

    def needed(kept: int, streamed: int, buffers: int) -> int:
        numbers = kept * kept_width + buffers * streamed * streamed_width + kept * streamed
        return numbers * shape.itemsize * copies + _SCRATCH + _SECOND_INDEX * (shape.selects and shape.paged)

    while kept > _SMALLEST and needed(kept, _SMALLEST, 2) > device.shared_memory:
        kept //= 2
    streamed = most_streamed
    while streamed > _SMALLEST and needed(kept, streamed, 2) > device.shared_memory:
        streamed //= 2
    buffers = 2 if needed(kept, streamed, 2) <= device.shared_memory else 1
    if hopper and kept >= 64:  # A warp-group product holds on to one buffer.
        buffers = 2 if needed(kept, streamed, 3) <= device.shared_memory else 1
    warps = 4 if kept == _SMALLEST else 8 if kept == 64 and summed > 320 else kept // 16
    rows, keys = (streamed, kept) if job == "key gradients" else (kept, streamed)
    return rows, keys, warps, buffers
