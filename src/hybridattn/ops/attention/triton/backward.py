"""Attention's gradients on GPUs. Scores are recomputed from the LSE: once for queries, and once for keys.

A query's gradient has one writer, and so has a key's in dense attention over a flat cache. Pages can be
shared and units are selected by many queries, so there gradients are added atomically. Under
`torch.use_deterministic_algorithms` they are added as integers, whose sum has no order: a first pass finds
each row's largest term, and a second adds the terms as 64-bit fractions of it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import count_sequences, count_tiles, find_tile
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, kernel, launch
from hybridattn.backends.triton.views import aligned, at, unseal, view
from hybridattn.ops.attention.triton.scores import (
    LOG2_E,
    Inputs,
    Keys,
    Operands,
    Queries,
    counts,
    cut,
    drop_unseen,
    entries_to_walk,
    find_query_tile,
    keys_at,
    load_halves,
    operands_of,
    prepare,
    query_tile,
    score,
    unchain,
)
from hybridattn.ops.attention.triton.tiles import Form, choose_form
from hybridattn.ops.rows.triton.tiles import (
    Layout,
    Place,
    Rows,
    Sequence,
    add_row_products,
    constants,
    layout_of,
    load_tile,
    multiply,
    open_sequence,
    room_for_keys,
    rows_of,
    store_tile,
    tile_of,
)


class Upstream(NamedTuple):
    grad_out: Any
    delta: Any
    lse: Any
    closing: None = None


class Sum(NamedTuple):
    """A gradient of keys or values."""

    rows: Any  # float32, or int64 where there are peaks
    peaks: Any  # the bits of each row's largest term, or None
    closing: None = None


def attend_backward(grad_out: Tensor, delta: Tensor, lse: Tensor, *arguments: Any) -> None:
    """Takes the arguments of the op of that name in `operator`, then its results."""
    tensors, metadata = arguments[:6], arguments[6:12]
    scale, *options, grad_q, grad_q_rope, grad_k, grad_k_rope, grad_v = arguments[12:]
    q, q_rope, k = tensors[:3]
    page_table, cu_seqlens, cu_seqlens_k = metadata[0], metadata[3], metadata[4]
    if not q.numel():
        return
    inputs, shape = prepare(tensors, page_table is not None, *options)
    if inputs.q_rope is None:
        grad_q_rope = grad_k_rope = None
    elif q_rope is None:
        (grad_q, grad_q_rope), (grad_k, grad_k_rope) = cut(grad_q, shape.key_dim), cut(grad_k, shape.key_dim)
    grad_out = aligned(grad_out)  # The gradient of a sum is a view of one number.
    layout, device = layout_of(q, k, *metadata), describe(q.device)

    def leading_arguments(form: Form) -> tuple[Any, ...]:
        statistics = view(delta, vectorize=False), view(lse, vectorize=False)
        upstream = Upstream(rows_of(grad_out, form.value_tile), *statistics)
        return operands_of(inputs, form), layout, upstream, scale, constants(form)

    form = choose_form(shape, "query gradients", device)
    tiles = count_tiles(q, cu_seqlens, form.tokens)
    results = rows_of(grad_q, form.key_tile), rows_of(grad_q_rope, form.rope_tile)
    programs, common = tiles * form.head_blocks * form.chunks, leading_arguments(form)
    tuning = {"num_warps": form.warps, "num_stages": form.stages}
    launch(_query_gradients, programs, q.device, *common, *results, tiles, **tuning)
    if shape.fp8:
        return

    integer_sums = (shape.paged or shape.block_size > 0) and torch.are_deterministic_algorithms_enabled()
    form = choose_form(shape._replace(integer_sums=integer_sums), "key gradients", device)
    if inputs.indices is not None:
        tiles = count_tiles(q, cu_seqlens, 1) * cdiv(inputs.indices.shape[2] * form.block_size, form.keys)
    elif page_table is not None:
        tiles = count_sequences(q, cu_seqlens) * cdiv(room_for_keys(k, page_table), form.keys)
    else:
        tiles = count_tiles(k, cu_seqlens_k, form.keys)
    gradients = grad_k, grad_k_rope, None if shape.shared else grad_v
    _sum_key_gradients(inputs, leading_arguments(form), gradients, form, tiles, integer_sums)


def _sum_key_gradients(
    inputs: Inputs,
    common: tuple[Any, ...],
    gradients: tuple[Any, ...],
    form: Form,
    tiles: int,
    integer_sums: bool,
) -> None:
    grad_k, grad_k_rope, grad_v = gradients
    programs = tiles * (1 if form.shared else form.heads) * form.chunks

    def run(targets: Any, peaks: Any = (None, None, None), whole: float = 0.0) -> None:
        sums = [
            None if target is None else Sum(rows_of(target, tile), view(peak))
            for target, tile, peak in zip(targets, (form.key_tile, form.rope_tile, form.value_tile), peaks)
        ]
        tuning = {"num_warps": form.warps, "num_stages": form.stages}
        launch(_key_gradients, programs, grad_k.device, *common, *sums, tiles, whole, **tuning)

    if not form.shared and grad_k_rope is not None and grad_k_rope.ndim == 3:
        by_head = grad_k.new_zeros(*grad_k.shape[:3], grad_k_rope.shape[2])
        run((grad_k, by_head, grad_v))
        torch.sum(by_head, 2, out=grad_k_rope)
    elif integer_sums:
        fractions = [None if x is None else x.new_zeros(x.shape, dtype=torch.int64) for x in gradients]
        peaks = [None if x is None else x.new_zeros(x.shape[:2], dtype=torch.int32) for x in gradients]
        # No row gets more terms than there are keys in all tiles together, so no sum passes 2**62.
        whole = 2.0 ** (62 - (tiles * form.keys).bit_length())
        run(fractions, peaks)
        run(fractions, peaks, whole)
        for gradient, fraction, peak in zip(gradients, fractions, peaks):
            if fraction is not None and peak is not None:
                gradient.copy_(fraction).div_(whole).mul_(peak.view(torch.float32)[..., None])
    else:
        run(gradients)


@triton.jit
def _load_statistics(upstream: Upstream, place: Place) -> tl.tuple:
    """Each row's delta, and its LSE in base 2. Rows that are not live get weights of zero."""
    index = (place.page, place.row, place.head)
    lse = tl.load(at(upstream.lse, index), place.live, float("inf"))
    return tl.load(at(upstream.delta, index), place.live, 0.0), lse * LOG2_E


