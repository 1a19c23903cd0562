"""A causal language model's loss on the CPU's kernel. It takes the place that transformers offers for one.

Stock code makes four float32 tensors as large as the logits, which at a real vocabulary are a step's largest.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from hybridattn.hf.allowed import words
from hybridattn.hf.source import is_stock_code, names_in, parameters_of
from hybridattn.ops.cross_entropy.api import cross_entropy
from hybridattn.ops.linear.api import product_dtype

_TYPE, _PLACE = "ForCausalLM", "_loss_function"
# All that stock's two functions may mention. A release that does anything else runs as stock.
_KNOWN_NAMES = words(
    "contiguous cross_entropy device fixed_cross_entropy float functional ignore_index is_tensor mean nn pad "
    "reduction sum to torch value view"
)


class FusedLoss:
    """Runs the loss that its model's `loss_type` names now. It holds the model weakly, as a patch does."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = (lambda: None) if model is None else weakref.ref(model)  # A shallow copy may outlive it.

    def __reduce__(self) -> Any:
        from hybridattn.hf.pickles import blank

        return blank, (self.model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        losses = loss_utils.LOSS_MAPPING
        stock = losses.get(getattr(self.model(), "loss_type", _TYPE), losses[_TYPE])
        loss = None if torch.compiler.is_compiling() or not _is_known(stock) else _on_kernel(*args, **kwargs)
        return stock(*args, **kwargs) if loss is None else loss


def fuse_loss(module: nn.Module) -> None:
    if isinstance(module, PreTrainedModel) and vars(module).get("loss_type") == _TYPE:
        vars(module).setdefault(_PLACE, FusedLoss(module))


def restore_loss(module: nn.Module) -> None:
    if type(vars(module).get(_PLACE)) is FusedLoss:
        del vars(module)[_PLACE]


def _is_known(stock: Any) -> bool:
    inner = loss_utils.fixed_cross_entropy
    return (
        stock is loss_utils.ForCausalLMLoss
        and all(is_stock_code(function) and names_in(function) <= _KNOWN_NAMES for function in (stock, inner))
        and parameters_of(stock) == parameters_of(_on_kernel)
        and getattr(F.cross_entropy, "__globals__", None) is vars(F)
    )


def _on_kernel(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    given = labels if shift_labels is None else shift_labels
    if not (type(logits) is type(given) is Tensor and product_dtype(logits) and type(ignore_index) is int):
        return None
    if logits.shape != (*given.shape, vocab_size) or given.dtype is not torch.long or not given.is_cpu:
        return None
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    if not (logits.numel() and logits.ndim > 1):
        return None
    total = cross_entropy(logits.flatten(0, -2), targets.flatten(), ignore_index).sum()
    if num_items_in_batch is None:
        return total / (targets != ignore_index).sum()
    return total / (num_items_in_batch.cpu() if torch.is_tensor(num_items_in_batch) else num_items_in_batch)
