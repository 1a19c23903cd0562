"""Layers whose whole forward is replaced, indexer included, because stock's builds T x S masks itself.

Each call is checked before anything is written to the cache. Packed samples are run one after another.
"""

import inspect
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hybridattn.hf import allowed
from hybridattn.hf.allowed import STEP
from hybridattn.hf.batch.packing import is_continuous_batch
from hybridattn.hf.batch.step import Step, step_of
from hybridattn.hf.patches import Patch, is_bypassable
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import family_of, parameters_of

_ARGUMENTS = ("hidden_states", "position_embeddings", "attention_mask", "cache")
_BOUNDS = allowed.words("cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx")


class Call(NamedTuple):
    hidden: Tensor
    embeddings: Any  # RoPE's cos and sin, or a dict of such pairs
    mask: Any
    cache: Any


class Extent(NamedTuple):
    """The rows of a cache that count. The queries are the last of them."""

    length: int
    starts: Tensor | None  # [B]: rows before these are padding

    def layout(self, device: torch.device) -> dict[str, Any]:
        return {} if self.starts is None else {"seq_starts": self.starts.to(device)}


class WholeLayer(Patch):
    tells = True
    serves_gpus = True
    family: ClassVar[str]
    inner_paths: ClassVar[tuple[str, ...]]  # the modules whose work is done without calling them
    inner_functions: ClassVar[tuple[str, ...]]  # what those call in the model's file

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.file = inspect.unwrap(self.stock_forward).__module__
        self.parameter_names = parameters_of(self.stock_forward)
        self.layer_type = module.config.layer_types[module.layer_idx]
        self.functions = allowed.StockFunctions(self.stock_forward, also=self.inner_functions)
        self.inner_forwards = {path: type(x).forward for path, x in self._inner(module).items()}

    @classmethod
    def unrecognised(cls, module: Any) -> str | None:
        parts = (module, *cls._inner(module).values())
        known = all(family_of(type(x).forward) == cls.family for x in parts)
        return None if known else "it is an unknown variant of the attention layer"

    @classmethod
    def _inner(cls, module: Any) -> dict[str, Any]:
        found = {}
        for path in cls.inner_paths:
            inner = module
            for name in path.split("."):
                inner = getattr(inner, name, None)
            if inner is not None:
                found[path] = inner
        return found

    def own_mask(self, masks: dict[str, Tensor]) -> Any:
        """What the stack would pass on to this layer of `Step.ready_masks`."""
        raise NotImplementedError

    def made_mask(self, module: Any, call: Call, step: Step) -> Any:
        """`call.mask` with the mask that transformers would have made in place of a stand-in."""
        return call.mask

    def extent(self, module: Any, call: Call, step: Step) -> Extent | None:
        """Reads the masks before the cache's update. Returns None if the kernels cannot express them."""
        raise NotImplementedError

    def run(self, module: Any, call: Call, extent: Extent | None) -> Tensor:
        """The layer's output. There is no `extent` with a `ServedCache`."""
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        if module.training and module.attention_dropout > 0:
            return "it is training with attention dropout"
        for path, inner in self._inner(module).items():
            if type(inner).forward is not self.inner_forwards.get(path) or not is_bypassable(inner):
                return f"its {path} has a hook, or has been replaced"
            if any(x is not None and x.is_meta for x in inner._parameters.values()):
                return f"the weights of its {path} are offloaded"
        return self.functions.obstacle() or allowed.attention_obstacle(
            self.file, module.config._attn_implementation
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = {**dict(zip(self.parameter_names, args)), **kwargs}
        hidden = kwargs.get("hidden_states")
        step = None if hidden is None else step_of(kwargs, *hidden.shape[:2])
        if step is None or step.bounds is None:
            return super().__call__(**kwargs)
        if kwargs.get("cache") is not None:
            raise ValueError("packed sequences cannot share a cache; pass no cache")
        outputs = [Patch.__call__(self, **self._sample(kwargs, *span))[0] for span in step.spans()]
        return torch.cat(outputs, 1).view(step.batch, step.tokens, -1), None

    def _sample(self, keywords: dict[str, Any], row: int, start: int, end: int) -> dict[str, Any]:
        """The keywords of a call on one packed sample."""

        def cut(x: Any) -> Any:
            if isinstance(x, dict):
                return {name: cut(each) for name, each in x.items()}
            if isinstance(x, tuple):
                return tuple(map(cut, x))
            return None if x is None else x[row if len(x) > 1 else 0, None, start:end]

        step = Step(1, end - start)
        step.keys, step.mask_skipped = step.tokens, True
        own = {name: x for name, x in keywords.items() if name not in _BOUNDS}
        own |= {name: cut(own.get(name)) for name in ("hidden_states", "position_embeddings", "position_ids")}
        masks = step.ready_masks([self.layer_type], own["hidden_states"].device)
        return own | {STEP: step, "attention_mask": self.own_mask(masks)}

    def forward(self, module: Any, /, **kwargs: Any) -> Any:
        call = Call._make(map(kwargs.get, _ARGUMENTS))
        reason = _call_obstacle(
            module, call, {name: x for name, x in kwargs.items() if name not in _ARGUMENTS}
        )
        if type(call.cache) is ServedCache:
            if reason is not None:
                raise call.cache.refusal(module, reason)
            return self.run(module, call, None), None
        extent = None if reason else self.extent(module, call, step_of(kwargs, *call.hidden.shape[:2]))
        if extent is not None:
            return self.run(module, call, extent), None
        self.tell(reason or "the kernels cannot express its attention mask")
        return self.stock(module, **kwargs)

    def stock(self, module: Any, /, **kwargs: Any) -> Any:
        step = kwargs.pop(STEP, None)
        if step is not None and step.mask_skipped:
            call = Call._make(map(kwargs.get, _ARGUMENTS))
            kwargs["attention_mask"] = self.made_mask(module, call, step)
        return type(module).forward(module, **kwargs)


def _call_obstacle(module: Any, call: Call, keywords: dict[str, Any]) -> str | None:
    if call.hidden is None or call.embeddings is None or is_continuous_batch(keywords):
        return "it was called with other arguments than its model gives it"
    if keywords.get("output_attentions", module.config.output_attentions):
        return "it was called with output_attentions=True"
    return allowed.tensor_obstacle(call.hidden) or allowed.keyword_obstacle(keywords)


def may_read_masks(call: Call) -> bool:
    """Whether the host may look at the values of tensors, which no graph can record."""
    if torch.compiler.is_compiling():
        return False
    return not (call.hidden.is_cuda and torch.cuda.is_current_stream_capturing())


def extent_of_step(step: Step, length: int) -> Extent | None:
    """Over the last `length` tokens of a step whose padding is known."""
    if step.real is None:
        return Extent(length, None)
    # No real token sees the padding on the right, so only that between real tokens needs a mask.
    return Extent(length, (step.real[:, -length:].cumsum(1) == 0).sum(1)) if step.unbroken else None
