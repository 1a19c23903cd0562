"""Prepares every chunk of tokens in parallel, leaving the scan nothing but matrix products.

With `w = beta k`, and `D(j, i)` the decay from after token `j` through token `i`, a chunk computes:

    E  = inverse (V + reads S)      reads[i]   = -k[i] D(start, i)    inverse = (I + L)^-1
    O  = queries S + scores E       queries[i] =  q[i] D(start, i)    L[i,j] = k[i] D(j, i) w[j], j < i
    S' = decay S + writes^T E       writes[j]  =  w[j] D(j, end)      scores[i,j] = q[i] D(j, i) w[j], j <= i

To be a matrix product, `D(j, i)` must be a factor of `i` times a factor of `j`, and neither may exceed 1 if
gates are unbounded. So the chunk is halved again and again. Each pair of tokens is parted by exactly one
cut, and its decay is split at that cut. One product serves all the cuts of a level.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.activations import LOG2_E
from hybridattn.backends.triton.batches import Batch, count_tiles, find_tile, sequence_span
from hybridattn.backends.triton.launch import kernel, launch, program_index
from hybridattn.backends.triton.operands import operand, product, store_operand, transposed
from hybridattn.backends.triton.views import View, at
from hybridattn.ops.kda.triton_plan import Plan
from hybridattn.ops.kda.triton_tokens import (
    Tokens,
    decay_of,
    inverse_norms,
    load_gates,
    load_rows,
    scratch_rows,
)


class Chunks(NamedTuple):
    prepared: Tensor  # [B,T,HV,planes,reads | queries | writes | inverse | scores]
    decays: Tensor  # [chunk number,HV,K]


def prepare_chunks(tokens: Tokens, v: Tensor, cu_seqlens: Tensor | None, plan: Plan, shortest: int) -> Chunks:
    """Prepares the sequences of at least `shortest` tokens."""
    count = count_tiles(v, cu_seqlens, plan.chunk)
    chunks = Chunks(
        v.new_empty(*v.shape[:3], plan.planes, plan.prepared_width, dtype=plan.plane_dtype),
        v.new_empty(count, plan.heads, plan.key_tile, dtype=torch.float32),
    )
    options = {"num_warps": plan.chunk // 16, "num_stages": 3}
    launch(_prepare, count * plan.heads, v.device, *tokens, *chunks, shortest, plan, **options)
    return chunks


@triton.jit
def cut_masks(level: tl.tensor, chunk: tl.constexpr) -> tl.tuple:
    """For cuts between runs of `2 ** level` tokens: the pairs parted, and each token's span to its cut."""
    i, j = tl.arange(0, chunk)[:, None], tl.arange(0, chunk)[None, :]
    apart = (i ^ j) >> level
    behind_cut = (i >> level) & 1 == 1
    return (apart == 1) & behind_cut, (apart == 0) & (behind_cut == (j <= i))


@triton.jit
def decay_over(spans: tl.tensor, gates: tl.tuple, planes: tl.constexpr) -> tl.tensor:
    """The decay over the tokens in each row of the mask `spans`, from base-2 `gates`.

    A difference of running sums would lose the weak gates that follow a strong one.
    """
    return tl.exp2(product(operand(spans, planes), gates))


