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


class Indexed(NamedTuple):
    indices: Tensor  # int32 [B,T,topk]
