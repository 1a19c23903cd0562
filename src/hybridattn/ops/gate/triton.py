"""`kda_gate` and its gradients in Triton. A tile is some tokens by some of a token's gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.activations import sigmoid_and_slope, softplus
from hybridattn.backends.triton.launch import cdiv, kernel, launch, program_index, tile_width
from hybridattn.backends.triton.views import View, at, view
from hybridattn.ops.gate.call import LARGEST_A_LOG, BackwardCall, Gate, Gradients, Results

_LARGEST_A_LOG = tl.constexpr(LARGEST_A_LOG)
_TILE = 1024
_TILES_IN_A_SUM = 32


def _sizes(raw: Tensor) -> tuple[int, int, int, int]:
    """Heads, gates a head, and a tile's tokens and gates."""
    heads, width = raw.shape[2], raw.shape[3] if raw.ndim == 4 else 1
    columns = min(tile_width(heads * width, least=1), _TILE)
    return heads, width, _TILE // columns, columns


def _views(raw: Tensor, a_log: Tensor, dt_bias: Tensor | None) -> tuple[View | None, ...]:
    if raw.ndim == 3:
        raw, dt_bias = raw[..., None], None if dt_bias is None else dt_bias[:, None]
    return view(raw), view(a_log), view(dt_bias)


def kda_gate(call: Gate, results: Results) -> None:
    raw, a_log, dt_bias, g = call.raw, call.a_log, call.dt_bias, results.g
    lower_bound = call.lower_bound if call.bounded else None
    heads, width, rows, columns = sizes = _sizes(raw)
    count = raw.shape[0] * raw.shape[1]
    programs = cdiv(count, rows) * cdiv(heads * width, columns)
    inputs = (*_views(raw, a_log, dt_bias), lower_bound, count, raw.shape[1])
    launch(_gate, programs, raw.device, *inputs, g, *sizes)


def kda_gate_backward(call: BackwardCall, results: Gradients) -> None:
    raw, a_log, dt_bias, grad = call.forward.raw, call.forward.a_log, call.forward.dt_bias, call.grad_g
    lower_bound = call.forward.lower_bound if call.forward.bounded else None
    grad_raw, grad_a_log, grad_dt_bias = results
    heads, width, rows, columns = sizes = _sizes(raw)
    count = raw.shape[0] * raw.shape[1]
    parts = cdiv(count, rows * _TILES_IN_A_SUM)
    sums = grad.new_empty(parts, 2, heads, width)
    inputs = (*_views(raw, a_log, dt_bias), lower_bound, count, raw.shape[1])
    gradients = (view(grad if grad.ndim == 4 else grad[..., None]), grad_raw, sums)
    programs = parts * cdiv(heads * width, columns)
    launch(_gate_gradients, programs, raw.device, *inputs, *gradients, *sizes, _TILES_IN_A_SUM)
    rate_sums, bias_sums = sums.sum(0)
    torch.sum(rate_sums, 1, out=grad_a_log)
    grad_dt_bias.view(heads, width).copy_(bias_sums)


@triton.jit
def _load_parameters(
    a_log: View, dt_bias: View | None, heads: tl.constexpr, width: tl.constexpr, columns: tl.constexpr
) -> tl.tuple:
    """This program's unit of tokens, and its gates' columns, rates and biases."""
    tiles: tl.constexpr = (heads * width + columns - 1) // columns
    program = program_index()
    column = (program % tiles).to(tl.int32) * columns + tl.arange(0, columns)[None, :]
    present = column < heads * width
    log_rate = tl.load(at(a_log, (column // width,)), present, 0.0).to(tl.float32)
    rate = tl.exp(tl.where(log_rate > _LARGEST_A_LOG, _LARGEST_A_LOG, log_rate))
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
    unit, column, rate, bias = _load_parameters(a_log, dt_bias, heads, width, columns)
    row = unit * rows + tl.arange(0, rows)[:, None]
    mask = (row < count) & (column < heads * width)
    index = (row // tokens, row % tokens, column // width, column % width)
    z = tl.load(at(raw, index), mask, 0.0).to(tl.float32) + bias
    result = -rate * softplus(z) if lower_bound is None else lower_bound * sigmoid_and_slope(rate * z)[0]
    tl.store(g + row * (heads * width) + column, result, mask)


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
