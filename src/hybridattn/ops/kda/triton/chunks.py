"""Prepares every chunk of tokens in parallel, leaving the scan nothing but matrix products.

With `w = beta k`, and `D(j, i)` the decay from after token `j` through token `i`, a chunk computes:

    Z  = inverse (V + reads S)      reads[i]   = -k[i] D(start, i)    inverse = (I + A)^-1
    O  = queries S + scores Z       queries[i] =  q[i] D(start, i)    A[i,j] = k[i] D(j, i) w[j], j < i
    S' = decay S + writes^T Z       writes[j]  =  w[j] D(j, end)      scores[i,j] = q[i] D(j, i) w[j], j <= i

Z holds the *updates* to the state, and `V + reads S` the *misses*: what the old state leaves unexplained.
Since `scores Z` is a product with `inverse` too, the scan is given `answers = scores inverse`.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import (
    Batch,
    count_sequences,
    count_tiles,
    find_tile,
    first_tile,
    sequence_span,
)
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.operands import (
    exact_product,
    operand,
    product,
    reshaped,
    store_operand,
    transposed,
)
from hybridattn.backends.triton.views import View
from hybridattn.ops.kda.triton.cuts import cut_masks, gate_operand, is_behind_cut
from hybridattn.ops.kda.triton.gates import Betas, Gates, load_betas, log_decays
from hybridattn.ops.kda.triton.inverse import BLOCK, BLOCK_LEVELS, invert, on_diagonal
from hybridattn.ops.kda.triton.tokens import (
    Tokens,
    decay_of,
    inverse_norms,
    load_rows,
)

SLAB = tl.constexpr(16)  # key channels that are prepared at once


class Chunks(NamedTuple):
    """Operands, each [chunk number,HV,planes,rows,columns] and zero past a sequence's end."""

    readers: Tensor  # reads above queries
    writes: Tensor
    solvers: Tensor  # inverse above answers
    decays: Tensor  # [chunk number,HV,K], in float32


def count_chunks(tokens: Tokens, shortest: int) -> int:
    k, cu_seqlens, chunk = tokens.k, tokens.cu_seqlens, tokens.tiling.chunk
    if cu_seqlens is None:
        return count_tiles(k, None, chunk) if k.shape[1] >= shortest else 0
    return k.shape[1] // chunk + min(count_sequences(k, cu_seqlens), k.shape[1] // max(shortest, 1))


