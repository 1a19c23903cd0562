"""The Triton launchers of the indexer."""

from typing import Any

from hybridattn.ops.indexer.triton import forward


def index_topk(call: Any, results: Any) -> None:  # TRANSITION
    (table, lens, cu, _), (causal, _, positions, starts) = call.layout, call.visibility
    operands, layout = (
        (call.queries.main, call.keys.main.squeeze(2), call.weights),
        (table, lens, starts, cu, positions),
    )
    forward.index_topk(*operands, *layout, call.topk, call.block_size, causal, *results)
