"""`route`. It has a CPU kernel and no gradient, and its caller checks the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common.dispatch import Operator


class Rule(NamedTuple):
    """An expert's share is its score. Experts are chosen by score plus bias, with ties to the lower one."""

    top_k: int
    softmax: bool  # Scores are the softmax of the logits, not their sigmoids.
    normalise: bool  # The chosen shares are divided by their sum.
    scale: float = 1.0
    bias: Tensor | None = None  # [E]
    groups: int = 1  # Experts come only from the `top_groups` groups whose two best have the largest sum.
    top_groups: int = 1


class Call(NamedTuple):
    logits: Tensor  # [T,E]
    rule: Rule


class Routing(NamedTuple):
    shares: Tensor  # [T,top_k], in the dtype of the logits
    experts: Tensor  # [T,top_k], the best first


def route(logits: Tensor, rule: Rule) -> Routing:
    return _ROUTE("cpu", Call(logits, rule))


def _allocate(call: Call) -> Routing:
    logits, top_k = call.logits, call.rule.top_k
    tokens = logits.shape[0]
    return Routing(logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.int64))


_ROUTE = Operator("route", Call, Routing, module="routing.{}", allocate=_allocate)
