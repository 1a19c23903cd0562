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
from hybridattn.ops.attention.records import Attention, AttentionBackward, AttentionGradients, over_recent
from hybridattn.ops.attention.triton.key_gradients import Sum, key_gradients
from hybridattn.ops.attention.triton.query_gradients import Stored, Upstream, query_gradients
from hybridattn.ops.attention.triton.scores import Inputs, operands_of, prepare, recent_arguments
from hybridattn.ops.attention.triton.tiling import Shape, Tiling, choose_tiling
from hybridattn.ops.rows.triton.source import room_for_keys, source_of
from hybridattn.ops.rows.triton.tiles import channels_of, rows_of
from hybridattn.ops.rows.triton.visibility import count_selected, sight_of

_by_query = partial(view, vectorize=False)


def attend_backward(call: AttentionBackward, results: AttentionGradients) -> None:
    forward, q = call.forward, call.forward.queries.main
    if not q.numel():
        return
    inputs, shape = prepare(forward)
    recent = None if forward.recent is None else over_recent(forward, forward.recent)
    if _is_contended(forward) or (recent is not None and _is_contended(recent)):
        shape = shape._replace(integer_sums=torch.are_deterministic_algorithms_enabled())
    # The gradient of a sum is a view of one number, which `aligned` spreads out.
    inputs = inputs._replace(grad_out=channels_of(aligned(call.grad_out)))
    anchor, offset, delta = (_by_query(call.lse.new_empty(call.lse.shape)) for _ in range(3))
    statistics = Stored(anchor, offset, delta)
    tiling = choose_tiling(shape, "query gradients", describe(q.device))
    grad_q, grad_q_rope = _halves(results.grad_q, results.grad_q_rope, inputs)
    _run(
        query_gradients,
        forward,
        inputs,
        statistics,
        tiling,
        count_tiles(q, forward.layout.cu_seqlens, tiling.tokens),
        tiling.head_blocks,
        upstream=Upstream(
            _by_query(call.lse), _by_query(call.delta), _by_query(call.grad_lse), view(forward.sinks)
        ),
        grad_q=rows_of(grad_q, tiling.key_tile),
        grad_q_rope=rows_of(grad_q_rope, tiling.rope_tile),
        **recent_arguments(forward, inputs, tiling),
    )
    if shape.fp8:
        return
    _find_key_gradients(
        forward, inputs, shape, statistics, results.grad_k, results.grad_k_rope, results.grad_v
    )
    if recent is not None:  # It keeps the call's shape, so that its scores round as they did for the queries.
        inputs = prepare(recent)[0]._replace(grad_out=inputs.grad_out)
        _find_key_gradients(
            recent, inputs, shape, statistics, results.grad_recent, results.grad_recent_rope, None
        )


def _is_contended(call: Attention) -> bool:
    """Whether several programs may add to one key's gradient."""
    return call.layout.page_table is not None or call.selection.indices is not None


def _run(
    function: Any,
    call: Attention,
    inputs: Inputs,
    statistics: Stored,
    tiling: Tiling,
    tiles: int,
    head_blocks: int,
    **own: Any,
) -> None:
    launch(
        function,
        tiles * head_blocks * tiling.slabs,
        call.queries.main.device,
        x=operands_of(inputs, call.scale, tiling),
        source=source_of(call.queries.main, call.keys.main, call.layout),
        sight=sight_of(call.visibility, call.selection),
        statistics=statistics,
        tiling=constants(tiling),
        tiles=tiles,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **own,
    )


def _find_key_gradients(
    forward: Attention,
    inputs: Inputs,
    shape: Shape,
    statistics: Stored,
    main: Tensor,
    rope: Tensor,
    values: Tensor | None,
) -> None:
    """Fills the gradients of one source of rows."""
    tiling = choose_tiling(shape, "key gradients", describe(main.device))
    tiles = _count_key_tiles(forward, tiling)
    grad_k, grad_k_rope = _halves(main, rope, inputs)
    # Key heads share the rope half that the call gives. Each finds its own part of that half's gradient.
    sums_rope = forward.keys.rope is not None and shape.key_heads > 1
    if forward.keys.rope is not None:
        by_head = (*grad_k.shape[:3], shape.rope_dim)
        grad_k_rope = grad_k.new_zeros(by_head) if sums_rope else rope.view(by_head)
    gradients = {
        "grad_k": grad_k,
        "grad_k_rope": grad_k_rope,
        "grad_v": values if shape.own_values else None,
    }
    widths = {"grad_k": tiling.key_tile, "grad_k_rope": tiling.rope_tile, "grad_v": tiling.value_tile}

    def add_to(targets: dict[str, Tensor], peaks: dict[str, Tensor], whole: float) -> None:
        sums = {name: Sum(rows_of(x, widths[name]), view(peaks.get(name))) for name, x in targets.items()}
        _run(
            key_gradients,
            forward,
            inputs,
            statistics,
            tiling,
            tiles,
            shape.key_heads,
            whole=whole,
            **dict.fromkeys(widths) | sums,
        )

    wanted = {name: x for name, x in gradients.items() if x is not None}
    if shape.integer_sums and _is_contended(forward):
        _sum_in_integers(add_to, wanted, most_terms=tiles * tiling.keys)
    else:
        add_to(wanted, {}, 0.0)
    if sums_rope:
        torch.sum(wanted["grad_k_rope"], 2, out=rope)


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
