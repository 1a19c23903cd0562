"""Cuts the CPU's attention and indexer into work items.

A *tile* is some query tokens and heads of one sequence. Its keys are cut into *splits* (split-KV), whose
results are merged in a fixed order. The cut depends only on that sequence's sizes, so the batch changes no
bit.

Load decides only who computes the splits. A tile that would finish after the rest of the work is *spread*
over several workers, each of which takes a run of its splits as one work item.
"""

from hybridattn.backends.cpu.language import Record, inline, record, size_of, step
from hybridattn.backends.cpu.team import Worker, new_record, private_bytes
from hybridattn.backends.cpu.vectors import ceil_div
from hybridattn.ops.common.cpu_tokens import sequence_count
from hybridattn.ops.rows.cpu.job import KeyedJob, group_size, key_head_count
from hybridattn.ops.rows.cpu.visibility import Sequence, new_sequence, select_sequence, visible_range

_ITEMS_PER_SEQUENCE = 128  # enough for a large machine to share one sequence
_SHORTEST_SPLIT = 192  # keys; doubled for a sequence with _MANY_ROWS query rows, which can be shared out too
_MANY_ROWS = 64
_RUNS_PER_WORKER = 4
_ROWS_PER_READ = 8  # Reading a key takes about as long as scoring it against this many queries.


@record
class Tile(Record):
    n: int
    first_token: int
    tokens: int
    first_key_head: int
    key_heads: int
    first_head: int
    heads: int  # for each key head
    rows: int
    first_block: int
    split_blocks: int
    splits: int
    cost: int
    first_item: int
    items: int  # More than one spreads the tile.
    memory: int  # set by the kernel: the shared scratch for a spread tile's partial results


_TILE_BYTES = size_of(Tile)


@record
class Plan(Record):
    sequence: Sequence  # the one being planned or computed
    tile_tokens: int  # unless the sequence is streamed
    tile_heads: int
    most_rows: int  # of any tile
    tiles: Tile
    count: int
    items: int


@inline
def _tile_shape(job: KeyedJob, plan: Plan) -> tuple[int, int, int]:
    """For `plan.sequence`: a tile's tokens, its heads for each key head, and the tiles across all heads."""
    sequence, group = plan.sequence, group_size(job)
    tokens, heads = (sequence.tokens, group) if sequence.streamed else (plan.tile_tokens, plan.tile_heads)
    return tokens, heads, ceil_div(key_head_count(job), sequence.key_heads) * ceil_div(group, heads)


@step
def new_plan(job: KeyedJob, worker: Worker, tile_tokens: int, tile_heads: int, may_stream: bool) -> Plan:
    """Every worker makes the same plan for itself, which is cheaper than waiting for one."""
    plan = Plan(new_record(worker))
    plan.sequence, plan.tile_tokens, plan.tile_heads = (
        new_sequence(worker, may_stream),
        tile_tokens,
        tile_heads,
    )
    plan.count, plan.most_rows = 0, 1
    for n in range(sequence_count(job.q, job.cu_seqlens)):
        select_sequence(job, plan.sequence, n)
        tokens, heads, across = _tile_shape(job, plan)
        plan.count += ceil_div(plan.sequence.tokens, tokens) * across
        plan.most_rows = max(plan.most_rows, plan.sequence.key_heads * tokens * heads)
    plan.tiles = Tile(private_bytes(worker, plan.count * _TILE_BYTES))
    return plan


