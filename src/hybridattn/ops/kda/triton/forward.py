"""Launches the delta rule's Triton kernels.

Each sequence's own length picks its method. The host knows only a bound on the lengths in a packed batch, so
it launches every kernel that might be needed, and programs leave the sequences that are not theirs.
"""

from hybridattn.backends.triton.launch import is_first_call
from hybridattn.backends.triton.plans import planned
from hybridattn.backends.triton.pools import slots_of
from hybridattn.backends.triton.views import aligned
from hybridattn.ops.kda.call import Call, Results, UpdateCall, UpdateResults
from hybridattn.ops.kda.triton.chunks import prepare_chunks
from hybridattn.ops.kda.triton.scan import scan
from hybridattn.ops.kda.triton.steps import replay_saved_chunks, step_short_sequences
from hybridattn.ops.kda.triton.tiling import SHORTEST_CHUNKED
from hybridattn.ops.kda.triton.tokens import Pass, tokens_of


@planned
def kda(call: Call, results: Results) -> None:
    out = None if call.tokens.q is None else results.out
    start = None if call.initial_state is None else aligned(call.initial_state)
    _run(call, Pass(aligned(call.tokens.v), out, start, results.final_state, slots_of(results.final_state)))


@planned
def kda_update(call: UpdateCall, results: UpdateResults) -> None:
    pool = call.pool
    states = aligned(pool.states)
    slots = slots_of(states, pool.slots, pool.fresh, pool.save_slots)
    _run(call, Pass(aligned(call.tokens.v), results.out, states, states, slots))
    if states is not pool.states:
        pool.states.copy_(states)


def _run(call: Call | UpdateCall, run: Pass) -> None:
    tokens = tokens_of(call.tokens)
    longest = tokens.k.shape[1]
    first_call = call.tokens.v.numel() > 0 and is_first_call(call, tokens.tiling)
    if first_call or tokens.cu_seqlens is not None or longest < SHORTEST_CHUNKED:
        step_short_sequences(tokens, run)
    if first_call or longest >= SHORTEST_CHUNKED:
        chunks = prepare_chunks(tokens, SHORTEST_CHUNKED)
        may_split = first_call or longest >= tokens.tiling.shortest_split
        scan(chunks, tokens, run, shortest=SHORTEST_CHUNKED, may_split=may_split)
        if run.slots.saved is not None:
            replay_saved_chunks(tokens, run)
