"""Runs a patched model's own forward pass on a step of a `HybridCache`, or says why that would be wrong."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from hybridattn.cache import Batch, HybridCache, LayerCache, Spec
from hybridattn.engine.rotary import Rotaries
from hybridattn.hf import allowed, patch
from hybridattn.hf.batch.stack import Stack, windows_are_known
from hybridattn.hf.batch.step import stand_in_mask
from hybridattn.hf.batch.survey import Survey
from hybridattn.hf.kinds import LAYERS, kind_for
from hybridattn.hf.kinds import refusal as why_unpatched
from hybridattn.hf.layers.grouped import GroupedAttention
from hybridattn.hf.patches import patch_of
from hybridattn.hf.served import ServedCache, UnsupportedModelError, refusal
from hybridattn.hf.source import only_passes_on_masks

_TRIAL_TOKENS = 2


class Runner:
    """A model, and what a trial pass has shown of it.

    Attributes:
        generator: the transformers model, without a wrapper such as PEFT's.
        stack: the module that holds its decoder layers.
        specs: what its layers keep.
        vocabulary: how many ids it takes.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a transformers model, not a {type(model).__name__}")
        self.model = model
        self.generator: Any = next((x for x in model.modules() if isinstance(x, GenerationMixin)), None)
        if self.generator is None or self.generator.config.is_encoder_decoder:
            raise refusal(model, model, "it is not a decoder with a language-model head")
        try:
            patch(model)
        except ValueError as error:
            raise refusal(model, model, str(error)) from error
        self.stack = stack = self._text_stack()
        self.config, self._survey = stack.config, Survey(stack)
        weight = next(x for x in stack.parameters() if x.is_floating_point() and x.itemsize > 1)
        self.dtype, self.device = weight.dtype, weight.device
        self.vocabulary: int = self.config.vocab_size
        self._check_stack(stack)
        self.rotaries = Rotaries(self.generator, stack)
        self.specs: list[Spec] = []
        self._places: dict[nn.Module, int] = {}
        self._try_out()

    def context(self) -> int | None:
        """The longest sequence that the model is made for, if it has such a limit."""
        stated = getattr(self.config, "max_position_embeddings", None)
        if stated is None or self.rotaries.are_unbounded:
            return None
        rope = getattr(self.config, "rope_parameters", None) or {}
        return max(stated, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", 0)))

    def logits(self, batch: Batch, wanted: list[int]) -> Tensor:
        """Runs a step. Returns [len(wanted),V]: no other token goes through the head."""
        places, tokens = self._places, batch.tokens.shape[1]
        keep = 0 if len(wanted) == tokens else torch.tensor(wanted, dtype=torch.long, device=self.device)

        def placed(module: nn.Module, *_: Any) -> LayerCache:
            return batch.layer(places[module])

        cache = ServedCache(self.model, placed, placed)
        logits, asked = self._forward(batch.tokens, batch.positions, keep, cache)
        if len(asked) != len(places):
            self._expect_all(asked)
        return logits[0]

    def _forward(
        self, tokens: Tensor, positions: Tensor, keep: Tensor | int, cache: ServedCache
    ) -> tuple[Tensor, list[nn.Module]]:
        try:
            output = self.model(
                input_ids=tokens.long(),
                position_ids=positions.long(),
                attention_mask=stand_in_mask(1, tokens.shape[1], self.device),
                cache=cache,
                use_cache=True,
                logits_to_keep=keep,
                return_dict=True,
            )
        except Exception:
            self._check_layers()  # A stock layer fails on this cache, but its error would not say so.
            raise
        logits = output.logits
        if isinstance(keep, Tensor) and logits.shape[1] == tokens.shape[1] > len(keep):
            logits = logits[:, keep]  # This forward ignores logits_to_keep.
        return logits, cache.asked

    def _text_stack(self) -> Any:
        text = self.generator.config.get_text_config(decoder=True)
        stacks = [x for x in self.model.modules() if type(patch_of(x)) is Stack and x.config is text]
        if len(stacks) != 1:
            raise refusal(self.model, self.model, "it has no single stack of patched text layers")
        return stacks[0]

    def _layers(self) -> list[nn.Module]:
        return [*self._survey.delta_layers, *self._survey.softmax_layers, *self._survey.indexers]

    def _check_stack(self, stack: Any) -> None:
        survey = self._survey
        if survey.other_mixers:
            mixer = stack.get_submodule(survey.other_mixers[0])
            raise refusal(self.model, mixer, "tokens are mixed with a state that the cache does not hold")
        self._check_layers()
        if not survey.is_causal_under(self.config):
            raise refusal(self.model, stack, "the attention masks are not known to be plainly causal")
        if not windows_are_known(survey, self.config):
            raise refusal(self.model, stack, "it is not known which layers have a sliding window")
        if reason := survey.functions.obstacle():
            raise refusal(self.model, stack, reason)
        for layer in self._layers():
            if type(patch_of(layer)) is GroupedAttention and not only_passes_on_masks(type(layer).forward):
                raise refusal(self.model, layer, "the attention mask is changed")
            if any(x.device != self.device for x in layer.parameters()):
                raise refusal(self.model, layer, f"some weights are not on {self.device}, as the first are")

    def _check_layers(self) -> None:
        for layer in self._layers():
            own, kind = patch_of(layer), kind_for(layer, LAYERS)
            if kind is None:
                reason: str | None = "it is an unknown kind of layer"
            elif own is None:
                reason = why_unpatched(layer, kind) or "it is no longer patched"
            else:
                reason = why_unpatched(layer, kind) or own.why_stock(layer) or allowed.weights_obstacle(layer)
            if reason is not None:
                raise refusal(self.model, layer, f"stock code would run, because {reason}")

    def _expect_all(self, asked: list[nn.Module]) -> None:
        self._check_layers()
        for layer in (*self._layers(), *self._places):
            if (calls := asked.count(layer)) != 1:
                reason = "the cache is used twice in one pass" if calls else "the cache is not used"
                raise refusal(self.model, layer, reason)

    @torch.inference_mode()
    def _try_out(self) -> None:
        """Runs a few tokens, and gives each layer that asks a small cache of its own."""
        written: dict[Hashable, tuple[int, tuple[Tensor, ...]]] = {}  # It keeps the rows' addresses taken.
        given: dict[nn.Module, LayerCache] = {}
        with ExitStack() as steps:

            def find(module: nn.Module, describe: Callable[[], Spec], rows: tuple[Tensor, ...]) -> LayerCache:
                if module in given:
                    return given[module]
                spec = describe()
                key = (spec, *((x.data_ptr(), x.shape, x.stride()) for x in rows)) if rows else module
                self._places[module], _ = written.setdefault(key, (len(self.specs), rows))
                if self._places[module] == len(self.specs):
                    self.specs.append(spec)
                cache = HybridCache(
                    [spec], pages=1, max_sequences=1, checkpoints=0, dtype=self.dtype, device=self.device
                )
                given[module] = steps.enter_context(cache.step({cache.add(): [0] * _TRIAL_TOKENS})).layer(0)
                return given[module]

            positions = torch.arange(_TRIAL_TOKENS, device=self.device)[None]
            try:
                logits, asked = self._forward(
                    positions, positions, positions[0, -1:], ServedCache(self.model, find)
                )
            except (UnsupportedModelError, torch.OutOfMemoryError):
                raise
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise refusal(self.model, self.model, f"a trial pass failed: {error}") from error
            self._expect_all(asked)
        if logits.shape[:2] != (1, 1):
            raise refusal(
                self.model, self.model, "its forward does not return the logits that were asked for"
            )
