"""What the ops that train an indexer take, and what they fill. Keys have one head."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.rows.records import Keys, Layout, Queries, Selection, Visibility


class Scoring(NamedTuple):
    """The indexer's own queries and keys."""

    queries: Queries
    keys: Keys
    layout: Layout
    visibility: Visibility
    selection: Selection
    weights: Tensor  # [B,T,H]


class Targeting(NamedTuple):
    """The main attention's queries and keys."""

    queries: Queries
    keys: Keys
    layout: Layout
    visibility: Visibility
    selection: Selection
    sinks: Tensor | None
    scale: float


class PerUnit(NamedTuple):
    out: Tensor  # float32 [B,T,topk]


class ScoringBackward(NamedTuple):
    forward: Scoring
    grad_out: Tensor


class ScoringGradients(NamedTuple):
    """All start as zeros. That of the keys is float32."""

    grad_q: Tensor
    grad_k: Tensor
    grad_weights: Tensor


def selected_units(call: Scoring | Targeting) -> Tensor:
    assert call.selection.indices is not None
    return call.selection.indices
