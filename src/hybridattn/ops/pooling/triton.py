"""Pooling and its gradient in Triton. A program takes a slab of one row's channels through its members."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.views import View, at, constant, only_if, seal, unseal, view
from hybridattn.ops.pooling.members import list_members, row_width
from hybridattn.ops.pooling.records import MemberGradients, Pooled, Pooling, PoolingBackward, Tokens

_WIDEST_SLAB = 256
_NO_LOGIT = tl.constexpr(-3.4028234e38)  # Unlike -inf, it can be subtracted from itself.


class Inputs(NamedTuple):
    x: Any
    logits: Any
    bias: Any
    members: Any
    page_size: Any  # sealed
    every: Any  # a constant, like all that follow
    span: Any  # members of a row
    width: Any
    slab: Any


def _launch(function: Any, tokens: Tokens, members: Tensor, **own: Any) -> None:
    width, page_size = int(row_width(tokens)), max(tokens.x.shape[1], 1)
    slab = min(tile_width(width), _WIDEST_SLAB)
    views = map(view, (tokens.x, tokens.logits, tokens.bias, members))
    sizes = map(constant, (tokens.every, int(members.shape[1]), width, slab))
    inputs = Inputs._make((*views, seal(page_size), *sizes))
    launch(function, len(members) * cdiv(width, slab), members.device, inputs=inputs, num_warps=2, **own)


def pool_tokens(call: Pooling, results: Pooled) -> None:
    _launch(_pool, call.tokens, list_members(call), out=results.out)


def pool_tokens_backward(call: PoolingBackward, gradients: MemberGradients) -> None:
    given = {"places": view(call.places), "grad_out": view(call.grad_out)}
    _launch(_pool_gradients, call.tokens, call.members, **given, **gradients._asdict())


@triton.jit
def _find_slab(inputs: Inputs) -> tl.tuple:
    slabs: tl.constexpr = (inputs.width + inputs.slab - 1) // inputs.slab
    return program_index() // slabs, program_index() % slabs * inputs.slab + tl.arange(0, inputs.slab)


@triton.jit
def _load_member(inputs: Inputs, row: tl.tensor, member: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """Its channels and their logits, which are -inf if there is no such member."""
    slot, page_size = tl.load(at(inputs.members, (row, member))), unseal(inputs.page_size)
    live, column = only_if(slot >= 0, channel < inputs.width), channel + member // inputs.every * inputs.width
    index = (slot // page_size, slot % page_size, column)
    x = tl.load(at(inputs.x, index), live, 0.0).to(tl.float32)
    logits = tl.zeros(x.shape, tl.float32)
    if inputs.logits is not None:
        logits = tl.load(at(inputs.logits, index), live, 0.0).to(tl.float32)
    if inputs.bias is not None:
        logits += tl.load(at(inputs.bias, ((row * 0 + member) % inputs.every, column)), live, 0.0).to(
            tl.float32
        )
    return x, tl.where(live, logits, -float("inf"))


@triton.jit
def _pool_slab(inputs: Inputs, row: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """The pooled channels, and the peaks and totals of their weights."""
    total = tl.zeros(channel.shape, tl.float32)
    pooled, peak = total, total + _NO_LOGIT
    for member in tl.range(inputs.span, num_stages=3):
        x, logits = _load_member(inputs, row, member, channel)
        higher = tl.maximum(peak, logits)
        kept, weight = tl.exp(peak - higher), tl.exp(logits - higher)
        pooled, total, peak = tl.fma(x, weight, pooled * kept), tl.fma(total, kept, weight), higher
    total = tl.where(total == 0, 1.0, total)
    return pooled / total, peak, total


@kernel
def _pool(inputs: Inputs, out: tl.tensor) -> None:
    row, channel = _find_slab(inputs)
    pooled, _peak, _total = _pool_slab(inputs, row, channel)
    tl.store(out + row * inputs.width + channel, pooled, channel < inputs.width)


@kernel
def _pool_gradients(
    inputs: Inputs, places: View, grad_out: View, grad_x: tl.tensor, grad_logits: tl.tensor
) -> None:
    row, channel = _find_slab(inputs)
    pooled, peak, total = _pool_slab(inputs, row, channel)
    seed = tl.load(at(grad_out, (row, channel)), channel < inputs.width, 0.0).to(tl.float32) / total
    for member in range(inputs.span):
        x, logits = _load_member(inputs, row, member, channel)
        grad, place = (
            seed * tl.exp(logits - peak),
            tl.load(at(places, (row, member))) * inputs.width + channel,
        )
        stored = only_if(tl.load(at(inputs.members, (row, member))) >= 0, channel < inputs.width)
        tl.store(grad_x + place, grad, stored)
        if inputs.logits is not None:
            tl.store(grad_logits + place, grad * (x - pooled), stored)
