"""The delta rule's gradients in Triton. The names are those of `chunks`.

The chunks are prepared again. One scan records the state before each chunk, and a reverse scan the gradient
of the state after it. With those, every chunk finds its gradients alone, so there are no atomic sums.

Tiles are [channel, token]. Left operands are then in registers, and all warps share the right ones.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import Batch, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import is_first_call, kernel, launch, program_index
from hybridattn.backends.triton.operands import exact_product, load_operand, operand, product, transposed
from hybridattn.backends.triton.pools import slots_of
from hybridattn.backends.triton.views import View, aligned, at, view
from hybridattn.ops.kda.call import BackwardCall, Gradients, state_shape
from hybridattn.ops.kda.triton.chunks import count_chunks, first_chunk
from hybridattn.ops.kda.triton.cuts import cut_masks, gate_operand, is_behind_cut
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas
from hybridattn.ops.kda.triton.prepare import prepare_chunks
from hybridattn.ops.kda.triton.scan import Trail, scan
from hybridattn.ops.kda.triton.tokens import Pass, inverse_norms, load_rows, scratch_rows, tokens_of


def kda_backward(call: BackwardCall, gradients: Gradients) -> None:
    given, initial_state = call.forward.tokens, call.forward.initial_state
    tokens, v = tokens_of(given), given.v
    tiling, count = tokens.tiling, count_chunks(tokens, 0)
    grad_out = None if given.q is None else aligned(call.grad_out)
    start = None if initial_state is None else aligned(initial_state)
    new_planes = partial(v.new_empty, dtype=tiling.plane_dtype)
    forward, reverse = (
        Trail(
            new_planes(count, tiling.heads, tiling.planes, tiling.padded_values, tiling.key_tile),
            new_planes(*v.shape[:3], tiling.planes, tiling.padded_values),
        )
        for _ in range(2)
    )
    may_split = (v.numel() > 0 and is_first_call(call, tiling)) or v.shape[1] >= tiling.shortest_split
    # Stand-ins for the states' gradients that a call lacks, so that one compiled kernel serves all calls.
    new_states = partial(v.new_zeros, state_shape(given), dtype=torch.float32)
    grad_state = aligned(call.grad_final_state) if call.grad_final_state.numel() else new_states()
    grad_start, slots = (
        gradients.grad_initial_state if call.finds_state else new_states(),
        slots_of(grad_state),
    )
    scan_all = partial(scan, prepare_chunks(tokens, 0), tokens, shortest=0, may_split=may_split)
    scan_all(Pass(aligned(v), None, start, None, slots), trail=forward)
    scan_all(
        Pass(grad_out, gradients.grad_v, grad_state, grad_start, slots),
        trail=reverse,
        reverse=True,
    )
    del scan_all  # which frees the prepared chunks

    launch(
        _gradients,
        count_tiles(v, given.cu_seqlens, tiling.chunk) * tiling.heads,
        v.device,
        **tokens.arguments,
        states=forward.states,
        updates=forward.updates,
        grad_states=reverse.states,
        grad_v=reverse.updates,
        squares=v.new_empty(count, tiling.heads, 2, tiling.chunk, tiling.chunk, dtype=torch.float32),
        grad_out=view(grad_out),
        grad_q=None if given.q is None else view(gradients.grad_q),
        grad_k=view(gradients.grad_k),
        grad_g=view(gradients.grad_g),
        grad_beta=view(gradients.grad_beta),
        num_warps=tiling.gradient_warps,
        num_stages=tiling.gradient_stages,
    )


@triton.jit
def _load_tile(tensor: View, rows: tl.tuple, tiling: tl.constexpr) -> tl.tensor:
    return tl.trans(load_rows(tensor, rows, tl.arange(0, tiling.key_tile), tiling.key_dim))


@triton.jit
def _store_tile(tensor: View, rows: tl.tuple, tile: tl.tensor, tiling: tl.constexpr) -> None:
    row, token, head, present = rows
    channel = tl.arange(0, tiling.key_tile)[:, None]
    tl.store(
        at(tensor, (row, token[None, :], head, channel)), tile, present[None, :] & (channel < tiling.key_dim)
    )


@triton.jit
def _load_values(
    trails: tl.tuple, grad_out: View | None, rows: tl.tuple, column: tl.tensor, tiling: tl.constexpr
) -> tl.tuple:
    """Z, v's gradient and the output's, as [token, value] operands. With no output, the third is unused."""
    updates = load_operand(trails[0][:, None] + column[None, :], tiling.padded_values, rows[3][:, None])
    grad_v = load_operand(trails[1][:, None] + column[None, :], tiling.padded_values, rows[3][:, None])
    seed = grad_v
    if grad_out is not None:
        seed = operand(load_rows(grad_out, rows, column, tiling.value_dim, False), tiling.planes)
    return updates, grad_v, seed


@triton.jit
def _whole(planes: tl.tuple) -> tl.tensor:
    tile = planes[0].to(tl.float32)
    if len(planes) == 2:
        tile += planes[1].to(tl.float32)
    return tile


@triton.jit
def _sum_over_values(
    states: tl.tensor,
    grad_states: tl.tensor,
    trails: tl.tuple,
    grad_out: View | None,
    rows: tl.tuple,
    tiling: tl.constexpr,
) -> tl.tuple:
    """The gradients of the reads, queries, writes and decay, and the unmasked ones of A and the scores."""
    size: tl.constexpr = tiling.padded_values * tiling.key_tile
    grad_reads = tl.full([tiling.key_tile, tiling.chunk], 0, tl.float32)
    grad_lower = tl.full([tiling.chunk, tiling.chunk], 0, tl.float32)
    grad_queries, grad_writes, grad_scores = grad_reads, grad_reads, grad_lower
    overlaps = tl.full([tiling.key_tile, tiling.value_slab], 0, tl.float32)
    for first in range(0, tiling.padded_values, tiling.value_slab):
        column = first + tl.arange(0, tiling.value_slab)
        cells = tl.arange(0, tiling.key_tile)[:, None] + column[None, :] * tiling.key_tile
        before, after = load_operand(states + cells, size), load_operand(grad_states + cells, size)
        updates, grad_v, seed = _load_values(trails, grad_out, rows, column, tiling)
        overlaps += _whole(before) * _whole(after)
        grad_reads = product(before, transposed(grad_v), grad_reads)
        grad_lower = product(grad_v, transposed(updates), grad_lower)
        if grad_out is not None:
            grad_queries = product(before, transposed(seed), grad_queries)
            grad_scores = exact_product(seed, transposed(updates), grad_scores)
        # Adding waits for the products. Otherwise the next loads overwrite what they are still reading.
        grad_writes += product(after, transposed(updates))
    return grad_reads, grad_queries, grad_writes, tl.sum(overlaps, 1), -grad_lower, grad_scores


@triton.jit
def _mask_by_level(square: tl.tensor, betas: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """The gradient of A or the scores, mirrored above the diagonal, as an operand masked for each level."""
    levels: tl.constexpr = tiling.levels
    i, j = tl.arange(0, tiling.chunk)[:, None], tl.arange(0, tiling.chunk)[None, :]
    upper = tl.load(square + j * tiling.chunk + i) * betas[:, None]
    both_ways = operand(tl.where(j < i, tl.load(square + i * tiling.chunk + j), upper), tiling.planes)
    planes: tl.tuple = ()
    for level in tl.static_range(levels):
        for plane in tl.static_range(len(both_ways)):
            planes += (tl.where(cut_masks(level, tiling.chunk)[0], both_ways[plane], 0.0),)
    return planes


@triton.jit
def _decay_over(spans: tl.tuple, gates: tl.tuple) -> tl.tensor:
    return tl.exp2(product(gates, transposed(spans)))


@triton.jit
def _credit_gates(
    grad_gates: tl.tensor, spans: tl.tuple, terms: tl.tensor, planes: tl.constexpr
) -> tl.tensor:
    """The reverse of `_decay_over`. Nothing is subtracted, so a gate that erases the state gets exactly 0."""
    return product(operand(terms, planes), spans, grad_gates)


@triton.jit
def _through_level(
    vectors: tl.tensor, masked: tl.tuple, level: tl.constexpr, planes: tl.constexpr
) -> tl.tensor:
    return product(operand(vectors, planes), masked[level * planes : (level + 1) * planes])


@triton.jit
def _load_normalised(tensor: View, rows: tl.tuple, l2norm: tl.constexpr, tiling: tl.constexpr) -> tl.tuple:
    vectors = load_rows(tensor, rows, tl.arange(0, tiling.key_tile), tiling.key_dim)
    factors = inverse_norms(vectors, l2norm)
    return tl.trans(vectors * factors[:, None]), factors


@triton.jit
def _through_norm(
    gradient: tl.tensor, unit: tl.tensor, factors: tl.tensor, l2norm: tl.constexpr
) -> tl.tensor:
    if l2norm:
        gradient = (gradient - unit * tl.sum(gradient * unit, 0)[None, :]) * factors[None, :]
    return gradient


@kernel
def _gradients(
    q: View | None,
    k: View,
    g: Gates,
    beta: Betas,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    states: tl.tensor,
    updates: tl.tensor,
    grad_states: tl.tensor,
    grad_v: tl.tensor,
    squares: tl.tensor,
    grad_out: View | None,
    grad_q: View | None,
    grad_k: View,
    grad_g: View,
    grad_beta: View,
    tiling: tl.constexpr,
) -> None:
    planes: tl.constexpr = tiling.planes
    levels: tl.constexpr = tiling.levels
    program = program_index()
    head = program % tiling.heads
    sequence, offset = find_tile(batch, program // tiling.heads, tiling.chunk)
    row, start, length = sequence_span(batch, sequence)
    if offset >= length:
        return
    index = tl.arange(0, tiling.chunk)
    i, j = index[:, None], index[None, :]
    token, present = start + offset + index, offset + index < length
    key_rows, rows = (row, token, head // tiling.group, present), (row, token, head, present)
    number = (first_chunk(batch, sequence, 0, tiling) + offset // tiling.chunk) * tiling.heads + head
    scratch = scratch_rows(batch, row, token, head, tiling) * tiling.padded_values
    state = number * (planes * tiling.padded_values * tiling.key_tile)
    grad_reads, grad_queries, grad_writes, grad_decay, grad_lower, grad_scores = _sum_over_values(
        states + state, grad_states + state, (updates + scratch, grad_v + scratch), grad_out, rows, tiling
    )
    # Several warps hold copies of these two gradients. Reloaded from scratch, each number has one owner.
    area: tl.constexpr = tiling.chunk * tiling.chunk
    squares += number * (2 * area)
    tl.store(squares + i * tiling.chunk + j, grad_lower)
    if q is not None:
        tl.store(squares + area + i * tiling.chunk + j, grad_scores * scale)
    tl.debug_barrier()
    betas = load_betas(beta, (row, token, head), present)
    keys, key_factors = _load_normalised(k, key_rows, l2norm, tiling)
    gates = gate_operand(_load_tile(g.stored, rows, tiling), planes)
    if q is not None:
        queries, query_factors = _load_normalised(q, key_rows, l2norm, tiling)
        grad_diagonal = tl.load(squares + area + j * (tiling.chunk + 1))
        query_levels = _mask_by_level(squares + area, betas, tiling)
    key_levels, betas = _mask_by_level(squares, betas, tiling), betas[None, :]
    level_spans: tl.tuple = ()
    for level in tl.static_range(levels):
        level_spans += operand(cut_masks(level, tiling.chunk)[1], planes)

    before, after = operand(j <= i, planes), operand(j > i, planes)
    from_start = _decay_over(before, gates)
    # A key acts twice: as itself where it reads, and as w where it writes.
    grad_keys, grad_w = -grad_reads * from_start, grad_writes * _decay_over(after, gates)
    terms = grad_keys * keys + tl.where(j == tiling.chunk - 1, grad_decay[:, None] * from_start, 0.0)
    if q is not None:
        grad_queries *= scale * from_start
        terms += grad_queries * queries
    grad_gates = _credit_gates(None, before, terms, planes)
    grad_gates = _credit_gates(grad_gates, after, grad_w * keys * betas, planes)
    if q is not None:
        grad_queries += grad_diagonal * betas * keys
        grad_w += grad_diagonal * queries

    for level in tl.static_range(levels):
        spans, reading = (level_spans[level],), is_behind_cut(j, level)
        to_cut = _decay_over(spans, gates)
        pulls = _through_level(keys * to_cut, key_levels, level, planes) * to_cut
        grad_keys, terms = tl.where(reading, grad_keys + pulls, grad_keys), pulls * keys
        if q is not None:
            vectors = tl.where(reading, queries, keys)
            query_pulls = _through_level(vectors * to_cut, query_levels, level, planes) * to_cut
            grad_queries = tl.where(reading, grad_queries + query_pulls, grad_queries)
            pulls, terms = pulls + query_pulls, terms + query_pulls * vectors
        grad_w = tl.where(reading, grad_w, grad_w + pulls)
        grad_gates = _credit_gates(grad_gates, spans, tl.where(reading, terms, terms * betas), planes)

    if g.per_head:
        tl.store(at(grad_g, (row, token, head)), tl.sum(grad_gates, 0), present)
    else:
        _store_tile(grad_g, rows, grad_gates, tiling)
    tl.store(at(grad_beta, (row, token, head)), tl.sum(grad_w * keys, 0), present)
    _store_tile(grad_k, rows, _through_norm(grad_keys + grad_w * betas, keys, key_factors, l2norm), tiling)
    if q is not None:
        _store_tile(grad_q, rows, _through_norm(grad_queries, queries, query_factors, l2norm), tiling)
