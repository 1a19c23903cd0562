"""Launches attention's gradients on GPUs.

One kernel finds the queries' gradients. In dense attention a second scores again, and sums for the keys.
Under a selection it takes the first one's weights from scratch instead, and for latents on Hopper one kernel
does both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, launch, tile_width
from hybridattn.backends.triton.views import aligned, constants, seal, view
from hybridattn.ops.attention.records import (
    Attention,
    AttentionBackward,
    AttentionGradients,
    is_contended,
    over_recent,
)
from hybridattn.ops.attention.triton.hopper_sparse_gradients import KeyGradients, sparse_gradients_on_hopper
from hybridattn.ops.attention.triton.key_gradients import key_gradients
from hybridattn.ops.attention.triton.key_sums import Target, sum_in_integers
from hybridattn.ops.attention.triton.query_gradients import query_gradients
from hybridattn.ops.attention.triton.scores import Inputs, operands_of, prepare, recent_arguments
from hybridattn.ops.attention.triton.selected_gradients import Factors, selected_gradients
from hybridattn.ops.attention.triton.statistics import Stored, Upstream, find_deltas
from hybridattn.ops.attention.triton.tiling import Job, Shape, Tiling, choose_tiling
from hybridattn.ops.rows.triton.source import room_for_keys, source_of
from hybridattn.ops.rows.triton.tiles import channels_of, rows_of
from hybridattn.ops.rows.triton.visibility import count_selected, sight_of

SCRATCH_BYTES = 256 * 2**20  # Selecting queries go in waves that reuse it.

_by_query = partial(view, vectorize=False)


class _Pass(NamedTuple):
    """What the launches over one source of rows share."""

    call: Attention
    inputs: Inputs
    shape: Shape
    upstream: Upstream
    statistics: Stored

    def tiling(self, job: Job) -> Tiling:
        return choose_tiling(self.shape, job, describe(self.call.queries.main.device))

    def count_query_tiles(self, tiling: Tiling) -> int:
        return count_tiles(self.call.queries.main, self.call.layout.cu_seqlens, tiling.tokens)

    def halves(self, main: Tensor, rope: Tensor) -> tuple[Tensor, Tensor | None]:
        """A gradient's halves, cut where `prepare` has cut the inputs."""
        if self.inputs.q_rope is None:
            return main, None
        width = self.inputs.q.width
        return (main, rope) if main.shape[-1] == width else (main[..., :width], main[..., width:])

    def launch(self, function: Any, programs: int, tiling: Tiling, **own: Any) -> None:
        call = self.call
        launch(
            function,
            programs,
            call.queries.main.device,
            source=source_of(call.queries.main, call.keys.main, call.layout),
            sight=sight_of(call.visibility, call.selection),
            tiling=constants(tiling),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **own,
        )


def attend_backward(call: AttentionBackward, results: AttentionGradients) -> None:
    forward = call.forward
    for key_side in results[2:]:
        key_side.zero_()
    if not forward.queries.main.numel():
        return
    inputs, shape = prepare(forward)
    recent = None if forward.recent is None else over_recent(forward, forward.recent)
    if is_contended(forward) or (recent is not None and is_contended(recent)):
        shape = shape._replace(integer_sums=torch.are_deterministic_algorithms_enabled())
    grad_out = aligned(call.grad_out)  # That of a sum is a view of one number, which this spreads out.
    inputs, deltas = inputs._replace(grad_out=channels_of(grad_out)), _find_deltas(grad_out, call.out)
    upstream = Upstream(_by_query(call.lse), _by_query(deltas), _by_query(call.grad_lse), view(forward.sinks))
    anchor, offset, delta = (_by_query(call.lse.new_empty(call.lse.shape)) for _ in range(3))
    first = _Pass(forward, inputs, shape, upstream, Stored(anchor, offset, delta))
    if shape.selects and first.tiling("query gradients").on_hopper:
        _find_all_at_once(first, results)
        return
    if shape.selects and not shape.fp8:
        add_to, most_terms = partial(_add_selected, first, results), _count_selected_terms(first)
    else:
        _find_query_gradients(first, results)
        if shape.fp8:
            return
        add_to, most_terms = partial(_add_dense, first), _count_dense_terms(first)
    _sum_for_keys(first, add_to, most_terms, results.grad_k, results.grad_k_rope, results.grad_v)
    if recent is not None:  # It keeps the call's shape, so that its scores round as they did for the queries.
        second = first._replace(call=recent, inputs=prepare(recent)[0]._replace(grad_out=inputs.grad_out))
        add_to, most_terms = partial(_add_dense, second), _count_dense_terms(second)
        _sum_for_keys(second, add_to, most_terms, results.grad_recent, results.grad_recent_rope, None)


def _find_deltas(grad_out: Tensor, out: Tensor) -> Tensor:
    deltas, tile = out.new_empty(out.shape[:3], dtype=torch.float32), min(tile_width(out.shape[3]), 512)
    rows = 4096 // tile
    launch(
        find_deltas,
        cdiv(deltas.numel(), rows),
        out.device,
        grad_out=rows_of(grad_out, tile),
        out=rows_of(out, tile),
        deltas=_by_query(deltas),
        count=deltas.numel(),
        tokens=out.shape[1],
        heads=out.shape[2],
        rows=rows,
    )
    return deltas


def _query_arguments(job: _Pass, results: AttentionGradients, tiling: Tiling) -> dict[str, Any]:
    grad_q, grad_q_rope = job.halves(results.grad_q, results.grad_q_rope)
    return {
        "x": operands_of(job.inputs, job.call.scale, tiling),
        "tiles": job.count_query_tiles(tiling),
        "upstream": job.upstream,
        "grad_q": rows_of(grad_q, tiling.key_tile),
        "grad_q_rope": rows_of(grad_q_rope, tiling.rope_tile),
    }


