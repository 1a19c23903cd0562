"""Kernels that list the work items which the real ones would make for a team of any size."""

from hybridattn.backends.cpu.language import Record, record
from hybridattn.backends.cpu.team import Worker, has_memory, kernel
from hybridattn.backends.cpu.tensors import Tensor
from hybridattn.backends.cpu.vectors import ceil_div, floats_at
from hybridattn.ops.attention.cpu.job import AttentionJob, full_tile_rows, plan_tiles
from hybridattn.ops.indexer.cpu.forward import TILE_ROWS, plan_scoring
from hybridattn.ops.kda.cpu.forward import columns_per_item
from hybridattn.ops.rows.cpu.schedule import list_items, list_tiles, splits_of, tile_of


@record
class KeyedItems(AttentionJob):
    indexes: bool
    workers: int
    costs: Tensor


@record
class DeltaItems(Record):
    v: Tensor
    cu_seqlens: Tensor
    workers: int
    costs: Tensor


@kernel
def keyed(job: KeyedItems, worker: Worker) -> None:
    worker.size = job.workers
    rows = TILE_ROWS if job.indexes else full_tile_rows(job)
    plan = plan_scoring(job, worker) if job.indexes else plan_tiles(job, worker, rows, True)
    if not has_memory(worker):
        return
    list_tiles(job, plan, job.workers, rows, not job.indexes)
    list_items(plan, job.workers)
    for item in range(min(plan.items, job.costs.width)):
        tile = tile_of(plan, item)
        first, end = splits_of(tile, item)
        floats_at(job.costs.address)[item] = tile.cost * (end - first) / tile.splits


@kernel
def delta(job: DeltaItems, worker: Worker) -> None:
    worker.size = job.workers
    columns = columns_per_item(job.v, job.cu_seqlens, worker)
    for item in range(min(job.v.size2 * ceil_div(job.v.width, columns), job.costs.width)):
        floats_at(job.costs.address)[item] = columns
