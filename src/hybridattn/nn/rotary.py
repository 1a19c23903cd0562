"""Rotary position embedding, with YaRN and Llama 3's scaling."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common.modes import is_watched

Pairing = Literal["neighbours", "halves"]


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """Stretches a context of `original_length` tokens by `factor`. The other fields are YaRN's usual ones."""

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        _check_positive(self, "factor", "original_length", "beta_fast", "beta_slow")

    @property
    def amplitude(self) -> float:
        """What multiplies the rotary channels of both queries and keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1.0)

    @property
    def score_factor(self) -> float:
        """What multiplies the softmax scale."""
        return self._gain(self.mscale_all_dim or 0.0) ** 2

    def _gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    def stretch(self, pair: Tensor, dim: int, theta: float) -> Tensor:
        """What multiplies each pair's frequency: 1 for the fast pairs, `1 / factor` for the slow ones."""
        # The pairs that make beta_fast and beta_slow turns over the original context.
        first, last = (
            dim / 2 * math.log(self.original_length / (turns * math.tau)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        slowness = ((pair - first) / (last - first or 1e-3)).clamp(0, 1)
        return 1 + slowness * (1 / self.factor - 1)


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Divides the slow frequencies by `factor`.

    Attributes:
        low_turns, high_turns: pairs that turn less often than the first over `original_length` tokens are
            slowed in full, and those that turn more often than the second not at all.
    """

    factor: float
    original_length: int
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        _check_positive(self, "factor", "original_length", "low_turns")
        if not self.high_turns > self.low_turns:
            raise ValueError(
                f"high_turns must be above the low_turns of {self.low_turns}, not {self.high_turns}"
            )

    def stretch(self, frequency: Tensor) -> Tensor:
        """What multiplies each pair's frequency."""
        turns = frequency * (self.original_length / math.tau)
        slowness = ((self.high_turns - turns) / (self.high_turns - self.low_turns)).clamp(0, 1)
        return 1 + slowness * (1 / self.factor - 1)


def _check_positive(options: object, *names: str) -> None:
    for name in names:
        if not getattr(options, name) > 0:
            raise ValueError(f"{name} must be positive, not {getattr(options, name)}")


class Rotation(NamedTuple):
    """The angles of a batch's tokens."""

    cos: Tensor  # [B,T,1,P]
    sin: Tensor  # negated on the first channel of each pair
    pairing: Pairing

    def apply(self, x: Tensor) -> Tensor:
        """Rotates the first P channels of [B,T,H,K], and leaves the channels in their order."""
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self.apply(x[..., :width]), x[..., width:]], -1)
        if self.pairing == "halves":
            partners = x.roll(x.shape[-1] // 2, -1)
        else:
            partners = torch.stack([x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return torch.addcmul(x * self.cos, partners, self.sin).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Rope:
    """How positions rotate a layer's rotary channels.

    It holds no buffer, so neither `.to(torch.bfloat16)` nor loading onto a meta model can spoil it.

    Attributes:
        pairing: channel `2i` turns with `2i + 1` ("neighbours"), or `i` with `i + P/2` ("halves").
    """

    theta: float = 10000.0
    pairing: Pairing = "neighbours"
    yarn: Yarn | None = None
    llama3: Llama3Scaling | None = None

    def __post_init__(self) -> None:
        if self.pairing not in ("neighbours", "halves"):
            raise ValueError(f"pairing must be 'neighbours' or 'halves', not {self.pairing!r}")
        if self.yarn is not None and self.llama3 is not None:
            raise ValueError("yarn and llama3 both rescale the frequencies, so only one can be given")
        if not self.theta > 1:
            raise ValueError(f"theta must be above 1, not {self.theta}")

    def at(self, positions: Tensor, dim: int, dtype: torch.dtype) -> Rotation:
        """The rotation of `dim` channels at `positions` [B,T], for tensors of `dtype`."""
        # A tracer makes tensors of its own kind, which must neither enter nor come from the cache.
        frequencies = _frequencies if is_watched() else _cached_frequencies
        # In float32, an angle at position 1,000,000 would be off by up to 0.03.
        angles = positions[..., None, None] * frequencies(self, dim, positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.yarn is not None and (amplitude := self.yarn.amplitude) != 1:
            cos, sin = cos * amplitude, sin * amplitude
        dtype = torch.promote_types(dtype, torch.float32)
        return Rotation(cos.to(dtype), sin.to(dtype), self.pairing)


def check_rope(rope: Rope | None, rope_dim: int) -> None:
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope or None, not {type(rope).__name__}")
    if rope is not None and rope_dim % 2:
        raise ValueError(f"rope_dim must be even, because RoPE rotates pairs, but is {rope_dim}")


def _frequencies(rope: Rope, dim: int, device: torch.device) -> Tensor:
    pair = torch.arange(dim // 2, dtype=torch.float64, device=device)
    frequency = torch.exp(pair * (-2 * math.log(rope.theta) / dim))
    if rope.yarn is not None:
        frequency = frequency * rope.yarn.stretch(pair, dim, rope.theta)
    if rope.llama3 is not None:
        frequency = frequency * rope.llama3.stretch(frequency)
    return torch.stack([-frequency, frequency], 0 if rope.pairing == "halves" else 1).flatten()


_cached_frequencies = cache(_frequencies)


def default_positions(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """[1,T]: each token's place in its own sequence."""
    places = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), places, right=True)
        places = places - cu_seqlens[sequence]
    return places[None]
