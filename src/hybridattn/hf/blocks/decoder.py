"""Decoder layers of the usual shape, whose two residuals, second norm and MLP become one call.

h = x + mixer(input_layernorm(x))
out = h + mlp(post_attention_layernorm(h))
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.blocks.mlp import GatedMlp
from hybridattn.hf.blocks.norm import RmsNorm
from hybridattn.hf.blocks.replay import Replays
from hybridattn.hf.patches import is_bypassable, patch_of
from hybridattn.ops.common.modes import is_watched
from hybridattn.ops.feed_forward.api import Residual, mlp

_PARTS = {"input_layernorm", "post_attention_layernorm", "mlp"}
_SETTINGS = words("block_type layer_type")  # which only say what the mixer is called
_MOST_REPLAYED_TOKENS = 64  # A replay keeps its intermediate results.
_OTHER = "any_other_keyword"


class _Wiring(NamedTuple):
    """How the layer calls its mixer."""

    mixer: str
    returns_pair: bool
    defaults: dict[str, Any]  # of the keywords that it always passes on
    required: frozenset[str]
    dropped: frozenset[str]


def _find_wiring(module: Any) -> _Wiring | None:
    (mixer,), forward = module._modules.keys() - _PARTS, type(module).forward
    _, _, *parameters = inspect.signature(forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    given = {name: object() for name in (*defaults, _OTHER)}
    with probes.probing() as random:
        x, (first, second, mixed) = probes.at_every_scale(random, 8), random(3, 8)
        h = x + mixed * (first * x).asinh()
        for returns_pair in (False, True):
            calls = []

            def mix(hidden_states: Tensor, pair: bool = returns_pair, **keywords: Any) -> Any:
                calls.append(keywords)  # noqa: B023
                return (mixed * hidden_states.asinh(), None) if pair else mixed * hidden_states.asinh()

            parts = {"input_layernorm": first.mul, "post_attention_layernorm": second.mul, "mlp": torch.asinh}
            found = probes.result_of(forward, probes.stand_in(module, **parts, **{mixer: mix}), x, **given)
            if probes.agree(found, h + (second * h).asinh()) and len(calls) == 1:
                passed = calls[0]
                if _OTHER in passed and all(given.get(name) is value for name, value in passed.items()):
                    kept = {name: defaults[name] for name in defaults.keys() & passed.keys()}
                    required = frozenset(
                        name for name in defaults if defaults[name] is inspect.Parameter.empty
                    )
                    return _Wiring(
                        mixer, returns_pair, kept, required, frozenset(defaults.keys() - kept.keys())
                    )
    return None


def _bypassed(child: Any, kind: type[Block]) -> Any:
    """The child's patch, if it is of this kind and the layer may do its work without calling it."""
    patch = patch_of(child)
    fits = type(patch) is kind and type(child).forward is patch.stock_forward
    return patch if fits and is_bypassable(child) else None


def _may_replay(x: Tensor) -> bool:
    few = x.ndim == 3 and x.shape[0] * x.shape[1] <= _MOST_REPLAYED_TOKENS
    return few and not (torch.is_grad_enabled() or is_watched() or torch.is_autocast_enabled("cpu"))


class DecoderLayer(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        parts = probes.parts_of(module)
        fits = parts == module._modules.keys() and len(parts) == 4 and parts > _PARTS
        return "residuals" if fits and GatedMlp.kind_of(module.mlp) else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        known = probes.reads_only(module, _SETTINGS) and _find_wiring(module) is not None
        return None if known else "it is an unknown variant of the decoder layer"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wiring: Any = _find_wiring(module)
        self.replays = Replays()

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or "past_key_values" in kwargs or torch.compiler.is_compiling():
            return None
        parts, wiring = module._modules, self.wiring
        keywords = wiring.defaults | kwargs
        if not wiring.required <= kwargs.keys():
            return None
        for name in wiring.dropped:
            keywords.pop(name, None)
        mixer = parts[wiring.mixer]
        # Only a recurrent layer has this method. Attention's launches change with the number of keys.
        decoding = getattr(patch_of(mixer), "decoding", None)
        if decoding is not None and _may_replay(x) and (found := decoding(mixer, x, keywords)) is not None:
            pools, count = found
            return self.replays.run(module, x, pools, lambda: self._step(parts, x, keywords), count)
        return self._step(parts, x, keywords)

    def _step(self, parts: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor:
        wiring = self.wiring
        branch = parts[wiring.mixer](hidden_states=parts["input_layernorm"](x), **keywords)
        branch = branch[0] if wiring.returns_pair else branch
        norm_module, mlp_module = parts["post_attention_layernorm"], parts["mlp"]
        norm_patch, mlp_patch = _bypassed(norm_module, RmsNorm), _bypassed(mlp_module, GatedMlp)
        if norm_patch and mlp_patch and branch.shape == x.shape and branch.dtype is x.dtype:
            norm, found = norm_patch.norm_for(norm_module, branch), mlp_patch.matrices_for(mlp_module, x)
            fits = norm and found and found[1] is x.dtype and found[0].down.shape[0] == x.shape[-1]
            if norm and found and fits and inference_dtype(branch, norm.weight):
                return mlp(x, found[0], Residual(branch, norm))
        x = x + branch
        return x + mlp_module(norm_module(x))
