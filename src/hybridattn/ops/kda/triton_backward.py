"""The delta rule's gradients in Triton. The names are those of `triton_chunks`.

The chunks are prepared again. One scan records the state before each chunk, and a reverse scan the gradient
of the state after it. With those, every chunk finds its gradients alone, so there are no atomic sums.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.batches import Batch, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.operands import load_operand, operand, product, transposed
from hybridattn.backends.triton.pools import slots_of
from hybridattn.backends.triton.views import View, aligned, at, view
from hybridattn.ops.kda.triton import is_first_call
from hybridattn.ops.kda.triton_chunks import cut_masks, decay_over, pair_decays, prepare_chunks
from hybridattn.ops.kda.triton_plan import plan_for
from hybridattn.ops.kda.triton_scan import Trace, scan
from hybridattn.ops.kda.triton_tokens import inverse_norms, load_gates, load_rows, scratch_rows, tokens_of


def kda_backward(
    grad_out: Tensor,
    grad_state: Tensor,
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    qk_l2norm: bool,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_g: Tensor,
    grad_beta: Tensor,
    grad_initial_state: Tensor,
) -> None:
    plan, tokens = plan_for(k, v), tokens_of(q, k, g, beta, cu_seqlens, scale, qk_l2norm)
    seed = None if q is None else aligned(grad_out)
    start = None if initial_state is None else aligned(initial_state)
    count = count_tiles(v, cu_seqlens, plan.chunk)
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
    scan_all(chunks, aligned(v), None, start, None, *layout, trace=forward)
    scan_all(
        chunks, seed, grad_v, aligned(grad_state), grad_initial_state, *layout, trace=reverse, reverse=True
    )
    del chunks

    # The norm's gradient needs sums over whole keys, so until then the gradients wait in float32.
    results = (None if q is None else grad_q, grad_k)
    drafts = [x if x is None or not qk_l2norm else torch.empty_like(x, dtype=torch.float32) for x in results]
    views = (*map(view, (seed, *drafts, *results, grad_g)), view(grad_beta))
    options = {"num_warps": plan.chunk // 16, "num_stages": 2}
    launch(_gradients, count * plan.heads, v.device, *tokens, *forward, *reverse, *views, plan, **options)


@triton.jit
def _load_seed(grad_out: View, rows: tl.tuple, column: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    tile = load_rows(grad_out, rows, column, plan.value_dim)
    return operand(tile.to(grad_out.pointer.dtype.element_ty), plan.planes)


@triton.jit
def _store_rows(
    tensor: View, rows: tl.tuple, channel: tl.tensor, tile: tl.tensor, plan: tl.constexpr
) -> None:
    row, token, head, present = rows
    mask = present[:, None] & (channel < plan.key_dim)[None, :]
    tl.store(at(tensor, (row, token[:, None], head, channel[None, :])), tile, mask)


@triton.jit
def _pair_gradients(
    errors: tl.tensor, grad_v: tl.tensor, grad_out: View | None, rows: tl.tuple, plan: tl.constexpr
) -> tl.tuple:
    """The gradients of L and of the scores, with no mask applied."""
    present = rows[3]
    grad_lower = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    grad_scores = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    for first in range(0, plan.padded_values, plan.value_slab):
        column = first + tl.arange(0, plan.value_slab)
        right = load_operand(errors[None, :] + column[:, None], plan.padded_values, present[None, :])
        left = load_operand(grad_v[:, None] + column[None, :], plan.padded_values, present[:, None])
        grad_lower = product(left, right, grad_lower)
        if grad_out is not None:
            grad_scores = product(_load_seed(grad_out, rows, column, plan), right, grad_scores)
    return -grad_lower, grad_scores


@triton.jit
def _state_gradients(
    states: tl.tensor,
    grad_states: tl.tensor,
    errors: tl.tensor,
    grad_v: tl.tensor,
    grad_out: View | None,
    rows: tl.tuple,
    plan: tl.constexpr,
) -> tl.tuple:
    """The gradients of the reads, queries, writes and decay, for the key channels that `states` points at."""
    size: tl.constexpr = plan.padded_values * plan.key_tile
    present = rows[3][:, None]
    grad_reads = tl.full([plan.chunk, plan.slab], 0, tl.float32)
    grad_queries, grad_writes = grad_reads, grad_reads
    overlap = tl.full([plan.value_slab, plan.slab], 0, tl.float32)
    for first in range(0, plan.padded_values, plan.value_slab):
        column = first + tl.arange(0, plan.value_slab)
        before = load_operand(states[None, :] + column[:, None] * plan.key_tile, size)
        after = load_operand(grad_states[None, :] + column[:, None] * plan.key_tile, size)
        overlap += _whole(before) * _whole(after)
        left = load_operand(grad_v[:, None] + column[None, :], plan.padded_values, present)
        grad_reads = product(left, before, grad_reads)
        left = load_operand(errors[:, None] + column[None, :], plan.padded_values, present)
        grad_writes = product(left, after, grad_writes)
        if grad_out is not None:
            grad_queries = product(_load_seed(grad_out, rows, column, plan), before, grad_queries)
    return grad_reads, grad_queries, grad_writes, tl.sum(overlap, 0)


@triton.jit
def _whole(planes: tl.tuple) -> tl.tensor:
    tile = planes[0].to(tl.float32)
    if len(planes) == 2:
        tile += planes[1].to(tl.float32)
    return tile


@triton.jit
def _credit_gates(
    grad_gates: tl.tensor | None, spans: tl.tensor, terms: tl.tensor, planes: tl.constexpr
) -> tl.tensor:
    """The reverse of `decay_over`. Nothing is subtracted, so a gate that erases the state gets exactly 0."""
    return product(transposed(operand(spans, planes)), operand(terms, planes), grad_gates)


@triton.jit
def _through_pairs(
    grad_pairs: tl.tensor,
    readers: tl.tensor,
    writers: tl.tuple,
    total: tl.tensor | None,
    planes: tl.constexpr,
) -> tl.tuple:
    """The gradients of both factors of `readers @ writers^T`. That of the writers is added to `total`."""
    pairs = operand(grad_pairs, planes)
    return product(pairs, writers), product(transposed(pairs), operand(readers, planes), total)


@triton.jit
def _finish_norm(
    tensor: View,
    draft: View,
    result: View,
    factors: tl.tensor,
    along: tl.tensor,
    key_rows: tl.tuple,
    rows: tl.tuple,
    plan: tl.constexpr,
) -> None:
    """Removes a draft gradient's part along the vector. `along` is the gradient of the log of its size."""
    for first in range(0, plan.key_dim, plan.slab):
        channel = first + tl.arange(0, plan.slab)
        unit = load_rows(tensor, key_rows, channel, plan.key_dim) * factors
        gradient = load_rows(draft, rows, channel, plan.key_dim) - unit * factors * along[:, None]
        _store_rows(result, rows, channel, gradient, plan)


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
    grad_out: View | None,
    draft_q: View | None,
    draft_k: View,
    grad_q: View | None,
    grad_k: View,
    grad_g: View,
    grad_beta: View,
    plan: tl.constexpr,
) -> None:
    planes: tl.constexpr = plan.planes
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
    traced = scratch_rows(batch, row, token, head, plan) * plan.padded_values
    betas = tl.load(at(beta, (row, token, head)), present, 0.0).to(tl.float32)[:, None]
    key_factors = inverse_norms(k, key_rows, l2norm, plan)[:, None]
    grad_lower, grad_scores = _pair_gradients(errors + traced, grad_v + traced, grad_out, rows, plan)
    if q is not None:
        query_factors = inverse_norms(q, key_rows, l2norm, plan)[:, None]
        grad_diagonal = tl.sum(tl.where(i == j, grad_scores, 0.0), 1)[:, None]
    if per_head:
        between = tl.where(j < i, pair_decays(g, rows, plan), 0.0)
        grad_lower, grad_scores = grad_lower * between, grad_scores * between
        pair_terms = tl.full([plan.chunk, plan.chunk], 0, tl.float32)

    beta_sums = tl.full([plan.chunk], 0, tl.float32)
    gate_sums, along_keys, along_queries = beta_sums, beta_sums, beta_sums
    # What the compiler would hoist out of these loops costs more in spilled registers than it saves.
    for first in tl.range(0, plan.key_dim, plan.slab, disable_licm=True):
        channel = first + tl.arange(0, plan.slab)
        cells = program * (planes * plan.padded_values * plan.key_tile) + channel
        grad_reads, grad_queries, grad_writes, grad_decay = _state_gradients(
            states + cells, grad_states + cells, errors + traced, grad_v + traced, grad_out, rows, plan
        )
        keys = load_rows(k, key_rows, channel, plan.key_dim) * key_factors
        log_decays = load_gates(g, rows, channel, plan.key_dim)
        gates = operand(log_decays * LOG2_E, planes)
        from_start = decay_over(j <= i, gates, planes)
        # A key acts twice: as itself where it reads, and as w where it writes.
        grad_keys, grad_w = -grad_reads * from_start, grad_writes * decay_over(j > i, gates, planes)
        grad_gates = tl.broadcast_to((grad_decay * tl.exp(tl.sum(log_decays, 0)))[None, :], keys.shape)
        grad_gates = _credit_gates(grad_gates, j > i, grad_w * keys * betas, planes)
        terms = grad_keys * keys
        if q is not None:
            queries = load_rows(q, key_rows, channel, plan.key_dim) * (scale * query_factors)
            grad_queries *= from_start
            terms += grad_queries * queries
            grad_queries += grad_diagonal * betas * keys
            grad_w += grad_diagonal * queries
        grad_gates = _credit_gates(grad_gates, j <= i, terms, planes)

        if per_head:
            writers = operand(keys * betas, planes)
            as_reader, grad_w = _through_pairs(grad_lower, keys, writers, grad_w, planes)
            grad_keys += as_reader
            pair_terms += grad_lower * product(operand(keys, planes), transposed(writers))
            if q is not None:
                as_reader, grad_w = _through_pairs(grad_scores, queries, writers, grad_w, planes)
                grad_queries += as_reader
                pair_terms += grad_scores * product(operand(queries, planes), transposed(writers))
        else:
            for level in tl.range(plan.levels, disable_licm=True):
                parted, spans = cut_masks(level, plan.chunk)
                to_cut = decay_over(spans, gates, planes)
                writers = operand(keys * betas * to_cut, planes)
                pairs = tl.where(parted, grad_lower, 0.0)
                as_reader, as_writer = _through_pairs(pairs, keys * to_cut, writers, None, planes)
                grad_keys += as_reader * to_cut
                terms = as_reader * keys
                if q is not None:
                    pairs = tl.where(parted, grad_scores, 0.0)
                    as_reader, as_writer = _through_pairs(pairs, queries * to_cut, writers, as_writer, planes)
                    grad_queries += as_reader * to_cut
                    terms += as_reader * queries
                grad_w += as_writer * to_cut
                terms += as_writer * keys * betas
                grad_gates = _credit_gates(grad_gates, spans, terms * to_cut, planes)

        beta_sums += tl.sum(grad_w * keys, 1)
        grad_keys += grad_w * betas
        along_keys += tl.sum(grad_keys * keys, 1)
        _store_rows(draft_k, rows, channel, grad_keys * key_factors, plan)
        if q is not None:
            along_queries += tl.sum(grad_queries * queries, 1)
            _store_rows(draft_q, rows, channel, grad_queries * (scale * query_factors), plan)
        if per_head:
            gate_sums += tl.sum(grad_gates, 1)
        else:
            _store_rows(grad_g, rows, channel, grad_gates, plan)

    tl.store(at(grad_beta, (row, token, head)), beta_sums, present)
    if per_head:
        # Gate `t` lies between the tokens of every pair with `j < t <= i`.
        gate_sums += tl.sum(tl.where(j < i, _credit_gates(None, j <= i, pair_terms, planes), 0.0), 1)
        tl.store(at(grad_g, (row, token, head)), gate_sums, present)
    if l2norm:
        tl.debug_barrier()  # Other threads may have stored the drafts.
        _finish_norm(k, draft_k, grad_k, key_factors, along_keys, key_rows, rows, plan)
        if q is not None:
            _finish_norm(q, draft_q, grad_q, query_factors, along_queries, key_rows, rows, plan)
