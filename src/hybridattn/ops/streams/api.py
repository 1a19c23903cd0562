"""`merge_streams` and `gated_mean`. They have CPU kernels and no gradients, and callers check the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common.dispatch import Operator

WIDTH_UNIT = 16  # A token's streams together are a multiple of it.


class Connection(NamedTuple):
    """Turns a token's S streams, joined and normalised, into up to three parts of logits.

    The first S say how much of each stream a layer reads, the next S how much of its result each stream gets,
    and the last S x S how the streams are mixed meanwhile. `reference.py` has the formulas.
    """

    weight: Tensor  # [logits,S*W], with dense rows
    bias: Tensor  # [logits]
    scales: Tensor  # one for each part
    norm_eps: float
    floor: float
    write_gain: float = 2.0
    write_floor: float = 0.0
    rounds: int = 1  # of Sinkhorn's algorithm


class Call(NamedTuple):
    streams: Tensor  # [B,T,S,W]
    connection: Connection


class Merged(NamedTuple):
    """The float32 results of a part that is absent have no numbers."""

    out: Tensor  # [B,T,W]
    writes: Tensor  # [B,T,S]
    mixing: Tensor  # [B,T,S,S]


class GatedCall(NamedTuple):
    streams: Tensor  # [B,T,S,W]
    gates: Tensor  # of that shape too


class Mean(NamedTuple):
    out: Tensor  # [B,T,W]


def part_sizes(streams: int, parts: int) -> list[int]:
    return [streams, streams, streams * streams][:parts]


def merge_streams(streams: Tensor, connection: Connection) -> Merged:
    return _MERGE("cpu", Call(streams, connection))


def gated_mean(streams: Tensor, gates: Tensor) -> Tensor:
    """The mean over the streams of `streams * sigmoid(gates)`."""
    return _MEAN("cpu", GatedCall(streams, gates)).out


def _one_stream(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], x.shape[3])


def _allocate(call: Call) -> Merged:
    x, parts = call.streams, call.connection.scales.shape[0]
    batch, tokens, count, _ = x.shape
    return Merged(
        _one_stream(x),
        x.new_empty(batch, tokens, count * (parts > 1), dtype=torch.float32),
        x.new_empty(batch, tokens, count, count * (parts > 2), dtype=torch.float32),
    )


_MERGE = Operator("merge_streams", Call, Merged, module="streams.{}", allocate=_allocate)
_MEAN = Operator(
    "gated_mean", GatedCall, Mean, module="streams.{}", allocate=lambda call: Mean(_one_stream(call.streams))
)
