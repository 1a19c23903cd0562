"""Decoder layers of the usual shape, whose two residuals, second norm and MLP become one call.

h = x + mixer(input_layernorm(x))
out = h + mlp(post_attention_layernorm(h))

With experts in the MLP's place those calls stay apart. Either kind of layer replays its decode step.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybridattn.hf.allowed import NEUTRAL_VALUES, STEP, words
from hybridattn.hf.batch.step import Step
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.blocks.mlp import GatedMlp
from hybridattn.hf.blocks.norm import RmsNorm
from hybridattn.hf.blocks.replay import Replays, may_replay
from hybridattn.hf.patches import is_bypassable, patch_of
from hybridattn.ops.feed_forward.api import Residual, mlp

_PARTS = {"input_layernorm", "post_attention_layernorm", "mlp"}
_SETTINGS = words("block_type layer_type")  # which only say what the mixer is called
# A mixer's `decoding` answers for the first of these, and no mixer reads the values of the others.
_USUAL_KEYWORDS = words(
    f"{STEP} cache attention_mask position_embeddings position_ids cache_position "
    "use_cache return_dict output_hidden_states output_router_logits logits_to_keep"
)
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


def _are_neutral(keywords: dict[str, Any]) -> bool:
    """Whether a call's keywords leave the mixer to do what it did when its step was recorded."""
    return keywords.keys() <= _USUAL_KEYWORDS or all(
        value is None or value is NEUTRAL_VALUES.get(name) or name in _USUAL_KEYWORDS
        for name, value in keywords.items()
    )


class DecoderLayer(Block):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        parts = probes.parts_of(module)
        fits = parts == module._modules.keys() and len(parts) == 4 and parts > _PARTS
        return "residuals" if fits else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        known = probes.reads_only(module, _SETTINGS)
        return None if known else "it is an unknown variant of the decoder layer"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wiring: Any = _find_wiring(module)
        self.fits, self.replays = self.wiring is not None, Replays()

    @staticmethod
    def is_reached_directly(module: Any) -> bool:
        """Whether calling the module runs this kind's `attempt`, and no other code."""
        patch, attributes = _bypassed(module, DecoderLayer), module.__dict__
        return (
            patch is not None
            and getattr(attributes.get("forward"), "__self__", None) is patch
            and attributes.get("_compiled_call_impl") is None
            and type(module).__call__ is nn.Module._wrapped_call_impl
        )

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if torch.compiler.is_compiling():
            return None
        step = kwargs.get(STEP)
        usual = not args and "past_key_values" not in kwargs and self.wiring.required <= kwargs.keys()
        if module.training and getattr(module, "gradient_checkpointing", False):
            usual = False  # The class's forward does the checkpointing.
        if step is None:
            return self._step(module._modules, x, kwargs) if usual else None
        out = self._replay(module, x, step, kwargs) if usual else None
        if out is None or step.queue.last_layer is None or step.queue.last_layer is module:
            step.queue.finish()
        return self._step(module._modules, x, kwargs) if usual and out is None else out

    def _replay(self, module: Any, x: Tensor, step: Step, kwargs: dict[str, Any]) -> Tensor | None:
        """Returns None, having done nothing, if no tape could serve this call."""
        if kwargs.get("cache") is None or x.shape[:-1] != (step.batch, step.tokens):
            return None
        parts = module._modules
        mixer = parts[self.wiring.mixer]
        patch = patch_of(mixer)
        if not (hasattr(patch, "decoding") and may_replay(step.batch * step.tokens) and _are_neutral(kwargs)):
            return None
        known = self.replays.current(module, mixer, patch)
        if known is None or (decoding := patch.decoding(mixer, x, step, self._passed(kwargs))) is None:
            return None
        return self.replays.run(known, x, decoding, step, lambda: self._step(parts, x, kwargs))

    def _passed(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords that the layer hands to its mixer."""
        keywords = self.wiring.defaults | kwargs
        for name in self.wiring.dropped:
            keywords.pop(name, None)
        return keywords

    def _step(self, parts: Any, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        wiring, keywords = self.wiring, self._passed(kwargs)
        branch = parts[wiring.mixer](hidden_states=parts["input_layernorm"](x), **keywords)
        branch = branch[0] if wiring.returns_pair else branch
        norm_module, mlp_module = parts["post_attention_layernorm"], parts["mlp"]
        norm_patch, mlp_patch = _bypassed(norm_module, RmsNorm), _bypassed(mlp_module, GatedMlp)
        if norm_patch and mlp_patch and branch.shape == x.shape and branch.dtype is x.dtype:
            norm, fused = norm_patch.norm_for(norm_module, branch), mlp_patch.fused_for(mlp_module, x)
            fits = fused and fused.dtype is x.dtype and fused.matrices.down.shape[0] == x.shape[-1]
            if norm and fits and inference_dtype(branch, norm.weight):
                return mlp(x, fused.matrices, Residual(branch, norm), fused.activation)
        x = x + branch
        branch = mlp_module(norm_module(x))
        return x + (branch[0] if isinstance(branch, tuple) else branch)  # Some add their router's logits.