@triton.jit
def _through_softmax(
    logits: tl.tensor,
    pulls: tl.tensor,
    delta: tl.tensor,
    lse: tl.tensor,
    counted: tl.tensor,
    scale: tl.tensor,
) -> tl.tuple:
    """The weights and the scores' gradient. `pulls` are the products of values with the output's gradient."""
    weights = tl.where(counted, tl.exp2(logits - lse), 0.0)
    return weights, tl.where(counted, weights * (pulls - delta) * scale, 0.0)


@kernel
def _query_gradients(
    x: Operands,
    layout: Layout,
    upstream: Upstream,
    scale: tl.float32,
    form: Form,
    grad_q: Rows,
    grad_q_rope: Rows,
    tiles: tl.int64,
) -> None:
    number, token, head, chunk = find_query_tile(layout, tiles, form)
    sequence = open_sequence(layout, number)
    if token < sequence.queries:
        queries = query_tile(layout, sequence, token, head, form)
        total, rope_total = _walk_keys(
            x, layout, upstream, sequence, queries, token, head, chunk, scale, form
        )
        store_tile(grad_q, queries.place, chunk, total)
        if x.has_rope:
            store_tile(grad_q_rope, queries.place, chunk, rope_total)


@triton.jit
def _walk_keys(
    x: Operands,
    layout: Layout,
    upstream: Upstream,
    sequence: Sequence,
    queries: Queries,
    token: tl.tensor,
    head: tl.tensor,
    chunk: tl.tensor,
    scale: tl.tensor,
    form: Form,
) -> tl.tuple:
    """Gradients of a tile's queries and their rope halves."""
    q = load_halves(x, x.q, x.q_rope, queries.place, 0)
    grad_out = load_tile(upstream.grad_out, queries.place, 0, q.main.dtype)
    delta, lse = _load_statistics(upstream, queries.place)
    total, rope_total = tl.zeros(q.main.shape, tl.float32), tl.zeros(q.rope.shape, tl.float32)
    low, high = tl.min(queries.low), tl.max(queries.high)
    first, end = entries_to_walk(x, low, high, form)
    for entry in range(first, end, form.keys):
        keys = keys_at(
            x, layout, sequence, token, head, entry + tl.arange(0, form.keys), end, low, high, form
        )
        keys = drop_unseen(layout, queries, keys, form)
        k = load_halves(x, x.k, x.k_rope, keys.place, 0)
        v = k.main if form.shared else load_tile(x.v, keys.place, 0, k.main.dtype)
        logits = score(x, q, queries.place, k, keys.place, scale, 0, form)
        pulls = tl.zeros(logits.shape, tl.float32)
        pulls = add_row_products(pulls, grad_out, upstream.grad_out, queries.place, v, x.v, keys.place)
        logits, pulls = unchain(logits, sequence, form), unchain(pulls, sequence, form)
        counted = counts(queries, keys, 0, form)
        _, grad_scores = _through_softmax(logits, pulls, delta[:, None], lse[:, None], counted, scale)
        if form.chunks > 1:
            k = load_halves(x, x.k, x.k_rope, keys.place, chunk)
        total = multiply(grad_scores, k.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, k.rope, rope_total)
    return total, rope_total


