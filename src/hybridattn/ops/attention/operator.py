"""The one op behind `attention`, `mla` and `sparse_mla`, and its gradient."""

import torch
from torch import Tensor

from hybridattn.ops.attention.records import (
    Attended,
    Attention,
    AttentionBackward,
    AttentionGradients,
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
    """Queries' gradients are written. Those of keys and values are added to, so they are float32."""
    lse, queries, recent = call.lse, call.forward.queries, call.forward.recent
    keys = *call.forward.keys, *((None, None) if recent is None else (recent.main, recent.rope))
    new_sums = lse.new_zeros if call.zeroed else lse.new_empty
    return AttentionGradients(
        *(lse.new_empty(0) if x is None else x.new_empty(*x.shape) for x in queries),
        *(new_sums(0 if x is None or x.dtype is torch.uint8 else x.shape) for x in keys),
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
    # Kernels subtract delta from products with the rounded gradient, so it is taken from the rounded one too.
    grad_out = grad_out.to(dtype)
    on_gpu = backend == "triton"
    delta = (grad_out * out.float()).sum(-1) if on_gpu else lse.new_empty(0)
    found = _BACKWARD(backend, AttentionBackward(call, lse, grad_out, out, delta, grads.lse, zeroed=on_gpu))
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
