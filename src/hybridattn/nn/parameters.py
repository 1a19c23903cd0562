"""Initialises the layers' parameters, and keeps the decay's in float32 and free of weight decay."""

import math
from collections.abc import Callable
from typing import Any, Self, TypedDict

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


class Factory(TypedDict):
    device: Device
    dtype: torch.dtype | None


class Layer(nn.Module):
    """A layer that leaves no parameter as raw memory, also inside a transformers `PreTrainedModel`."""

    def reset_parameters(self) -> None:
        """Initialises every parameter of the layer and of its parts."""
        for module in self.modules():
            _reset_own_parameters(module)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers initialises only the classes that it knows, and calls no method of any other.
        # It sets this flag once it is done with a module and its children.
        if name == "_is_hf_initialized" and value:
            for module in self.modules():
                _fill_raw_parameters(module)


def _reset_own_parameters(module: Any) -> None:
    if hasattr(module, "reset_own_parameters"):
        module.reset_own_parameters()
    elif hasattr(module, "reset_parameters") and not isinstance(module, Layer):
        module.reset_parameters()


@torch.no_grad()
def _fill_raw_parameters(module: nn.Module) -> None:
    # Linear layers are left to the model. Many fill them through `.data`, which `_is_raw` cannot see.
    own = [] if isinstance(module, nn.Linear) else list(module.parameters(recurse=False))
    kept = [(parameter, parameter.clone()) for parameter in own if not _is_raw(parameter)]
    if len(kept) < len(own):
        _reset_own_parameters(module)
        for parameter, values in kept:
            parameter.copy_(values)


def _is_raw(parameter: Tensor) -> bool:
    """Whether transformers has not loaded it, and nothing has written to it since it was allocated."""
    loaded = getattr(parameter, "_is_hf_initialized", False)
    return not loaded and (parameter.is_inference() or parameter._version == 0)


class DecayRates(nn.Module):
    """Owns `A_log` and `dt_bias`, the parameters of `kda_gate`.

    They stay in float32 when the module is cast to 16 bits: near -5, bfloat16 has steps of 0.03, which no
    update of an optimiser would cross. Trainers read their `_no_weight_decay`, which PyTorch drops whenever
    it makes a new parameter, so it is set again on each of those ways.
    """

    _NAMES = ("A_log", "dt_bias")

    def make_rates(self, heads: int, biases: int, lower_bound: float | None, factory: Factory) -> None:
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound bounds a log-decay, so it must be negative, not {lower_bound}")
        dtype = torch.promote_types(factory["dtype"] or torch.get_default_dtype(), torch.float32)
        self.lower_bound = lower_bound
        self.dt_bias = nn.Parameter(torch.empty(biases, device=factory["device"], dtype=dtype))
        self.A_log = nn.Parameter(torch.empty(heads, device=factory["device"], dtype=dtype))
        self.reset_own_parameters()

    @torch.no_grad()
    def reset_own_parameters(self) -> None:
        """Draws the decays' time constants log-uniformly from 10 to 1,000 tokens, with either gate."""
        rate = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(-3, -1).mul(math.log(10)).exp()
        bias = rate.expm1().log() if self.lower_bound is None else (rate / -self.lower_bound).logit(1e-6)
        self.dt_bias.copy_(bias)
        self.A_log.zero_()

    def reset_parameters(self) -> None:
        self.reset_own_parameters()

    def _rates(self) -> list[Any]:
        return [rate for name in self._NAMES if (rate := self._parameters.get(name)) is not None]

    def _mark_rates(self) -> None:
        for rate in self._rates():
            rate._no_weight_decay = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        wide = [tensor for rate in self._rates() for tensor in (rate, rate.grad)]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.itemsize < min(tensor.itemsize, 4) and any(tensor is other for other in wide):
                return tensor.to(converted.device, torch.float32)
            return converted

        super()._apply(convert, recurse)
        self._mark_rates()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._NAMES:
            self._mark_rates()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_rates()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_rates()
