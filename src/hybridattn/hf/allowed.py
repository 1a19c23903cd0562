"""What the kernels are known to reproduce. Anything that is not listed here runs as stock.

Each function returns the reason to run stock code, or None. Transforms and modes are listed by
`unfollowed_mode`, and hooks and wrappers by `is_bypassable`.
"""

import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import flash_attention, sdpa_attention
from transformers.masking_utils import AttentionMaskInterface

from hybridattn.backends.triton.support import why_unsupported
from hybridattn.hf.source import is_stock_code, names_in

STEP = "hybridattn_step"  # the keyword under which a forward pass's `Step` reaches the layers

PLAIN_TENSORS = (Tensor, nn.Parameter)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Keywords that a patched layer honours, or that no stock layer reads.
_KEYWORDS = words(
    f"{STEP} scaling sliding_window indices s_aux position_ids position_embeddings cache_position "
    "cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx "
    "read_index write_index block_table logits_indices logits_processor_args "
    "use_cache return_dict output_hidden_states output_router_logits logits_to_keep "
    "labels shift_labels num_items_in_batch token_type_ids mm_token_type_ids"
)
# Keywords that only softmax attention reads, each with its harmless value.
NEUTRAL_VALUES = {"dropout": 0, "output_attentions": False, "is_causal": True}

# All that a model's own eager attention may mention: a softmax, with or without sinks. A soft cap or a
# position bias reaches it as a keyword, which is not listed above.
_EAGER_NAMES = words(
    "repeat_kv num_key_value_groups head_dim training torch nn functional F matmul transpose contiguous "
    "softmax dropout tanh float float32 dtype to dim p shape size getattr "
    "sinks reshape view expand unsqueeze cat max values keepdim logsumexp sigmoid"
)
_SDPA = torch._C._nn.scaled_dot_product_attention
_FLASH_NAMES = words("flash_attention_2 flash_attention_3 flash_attention_4")


def tensor_obstacle(tensor: Tensor) -> str | None:
    if type(tensor) not in PLAIN_TENSORS:
        return f"there are no kernels for a {type(tensor).__name__}"
    return placement_obstacle(tensor)


def placement_obstacle(tensor: Tensor) -> str | None:
    if tensor.dtype not in _DTYPES:
        return f"there are no kernels for {tensor.dtype}"
    if tensor.is_cpu:
        return None
    return (
        why_unsupported(tensor.device)
        if tensor.is_cuda
        else f"there are no kernels for device {tensor.device}"
    )


def weights_obstacle(module: nn.Module) -> str | None:
    """What `tensor_obstacle` will say of the inputs, as far as the weights show it."""
    for weight in module.parameters():
        # Quantised and offloaded weights say nothing of the activations.
        if weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta:
            return placement_obstacle(weight)
    return None


def keyword_obstacle(keywords: dict[str, Any], *, softmax: bool = True) -> str | None:
    for name, value in keywords.items():
        if name in _KEYWORDS or value is None:
            continue
        if name not in NEUTRAL_VALUES:
            return f"it was called with {name}, which the kernels do not know"
        if softmax and value != NEUTRAL_VALUES[name]:
            return f"it was called with {name}={value}"
    return None


class StockFunctions:
    """The functions of its own file that a forward calls. A patch that skips them needs them unreplaced."""

    def __init__(self, forward: Any, *, also: tuple[str, ...] = ()) -> None:
        self.file = inspect.unwrap(forward).__module__
        found = vars(sys.modules[self.file])
        names = [x for x in (*names_in(forward), *also) if callable(found.get(x))]
        self.ids = {
            x: id(found[x]) if is_stock_code(found[x]) else 0 for x in names if not isinstance(found[x], type)
        }

    def obstacle(self) -> str | None:
        if torch.compiler.is_compiling():
            return next((f"{name} has been replaced" for name, known in self.ids.items() if not known), None)
        found = sys.modules[self.file].__dict__
        for name, known in self.ids.items():
            if id(found[name]) != known and not is_stock_code(found[name]):
                return f"{name} has been replaced"
        return None


def attention_obstacle(file: str, implementation: str | None) -> str | None:
    """Whether the attention that the modeling `file` finds under this name is anything but plain softmax."""
    if implementation == "sdpa" and F.scaled_dot_product_attention is not _SDPA:
        return "scaled_dot_product_attention has been replaced"
    return _function_obstacle(file, implementation)


@torch.compiler.assume_constant_result
def _function_obstacle(file: str, implementation: str | None) -> str | None:
    modeling = sys.modules[file]
    function = modeling.ALL_ATTENTION_FUNCTIONS.get(implementation, modeling.eager_attention_forward)
    if implementation == "sdpa":
        known = function is sdpa_attention.sdpa_attention_forward
    elif implementation in ("eager", None):
        known = names_in(function) <= _EAGER_NAMES
    elif implementation in _FLASH_NAMES:
        known = function is flash_attention.flash_attention_forward
        known = known and is_stock_code(flash_attention._flash_attention_forward)
    else:
        return f"its attention implementation is {implementation!r}"
    if not (known and is_stock_code(function)):
        return f"its {implementation} attention is not the plain one"
    return None


@torch.compiler.assume_constant_result
def attention_takes_sinks(file: str, implementation: str | None) -> bool:
    if implementation in ("eager", None):
        return "sinks" in names_in(sys.modules[file].eager_attention_forward)
    return implementation != "sdpa"


@torch.compiler.assume_constant_result
def masks_are_stock(implementation: str | None) -> bool:
    """Whether transformers' own function makes the masks for this attention implementation."""
    return is_stock_code(AttentionMaskInterface._global_mapping.get(implementation))
