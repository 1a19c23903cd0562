"""How CPU kernels walk a sequence's keys. Attention, the indexer and their gradients share all of it.

`job` -> `visibility` (which keys a query sees) -> `keys` (where their rows lie) -> `staging` and `scores`
(the product with the queries) -> `schedule` (who does what) -> `walk` (the loops that kernels write).
"""

from hybridattn.ops.rows.layout import KeyedCall
from hybridattn.ops.rows.records import Layout, Visibility


def operand_fields(prefix: str = "") -> dict[str, str]:
    """For each operand of a `KeyedJob`, the leaf of the call that fills it."""
    leaves = {"q": "queries_main", "q_rope": "queries_rope", "k": "keys_main", "k_rope": "keys_rope"}
    leaves |= {"v": "keys_values"}
    leaves |= {name: f"layout_{name}" for name in Layout._fields}
    leaves |= {name: f"visibility_{name}" for name in Visibility._fields}
    return {field: prefix + leaf for field, leaf in leaves.items()}


def job_size(call: KeyedCall) -> int:
    """An upper bound on a call's work, for `Kernel`'s `size`. A tiny call then runs on one thread."""
    room, page_table = call.keys.main.shape[1], call.layout.page_table
    if page_table is not None:
        room *= page_table.shape[1]
    # Multiplying a query with 8 keys takes about as long as packing it.
    return call.queries.main.numel() * (room // 8 + 1)
