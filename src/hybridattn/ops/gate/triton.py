"""`kda_gate` and its gradients in Triton. A tile is some tokens by some of a token's gates."""

from typing import Any

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.activations import sigmoid_and_slope, softplus
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.views import View, at, repeated, view
from hybridattn.ops.gate.call import LARGEST_A_LOG, BackwardCall, Gate, Gradients, Results

_LARGEST_A_LOG = tl.constexpr(LARGEST_A_LOG)
_TILE = 1024
_TILES_IN_A_SUM = 32


def _arguments(gate: Gate) -> dict[str, Any]:
    """What both kernels take. A head has `width` gates, and a tile `rows` tokens by `columns` gates."""
    raw, dt_bias = gate.raw, gate.dt_bias
    heads, width = int(raw.shape[2]), int(raw.shape[3]) if raw.ndim == 4 else 1
    columns, describe = min(tile_width(heads * width, least=1), _TILE), view if raw.ndim == 4 else repeated
    return {
        "raw": describe(raw),
        "a_log": view(gate.a_log),
        "dt_bias": None if dt_bias is None else describe(dt_bias),
        "lower_bound": gate.lower_bound if gate.bounded else None,
        "count": raw.shape[0] * raw.shape[1],
        "tokens": raw.shape[1],
        "heads": heads,
        "width": width,
        "rows": _TILE // columns,
        "columns": columns,
    }


def _count_programs(arguments: dict[str, Any], parts: int) -> int:
    return parts * cdiv(arguments["heads"] * arguments["width"], arguments["columns"])


@planned
def kda_gate(call: Gate, results: Results) -> None:
    arguments = _arguments(call)
    programs = _count_programs(arguments, cdiv(arguments["count"], arguments["rows"]))
    launch(_gate, programs, call.raw.device, **arguments, g=results.g)


def kda_gate_backward(call: BackwardCall, results: Gradients) -> None:
    arguments, grad = _arguments(call.forward), call.grad_g
    parts = cdiv(arguments["count"], arguments["rows"] * _TILES_IN_A_SUM)
    sums = grad.new_empty(parts, 2, arguments["heads"], arguments["width"])
    launch(
        _gate_gradients,
        _count_programs(arguments, parts),
        grad.device,
        **arguments,
        grad=view(grad) if grad.ndim == 4 else repeated(grad),
        grad_raw=results.grad_raw,
        sums=sums,
        tiles=_TILES_IN_A_SUM,
    )
    rate_sums, bias_sums = sums.sum(0)
    torch.sum(rate_sums, 1, out=results.grad_a_log)
    results.grad_dt_bias.view(bias_sums.shape).copy_(bias_sums)


@triton.jit
def rate_of(a_log: tl.tensor) -> tl.tensor:
    log_rate = a_log.to(tl.float32)
    return tl.exp(tl.where(log_rate > _LARGEST_A_LOG, _LARGEST_A_LOG, log_rate))


@triton.jit
def log_decay_of(z: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor | None) -> tl.tensor:
    """The gate's formula, where `z` is `raw + dt_bias` in float32."""
    return -rate * softplus(z) if lower_bound is None else lower_bound * sigmoid_and_slope(rate * z)[0]


@triton.jit
def _load_parameters(
    a_log: View, dt_bias: View | None, heads: tl.constexpr, width: tl.constexpr, columns: tl.constexpr
) -> tl.tuple:
    """This program's part of the tokens, and its gates' columns, rates and biases."""
    tiles: tl.constexpr = (heads * width + columns - 1) // columns
    program = program_index()
    column = (program % tiles).to(tl.int32) * columns + tl.arange(0, columns)[None, :]
    present = column < heads * width
    rate = rate_of(tl.load(at(a_log, (column // width,)), present, 0.0))
    bias = tl.full([1, columns], 0, tl.float32)
    if dt_bias is not None:
        bias = tl.load(at(dt_bias, (column // width, column % width)), present, 0.0).to(tl.float32)
    return program // tiles, column, rate, bias


@kernel
def _gate(
    raw: View,
    a_log: View,
    dt_bias: View | None,
    lower_bound: float | None,
    count: tl.int64,
    tokens: tl.int64,
    g: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    part, column, rate, bias = _load_parameters(a_log, dt_bias, heads, width, columns)
    row = part * rows + tl.arange(0, rows)[:, None]
    mask = (row < count) & (column < heads * width)
    index = (row // tokens, row % tokens, column // width, column % width)
    z = tl.load(at(raw, index), mask, 0.0).to(tl.float32) + bias
    tl.store(g + row * (heads * width) + column, log_decay_of(z, rate, lower_bound), mask)


@kernel
def _gate_gradients(
    raw: View,
    a_log: View,
    dt_bias: View | None,
    lower_bound: float | None,
    count: tl.int64,
    tokens: tl.int64,
    grad: View,
    grad_raw: tl.tensor,
    sums: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    part, column, rate, bias = _load_parameters(a_log, dt_bias, heads, width, columns)
    present = column < heads * width
    rate_sums = tl.full([rows, columns], 0, tl.float32)
    bias_sums = rate_sums
    first = part * (tiles * rows)
    for offset in range(0, tl.minimum(count - first, tiles * rows), rows):
        row = first + offset + tl.arange(0, rows)[:, None]
        mask = (row < count) & present
        index = (row // tokens, row % tokens, column // width, column % width)
        z = tl.load(at(raw, index), mask, 0.0).to(tl.float32) + bias
        scaled = rate * tl.load(at(grad, index), mask, 0.0)
        if lower_bound is None:
            grad_z = -scaled * sigmoid_and_slope(z)[0]
            rate_sums -= scaled * softplus(z)
        else:
            grad_z = lower_bound * scaled * sigmoid_and_slope(rate * z)[1]
            rate_sums += grad_z * z
        bias_sums += grad_z
        tl.store(grad_raw + row * (heads * width) + column, grad_z, mask)
    sums += part * (2 * heads * width) + column
    tl.store(sums, tl.sum(rate_sums, 0, keep_dims=True), present)
    tl.store(sums + heads * width, tl.sum(bias_sums, 0, keep_dims=True), present)
