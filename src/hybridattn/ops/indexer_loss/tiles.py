"""Indexer training, a tile of queries at a time: gather their selected keys, then one batched matmul.

Only a tile's keys and per-head scores exist at once. The backward pass computes them again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.indexer_loss.records import (
    PerUnit,
    Scoring,
    ScoringBackward,
    ScoringGradients,
    Targeting,
    selected_units,
)
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import Places, places_of
from hybridattn.ops.rows.visibility import sees

# Numbers in a tile: few enough for a CPU's cache, and enough to fill a GPU.
_CPU_TILE = 2**20
_GPU_TILE = 2**26


class Tile(NamedTuple):
    """Some queries, and the [queries, topk * block_size] tokens that they select."""

    queries: tuple[Tensor, Tensor]  # Batch rows and tokens.
    keys: Places  # A hidden token points at the cache's first row.
    hidden: Tensor


def index_scores(call: Scoring, results: PerUnit) -> None:
    q, k, weights, out = call.queries.main, call.keys.main[:, :, 0], call.weights, results.out
    out.fill_(-torch.inf)
    for tile in _tiles(call):
        activations = _matmul(q[tile.queries].float(), _rows(k, tile.keys).float().mT).relu_()
        scores = _token_scores(weights[tile.queries].float(), activations, tile)
        out[tile.queries] = scores.unflatten(1, (out.shape[2], -1)).amax(2)


def index_scores_backward(backward: ScoringBackward, gradients: ScoringGradients) -> None:
    (call, grad), (grad_q, grad_k, grad_weights) = backward, gradients
    q, k, weights, grad_k = call.queries.main, call.keys.main[:, :, 0], call.weights, grad_k[:, :, 0]
    for tile in _tiles(call):
        # Unused rows and padding queries may hold NaN, which a zero gradient would not cancel.
        no_key = tile.hidden.all(1, keepdim=True)
        query = q[tile.queries].float().masked_fill_(no_key[..., None], 0)
        weight = weights[tile.queries].float().masked_fill_(no_key, 0)
        keys = _rows(k, tile.keys).float().masked_fill_(tile.hidden[..., None], 0)
        activations = _matmul(query, keys.mT).relu_()
        grad_scores = grad[tile.queries]
        if call.selection.block_size > 1:
            by_unit = _token_scores(weight, activations, tile).unflatten(1, (grad.shape[2], -1))
            best = by_unit.argmax(2, keepdim=True)
            grad_scores = torch.zeros_like(by_unit).scatter_(2, best, grad_scores[..., None]).flatten(1)
        grad_scores = grad_scores.masked_fill_(tile.hidden, 0)[:, None]
        grad_weights[tile.queries] = _matmul(grad_scores, activations.mT)[:, 0].to(weights.dtype)
        grad_logits = activations.sign_().mul_(grad_scores).mul_(weight[..., None])
        grad_q[tile.queries] = _matmul(grad_logits, keys).to(q.dtype)
        slots = tile.keys.pages * k.shape[1] + tile.keys.rows
        grad_k.flatten(0, 1).index_add_(0, slots.flatten(), _matmul(grad_logits.mT, query).flatten(0, 1))


def indexer_target(call: Targeting, results: PerUnit) -> None:
    (q, q_rope), kv, kv_rope, sinks = call.queries, call.keys.main[:, :, 0], call.keys.rope, call.sinks
    out = results.out.zero_()
    for tile in _tiles(call):
        query, keys = _joined(q, q_rope, tile.queries), _joined(kv, kv_rope, tile.keys)
        keys = decode_rows(keys, q.shape[3]) if kv.dtype is torch.uint8 else keys.float()
        scores = _matmul(query.float(), keys.mT).mul_(math.copysign(1, call.scale))
        # Scaled before their maximum is subtracted, large scores would lose the differences between them.
        peaks = scores.masked_fill(tile.hidden[:, None], -torch.inf).amax(2, keepdim=True)
        logits = scores.sub_(peaks).mul_(abs(call.scale)).masked_fill_(tile.hidden[:, None], -torch.inf)
        probabilities = logits.softmax(2)
        if sinks is not None:
            # Each head is weighted by the share that its sink leaves, in log space so tiny shares do not
            # underflow.
            lead = peaks[..., 0] * abs(call.scale) - sinks + logits.logsumexp(2)
            shares = torch.nn.functional.logsigmoid(lead).softmax(1)
            probabilities *= shares[..., None]
        mass = probabilities.sum(1).unflatten(1, (out.shape[2], -1)).sum(2)
        out[tile.queries] = (mass / mass.sum(1, keepdim=True)).masked_fill_(tile.hidden.all(1, True), 0)


def _tiles(call: Scoring | Targeting) -> Iterator[Tile]:
    """Works on the tensors' device throughout, so that a GPU never waits for the host."""
    q, indices, page_table = call.queries.main, selected_units(call), call.layout.page_table
    pages, page_size, _, width = call.keys.main.shape
    room = page_size * (1 if page_table is None else page_table.shape[1])
    if 0 in (indices.numel(), pages, room):
        return
    block_size = min(call.selection.block_size, room)  # Either way, unit 0 is the whole sequence.
    budget = _CPU_TILE if q.is_cpu else _GPU_TILE
    step = max(budget // (indices.shape[2] * block_size * (width + q.shape[2])), 1)
    within_unit = torch.arange(block_size, device=q.device)
    columns = _describe_queries(call, room)
    for first in range(0, len(columns[0]), step):
        row, token, sequence, position, start, end = (column[first : first + step] for column in columns)
        units = indices[row, token].long().clamp(-1, room)
        key = (units[..., None] * block_size + within_unit).flatten(1)
        hidden = ~sees(call.visibility, key, position, start, end)
        page, key_row = places_of(call.layout, page_size, sequence, key.masked_fill_(hidden, 0))
        hidden |= (page < 0) | (page >= pages)
        yield Tile((row, token), Places(page.masked_fill(hidden, 0), key_row), hidden)


def _describe_queries(call: Scoring | Targeting, room: int) -> tuple[Tensor, ...]:
    """Each query's batch row and token; then, as columns, its sequence, position and range of keys."""
    indices, seq_lens, cu_seqlens = selected_units(call), call.layout.seq_lens, call.layout.cu_seqlens
    positions, seq_starts = call.visibility.positions, call.visibility.seq_starts
    batch, tokens, _ = indices.shape
    flat = torch.arange(batch * tokens, device=indices.device)
    row, token = flat // tokens, flat % tokens
    if cu_seqlens is None:
        sequence, remaining = row, tokens - token
    else:
        ends = cu_seqlens[1:].long().contiguous()
        sequence = torch.searchsorted(ends, token, right=True).clamp_(max=len(ends) - 1)
        remaining = ends[sequence] - token
    start = torch.zeros_like(flat) if seq_starts is None else seq_starts[sequence].clamp(min=0)
    end = torch.full_like(flat, room) if seq_lens is None else seq_lens[sequence].clamp(max=room)
    position = end - remaining if positions is None else positions.flatten()
    return row, token, *(column.long()[:, None] for column in (sequence, position, start, end))


def _token_scores(weights: Tensor, activations: Tensor, tile: Tile) -> Tensor:
    return _matmul(weights[:, None], activations)[:, 0].masked_fill_(tile.hidden, -torch.inf)


def _joined(main: Tensor, rope: Tensor | None, at: tuple[Tensor, Tensor]) -> Tensor:
    return _rows(main, at) if rope is None else torch.cat([_rows(main, at), _rows(rope, at)], -1)


def _rows(tensor: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
    if tensor.stride(0) != tensor.shape[1] * tensor.stride(1):
        return tensor[at]
    # With one index, whole rows are copied at once, which is faster.
    slots = at[0] * tensor.shape[1] + at[1]
    return tensor.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    # Autocast leaves a call with `out` alone, so the product stays in float32.
    return torch.bmm(left, right, out=left.new_empty(*left.shape[:2], right.shape[2]))
