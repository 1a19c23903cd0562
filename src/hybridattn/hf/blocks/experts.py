"""Layers of experts, in one grouped call. It is an implementation of transformers' `ExpertsInterface`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.activation import SETTINGS, Form, find_form
from hybridattn.hf.blocks.block import Block
from hybridattn.hf.blocks.mlp import are_fit
from hybridattn.hf.source import family_of, is_stock_code
from hybridattn.ops.activation.api import Activation
from hybridattn.ops.feed_forward.api import Matrices, mix_experts, train_experts
from hybridattn.ops.linear.api import product_dtype
from hybridattn.ops.routing.api import Routing

_NAME = "hybridattn"
# Implementations that all compute the same, so that ours may stand in for them.
_INTERCHANGEABLE = (None, "eager", "auto", "batched_mm", "grouped_mm", _NAME)
# By the function that is a layer's `_apply_gate`. A layer that chose our implementation by name has no patch.
_FORMS: dict[Any, Form | None] = {moe._default_apply_gate: Form("act_fn")}


def _activation_of(module: Any) -> Activation | None:
    function = type(module)._apply_gate
    if not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    if function not in _FORMS and not torch.compiler.is_compiling():

        def run(gate: Tensor, up: Tensor, attributes: dict[str, Any]) -> Any:
            return function(probes.stand_in(module, **attributes), torch.cat([gate, up], -1))

        is_known = probes.reads_only(module, SETTINGS, "_apply_gate")
        _FORMS[function] = find_form(function, run) if is_known else None
    form = _FORMS.get(function)
    return None if form is None else form.activation_of(module)


def _obstacle(module: Any, activation: Activation | None) -> str | None:
    """By the flags with which `use_experts_implementation` describes a layer."""
    if module.has_bias or module.has_post_expert_norm or module._is_expert_parallel:
        return "its experts have biases or a norm, or are spread over processes"
    if activation is None:
        return "its experts have an unknown activation"
    weights = {*module._parameters, *module._modules.get("parametrizations", ())}  # as LoRA makes them
    return None if weights == {"gate_up_proj", "down_proj"} else "its weights are wrapped"


def _on_kernel(module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor | None:
    activation = _activation_of(module)
    if activation is None or _obstacle(module, activation):
        return None
    if x.ndim != 2 or chosen.ndim != 2 or chosen.is_floating_point():
        return None
    joined, down = module.gate_up_proj, module.down_proj
    dtype = product_dtype(x, joined, down)  # It differs from that of x under autocast.
    if dtype is None or product_dtype(shares) is None:
        return None
    if module.is_transposed:
        joined, down = joined.mT, down.mT
    gate, up = joined.chunk(2, 1)
    matrices = Matrices(gate, up, down)
    if not (are_fit(matrices, x) and chosen.shape == shares.shape and chosen.shape[0] == x.shape[0]):
        return None
    routing = Routing(shares, chosen.long())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, joined, down, shares)):
        return train_experts(x.to(dtype), joined, down, routing, activation).to(x.dtype)
    return mix_experts(x.to(dtype), matrices, routing, activation).to(x.dtype)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    out = _on_kernel(module, hidden_states, top_k_index, top_k_weights)
    return moe.auto_experts_forward(module, hidden_states, top_k_index, top_k_weights) if out is None else out


moe.ExpertsInterface.register(_NAME, experts_forward)


class Experts(Block):
    """Selects our implementation for one module, which leaves the model's config as it is."""

    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "experts" if vars(module).keys() >= {"has_gate", "is_transposed", "is_concatenated"} else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return None if family_of(type(module).forward) else "its forward is not transformers' own"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        _activation_of(module)  # A probe cannot run later, under `torch.compile`.

    def obstacle(self, module: Any) -> str | None:
        return self._choice_obstacle(module) or _obstacle(module, _activation_of(module))

    @staticmethod
    def _choice_obstacle(module: Any) -> str | None:
        name = module.config._experts_implementation
        function = moe.ALL_EXPERTS_FUNCTIONS.get(name, experts_forward)
        if name in _INTERCHANGEABLE and (function is experts_forward or is_stock_code(function)):
            return None
        return f"its experts implementation is {name!r}"

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) != 2 or kwargs or self._choice_obstacle(module):
            return None
        return _on_kernel(module, x, *args)
