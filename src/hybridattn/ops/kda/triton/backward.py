"""The delta rule's gradients in Triton. The names are those of `triton_chunks`.

The chunks are prepared again. One scan records the state before each chunk, and a reverse scan the gradient
of the state after it. With those, every chunk finds its gradients alone, so there are no atomic sums.

Tiles are [channel, token]. Left operands are then in registers, and all warps share the right ones.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import Batch, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.operands import exact_product, load_operand, operand, product, transposed
from hybridattn.backends.triton.pools import slots_of
from hybridattn.backends.triton.views import View, aligned, at, view
from hybridattn.ops.kda.call import BackwardCall, Gradients
from hybridattn.ops.kda.triton.chunks import count_chunks, first_chunk, prepare_chunks
from hybridattn.ops.kda.triton.cuts import cut_masks, gate_operand, is_behind_cut
from hybridattn.ops.kda.triton.forward import is_first_call
from hybridattn.ops.kda.triton.plan import plan_for
from hybridattn.ops.kda.triton.scan import Trace, scan
from hybridattn.ops.kda.triton.tokens import inverse_norms, load_rows, scratch_rows, tokens_of


def kda_backward(call: BackwardCall, gradients: Gradients) -> None:
    (given, initial_state), grad_out, grad_state = call
    q, k, v, cu_seqlens = given.q, given.k, given.v, given.cu_seqlens
    grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state = gradients
    plan, tokens = plan_for(k, v), tokens_of(given)
    seed = None if q is None else aligned(grad_out)
    start = None if initial_state is None else aligned(initial_state)
    count = count_chunks(v, cu_seqlens, plan, 0)
    new_planes = partial(v.new_empty, dtype=plan.plane_dtype)
    forward, reverse = (
        Trace(
            new_planes(count, plan.heads, plan.planes, plan.padded_values, plan.key_tile),
            new_planes(*v.shape[:3], plan.planes, plan.padded_values),
        )
        for _ in range(2)
    )
    first_call = is_first_call(v, "backward", plan, tensors=(q, start, cu_seqlens))
    chunks = prepare_chunks(tokens, v, cu_seqlens, plan, 0)
    layout = (slots_of(grad_state), cu_seqlens, plan)
    scan_all = partial(scan, shortest=0, may_split=first_call or v.shape[1] >= plan.shortest_split)
    scan_all(chunks, v, aligned(v), None, start, None, *layout, trace=forward)
    scan_all(
        chunks, v, seed, grad_v, aligned(grad_state), grad_initial_state, *layout, trace=reverse, reverse=True
    )
    del chunks

    pairs = v.new_empty(count, plan.heads, 2, plan.chunk, plan.chunk, dtype=torch.float32)
    views = map(view, (seed, None if q is None else grad_q, grad_k, grad_g, grad_beta))
    options = {"num_warps": plan.gradient_warps, "num_stages": plan.gradient_stages}
    programs = count_tiles(v, cu_seqlens, plan.chunk) * plan.heads
    launch(_gradients, programs, v.device, *tokens, *forward, *reverse, pairs, *views, plan, **options)


@triton.jit
def _load_tile(tensor: View, rows: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    return tl.trans(load_rows(tensor, rows, tl.arange(0, plan.key_tile), plan.key_dim))


@triton.jit
def _store_tile(tensor: View, rows: tl.tuple, tile: tl.tensor, plan: tl.constexpr) -> None:
    row, token, head, present = rows
    channel = tl.arange(0, plan.key_tile)[:, None]
    tl.store(
        at(tensor, (row, token[None, :], head, channel)), tile, present[None, :] & (channel < plan.key_dim)
    )


@triton.jit
def _load_values(
    traced: tl.tuple, grad_out: View | None, rows: tl.tuple, column: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """[token, value] operands: E, and the gradients of v and of the output, for which v's stands in."""
    errors = load_operand(traced[0][:, None] + column[None, :], plan.padded_values, rows[3][:, None])
    grad_v = load_operand(traced[1][:, None] + column[None, :], plan.padded_values, rows[3][:, None])
    seed = grad_v
    if grad_out is not None:
        seed = operand(load_rows(grad_out, rows, column, plan.value_dim, False), plan.planes)
    return errors, grad_v, seed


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
    traced: tl.tuple,
    grad_out: View | None,
    rows: tl.tuple,
    plan: tl.constexpr,
) -> tl.tuple:
    """The gradients of the reads, queries, writes and decay, and with no mask those of L and the scores."""
    size: tl.constexpr = plan.padded_values * plan.key_tile
    grad_reads = tl.full([plan.key_tile, plan.chunk], 0, tl.float32)
    grad_lower = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    grad_queries, grad_writes, grad_scores = grad_reads, grad_reads, grad_lower
    overlaps = tl.full([plan.key_tile, plan.value_slab], 0, tl.float32)
    for first in range(0, plan.padded_values, plan.value_slab):
        column = first + tl.arange(0, plan.value_slab)
        cells = tl.arange(0, plan.key_tile)[:, None] + column[None, :] * plan.key_tile
        before, after = load_operand(states + cells, size), load_operand(grad_states + cells, size)
        errors, grad_v, seed = _load_values(traced, grad_out, rows, column, plan)
        overlaps += _whole(before) * _whole(after)
        grad_reads = product(before, transposed(grad_v), grad_reads)
        grad_lower = product(grad_v, transposed(errors), grad_lower)
        if grad_out is not None:
            grad_queries = product(before, transposed(seed), grad_queries)
            grad_scores = exact_product(seed, transposed(errors), grad_scores)
        # Adding waits for the products. Otherwise the next loads overwrite what they are still reading.
        grad_writes += product(after, transposed(errors))
    return grad_reads, grad_queries, grad_writes, tl.sum(overlaps, 1), -grad_lower, grad_scores