@triton.jit
def _find_key_tile(x: Operands, layout: Layout, tile: tl.tensor, head: tl.tensor, form: Form) -> tl.tuple:
    """A tile's sequence and keys, and the range of that sequence's queries that may see them."""
    if form.block_size > 0:
        listed = unseal(x.listed).to(tl.int32)
        tiles_in_list = tl.cdiv(listed, form.keys)
        number, first_token = find_tile(layout.queries, tile // tiles_in_list, 1)
        sequence, token = open_sequence(layout, number), first_token.to(tl.int32)
        queries = query_tile(layout, sequence, token, 0, form)
        low, high = tl.min(queries.low), tl.max(queries.high)
        _, end = entries_to_walk(x, low, high, form)
        first = (tile % tiles_in_list).to(tl.int32) * form.keys
        keys = keys_at(
            x, layout, sequence, token, head, first + tl.arange(0, form.keys), end, low, high, form
        )
        end_token = token + 1
    else:
        number, first_key = find_tile(layout.keys, tile, form.keys)
        sequence = open_sequence(layout, number)
        first = tl.minimum(first_key + sequence.start, sequence.length).to(tl.int32)
        keys = keys_at(
            x, layout, sequence, 0, head, first + tl.arange(0, form.keys), sequence.length, 0, 0, form
        )
        token, end_token = first * 0, sequence.queries
        if layout.positions is None:
            cached = sequence.length - sequence.queries
            if form.causal:
                token = tl.maximum(first - cached, 0)
            if form.window > 0:
                reach = first.to(tl.int64) - cached + form.keys + form.window - 1
                end_token = tl.minimum(reach, end_token).to(tl.int32)
    return sequence, keys, token, end_token


@kernel
def _key_gradients(
    x: Operands,
    layout: Layout,
    upstream: Upstream,
    scale: tl.float32,
    form: Form,
    grad_k: Sum,
    grad_k_rope: Sum,
    grad_v: Sum,
    tiles: tl.int64,
    whole: tl.float32,
) -> None:
    chunk, program = tl.program_id(0) % form.chunks, tl.program_id(0) // form.chunks
    head = (program // tiles).to(tl.int32)
    sequence, keys, token, end_token = _find_key_tile(x, layout, program % tiles, head, form)
    if tl.max(keys.place.live.to(tl.int32)) > 0:
        totals = _walk_queries(x, layout, upstream, sequence, keys, token, end_token, chunk, scale, form)
        contended: tl.constexpr = form.block_size > 0 or layout.page_table is not None
        _add(grad_k, keys.place, chunk, totals[0], whole, contended)
        if x.has_rope:
            _add(grad_k_rope, keys.place, chunk, totals[1], whole, contended)
        if not form.shared:
            _add(grad_v, keys.place, chunk, totals[2], whole, contended)


@triton.jit
def _walk_queries(
    x: Operands,
    layout: Layout,
    upstream: Upstream,
    sequence: Sequence,
    keys: Keys,
    first_token: tl.tensor,
    end_token: tl.tensor,
    chunk: tl.tensor,
    scale: tl.tensor,
    form: Form,
) -> tl.tuple:
    """Gradients of a tile's keys, rope halves and values. A shared row's are all in the first two."""
    k = load_halves(x, x.k, x.k_rope, keys.place, 0)
    v = k.main if form.shared else load_tile(x.v, keys.place, 0, k.main.dtype)
    total, rope_total = tl.zeros(k.main.shape, tl.float32), tl.zeros(k.rope.shape, tl.float32)
    value_total = tl.zeros(v.shape, tl.float32)
    head_blocks: tl.constexpr = form.head_blocks if form.shared else 1
    for count in range(tl.cdiv(end_token - first_token, form.tokens) * head_blocks):
        step = tl.full((), count, tl.int32)
        token, head_block = (
            first_token + step // head_blocks * form.tokens,
            keys.place.head + step % head_blocks,
        )
        queries = query_tile(layout, sequence, token, head_block, form)
        q = load_halves(x, x.q, x.q_rope, queries.place, 0)
        grad_out = load_tile(upstream.grad_out, queries.place, 0, v.dtype)
        delta, lse = _load_statistics(upstream, queries.place)
        logits = score(x, q, queries.place, k, keys.place, scale, 1, form)
        pulls = tl.zeros(logits.shape, tl.float32)
        pulls = add_row_products(pulls, v, x.v, keys.place, grad_out, upstream.grad_out, queries.place)
        logits, pulls = unchain(logits, sequence, form), unchain(pulls, sequence, form)
        counted = counts(queries, keys, 1, form)
        weights, grad_scores = _through_softmax(logits, pulls, delta[None, :], lse[None, :], counted, scale)
        if form.chunks > 1:
            q = load_halves(x, x.q, x.q_rope, queries.place, chunk)
            grad_out = load_tile(upstream.grad_out, queries.place, chunk, v.dtype)
        total = multiply(grad_scores, q.main, total)
        if x.has_rope:
            rope_total = multiply(grad_scores, q.rope, rope_total)
        if form.shared:
            total = multiply(weights, grad_out, unchain(total, sequence, form))
        else:
            value_total = multiply(weights, grad_out, value_total)
    return total, rope_total, value_total


@triton.jit
def _add(
    gradient: Sum, place: Place, chunk: tl.tensor, terms: tl.tensor, whole: tl.tensor, contended: tl.constexpr
) -> None:
    """With peaks, `whole` is the integer that stands for a row's peak, or 0 while peaks are being found."""
    pointers, mask = tile_of(gradient.rows, place, chunk)
    if not contended:
        tl.store(pointers, terms, mask)
    elif gradient.peaks is None:
        tl.atomic_add(pointers, terms, mask, sem="relaxed")
    else:
        peaks = at(gradient.peaks, (place.page, place.row))
        if whole == 0:
            # Compared as integers, NaN is the largest, and so reaches the gradient.
            largest = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
            tl.atomic_max(peaks, largest, place.live, sem="relaxed")
        else:
            peak = tl.load(peaks, place.live, 0).to(tl.float32, bitcast=True)
            fractions = terms / tl.where(peak == 0, 1.0, peak)[:, None] * whole
            tl.atomic_add(pointers, fractions.to(tl.int64), mask, sem="relaxed")
