"""What the launchers of the indexer take, and what they fill."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.rows.records import Keys, Layout, Queries, Visibility


class Indexing(NamedTuple):
    queries: Queries
    keys: Keys  # with one key head
    layout: Layout
    visibility: Visibility
    weights: Tensor  # [B,T,H]
    topk: int
    block_size: int
    relu: bool = True
    head_groups: int = 0  # runs of heads that each select alone. 0 is one run, and gives the result no axis.
    local_units: int = 0  # This many of the last units that a query sees are always chosen.


class Indexed(NamedTuple):
    indices: Tensor  # int32 [B,T,topk] or [B,T,head_groups,topk]
