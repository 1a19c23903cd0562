"""`merge_attention`: attention over several sets of keys from attention over each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend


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
    out, lse = _MERGE(backend, outputs.reshape(*rows, shape[-1]), lses.reshape(rows), sinks)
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


def _allocate(outputs: Tensor, lses: Tensor, _sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    return outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:], dtype=torch.float32)


def _allocate_gradients(_grad_out: Tensor, grad_lse: Tensor, *args: Any) -> tuple[Tensor, ...]:
    outputs, lses, _sinks = args
    # The sinks' gradient comes for each row, still to be summed.
    return outputs.new_empty(*outputs.shape), lses.new_empty(lses.shape), grad_lse.new_empty(grad_lse.shape)


def _gradient(run: Callable[..., Any], args: list[Any], _: Any, *result_gradients: Tensor) -> list[Tensor]:
    grad_outputs, grad_lses, grad_sinks = run(_BACKWARD, *result_gradients, *args)
    return [grad_outputs, grad_lses, grad_sinks.sum(0)]


# Launchers see outputs [parts,rows,H,V] and lses [parts,rows,H].
_ARGUMENTS = "Tensor outputs, Tensor lses, Tensor? sinks"
_MERGE = Operator(
    "merge_attention", _ARGUMENTS, results=2, module="merge.{}", allocate=_allocate, gradient=_gradient
)
_BACKWARD = Operator(
    "merge_attention_backward",
    f"Tensor grad_out, Tensor grad_lse, {_ARGUMENTS}",
    results=3,
    module="merge.{}",
    allocate=_allocate_gradients,
)
