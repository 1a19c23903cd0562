"""`gated_rms_norm` and its gradients in Triton. A tile is some whole rows, each read once."""

from typing import Any

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.activations import sigmoid_and_slope, silu_and_slope
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import View, aligned, at, view
from hybridattn.ops.norm.call import BackwardCall, Call, Gradients, Results

WIDEST_ROW = 2**16
_TILE = 1024
_TILES_IN_A_SUM = 32


def _arguments(call: Call) -> dict[str, Any]:
    """What both kernels take. A tile is `rows` by `columns`."""
    x, width = call.x, int(call.x.shape[3])
    if width > WIDEST_ROW:
        raise ValueError(f"x has {width} channels, but the Triton kernels take at most {WIDEST_ROW}")
    columns = tile_width(width, least=1)
    return {
        "x": view(aligned(x)),
        "gate": view(aligned(call.gate)),
        "weight": None if call.weight is None else view(aligned(call.weight)),
        "eps": call.eps,
        "count": x.shape[0] * x.shape[1] * x.shape[2],
        "tokens": x.shape[1],
        "heads": x.shape[2],
        "width": width,
        "silu": call.silu,
        "rows": max(_TILE // columns, 1),
        "columns": columns,
        "num_warps": min(max(columns // 512, 4), 16),
    }


@planned
def gated_rms_norm(call: Call, results: Results) -> None:
    arguments = _arguments(call)
    launch(_norm, cdiv(arguments["count"], arguments["rows"]), call.x.device, **arguments, y=results.out)


def gated_rms_norm_backward(call: BackwardCall, gradients: Gradients) -> None:
    arguments = _arguments(call.forward)
    parts = cdiv(arguments["count"], arguments["rows"] * _TILES_IN_A_SUM)
    sums = gradients.grad_weight.new_empty(parts, arguments["width"])
    launch(
        _norm_gradients,
        parts,
        sums.device,
        **arguments,
        tiles=_TILES_IN_A_SUM,
        grad=view(aligned(call.grad_out)),
        grad_x=gradients.grad_x,
        grad_gate=gradients.grad_gate,
        sums=sums,
    )
    torch.sum(sums, 0, out=gradients.grad_weight)


@triton.jit
def _load_weight(weight: View | None, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    weights = tl.full(column.shape, 1, tl.float32)
    if weight is not None:
        weights = tl.load(at(weight, (column,)), column < width, 0.0).to(tl.float32)
    return weights


@triton.jit
def _load_tile(
    x: View, gate: View, index: tl.tuple, mask: tl.tensor, eps: float, width: tl.constexpr, silu: tl.constexpr
) -> tl.tuple:
    """The normalised rows and their factors, and the gates' activations and slopes."""
    values = tl.load(at(x, index), mask, 0.0).to(tl.float32)
    gates = tl.load(at(gate, index), mask, 0.0).to(tl.float32)
    factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    activation, slope = silu_and_slope(gates) if silu else sigmoid_and_slope(gates)
    # Without epsilon, the factor of a row past the end is infinite.
    return tl.where(mask, values * factors, 0.0), factors, activation, slope


@kernel
def _norm(
    x: View,
    gate: View,
    weight: View | None,
    eps: float,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.constexpr,
    width: tl.constexpr,
    silu: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    y: tl.tensor,
) -> None:
    row, column = program_index() * rows + tl.arange(0, rows)[:, None], tl.arange(0, columns)[None, :]
    index = (row // heads // tokens, row // heads % tokens, row % heads, column)
    mask = (row < count) & (column < width)
    unit, _factors, activation, _slope = _load_tile(x, gate, index, mask, eps, width, silu)
    tl.store(y + row * width + column, unit * _load_weight(weight, column, width) * activation, mask)


@kernel
def _norm_gradients(
    x: View,
    gate: View,
    weight: View | None,
    eps: float,
    count: tl.int64,
    tokens: tl.int64,
    heads: tl.constexpr,
    width: tl.constexpr,
    silu: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    tiles: tl.constexpr,
    grad: View,
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    sums: tl.tensor,
) -> None:
    part, column = program_index(), tl.arange(0, columns)[None, :]
    weights = _load_weight(weight, column, width)
    weight_sums = tl.full([rows, columns], 0, tl.float32)
    first = part * (tiles * rows)
    for offset in range(0, tl.minimum(count - first, tiles * rows), rows):
        row = first + offset + tl.arange(0, rows)[:, None]
        index = (row // heads // tokens, row // heads % tokens, row % heads, column)
        mask = (row < count) & (column < width)
        unit, factors, activation, slope = _load_tile(x, gate, index, mask, eps, width, silu)
        seed = tl.load(at(grad, index), mask, 0.0).to(tl.float32)
        weight_sums += seed * unit * activation
        grad_unit = seed * weights * activation
        along = tl.sum(grad_unit * unit, 1, keep_dims=True) / width
        tl.store(grad_x + row * width + column, factors * (grad_unit - unit * along), mask)
        tl.store(grad_gate + row * width + column, seed * weights * unit * slope, mask)
    tl.store(sums + part * width + column, tl.sum(weight_sums, 0, keep_dims=True), column < width)
