"""The walk of a tile's queries through their keys. Every kernel over keys is these loops:

enter_tile(job, walk, tile)
while next_cohort(job, walk, tile):
    start_walk(job, walk, tile, first_split, end_split)
    while next_block(job, walk):
        ...  # queue `walk.upcoming`, and compute on `walk.block`
"""

from hybridattn.backends.cpu.language import Record, inline, record, step
from hybridattn.backends.cpu.team import Worker
from hybridattn.backends.cpu.vectors import ceil_div
from hybridattn.ops.rows.cpu.job import KeyedJob
from hybridattn.ops.rows.cpu.keys import KeyBlock, list_keys, new_key_block
from hybridattn.ops.rows.cpu.schedule import Plan, Tile, first_block_of
from hybridattn.ops.rows.cpu.staging import Operands, new_operands
from hybridattn.ops.rows.cpu.visibility import (
    Cohort,
    Sequence,
    find_ranges,
    form_cohort,
    new_cohort,
    select_sequence,
)


@record
class Walk(Record):
    sequence: Sequence
    cohort: Cohort
    operands: Operands
    block: KeyBlock
    upcoming: KeyBlock  # listed one block early, so that it can be prefetched. Empty after the last.
    upcoming_index: int
    end_index: int
    in_pairs: bool  # Whether dot products will add the keys two at a time.


@step
def set_up_walk(job: KeyedJob, worker: Worker, walk: Walk, plan: Plan, rows: int, may_pair: bool) -> None:
    walk.sequence, walk.cohort, walk.in_pairs = plan.sequence, new_cohort(worker, rows), False
    walk.block, walk.upcoming = new_key_block(worker), new_key_block(worker)
    walk.operands = new_operands(job, worker, rows, may_pair)


@step
def enter_tile(job: KeyedJob, walk: Walk, tile: Tile) -> None:
    select_sequence(job, walk.sequence, tile.n)
    cohort = walk.cohort
    cohort.first_key_head, cohort.key_heads = tile.first_key_head, tile.key_heads
    cohort.first_head, cohort.heads = tile.first_head, tile.heads
    cohort.first_token, cohort.tokens = tile.first_token, 0


@step
def next_cohort(job: KeyedJob, walk: Walk, tile: Tile) -> bool:
    token, end = walk.cohort.first_token + walk.cohort.tokens, tile.first_token + tile.tokens
    if token < end:
        form_cohort(job, walk.sequence, walk.cohort, token, end)
    return token < end


@inline
def _list_upcoming(job: KeyedJob, walk: Walk) -> None:
    walk.upcoming.count = 0
    if walk.upcoming_index < walk.end_index:
        list_keys(job, walk.sequence, walk.cohort, walk.upcoming, walk.upcoming_index, walk.in_pairs)


@step
def start_walk(job: KeyedJob, walk: Walk, tile: Tile, first_split: int, end_split: int) -> bool:
    """Returns whether those splits hold any block that the cohort may see."""
    cohort, block = walk.cohort, walk.sequence.block
    walk.upcoming_index = max(cohort.first_entry // block, first_block_of(tile, first_split))
    walk.end_index = min(ceil_div(cohort.end_entry, block), first_block_of(tile, end_split))
    _list_upcoming(job, walk)
    return walk.upcoming_index < walk.end_index


@step
def next_block(job: KeyedJob, walk: Walk) -> bool:
    if walk.upcoming_index >= walk.end_index:
        return False
    walk.block, walk.upcoming = walk.upcoming, walk.block
    walk.upcoming_index += 1
    _list_upcoming(job, walk)
    return True


@step
def start_whole_walk(job: KeyedJob, walk: Walk) -> None:
    """Starts a walk of the same cohort through all the keys that it sees in `job`, without splits."""
    sequence, cohort = walk.sequence, walk.cohort
    select_sequence(job, sequence, sequence.n)
    find_ranges(job, sequence, cohort)
    walk.upcoming_index = cohort.first_entry // sequence.block
    walk.end_index = ceil_div(cohort.end_entry, sequence.block)
    _list_upcoming(job, walk)
