"""How CPU kernels walk a sequence's keys. Attention, the indexer and their gradients share all of it.

`job` -> `visibility` (which keys a query sees) -> `keys` (where their rows lie) -> `staging` and `scores`
(the product with the queries) -> `schedule` (who does what) -> `walk` (the loops that kernels write).
"""


def operand_fields(prefix: str = "") -> dict[str, str]:
    """For each operand of a `KeyedJob`, the leaf of the call that fills it."""
    leaves = {"q": "queries_main", "q_rope": "queries_rope", "k": "keys_main", "k_rope": "keys_rope"}
    return {field: prefix + leaf for field, leaf in (leaves | {"v": "keys_values"}).items()}
