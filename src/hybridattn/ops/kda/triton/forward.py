"""Launches the delta rule's Triton kernels.

Each sequence's own length picks its method. The host knows only a bound on the lengths in a packed batch, so
it launches every kernel that might be needed, and programs leave the sequences that are not theirs.
"""

from hybridattn.backends.triton.launch import is_first_call
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.pools import slots_of
from hybridattn.backends.triton.views import aligned
from hybridattn.ops.kda.call import Call, Results, UpdateCall, UpdateResults
from hybridattn.ops.kda.triton.prepare import prepare_chunks
from hybridattn.ops.kda.triton.scan import scan
from hybridattn.ops.kda.triton.states import layout_of
from hybridattn.ops.kda.triton.steps import replay_saved_chunks, step_short_sequences
from hybridattn.ops.kda.triton.tiling import SHORTEST_CHUNKED
from hybridattn.ops.kda.triton.tokens import Pass, tokens_of


@planned
def kda(call: Call, results: Results) -> None:
    out = None if call.tokens.q is None else results.out
    final = results.final_state
    _run(call, Pass(aligned(call.tokens.v), out, call.initial_state, final, slots_of(final)))


@planned
def kda_update(call: UpdateCall, results: UpdateResults) -> None:
    pool = call.pool
    slots = slots_of(pool.states, pool.slots, pool.fresh, pool.save_slots)
    _run(call, Pass(aligned(call.tokens.v), results.out, pool.states, pool.states, slots))


def _run(call: Call | UpdateCall, run: Pass) -> None:
    tokens = tokens_of(call.tokens)
    longest = tokens.k.shape[1]
    first_call = call.tokens.v.numel() > 0 and is_first_call(call, tokens.tiling, layout_of(run.first_states))
    if first_call or tokens.cu_seqlens is not None or longest < SHORTEST_CHUNKED:
        step_short_sequences(tokens, run)
    if first_call or longest >= SHORTEST_CHUNKED:
        chunks = prepare_chunks(tokens, SHORTEST_CHUNKED)
        may_split = first_call or longest >= tokens.tiling.shortest_split
        scan(chunks, tokens, run, shortest=SHORTEST_CHUNKED, may_split=may_split)
        if run.slots.saved is not None:
            replay_saved_chunks(tokens, run)
