"""Routers that choose the best experts by sigmoid or softmax scores, and return (logits, shares, experts)."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.ops.linear.api import multiply
from hybridattn.ops.routing.api import Rule, route

_BIAS = "e_score_correction_bias"
_RULE = ("top_k", "norm_topk_prob", "routed_scaling_factor", "num_group", "topk_group")
_SETTINGS = frozenset(_RULE) | words("hidden_dim num_experts")
_PROBED_WIDTH = 16


class _Variant(NamedTuple):
    rule: Rule
    wide_logits: bool  # in float32, whatever the inputs are
    wide_shares: bool


def _run(variant: _Variant, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    tokens = x.reshape(-1, x.shape[-1])
    logits = multiply(tokens.float() if variant.wide_logits else tokens, weight)
    shares, experts = route(logits.float(), variant.rule._replace(bias=bias))
    return logits, shares if variant.wide_shares else shares.to(x.dtype), experts


def _share_of_each(results: Any) -> Tensor:
    logits, shares, experts = results
    return torch.zeros_like(logits).scatter_(1, experts, shares)


def _find_variant(module: Any, experts: int) -> _Variant | None:
    settings, forward = vars(module), type(module).forward
    groups, top_groups = settings.get("num_group") or 1, settings.get("topk_group") or 1
    size = experts // groups
    if experts % groups or not 1 <= module.top_k <= size * min(top_groups, groups) or size < 2:
        return None
    with probes.probing() as random:
        x, weight = random(256, _PROBED_WIDTH), random(experts, _PROBED_WIDTH) / 2
        # Scores plus this bias are often negative, which shows how experts outside the groups are masked.
        bias = random(experts) / 4 - 0.8 if _BIAS in probes.parts_of(module) else None
        wide, narrow = (
            probes.result_of(
                forward,
                probes.stand_in(module, weight=weight.to(dtype), hidden_dim=_PROBED_WIDTH, **{_BIAS: bias}),
                x.to(dtype),
            )
            for dtype in (torch.float32, torch.bfloat16)
        )
        expected = probes.result_of(_share_of_each, wide)
        if expected is None or narrow is None or not probes.agree(wide[0], x @ weight.T):
            return None
        for softmax, normalise in product((False, True), repeat=2):
            scale = settings.get("routed_scaling_factor", 1.0)
            rule = Rule(module.top_k, softmax, normalise, scale, None, groups, top_groups)
            variant = _Variant(rule, narrow[0].dtype is torch.float32, narrow[1].dtype is torch.float32)
            if probes.agree(_share_of_each(_run(variant, x, weight, bias)), expected):
                return variant
    return None


class Router(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        fits = probes.parts_of(module) - {_BIAS} == {"weight"} and "top_k" in vars(module)
        return "router" if fits else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        return None if probes.reads_only(module, _SETTINGS) else "it is an unknown variant of the router"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # The probe runs a CPU kernel, so it waits for a call. It is repeated if a setting changes.
        self.probed: tuple[Any, _Variant | None] = (None, None)

    def obstacle(self, module: Any) -> str | None:
        settings, variant = self.probed
        return "it is an unknown variant of the router" if settings and variant is None else None

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        weight = module._parameters.get("weight")
        bias = module._buffers.get(_BIAS, module._parameters.get(_BIAS))
        if (
            args
            or kwargs
            or weight is None
            or torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
        ):
            return None
        if not all(inference_dtype(tensor) for tensor in (x, weight, bias) if tensor is not None):
            return None
        settings = weight.shape[0], *map(module.__dict__.get, _RULE)
        if self.probed[0] != settings:
            self.probed = settings, _find_variant(module, weight.shape[0])
        variant = self.probed[1]
        if (
            variant is None
            or x.shape[-1:] != weight.shape[1:]
            or (bias is not None and bias.shape != settings[:1])
        ):
            return None
        return _run(variant, x, weight, bias) if variant.wide_logits or x.dtype is weight.dtype else None
