"""A name for a model that changes with whatever decides its cached rows and states."""

import json
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hybridattn.cache.saved import digest_of
from hybridattn.hf.allowed import words

# These differ between copies of one model, or do not reach its layers.
_INCIDENTAL = words(
    "_name_or_path architectures transformers_version dtype use_cache return_dict bos_token_id eos_token_id "
    "pad_token_id id2label label2id output_attentions output_hidden_states output_router_logits"
)


def identity_of(stack: Any) -> str:
    """The type of a stack of decoder layers, and a digest of its config and all its weights."""
    fields = json.loads(stack.config.to_json_string(use_diff=False))
    config = json.dumps({name: fields[name] for name in sorted(fields.keys() - _INCIDENTAL)})
    weights = (pair for name, x in sorted(stack.state_dict().items()) for pair in _plain_tensors(name, x))
    return f"{stack.config.model_type}-{digest_of(config, weights)}"


def _plain_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A quantised weight wraps the tensors that hold its numbers."""
    if hasattr(value, "__tensor_flatten__"):
        for inner in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(f"{name}.{inner}", getattr(value, inner))
    elif isinstance(value, Tensor):
        yield name, value
