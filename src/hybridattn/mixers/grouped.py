"""The mixer of grouped-query attention, dense or sparse."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.mixers.latent import Selection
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
    selection: Selection | None = None,
) -> Tensor:
    """Appends the new keys and values to `state`, and attends to all of them. Returns [B,T,H,V].

    Args:
        q, k, v: [B,T,H,K], [B,T,G,K] and [B,T,G,V], already normed and rotated.
        gate: [B,T,H,V] or [B,T,H,1]. Its sigmoid multiplies the output.
        selection: its indices are [B,T,topk], or [B,T,G,topk] where each key head has its own.
    """
    k, v = state.append_keys(k, v)
    options: dict[str, Any] = {"scale": scale, "window": window, "sinks": sinks, **state.layout}
    tokens = q.shape[1]
    dense = tokens if selection is None else _dense_queries(tokens, k.shape[1], state, selection.dense_below)
    if selection is None or dense == tokens:
        out = attention(q, k, v, **options)
    else:
        indices = selection.indices[:, dense:]
        out = attention(q[:, dense:], k, v, indices=indices, block_size=selection.block_size, **options)
        if dense:
            end = k.shape[1] - tokens + dense
            if "seq_starts" in options:
                options["seq_starts"] = options["seq_starts"].clamp(max=end)
            out = torch.cat([attention(q[:, :dense], k[:, :end], v[:, :end], **options), out], 1)
    return out if gate is None else out * gate.sigmoid()


def _dense_queries(tokens: int, rows: int, state: RowState, dense_below: int) -> int:
    """How many of the first queries select all that they see. Dense attention serves those faster."""
    if torch.compiler.is_compiling():  # Cutting by size would compile anew for each length.
        return 0
    longest = state.max_seq_len if "page_table" in state.layout else state.max_seq_len or rows
    if longest is not None and longest <= dense_below:
        return tokens
    are_last = state.layout.keys() <= {"seq_starts"}
    return min(max(dense_below - (rows - tokens), 0), tokens) if are_last else 0
