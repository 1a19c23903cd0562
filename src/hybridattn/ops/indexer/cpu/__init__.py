"""Launches the CPU's indexer kernel."""

from hybridattn.backends.cpu.launch import Kernel
from hybridattn.ops.indexer.records import Indexed, Indexing
from hybridattn.ops.rows.cpu import job_size, operand_fields

_SELECT = Kernel(
    "hybridattn.ops.indexer.cpu.forward:select",
    Indexing,
    Indexed,
    # It walks every key, and the selection is its result.
    absent=["indices", "unit_starts", "unfinished"],
    renamed=operand_fields() | {"out": "indices"},
)


def index_topk(call: Indexing, results: Indexed) -> None:
    _SELECT(call, results, size=job_size(call))
