"""The mixer of grouped-query attention."""

from torch import Tensor

from hybridattn.mixers.state import RowState
from hybridattn.ops.attention.api import attention


def grouped_mixer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: RowState,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Appends the new keys and values to `state`, and attends to all of them. Returns [B,T,H,V].

    Args:
        q, k, v: [B,T,H,K], [B,T,G,K] and [B,T,G,V], already normed and rotated.
        gate: [B,T,H,V] or [B,T,H,1]. Its sigmoid multiplies the output.
    """
    k, v = state.append_keys(k, v)
    out = attention(q, k, v, scale=scale, window=window, sinks=sinks, **state.layout)
    return out if gate is None else out * gate.sigmoid()
