"""Finds the `Activation` that an MLP or a layer of experts applies between its projections.

A probe finds the *form* of its code, once. The numbers in that form are read from the module on every call.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation, SiLUActivation

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.patches import is_bypassable
from hybridattn.hf.source import names_in
from hybridattn.ops.activation import reference
from hybridattn.ops.activation.api import SILU, TANH_GELU, Activation, Call

CURVES, _LIMITS, _SHARPNESS = words("act_fn activation_fn"), words("limit swiglu_limit"), "swiglu_alpha"
SETTINGS = _LIMITS | {_SHARPNESS}
_KNOWN_CURVES = {SiLUActivation: SILU, nn.SiLU: SILU, GELUTanh: TANH_GELU, NewGELUActivation: TANH_GELU}
_PROBED_SHARPNESS, _PROBED_LIMIT = 0.7, 1.5


class Form(NamedTuple):
    # The names of a child and of two settings. Each is None if the code has none.
    curve: str | None
    sharpness: str | None = None
    limit: str | None = None
    limits_gate: bool = False  # and not the curve's result
    up_shift: float = 0.0

    def activation_of(self, module: Any) -> Activation | None:
        """None if the kernels cannot stand in for the module's present child or settings."""
        curve: Activation | None = SILU
        if self.curve:
            child = module._modules.get(self.curve)
            curve = _KNOWN_CURVES.get(type(child))
            if curve is None or not is_bypassable(child):
                return None
        if curve is None or not (self.sharpness or self.limit or self.up_shift):
            return curve
        settings = module.__dict__
        sharpness = settings.get(self.sharpness) if self.sharpness else curve.sharpness
        limit = math.inf if settings.get(self.limit) is None else settings[self.limit]
        are_numbers = isinstance(sharpness, (int, float)) and isinstance(limit, (int, float))
        return self._filled(sharpness, curve.cubic, limit) if are_numbers and limit > 0 else None

    def _filled(self, sharpness: float, cubic: float, limit: float) -> Activation:
        limits = (float(limit), math.inf) if self.limits_gate else (math.inf, float(limit))
        return Activation(float(sharpness), cubic, *limits, float(limit), self.up_shift)


def find_form(function: Any, run: Callable[[Tensor, Tensor, dict[str, Any]], Any]) -> Form | None:
    """The form of `function`. `run` calls it for a gate and an up, on a stand-in with these attributes."""
    names = names_in(function)
    curve, sharpness, limit = (min(names & known, default=None) for known in (CURVES, {_SHARPNESS}, _LIMITS))
    if curve and sharpness:
        return None
    attributes = {
        curve: lambda gate: gate * (_PROBED_SHARPNESS * gate).sigmoid(),
        sharpness: _PROBED_SHARPNESS,
        limit: _PROBED_LIMIT,
    }
    numbers = _PROBED_SHARPNESS if curve or sharpness else 1.0, 0.0, _PROBED_LIMIT if limit else math.inf
    with probes.probing() as random:
        gate, up = probes.at_every_scale(random, 32), probes.at_every_scale(random, 32)
        found = probes.result_of(run, gate, up, {name: x for name, x in attributes.items() if name})
        for choices in product((False, True), (0.0, 1.0)):
            form = Form(curve, sharpness, limit, *choices)
            if probes.agree(found, reference.gated_activation(Call(gate, up, form._filled(*numbers)))):
                return form
    return None