@triton.jit
def first_chunk(batch: Batch, sequence: tl.tensor, shortest: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Chunks are numbered like tiles, less the numbers of many sequences too short to be chunked."""
    number = first_tile(batch, sequence, tiling.chunk)
    if batch.bounds is not None:
        _row, start, _length = sequence_span(batch, sequence)
        number -= tl.maximum(sequence - start // tl.maximum(shortest, 1), 0)
    return number


def prepare_chunks(tokens: Tokens, shortest: int) -> Chunks:
    """Prepares the sequences of at least `shortest` tokens."""
    k, tiling = tokens.k, tokens.tiling
    count = max(count_chunks(tokens, shortest), 1), tiling.heads
    new_planes = partial(k.new_empty, *count, tiling.planes, dtype=tiling.plane_dtype)
    chunks = Chunks(
        new_planes(2 * tiling.chunk, tiling.key_tile),
        new_planes(tiling.chunk, tiling.key_tile),
        new_planes(2 * tiling.chunk, tiling.chunk),
        k.new_empty(*count, tiling.key_tile, dtype=torch.float32),
    )
    programs = count_tiles(k, tokens.cu_seqlens, tiling.chunk) * tiling.heads
    # The compiler would fuse other multiplies with adds in a packed batch, which changes bits.
    options = {"num_warps": tiling.chunk // BLOCK.value, "num_stages": 1, "enable_fp_fusion": False}
    launch(_prepare, programs, k.device, **tokens.arguments, **chunks._asdict(), shortest=shortest, **options)
    return chunks


@triton.jit
def _decay_over(spans: tl.tensor, gates: tl.tuple) -> tl.tensor:
    """The decay over the tokens in each row of the mask `spans`."""
    if len(gates[0].shape) == 3:
        spans = tl.broadcast_to(spans[None], (gates[0].shape[0], BLOCK, BLOCK))
    return tl.exp2(exact_product(operand(spans, len(gates)), gates))


@triton.jit
def _add_overlaps(
    sums: tl.tuple, keys: tl.tensor, queries: tl.tensor | None, planes: tl.constexpr
) -> tl.tuple:
    """Adds the products of keys with keys, and with queries, to the sums for A and the scores."""
    overlaps, scores = sums
    left = operand(keys, planes)
    if queries is not None:
        scores = product(operand(queries, planes), transposed(left), scores)
    return product(left, transposed(left), overlaps), scores


@triton.jit
def _add_level(
    sums: tl.tuple, keys: tl.tensor, queries: tl.tensor | None, gates: tl.tuple, level: tl.constexpr
) -> tl.tuple:
    """`_add_overlaps` with their decays, for the tokens that one level's cuts part."""
    parted, spans = cut_masks(level, keys.shape[-2])
    parted &= is_behind_cut(tl.arange(0, keys.shape[-2])[:, None], level)
    to_cut = _decay_over(spans, gates)
    overlaps, scores = _add_overlaps(
        sums, keys * to_cut, None if queries is None else queries * to_cut, len(gates)
    )
    return tl.where(parted, overlaps, sums[0]), tl.where(parted, scores, sums[1])


@triton.jit
def _slab_order(tiling: tl.constexpr) -> tl.tuple:
    """The tokens and channels of a slab, as it is loaded and stored.

    In this order each thread loads the numbers that it holds in a tensor-core operand, so none passes through
    shared memory. Writing the channels as a quotient and a remainder makes Triton load four at a time.
    """
    row, column = tl.arange(0, tiling.chunk), tl.arange(0, SLAB)
    token = row // 8 % (tiling.chunk // BLOCK) * BLOCK + row // (tiling.chunk // 2) * 8 + row % 8
    return token, column // 4 * 4 + column % 4


@triton.jit
def _from_slab_order(slab: tl.tensor) -> tl.tensor:
    """Tokens in their own order. Channels are shuffled, which changes no sum over them."""
    parts = tl.reshape(slab, (2, slab.shape[0] // BLOCK, 8, 4, 2, 2))
    return tl.reshape(tl.permute(parts, 1, 0, 2, 4, 3, 5), slab.shape).to(tl.float32)


@triton.jit
def _to_slab_order(slab: tl.tensor) -> tl.tensor:
    parts = tl.reshape(slab, (slab.shape[0] // BLOCK, 2, 8, 2, 4, 2))
    return tl.reshape(tl.permute(parts, 1, 0, 2, 4, 3, 5), slab.shape)


@triton.jit
def _load_inputs(
    q: View | None,
    k: View,
    g: Gates,
    place: tl.tuple,
    token: tl.tensor,
    channel: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """Queries, keys and gates as they are stored. Keys stand in for missing queries."""
    row, first, count, head = place
    key_rows = (row, first + token, head // tiling.group, token < count)
    keys = load_rows(k, key_rows, channel, tiling.key_dim, False)
    queries = keys if q is None else load_rows(q, key_rows, channel, tiling.key_dim, False)
    return (
        queries,
        keys,
        load_rows(g.stored, (row, first + token, head, token < count), channel, tiling.key_dim, False),
    )


@triton.jit
def _log_decays(
    g: Gates, stored: tl.tensor, place: tl.tuple, token: tl.tensor, channel: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    _row, _first, count, head = place
    return tl.where(
        token[:, None] < count, log_decays(g, stored, head, channel[None, :], tiling.key_dim), 0.0
    )


@kernel
def _prepare(
    q: View | None,
    k: View,
    g: Gates,
    beta: Betas,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    readers: tl.tensor,
    writes: tl.tensor,
    solvers: tl.tensor,
    decays: tl.tensor,
    shortest: tl.int64,
    tiling: tl.constexpr,
) -> None:
    planes: tl.constexpr = tiling.planes
    levels: tl.constexpr = tiling.levels
    size: tl.constexpr = tiling.chunk * tiling.key_tile
    in_blocks: tl.constexpr = (tiling.chunk // BLOCK, BLOCK, SLAB)
    program = program_index()
    head = program % tiling.heads
    sequence, offset = find_tile(batch, program // tiling.heads, tiling.chunk)
    row, start, length = sequence_span(batch, sequence)
    if (offset >= length) | (length < shortest):
        return
    index = tl.arange(0, tiling.chunk)
    i, j = index[:, None], index[None, :]
    place = (row, start + offset, tl.minimum(length - offset, tiling.chunk).to(tl.int32), head)
    number = (first_chunk(batch, sequence, shortest, tiling) + offset // tiling.chunk) * tiling.heads + head
    betas = load_betas(beta, (row, start + offset + index, head), index < place[2])
    whole_q, whole_k, whole_g = _load_inputs(q, k, g, place, index, tl.arange(0, tiling.key_tile), tiling)
    whole_q, whole_k = whole_q.to(tl.float32), whole_k.to(tl.float32)
    key_factors, query_factors = inverse_norms(whole_k, l2norm), scale * inverse_norms(whole_q, l2norm)
    own_scores = tl.sum(whole_q * whole_k, 1) * query_factors * key_factors
    decay = decay_of(tl.sum(_log_decays(g, whole_g, place, index, tl.arange(0, tiling.key_tile), tiling), 0))
    tl.store(decays + number * tiling.key_tile + tl.arange(0, tiling.key_tile), decay)

    zeros = tl.full([tiling.chunk, tiling.chunk], 0, tl.float32)
    block_zeros = tl.full([tiling.chunk // BLOCK, BLOCK, BLOCK], 0, tl.float32)
    across, within = (zeros, zeros), (block_zeros, block_zeros)
    token, channel = _slab_order(tiling)
    readers += number * (planes * 2 * size)
    writes += number * (planes * size)
    ahead = _load_inputs(q, k, g, place, token, channel, tiling)
    for first in range(0, tiling.key_tile, SLAB):
        slab, ahead = ahead, _load_inputs(q, k, g, place, token, channel + first + SLAB, tiling)
        keys, gates = (
            _from_slab_order(slab[1]) * key_factors[:, None],
            gate_operand(
                _from_slab_order(_log_decays(g, slab[2], place, token, channel + first, tiling)), planes
            ),
        )
        from_start, to_end = _decay_over(j <= i, gates), _decay_over(j > i, gates)
        cells = token[:, None] * tiling.key_tile + (first + channel)[None, :]
        store_operand(readers + cells, 2 * size, _to_slab_order(-keys * from_start))
        store_operand(writes + cells, size, _to_slab_order(keys * betas[:, None] * to_end))
        queries = None
        if q is not None:
            queries = _from_slab_order(slab[0]) * query_factors[:, None]
            store_operand(readers + size + cells, 2 * size, _to_slab_order(queries * from_start))
        if g.per_head:
            across = _add_overlaps(across, keys, queries, planes)
        else:
            for level in tl.static_range(BLOCK_LEVELS, levels):
                across = _add_level(across, keys, queries, gates, level)
            block_keys, block_gates = tl.reshape(keys, in_blocks), reshaped(gates, in_blocks)
            block_queries = None if q is None else tl.reshape(queries, in_blocks)
            for level in tl.static_range(BLOCK_LEVELS):
                within = _add_level(within, block_keys, block_queries, block_gates, level)

    overlaps, scores = across
    weights = tl.where(j <= i, betas[None, :], 0.0)
    if g.per_head:  # The decay between two tokens is the same in all channels, so it needs no cuts.
        head_gates = _load_inputs(None, k, g, place, index, tl.arange(0, 1), tiling)[2]
        head_gates = _log_decays(g, head_gates, place, index, tl.arange(0, 1), tiling)
        weights *= _decay_over(j <= i, gate_operand(tl.where(i > j, head_gates, 0.0), planes))
    else:
        overlaps += on_diagonal(within[0])
        scores = tl.where(i == j, own_scores[:, None], scores + on_diagonal(within[1]))
    area: tl.constexpr = tiling.chunk * tiling.chunk
    solvers += number * (planes * 2 * area) + i * tiling.chunk + j
    inverse = invert(tl.where(j < i, overlaps * weights, 0.0), tiling)
    store_operand(solvers, 2 * area, inverse)
    if q is not None:
        answers = product(operand(scores * weights, planes), operand(inverse, planes))
        store_operand(solvers + area, 2 * area, answers)