def _find_all_at_once(job: _Pass, results: AttentionGradients) -> None:
    tiling = job.tiling("query gradients")

    def gradients(main: Tensor, rope: Tensor) -> KeyGradients:
        grad_k, grad_k_rope = job.halves(main, rope)
        return KeyGradients(rows_of(grad_k, tiling.key_tile), rows_of(grad_k_rope, tiling.rope_tile))

    job.launch(
        sparse_gradients_on_hopper,
        job.count_query_tiles(tiling) * tiling.head_blocks,
        tiling,
        grad_k=gradients(results.grad_k, results.grad_k_rope),
        grad_recent=job.call.recent and gradients(results.grad_recent, results.grad_recent_rope),
        **_query_arguments(job, results, tiling),
        **recent_arguments(job.call, job.inputs, tiling),
    )


def _find_query_gradients(
    job: _Pass, results: AttentionGradients, factors: Factors | None = None, tasks: int | None = None
) -> None:
    """For all queries, or for a wave of `tasks` that leave their `factors`."""
    tiling = job.tiling("query gradients")
    if tasks is None:
        tasks = job.count_query_tiles(tiling) * tiling.key_heads
    job.launch(
        query_gradients,
        tasks * tiling.group_blocks * tiling.slabs,
        tiling,
        statistics=job.statistics,
        factors=factors,
        **_query_arguments(job, results, tiling),
        **recent_arguments(job.call, job.inputs, tiling),
    )


def _sum_for_keys(
    job: _Pass,
    add_to: Callable[..., None],
    most_terms: int,
    main: Tensor,
    rope: Tensor,
    values: Tensor | None,
) -> None:
    """Fills the gradients of one source of rows. `add_to` takes a `Target` for each of the three."""
    shape, has_rope = job.shape, job.call.keys.rope is not None
    grad_k, grad_k_rope = job.halves(main, rope)
    # Key heads share the rope half that the call gives. Each finds its own part of that half's gradient.
    if has_rope:
        by_head = (*grad_k.shape[:3], shape.rope_dim)
        grad_k_rope = rope.new_zeros(by_head) if shape.key_heads > 1 else rope.view(by_head)
    gradients = [grad_k, grad_k_rope, values if shape.own_values else None]
    if shape.integer_sums and is_contended(job.call):
        sum_in_integers(add_to, gradients, most_terms=most_terms)
    else:
        add_to(*map(Target, gradients))
    if has_rope and shape.key_heads > 1 and grad_k_rope is not None:
        torch.sum(grad_k_rope, 2, out=rope)


def _count_key_tiles(call: Attention, tiling: Tiling) -> int:
    q, k, layout = call.queries.main, call.keys.main, call.layout
    if layout.page_table is not None:
        return count_sequences(q, layout.cu_seqlens) * cdiv(room_for_keys(k, layout), tiling.keys)
    return count_tiles(k, layout.cu_seqlens_k, tiling.keys)


def _count_dense_terms(job: _Pass) -> int:
    tiling = job.tiling("key gradients")
    return _count_key_tiles(job.call, tiling) * tiling.keys


def _add_dense(job: _Pass, grad_k: Target, grad_k_rope: Target, grad_v: Target) -> None:
    tiling = job.tiling("key gradients")
    tiles = _count_key_tiles(job.call, tiling)
    job.launch(
        key_gradients,
        tiles * tiling.key_heads * tiling.slabs,
        tiling,
        x=operands_of(job.inputs, job.call.scale, tiling),
        statistics=job.statistics,
        tiles=tiles,
        grad_k=grad_k.in_tiles_of(tiling.key_tile),
        grad_k_rope=grad_k_rope.in_tiles_of(tiling.rope_tile),
        grad_v=grad_v.in_tiles_of(tiling.value_tile),
    )


def _count_selected_terms(job: _Pass) -> int:
    tiling = job.tiling("selected gradients")
    return job.count_query_tiles(tiling) * tiling.group_blocks * count_selected(job.call.selection)


def _add_selected(
    job: _Pass, results: AttentionGradients, grad_k: Target, grad_k_rope: Target, grad_v: Target
) -> None:
    """Finds the queries' gradients too."""
    q, inputs, tiling = job.call.queries.main, job.inputs, job.tiling("selected gradients")
    tiles, step = job.count_query_tiles(tiling), max(tiling.keys, job.tiling("query gradients").keys)
    tasks, entries = tiles * tiling.key_heads, max(cdiv(count_selected(job.call.selection), step), 1) * step
    wave = max(1, min(tasks, SCRATCH_BYTES // (2 * tiling.group * entries * q.dtype.itemsize)))
    scratch = view(q.new_empty(wave, 2, tiling.group, entries))
    products = [
        (grad_k, inputs.q, None if job.shape.own_values else inputs.grad_out),
        (grad_k_rope, inputs.q_rope, None),
        (grad_v, None, inputs.grad_out),
    ]
    for first in range(0, tasks, wave):
        factors, count = Factors(scratch, seal(first)), min(wave, tasks - first)
        _find_query_gradients(job, results, factors, count)
        for target, queries, grad_out in products:
            if target.rows is not None:
                width = target.rows.shape[-1]
                slab = min(tile_width(width), tiling.key_tile)
                job.launch(
                    selected_gradients,
                    cdiv(width, slab) * count * tiling.group_blocks,
                    tiling,
                    q=rows_of(queries, slab),
                    grad_out=rows_of(grad_out, slab),
                    factors=factors,
                    tiles=tiles,
                    tasks=count,
                    gradient=target.in_tiles_of(slab),
                )
