"""Launches attention's gradients on GPUs. Scores are recomputed twice: for the queries, and for the keys.

Atomic sums of floats depend on their order. Under `torch.use_deterministic_algorithms` integers are added
instead: a first pass finds each row's largest term, and a second adds the terms as 64-bit fractions of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridattn.backends.triton.batches import count_sequences, count_tiles
from hybridattn.backends.triton.device import describe
from hybridattn.backends.triton.launch import cdiv, launch
from hybridattn.backends.triton.views import aligned, constants, view
from hybridattn.ops.attention.records import Attention, AttentionBackward, AttentionGradients
from hybridattn.ops.attention.triton.key_gradients import Sum, key_gradients
from hybridattn.ops.attention.triton.query_gradients import Stored, Upstream, query_gradients
from hybridattn.ops.attention.triton.scores import Inputs, operands_of, prepare
from hybridattn.ops.attention.triton.tiling import Tiling, choose_tiling
from hybridattn.ops.rows.triton.source import room_for_keys, source_of
from hybridattn.ops.rows.triton.tiles import channels_of, rows_of
from hybridattn.ops.rows.triton.visibility import count_selected, sight_of

_by_query = partial(view, vectorize=False)


def attend_backward(call: AttentionBackward, results: AttentionGradients) -> None:
    forward, q = call.forward, call.forward.queries.main
    if not q.numel():
        return
    (inputs, shape), device = prepare(forward), describe(q.device)
    if shape.paged or shape.selects:
        shape = shape._replace(integer_sums=torch.are_deterministic_algorithms_enabled())
    # The gradient of a sum is a view of one number, which `aligned` spreads out.
    inputs = inputs._replace(grad_out=channels_of(aligned(call.grad_out)))
    anchor, offset, delta = (_by_query(call.lse.new_empty(call.lse.shape)) for _ in range(3))

    def run(function: Any, tiling: Tiling, tiles: int, head_blocks: int, **own: Any) -> None:
        launch(
            function,
            tiles * head_blocks * tiling.slabs,
            q.device,
            x=operands_of(inputs, forward.scale, tiling),
            source=source_of(q, forward.keys.main, forward.layout),
            sight=sight_of(forward.visibility, forward.selection),
            statistics=Stored(anchor, offset, delta),
            tiling=constants(tiling),
            tiles=tiles,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **own,
        )

    tiling = choose_tiling(shape, "query gradients", device)
    grad_q, grad_q_rope = _halves(results.grad_q, results.grad_q_rope, inputs)
    run(
        query_gradients,
        tiling,
        count_tiles(q, forward.layout.cu_seqlens, tiling.tokens),
        tiling.head_blocks,
        upstream=Upstream(
            _by_query(call.lse), _by_query(call.delta), _by_query(call.grad_lse), view(forward.sinks)
        ),
        grad_q=rows_of(grad_q, tiling.key_tile),
        grad_q_rope=rows_of(grad_q_rope, tiling.rope_tile),
    )
    if shape.fp8:
        return

    tiling = choose_tiling(shape, "key gradients", device)
    tiles = _count_key_tiles(forward, tiling)
    grad_k, grad_k_rope = _halves(results.grad_k, results.grad_k_rope, inputs)
    # Key heads share the rope half that the call gives. Each finds its own part of that half's gradient.
    sums_rope = forward.keys.rope is not None and shape.key_heads > 1
    if forward.keys.rope is not None:
        by_head = (*grad_k.shape[:3], shape.rope_dim)
        grad_k_rope = grad_k.new_zeros(by_head) if sums_rope else results.grad_k_rope.view(by_head)
    gradients = {
        "grad_k": grad_k,
        "grad_k_rope": grad_k_rope,
        "grad_v": results.grad_v if shape.own_values else None,
    }
    widths = {"grad_k": tiling.key_tile, "grad_k_rope": tiling.rope_tile, "grad_v": tiling.value_tile}

    def add_to(targets: dict[str, Tensor], peaks: dict[str, Tensor], whole: float) -> None:
        sums = {name: Sum(rows_of(x, widths[name]), view(peaks.get(name))) for name, x in targets.items()}
        run(key_gradients, tiling, tiles, shape.key_heads, whole=whole, **dict.fromkeys(widths) | sums)

    wanted = {name: x for name, x in gradients.items() if x is not None}
    if shape.integer_sums:
        _sum_in_integers(add_to, wanted, most_terms=tiles * tiling.keys)
    else:
        add_to(wanted, {}, 0.0)
    if sums_rope:
        torch.sum(wanted["grad_k_rope"], 2, out=results.grad_k_rope)


def _halves(main: Tensor, rope: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """A gradient's halves, cut where `prepare` has cut the inputs."""
    if inputs.q_rope is None:
        return main, None
    width = inputs.q.width
    return (main, rope) if main.shape[-1] == width else (main[..., :width], main[..., width:])


def _count_key_tiles(call: Attention, tiling: Tiling) -> int:
    q, k, layout = call.queries.main, call.keys.main, call.layout
    if call.selection.indices is not None:
        return count_tiles(q, layout.cu_seqlens, 1) * cdiv(count_selected(call.selection), tiling.keys)
    if layout.page_table is not None:
        return count_sequences(q, layout.cu_seqlens) * cdiv(room_for_keys(k, layout), tiling.keys)
    return count_tiles(k, layout.cu_seqlens_k, tiling.keys)


def _sum_in_integers(add_to: Callable[..., None], gradients: dict[str, Tensor], *, most_terms: int) -> None:
    fractions = {name: x.new_zeros(x.shape, dtype=torch.int64) for name, x in gradients.items()}
    peaks = {name: x.new_zeros(x.shape[:3], dtype=torch.int32) for name, x in gradients.items()}
    whole = 2.0 ** (62 - most_terms.bit_length())  # No sum passes 2**62.
    add_to(fractions, peaks, 0.0)
    add_to(fractions, peaks, whole)
    for name, gradient in gradients.items():
        gradient.copy_(fractions[name]).div_(whole).mul_(peaks[name].view(torch.float32)[..., None])
