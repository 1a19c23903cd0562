"""Cuts the CPU's attention and indexer into work items.

A *tile* is some tokens and heads of one sequence. Its keys are cut into *segments* by that sequence's own
sizes alone, and its result is always the same fold over them. Load decides only who computes them: a tile
that would finish after the rest of the work is *spread*, with runs of its segments as separate items.
"""

from hybridattn.backends.cpu.language import Record, inline, record, size_of, step
from hybridattn.backends.cpu.team import Worker, new_record, private_bytes
from hybridattn.backends.cpu.vectors import ceil_div
from hybridattn.ops.common.cpu_tokens import sequence_count, span_of
from hybridattn.ops.rows.cpu.keys import KeyedJob, Sequence, select_sequence, visible_range

_ITEMS_PER_SEQUENCE = 128  # enough for a large machine to share one sequence
_SHORTEST_SEGMENT = 192  # slots; twice that where there are enough rows to share out as well
_MANY_ROWS = 64
_RUNS_PER_WORKER = 4
_ROWS_PER_READ = 8  # Reading a key takes about as long as scoring it against this many queries.


@record
class Tile(Record):
    n: int
    first_token: int
    tokens: int
    first_head: int
    heads: int
    first_block: int
    segment_blocks: int
    segments: int
    cost: int
    first_item: int
    items: int  # More than one spreads the tile.
    memory: int  # The kernel's own: where a spread tile's workers meet.


_TILE_BYTES = size_of(Tile)


@record
class Plan(Record):
    tile_tokens: int
    tile_heads: int
    heads_abreast: int  # whose tiles alternate. Few keep their keys in the L3 cache, and many balance a team.
    tiles: Tile
    count: int
    items: int


@step
def new_plan(job: KeyedJob, worker: Worker, tile_tokens: int, tile_heads: int) -> Plan:
    """Every worker makes the same plan for itself, which is cheaper than waiting for one."""
    plan = Plan(new_record(worker))
    plan.tile_tokens, plan.tile_heads, plan.count = tile_tokens, tile_heads, 0
    plan.heads_abreast = tile_heads * ceil_div(worker.size, 2)
    for n in range(sequence_count(job.q, job.cu_seqlens)):
        span = span_of(job.q, job.cu_seqlens, n)
        plan.count += ceil_div(span.end - span.first, tile_tokens) * ceil_div(job.q.size2, tile_heads)
    plan.tiles = Tile(private_bytes(worker, plan.count * _TILE_BYTES))
    return plan


@step
def list_tiles(job: KeyedJob, plan: Plan, sequence: Sequence, full_rows: int) -> None:
    """`full_rows` is the size of a tile under full load, which fixes the segments."""
    index, heads = 0, job.q.size2
    for n in range(sequence_count(job.q, job.cu_seqlens)):
        select_sequence(job, sequence, n)
        first_block = sequence.first_slot // sequence.block
        blocks = max(ceil_div(sequence.end_slot, sequence.block) - first_block, 1)
        if job.v.present:
            own_tiles = ceil_div(sequence.tokens, full_rows) * heads
        else:
            own_tiles = ceil_div(sequence.tokens * heads, full_rows)
        shortest = _SHORTEST_SEGMENT * (2 if sequence.tokens * heads >= _MANY_ROWS else 1)
        segment_blocks = max(
            ceil_div(blocks, ceil_div(_ITEMS_PER_SEQUENCE, max(own_tiles, 1))), shortest // sequence.block
        )
        if not job.value_dim and own_tiles == 1:  # The indexer folds nothing, so segments cost it nothing.
            segment_blocks = 1
        runs = ceil_div(sequence.tokens, plan.tile_tokens)
        for first_head in range(0, heads, plan.heads_abreast):
            abreast = ceil_div(min(plan.heads_abreast, heads - first_head), plan.tile_heads)
            for place in range(runs * abreast):
                # Later tokens see more keys. Taking them first leaves short items for the end.
                tile, token = plan.tiles[index], (runs - 1 - place // abreast) * plan.tile_tokens
                tile.n, tile.first_token = n, sequence.first_token + token
                tile.tokens = min(plan.tile_tokens, sequence.tokens - token)
                tile.first_head = first_head + place % abreast * plan.tile_heads
                tile.heads = min(plan.tile_heads, heads - tile.first_head)
                tile.first_block, tile.segment_blocks = first_block, segment_blocks
                tile.segments = ceil_div(blocks, segment_blocks)
                first, end = visible_range(job, sequence, tile.first_token + tile.tokens - 1)
                keys = min(max(end - first, 0), blocks * sequence.block) + sequence.block
                tile.cost = keys * (tile.tokens * tile.heads + _ROWS_PER_READ)
                index += 1


@step
def list_items(plan: Plan, workers: int) -> None:
    remaining, plan.items = 0, 0
    for index in range(plan.count):
        remaining += plan.tiles[index].cost
    share = ceil_div(remaining, workers * _RUNS_PER_WORKER)
    for index in range(plan.count):
        tile = plan.tiles[index]
        tile.first_item, tile.items = plan.items, 1
        if tile.cost * workers > remaining:
            tile.items = min(tile.segments, max(ceil_div(tile.cost, share), _RUNS_PER_WORKER))
        plan.items += tile.items
        remaining -= tile.cost


@step
def tile_of(plan: Plan, item: int) -> Tile:
    low, high = 0, plan.count - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if plan.tiles[middle].first_item <= item else (low, middle - 1)
    return plan.tiles[low]


@inline
def segments_of(tile: Tile, item: int) -> tuple[int, int]:
    run = item - tile.first_item
    return run * tile.segments // tile.items, (run + 1) * tile.segments // tile.items


@inline
def first_block_of(tile: Tile, segment: int) -> int:
    return tile.first_block + segment * tile.segment_blocks