@inline
def _blocks_in_split(job: KeyedJob, sequence: Sequence, blocks: int, full_rows: int, folds: bool) -> int:
    across = ceil_div(key_head_count(job), sequence.key_heads)
    own_tiles = ceil_div(sequence.tokens * group_size(job), full_rows) * across
    if own_tiles == 1 and not folds:
        return 1
    shortest = _SHORTEST_SPLIT * (2 if sequence.tokens * job.q.size2 >= _MANY_ROWS else 1)
    splits = ceil_div(_ITEMS_PER_SEQUENCE, max(own_tiles, 1))
    return max(ceil_div(blocks, splits), shortest // sequence.block)


@inline
def _place_tile(job: KeyedJob, plan: Plan, tile: Tile, run: int, across: int) -> None:
    """Gives a tile the sequence's `run`-th range of tokens and its `across`-th range of heads."""
    sequence, group, (tokens, heads, _) = plan.sequence, group_size(job), _tile_shape(job, plan)
    tile.n, tile.first_token = sequence.n, sequence.first_token + run * tokens
    tile.tokens = min(tokens, sequence.tokens - run * tokens)
    key_heads_before, heads_before = divmod(across, ceil_div(group, heads))
    tile.first_key_head = key_heads_before * sequence.key_heads
    tile.key_heads = min(sequence.key_heads, key_head_count(job) - tile.first_key_head)
    tile.first_head = tile.first_key_head * group + heads_before * heads
    tile.heads = min(heads, group - heads_before * heads)
    tile.rows = tile.key_heads * tile.tokens * tile.heads


@step
def list_tiles(job: KeyedJob, plan: Plan, workers: int, full_rows: int, folds: bool) -> None:
    """Fills `plan.tiles`, and cuts each tile's keys into splits.

    Splits follow from `full_rows`, the rows of a full-size tile, so they do not depend on the team's size.
    `folds` says that the kernel must merge its splits' results, which makes short splits costly.
    """
    index, sequence = 0, plan.sequence
    # Tiles of this many head ranges are interleaved. Fewer keep their keys in L3, and more balance the team.
    most_abreast = ceil_div(workers, 2)
    for n in range(sequence_count(job.q, job.cu_seqlens)):
        select_sequence(job, sequence, n)
        first_block = sequence.first_entry // sequence.block
        blocks = max(ceil_div(sequence.end_entry, sequence.block) - first_block, 1)
        split_blocks = _blocks_in_split(job, sequence, blocks, full_rows, folds)
        tokens, _, across = _tile_shape(job, plan)
        runs = ceil_div(sequence.tokens, tokens)
        for first_across in range(0, across, most_abreast):
            abreast = min(most_abreast, across - first_across)
            for place in range(runs * abreast):
                tile = plan.tiles[index]
                # Later tokens see more keys. Taking them first leaves short items for the end.
                _place_tile(job, plan, tile, runs - 1 - place // abreast, first_across + place % abreast)
                tile.first_block, tile.split_blocks = first_block, split_blocks
                tile.splits = ceil_div(blocks, split_blocks)
                first, end = visible_range(job, sequence, tile.first_token + tile.tokens - 1)
                keys = min(max(end - first, 0), blocks * sequence.block) + sequence.block
                tile.cost = keys * (tile.rows + tile.key_heads * _ROWS_PER_READ)
                index += 1


@step
def list_items(plan: Plan, workers: int) -> None:
    """Numbers the work items, and spreads each tile that would finish after the rest of the work."""
    remaining, plan.items = 0, 0
    for index in range(plan.count):
        remaining += plan.tiles[index].cost
    share = ceil_div(remaining, workers * _RUNS_PER_WORKER)
    for index in range(plan.count):
        tile = plan.tiles[index]
        tile.first_item, tile.items = plan.items, 1
        if tile.cost * workers > remaining:
            tile.items = min(tile.splits, max(ceil_div(tile.cost, share), _RUNS_PER_WORKER))
        plan.items += tile.items
        remaining -= tile.cost


@step
def tile_of(plan: Plan, item: int) -> Tile:
    low, high = 0, plan.count - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if plan.tiles[middle].first_item <= item else (low, middle - 1)
    return plan.tiles[low]


@step
def cut_out_row(lone: Tile, tile: Tile, row: int) -> None:
    """Makes `lone` a tile of only that query row of `tile`, with the same splits, as work item 0."""
    key_head, row = divmod(row, tile.tokens * tile.heads)
    token, head = divmod(row, tile.heads)
    lone.n, lone.first_token = tile.n, tile.first_token + token
    lone.first_key_head = tile.first_key_head + key_head
    lone.first_head = tile.first_head + key_head * tile.heads + head
    lone.tokens = lone.key_heads = lone.heads = lone.rows = lone.items = 1
    lone.first_block, lone.split_blocks, lone.splits = tile.first_block, tile.split_blocks, tile.splits
    lone.first_item = 0


@inline
def splits_of(tile: Tile, item: int) -> tuple[int, int]:
    run = item - tile.first_item
    return run * tile.splits // tile.items, (run + 1) * tile.splits // tile.items


@inline
def first_block_of(tile: Tile, split: int) -> int:
    return tile.first_block + split * tile.split_blocks
