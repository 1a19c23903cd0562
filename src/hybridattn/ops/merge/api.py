"""`merge_attention`: attention over several sets of keys from attention over each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.merge.records import Merge, MergeBackward, Merged, MergeGradients


def merge_attention(
    outputs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    sinks: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges partial results. A part whose LSE is `-inf` had no keys, and its output is ignored.

    Args:
        outputs: parts of shape [...,H,V], in a sequence or stacked on a first axis.
        lses: their natural log-sum-exps [...,H].
        sinks: [H], applied once here. Compute the parts without them.

    Returns:
        The output [...,H,V] and its LSE [...,H], which leaves the sink out.
    """
    outputs, lses = _stack("outputs", outputs), _stack("lses", lses)
    shape = checks.leading("outputs", outputs, ",".join(["parts"] + ["..."] * (outputs.ndim - 2) + ["V"]))
    lses = checks.side_input("lses", lses, shape[:-1], outputs)
    heads = shape[-2] if len(shape) > 2 else 1
    if sinks is not None:
        sinks = checks.side_input("sinks", sinks, (heads,), outputs)
    rows = (shape[0], shape[1:-2].numel(), heads)
    backend = choose_backend(backend, outputs)
    out, lse = _MERGE(backend, Merge(outputs.reshape(*rows, shape[-1]), lses.reshape(rows), sinks))
    return out.view(shape[1:]), lse.view(shape[1:-1])


def _stack(name: str, parts: Sequence[Tensor] | Tensor) -> Tensor:
    if not (parts.ndim if isinstance(parts, Tensor) else isinstance(parts, Sequence)):
        raise TypeError(f"{name} must be a sequence of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} must hold at least one part")
    if isinstance(parts, Tensor):
        return parts
    if not isinstance(parts[0], Tensor):
        raise TypeError(f"{name} must hold tensors, not {type(parts[0]).__name__}")
    for index, part in enumerate(parts):
        checks.expect(f"{name}[{index}]", part, parts[0].shape, (parts[0].dtype,), parts[0].device)
    return torch.stack(list(parts))


def _allocate(call: Merge) -> Merged:
    outputs, lses = call.outputs, call.lses
    return Merged(outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:], dtype=torch.float32))


def _allocate_gradients(call: MergeBackward) -> MergeGradients:
    like = call.forward.outputs, call.forward.lses, call.grad_lse
    return MergeGradients(*(x.new_empty(x.shape) for x in like))


def _gradient(backend: Backend, call: Merge, _: None, grads: Merged) -> dict[str, Tensor]:
    found = _BACKWARD(backend, MergeBackward(call, grads.out, grads.lse))
    return {"outputs": found.grad_outputs, "lses": found.grad_lses, "sinks": found.grad_sinks.sum(0)}


_MERGE = Operator("merge_attention", Merge, Merged, module="merge.{}", allocate=_allocate, gradient=_gradient)
_BACKWARD = Operator(
    "merge_attention_backward", MergeBackward, MergeGradients, module="merge.{}", allocate=_allocate_gradients
)
