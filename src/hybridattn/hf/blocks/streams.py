"""Hyper-connections, which merge a model's residual streams for a layer or for the head."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten

from hybridattn.hf.allowed import words
from hybridattn.hf.blocks import probes
from hybridattn.hf.blocks.block import Block, inference_dtype
from hybridattn.hf.patches import is_bypassable
from hybridattn.ops.streams import reference
from hybridattn.ops.streams.api import (
    WIDTH_UNIT,
    Call,
    Connection,
    Merged,
    gated_mean,
    merge_streams,
    part_sizes,
)

_WEIGHTS = ("fn", "base", "scale"), ("hc_fn", "hc_base", "hc_scale")
_GATING, _WRITING = ("hc_norm", "input_mix_weight_down", "input_mix_weight_up"), "block_inject_weight"
_NORM, _NORM_EPS = "input_norm", "variance_epsilon"
# Each setting has a value for the probe that would show if it were used in another way.
_SETTINGS = {"hc_mult": 3, "hc_eps": 0.02, "eps": 0.02, "hc_sinkhorn_iters": 2, "hc_post_magnitude": 1.3}


def _weights_of(module: Any) -> tuple[str, ...] | None:
    return next((names for names in _WEIGHTS if probes.parts_of(module) == {*names, _NORM}), None)


def _connection(weights: list[Tensor], norm_eps: float, settings: dict[str, Any]) -> Connection | None:
    floor, gain = settings.get("hc_eps", settings.get("eps")), settings.get("hc_post_magnitude")
    rounds, writing = settings.get("hc_sinkhorn_iters", 1), (2.0, 0.0) if gain is None else (gain, floor)
    numbers: Any = (norm_eps, floor, *writing)
    if type(rounds) is not int or not all(isinstance(number, (int, float)) for number in numbers):
        return None
    return Connection._make((*weights, *map(float, numbers), rounds))


def _as_returned(merged: Merged, parts: int) -> tuple[Tensor, ...]:
    """A module returns the merged streams last, after whatever else it finds."""
    return *merged[1:parts], merged.out


def _agrees_with_reference(module: Any, names: tuple[str, ...], parts: int) -> bool:
    settings = {name: value for name, value in _SETTINGS.items() if name in vars(module)}
    norm, count = module._modules[_NORM], _SETTINGS["hc_mult"]
    logits = sum(part_sizes(int(count), parts))
    with probes.probing() as random:
        x = probes.at_every_scale(random, 24).unflatten(2, (count, -1))
        weights = [random(logits, 24) / 5, random(logits), random(parts)]
        normalise = partial(type(norm).forward, probes.stand_in(norm, **{_NORM_EPS: 0.01}))
        twin = probes.stand_in(module, **dict(zip(names, weights)), **settings, **{_NORM: normalise})
        found, connection = (
            probes.result_of(type(module).forward, twin, x),
            _connection(weights, 0.01, settings),
        )
        found = (found,) if parts == 1 else found
        if connection is None or not isinstance(found, tuple) or len(found) != parts:
            return False
        expected = _as_returned(reference.merge_streams(Call(x, connection)), parts)
        return all(probes.agree(ours, exact.float()) for ours, exact in zip(found, expected))


class HyperConnection(Block):
    """Weighs each stream by one number, as in DeepSeek-V4."""

    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "streams" if _weights_of(module) and _NORM in module._modules else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        norm = module._modules[_NORM]
        is_known = probes.reads_only(module, frozenset(_SETTINGS)) and probes.reads_only(
            norm, words(_NORM_EPS)
        )
        return None if is_known and not probes.parts_of(norm) else "it is an unknown kind of hyper-connection"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.names, self.norm_forward = _weights_of(module) or (), type(module._modules[_NORM]).forward
        self.parts = next(
            (parts for parts in (1, 2, 3) if _agrees_with_reference(module, self.names, parts)), 0
        )
        self.fits = self.parts > 0

    def obstacle(self, module: Any) -> str | None:
        norm = module._modules.get(_NORM)
        is_plain = getattr(type(norm), "forward", None) is self.norm_forward and is_bypassable(norm)
        return None if is_plain else "its norm is wrapped or has a hook"

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return None
        weights = [module._parameters.get(name) for name in self.names]
        if self.obstacle(module) or not all(y is not None and inference_dtype(y) for y in (x, *weights)):
            return None
        connection = _connection(weights, module._modules[_NORM].__dict__.get(_NORM_EPS), module.__dict__)
        if connection is None or not self._are_fit(x, connection, module.__dict__.get("hc_mult")):
            return None
        returned = _as_returned(merge_streams(x, connection), self.parts)
        return returned if self.parts > 1 else returned[0]

    def _are_fit(self, x: Tensor, connection: Connection, count: int) -> bool:
        if x.ndim != 4 or x.shape[2] != count:
            return False
        width, logits = count * x.shape[3], sum(part_sizes(count, self.parts))
        shapes = [tensor.shape for tensor in connection[:3] if isinstance(tensor, Tensor)]
        is_whole = width > 0 and width % WIDTH_UNIT == 0 and connection.weight.is_contiguous()
        return is_whole and shapes == [(logits, width), (logits,), (self.parts,)]


def _gate_streams(module: Any, x: Tensor, mean: Callable[[Tensor, Tensor], Tensor]) -> Any:
    count, write, (norm, down, up) = module.hc_count, getattr(module, _WRITING), attrgetter(*_GATING)(module)
    normed = norm(x)
    gates = up(F.silu(down(normed) / count))
    out = mean(normed.unflatten(2, (count, -1)), gates.unflatten(2, (count, -1)))
    return out if write is None else (out, x, 2 * torch.sigmoid(write(normed) / count))


def _mean_in_pytorch(streams: Tensor, gates: Tensor) -> Tensor:
    return (gates.sigmoid() * streams).mean(2)


def _mean_on_kernel(streams: Tensor, gates: Tensor) -> Tensor:
    """A wrapped child may have returned something that the kernel cannot take."""
    fits = inference_dtype(streams, gates) and streams.dtype is gates.dtype and streams.shape == gates.shape
    return gated_mean(streams, gates) if fits else _mean_in_pytorch(streams, gates)


class GatedStreams(Block):
    """Weighs each channel of each stream, as in Qwen4. Its children are called, so they may be wrapped."""

    @staticmethod
    def kind_of(module: Any) -> str | None:
        return "streams" if probes.parts_of(module) - {_WRITING} == {*_GATING} else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        is_known = probes.reads_only(module, words(f"hc_count hidden_size {_WRITING}"))
        return None if is_known else "it is an unknown kind of hyper-connection"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        with probes.probing() as random:
            x, parts = probes.at_every_scale(random, 24), {name: random(24).mul for name in _GATING}
            for write in (None, random(24).mul):
                twin = probes.stand_in(module, **parts, **{_WRITING: write}, hc_count=3, hidden_size=8)
                found, layout = tree_flatten(probes.result_of(type(module).forward, twin, x))
                expected, our_layout = tree_flatten(_gate_streams(twin, x, _mean_in_pytorch))
                self.fits = self.fits and layout == our_layout and all(map(probes.agree, found, expected))

    def attempt(self, module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or torch.compiler.is_compiling() or inference_dtype(x) is None:
            return None
        is_fit = x.ndim == 3 and x.shape[2] == module.hc_count * module.hidden_size
        return _gate_streams(module, x, _mean_on_kernel) if is_fit else None
