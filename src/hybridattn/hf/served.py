"""What a patched model is given in place of transformers' cache, to run on a `HybridCache`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hybridattn.cache import LayerCache, Spec

FindLayer = Callable[[nn.Module, Callable[[], Spec], tuple[Tensor, ...]], LayerCache]
PlacedLayer = Callable[[nn.Module], LayerCache]


class UnsupportedModelError(ValueError):
    """Some part of the model cannot run correctly on packed sequences that share a `HybridCache`."""


class ServedCache:
    """The `cache` of one forward pass, whose single row packs the new tokens of many sequences.

    Attributes:
        placed: a module's state, without noting that it was asked for. None in the trial pass.
        asked: the modules that have taken their state. A layer that is missing has run as stock.
        step: the pass's `Step`, for layers whose decoder layer does not hand on its keywords.
    """

    def __init__(self, model: nn.Module, find: FindLayer, placed: PlacedLayer | None = None) -> None:
        self._model, self._find, self.placed = model, find, placed
        self.asked: list[nn.Module] = []
        self.step: Any = None

    def layer(self, module: nn.Module, spec: Callable[[], Spec], rows: tuple[Tensor, ...] = ()) -> LayerCache:
        """The module's state in this step.

        Args:
            spec: says what the module keeps. It is called once, in a trial pass before the cache is made.
            rows: what the module will write. Layers that are handed the very same rows share their pages.
        """
        self.asked.append(module)
        return self._find(module, spec, rows)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Lets the new rows pass on to the mixer, which stores them."""
        return keys, values

    def refusal(self, module: nn.Module, reason: str) -> UnsupportedModelError:
        return refusal(self._model, module, reason)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it uses cache.{name}, which only transformers' own cache has")


def refusal(model: nn.Module, module: nn.Module, reason: str) -> UnsupportedModelError:
    name = next((name for name, x in model.named_modules() if x is module), "")
    culprit = f"in {name} ({type(module).__name__}), " if name else ""
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    return UnsupportedModelError(f"this {kind} model cannot be served: {culprit}{reason}")
