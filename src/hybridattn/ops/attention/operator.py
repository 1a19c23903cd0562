"""The one op behind `attention`, `mla` and `sparse_mla`, and its gradient."""

import torch
from torch import Tensor

from hybridattn.ops.attention.records import (
    Attended,
    Attention,
    AttentionBackward,
    AttentionGradients,
    is_contended,
    over_recent,
)
from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.rows.fp8 import LOST_GRADIENTS
from hybridattn.ops.rows.layout import check_call_values
from hybridattn.ops.rows.records import MOST_KEYS


def _check_values(call: Attention) -> None:
    check_call_values(call)
    starts = call.selection.unit_starts
    if starts is not None and not all(0 <= start <= MOST_KEYS for start in starts.tolist()):
        raise ValueError(f"unit_starts must hold rows from 0 to {MOST_KEYS}, not {starts.tolist()}")
    if call.recent is not None:
        try:
            check_call_values(over_recent(call, call.recent))
        except ValueError as error:
            raise ValueError(f"in recent, {error}") from None


def _allocate(call: Attention) -> Attended:
    q = call.queries.main
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty(batch, tokens, heads, dtype=torch.float32)
    return Attended((lse if call.float32_out else q).new_empty(batch, tokens, heads, call.value_dim), lse)


def _allocate_gradients(call: AttentionBackward) -> AttentionGradients:
    """Gradients that are added to are float32."""
    lse, queries, keys, recent = call.lse, call.forward.queries, call.forward.keys, call.forward.recent

    def like(rows: Tensor | None, written_once: bool) -> Tensor:
        if rows is None or rows.dtype is torch.uint8:
            return lse.new_empty(0)
        return (rows if written_once else lse).new_empty(*rows.shape)

    return AttentionGradients(
        like(queries.main, True),
        like(queries.rope, True),
        like(keys.main, call.written_once),
        like(keys.rope, False),
        like(keys.values, call.written_once),
        like(None if recent is None else recent.main, False),
        like(None if recent is None else recent.rope, False),
    )


def _gradient(
    backend: Backend, call: Attention, results: Attended, grads: Attended
) -> dict[str, Tensor | None]:
    """Takes the sinks out of the problem, so that kernels see a softmax over the keys alone."""
    caches, dtype = [x.main for x in (call.keys, call.recent) if x is not None], call.queries.main.dtype
    if LOST_GRADIENTS and any(
        x.dtype is torch.uint8 and x.untyped_storage() in LOST_GRADIENTS for x in caches
    ):
        raise RuntimeError(
            "rows written to an FP8 cache get no gradient; detach them, or train without a cache"
        )
    if call.selection.mask is not None:
        raise RuntimeError("attention under a selection mask has no gradient")
    (out, lse), grad_out, grad_sinks = results, grads.out, None
    if call.sinks is not None:
        lead = (lse - call.sinks).nan_to_num(-torch.inf, torch.inf, -torch.inf)  # of the keys over the sink
        grad_sinks = -((grad_out.float() * out).sum(-1) * torch.sigmoid(-lead)).sum((0, 1))
        grad_out = grad_out * torch.sigmoid(lead)[..., None]
    written_once = backend == "triton" and not is_contended(call)
    found = _BACKWARD(backend, AttentionBackward(call, lse, grad_out.to(dtype), out, grads.lse, written_once))
    return {
        "queries_main": found.grad_q,
        "queries_rope": found.grad_q_rope,
        "keys_main": found.grad_k,
        "keys_rope": found.grad_k_rope,
        "keys_values": found.grad_v,
        "recent_main": found.grad_recent,
        "recent_rope": found.grad_recent_rope,
        "sinks": grad_sinks,
    }


ATTEND = Operator(
    "attend",
    Attention,
    Attended,
    module="attention.{}",
    allocate=_allocate,
    check_values=_check_values,
    gradient=_gradient,
    keeps_results=True,
)
_BACKWARD = Operator(
    "attend_backward",
    AttentionBackward,
    AttentionGradients,
    module="attention.{}",
    allocate=_allocate_gradients,
)
