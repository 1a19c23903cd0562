"""What the launchers of attention and of its gradient take, and what they fill."""

from typing import NamedTuple

from torch import Tensor

from hybridattn.ops.rows.records import Keys, Layout, Queries, Recent, Selection, Visibility


class Attention(NamedTuple):
    queries: Queries
    keys: Keys  # cut into main and rope channels where the queries are
    layout: Layout
    visibility: Visibility
    selection: Selection
    sinks: Tensor | None  # [H]
    scale: float
    value_dim: int
    # Whether `out` is float32 whatever the queries' dtype. A gradient taken from a rounded one loses digits.
    float32_out: bool = False
    recent: Recent | None = None


def over_recent(call: Attention, recent: Recent) -> Attention:
    """The call as it would be if its second source of rows were its only one."""
    keys, visibility = (
        Keys(recent.main, recent.rope),
        Visibility(True, recent.window, None, recent.seq_starts),
    )
    layout = Layout(recent.page_table, recent.seq_lens, call.layout.cu_seqlens, recent.cu_seqlens_k)
    return Attention(
        call.queries, keys, layout, visibility, Selection(), call.sinks, call.scale, call.value_dim
    )


def is_contended(call: Attention) -> bool:
    """Whether a key's gradient comes from places that need not lie together: shared pages, or selections."""
    return call.layout.page_table is not None or call.selection.indices is not None


class Attended(NamedTuple):
    out: Tensor  # [B,T,H,V]
    lse: Tensor  # float32 [B,T,H], without the sink


class AttentionBackward(NamedTuple):
    """With P the softmax of the keys alone, a logit's gradient is `P (grad_out . (v - out) + grad_lse)`."""

    forward: Attention
    lse: Tensor
    grad_out: Tensor  # in the queries' dtype, times the share of the softmax that the sink leaves
    out: Tensor
    grad_lse: Tensor
    # Whether each main half of a key, and each value, has one writer, which rounds its gradient to its dtype.
    written_once: bool


class AttentionGradients(NamedTuple):
    """Each is empty if its input is absent or FP8. Launchers clear those that they add to."""

    grad_q: Tensor
    grad_q_rope: Tensor
    grad_k: Tensor
    grad_k_rope: Tensor
    grad_v: Tensor
    grad_recent: Tensor
    grad_recent_rope: Tensor
