"""The Triton launchers of attention."""

from typing import Any

from hybridattn.ops.attention.triton import backward, forward


def _arguments(call: Any) -> tuple[Any, ...]:  # TRANSITION
    (k, k_rope, v), (table, lens, cu, cu_k), (causal, window, positions, starts) = call[1:4]
    if v is not None and (k.shape[2] != call.queries.main.shape[2] or table is not None):
        raise ValueError("backend 'triton' takes no grouped or paged k")
    k = k.squeeze(2) if v is None else k
    tensors = (*call.queries, k, k_rope, v, call.selection.indices, table, lens, starts, cu, cu_k, positions)
    return tensors, (call.scale, call.value_dim, call.selection.block_size, window, causal)


def attend(call: Any, results: Any) -> None:
    tensors, options = _arguments(call)
    forward.attend(*tensors, call.sinks, *options, *results)


def attend_backward(call: Any, gradients: Any) -> None:
    tensors, options = _arguments(call.forward)
    if call.forward.keys.values is None and gradients.grad_k.ndim == 4:
        gradients = gradients._replace(grad_k=gradients.grad_k.squeeze(2))
    backward.attend_backward(
        call.grad_out, call.delta - call.grad_lse, call.lse, *tensors, *options, *gradients
    )
