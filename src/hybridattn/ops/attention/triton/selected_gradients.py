"""The gradients of selected keys and values, from the *factors* that the queries' kernel leaves in scratch.

The factors are the weights and the scores' gradients, so nothing is scored twice. A program keeps a slab of
one query's channels while it walks that query's selection. A launch finishes one slab before it starts the
next, so that the part of the gradient to which it adds is small enough for the L2 cache.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridattn.backends.triton.launch import kernel
from hybridattn.backends.triton.views import at, is_given, unseal
from hybridattn.ops.attention.triton.key_sums import Sum, add_terms
from hybridattn.ops.attention.triton.scores import key_head_of, queries_at, query_tile_of
from hybridattn.ops.attention.triton.tiling import Tiling
from hybridattn.ops.rows.triton.source import Source, open_sequence
from hybridattn.ops.rows.triton.tiles import Place, Rows, load_tile, multiply
from hybridattn.ops.rows.triton.visibility import Sight, keys_at, walk_of

WEIGHTS, GRAD_SCORES = tl.constexpr(0), tl.constexpr(1)
_FEWEST_KEYS = tl.constexpr(16)  # in a tile of the queries' kernel, which writes whole tiles


class Factors(NamedTuple):
    """The scratch of a wave of *tasks*. A task is one query's heads that share a key head."""

    scratch: Any  # a view [tasks, 2, group, entries], with room for whole tiles of entries
    first_task: Any  # sealed
    closing: None = None


@triton.jit
def factors_at(
    factors: Factors, task: tl.tensor, kind: tl.constexpr, queries: Place, entries: tl.tensor, tiling: Tiling
) -> tl.tensor:
    """[heads, entries] pointers. `task` is counted within the wave."""
    return at(factors.scratch, (task, kind, (queries.head % tiling.group)[:, None], entries[None, :]))


@kernel
def selected_gradients(
    q: Rows,  # None for values, like `grad_out` for keys that are not their own values
    grad_out: Rows,
    factors: Factors,
    source: Source,
    sight: Sight,
    tiling: Tiling,
    tiles: tl.int64,
    tasks: tl.int64,
    gradient: Sum,
) -> None:
    program, block = tl.program_id(0) // tiling.group_blocks, tl.program_id(0) % tiling.group_blocks
    slab, task = (program // tasks).to(tl.int32), program % tasks
    number, token, head_block = query_tile_of(source, tiles, unseal(factors.first_task) + task, block, tiling)
    sequence = open_sequence(source, number)
    if token < sequence.queries:
        queries = queries_at(sight, sequence, token, head_block, tl.arange(0, tiling.rows), tiling)
        place, walk = queries.place, walk_of(sight, queries, token)
        dtype: tl.constexpr = factors.scratch.pointer.dtype.element_ty
        if is_given(q):
            q_slab = load_tile(q, place, slab, dtype)
        if is_given(grad_out):
            grad_out_slab = load_tile(grad_out, place, slab, dtype)
        for entry in range(0, walk.end, tiling.keys):
            entries = entry + tl.arange(0, tiling.keys)
            terms = tl.zeros((tiling.keys, gradient.rows.tile), tl.float32)
            if is_given(q):
                terms = multiply(
                    _by_key(factors, task, GRAD_SCORES, place, entries, walk.end, tiling), q_slab, terms
                )
            if is_given(grad_out):
                terms = multiply(
                    _by_key(factors, task, WEIGHTS, place, entries, walk.end, tiling), grad_out_slab, terms
                )
            keys = keys_at(source, sight, sequence, walk, key_head_of(head_block, tiling), entries)
            add_terms(gradient, keys.place, slab, terms, True)


@triton.jit
def _by_key(
    factors: Factors,
    task: tl.tensor,
    kind: tl.constexpr,
    queries: Place,
    entries: tl.tensor,
    end: tl.tensor,
    tiling: Tiling,
) -> tl.tensor:
    written = entries // _FEWEST_KEYS * _FEWEST_KEYS < end  # A finer mask would narrow the loads.
    pointers = factors_at(factors, task, kind, queries, entries, tiling)
    return tl.trans(tl.load(pointers, queries.live[:, None] & written[None, :], 0.0))