@triton.jit
def pair_decays(g: View, rows: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    """`D(j, i)` at `[i, j]` for a head with one gate. It is the same in all channels, so needs no cuts."""
    i, j = tl.arange(0, plan.chunk)[:, None], tl.arange(0, plan.chunk)[None, :]
    later_gates = tl.where(i > j, load_gates(g, rows, tl.arange(0, 1), 1), 0.0)
    return decay_over(j <= i, operand(later_gates * LOG2_E, plan.planes), plan.planes)


@triton.jit
def _invert(lower: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`(I + lower)^-1` by block substitution, doubling the blocks. It forms no powers that must cancel."""
    index = tl.arange(0, plan.chunk)
    parted, _spans = cut_masks(0, plan.chunk)
    inverse = tl.where(index[:, None] == index[None, :], 1.0, tl.where(parted, -lower, 0.0))
    for level in range(1, plan.levels):
        parted, _spans = cut_masks(level, plan.chunk)
        coupled = product((inverse,), (tl.where(parted, lower, 0.0),))
        inverse -= product((coupled,), (inverse,))
    return inverse


@kernel
def _prepare(
    q: View | None,
    k: View,
    g: View,
    beta: View,
    batch: Batch,
    scale: float,
    l2norm: tl.constexpr,
    per_head: tl.constexpr,
    prepared: tl.tensor,
    decays: tl.tensor,
    shortest: tl.int64,
    plan: tl.constexpr,
) -> None:
    planes: tl.constexpr = plan.planes
    levels: tl.constexpr = plan.levels
    width: tl.constexpr = plan.prepared_width
    program = program_index()
    head = program % plan.heads
    sequence, offset = find_tile(batch, program // plan.heads, plan.chunk)
    row, start, length = sequence_span(batch, sequence)
    if (offset >= length) | (length < shortest):
        return
    index = tl.arange(0, plan.chunk)
    i, j = index[:, None], index[None, :]
    token, present = start + offset + index, offset + index < length
    key_rows, gate_rows = (row, token, head // plan.group, present), (row, token, head, present)
    target = prepared + scratch_rows(batch, row, token, head, plan)[:, None] * width
    betas = tl.load(at(beta, (row, token, head)), present, 0.0).to(tl.float32)
    key_factors = inverse_norms(k, key_rows, l2norm, plan)[:, None]
    if q is not None:
        query_factors = scale * inverse_norms(q, key_rows, l2norm, plan)[:, None]

    overlaps = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    scores = tl.full([plan.chunk, plan.chunk], 0, tl.float32)
    for first in range(0, plan.key_tile, plan.slab):
        channel = first + tl.arange(0, plan.slab)
        keys = load_rows(k, key_rows, channel, plan.key_dim) * key_factors
        log_decays = load_gates(g, gate_rows, channel, plan.key_dim)
        gates = operand(log_decays * LOG2_E, planes)
        from_start, to_end = decay_over(j <= i, gates, planes), decay_over(j > i, gates, planes)
        tl.store(decays + program * plan.key_tile + channel, decay_of(tl.sum(log_decays, 0)))
        columns = target + channel[None, :]
        store_operand(columns, width, -keys * from_start, present[:, None])
        store_operand(columns + 2 * plan.key_tile, width, keys * betas[:, None] * to_end, present[:, None])
        if q is not None:
            queries = load_rows(q, key_rows, channel, plan.key_dim) * query_factors
            store_operand(columns + plan.key_tile, width, queries * from_start, present[:, None])
        if per_head:
            left = operand(keys, planes)
            overlaps = product(left, transposed(left), overlaps)
            if q is not None:
                scores = product(operand(queries, planes), transposed(left), scores)
        else:
            if q is not None:
                scores += tl.where(i == j, tl.sum(queries * keys, 1)[:, None], 0.0)
            for level in tl.static_range(levels):
                parted, spans = cut_masks(level, plan.chunk)
                to_cut = decay_over(spans, gates, planes)
                left = operand(keys * to_cut, planes)
                right = transposed(left)
                overlaps += tl.where(parted, product(left, right), 0.0)
                if q is not None:
                    scores += tl.where(parted, product(operand(queries * to_cut, planes), right), 0.0)

    weights = tl.where(j <= i, betas[None, :], 0.0)
    if per_head:
        weights *= pair_decays(g, gate_rows, plan)
    target += 3 * plan.key_tile + j
    store_operand(target, width, _invert(overlaps * weights, plan), present[:, None])
    if q is not None:
        store_operand(target + plan.chunk, width, scores * weights, present[:, None])