@triton.jit
def _pairs_by_level(grad_pairs: tl.tensor, betas: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """Each level's planes in turn: they lead from readers to writers, and from writers to readers."""
    levels: tl.constexpr = plan.levels
    i, j = tl.arange(0, plan.chunk)[:, None], tl.arange(0, plan.chunk)[None, :]
    upper = tl.load(grad_pairs + j * plan.chunk + i) * betas[:, None]
    both_ways = operand(tl.where(j < i, tl.load(grad_pairs + i * plan.chunk + j), upper), plan.planes)
    planes: tl.tuple = ()
    for level in tl.static_range(levels):
        for plane in tl.static_range(len(both_ways)):
            planes += (tl.where(cut_masks(level, plan.chunk)[0], both_ways[plane], 0.0),)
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
def _through_pairs(
    vectors: tl.tensor, pairs: tl.tuple, level: tl.constexpr, planes: tl.constexpr
) -> tl.tensor:
    return product(operand(vectors, planes), pairs[level * planes : (level + 1) * planes])


@triton.jit
def _load_normalised(tensor: View, rows: tl.tuple, l2norm: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    vectors = load_rows(tensor, rows, tl.arange(0, plan.key_tile), plan.key_dim)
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
    g: View,
    beta: View,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    per_head: tl.constexpr,
    states: tl.tensor,
    errors: tl.tensor,
    grad_states: tl.tensor,
    grad_v: tl.tensor,
    pairs: tl.tensor,
    grad_out: View | None,
    grad_q: View | None,
    grad_k: View,
    grad_g: View,
    grad_beta: View,
    plan: tl.constexpr,
) -> None:
    planes: tl.constexpr = plan.planes
    levels: tl.constexpr = plan.levels
    program = program_index()
    head = program % plan.heads
    sequence, offset = find_tile(batch, program // plan.heads, plan.chunk)
    row, start, length = sequence_span(batch, sequence)
    if offset >= length:
        return
    index = tl.arange(0, plan.chunk)
    i, j = index[:, None], index[None, :]
    token, present = start + offset + index, offset + index < length
    key_rows, rows = (row, token, head // plan.group, present), (row, token, head, present)
    number = (first_chunk(batch, sequence, 0, plan) + offset // plan.chunk) * plan.heads + head
    scratch = scratch_rows(batch, row, token, head, plan) * plan.padded_values
    state = number * (planes * plan.padded_values * plan.key_tile)
    grad_reads, grad_queries, grad_writes, grad_decay, grad_lower, grad_scores = _sum_over_values(
        states + state, grad_states + state, (errors + scratch, grad_v + scratch), grad_out, rows, plan
    )
    # Several warps hold each of these numbers. Through memory, they are shared out.
    area: tl.constexpr = plan.chunk * plan.chunk
    pairs += number * (2 * area)
    tl.store(pairs + i * plan.chunk + j, grad_lower)
    if q is not None:
        tl.store(pairs + area + i * plan.chunk + j, grad_scores * scale)
    tl.debug_barrier()
    betas = tl.load(at(beta, (row, token, head)), present, 0.0).to(tl.float32)
    keys, key_factors = _load_normalised(k, key_rows, l2norm, plan)
    gates = gate_operand(_load_tile(g, rows, plan), planes)
    if q is not None:
        queries, query_factors = _load_normalised(q, key_rows, l2norm, plan)
        grad_diagonal = tl.load(pairs + area + j * (plan.chunk + 1))
        query_pairs = _pairs_by_level(pairs + area, betas, plan)
    key_pairs, betas = _pairs_by_level(pairs, betas, plan), betas[None, :]
    level_spans: tl.tuple = ()
    for level in tl.static_range(levels):
        level_spans += operand(cut_masks(level, plan.chunk)[1], planes)

    before, after = operand(j <= i, planes), operand(j > i, planes)
    from_start = _decay_over(before, gates)
    # A key acts twice: as itself where it reads, and as w where it writes.
    grad_keys, grad_w = -grad_reads * from_start, grad_writes * _decay_over(after, gates)
    terms = grad_keys * keys + tl.where(j == plan.chunk - 1, grad_decay[:, None] * from_start, 0.0)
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
        pulls = _through_pairs(keys * to_cut, key_pairs, level, planes) * to_cut
        grad_keys, terms = tl.where(reading, grad_keys + pulls, grad_keys), pulls * keys
        if q is not None:
            vectors = tl.where(reading, queries, keys)
            query_pulls = _through_pairs(vectors * to_cut, query_pairs, level, planes) * to_cut
            grad_queries = tl.where(reading, grad_queries + query_pulls, grad_queries)
            pulls, terms = pulls + query_pulls, terms + query_pulls * vectors
        grad_w = tl.where(reading, grad_w, grad_w + pulls)
        grad_gates = _credit_gates(grad_gates, spans, tl.where(reading, terms, terms * betas), planes)

    if per_head:
        tl.store(at(grad_g, (row, token, head)), tl.sum(grad_gates, 0), present)
    else:
        _store_tile(grad_g, rows, grad_gates, plan)
    tl.store(at(grad_beta, (row, token, head)), tl.sum(grad_w * keys, 0), present)
    _store_tile(grad_k, rows, _through_norm(grad_keys + grad_w * betas, keys, key_factors, l2norm), plan)
    if q is not None:
        _store_tile(grad_q, rows, _through_norm(grad_queries, queries, query_factors, l2norm), plan)
