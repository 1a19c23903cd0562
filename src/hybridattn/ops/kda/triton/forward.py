"""Launches the delta rule's Triton kernels.

Each sequence's own length picks its method. The host knows only a bound on the lengths in a packed batch, so
it launches every kernel that might be needed, and programs leave the sequences that are not theirs.
"""

from collections.abc import Hashable

from torch import Tensor

from hybridattn.backends.triton.pools import Slots, slots_of
from hybridattn.backends.triton.views import aligned
from hybridattn.ops.kda.call import Call, Results, UpdateCall, UpdateResults
from hybridattn.ops.kda.triton.chunks import prepare_chunks
from hybridattn.ops.kda.triton.plan import SHORTEST_CHUNKED, plan_for
from hybridattn.ops.kda.triton.scan import scan
from hybridattn.ops.kda.triton.steps import replay_saved_chunks, step_short_sequences
from hybridattn.ops.kda.triton.tokens import Tokens, tokens_of

_CALLS_SEEN: set[Hashable] = set()


def is_first_call(v: Tensor, *settings: Hashable, tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether this kind of call is new. It then launches all its kernels, so no later length compiles one."""
    kind = (v.device, *settings, *[None if x is None else (x.dtype, x.ndim) for x in (v, *tensors)])
    if kind in _CALLS_SEEN or v.numel() == 0:
        return False
    _CALLS_SEEN.add(kind)
    return True


def kda(call: Call, results: Results) -> None:
    q, k, v, cu_seqlens = call.tokens.q, call.tokens.k, call.tokens.v, call.tokens.cu_seqlens
    (out, final_state), initial_state, tokens = results, call.initial_state, tokens_of(call.tokens)
    start = None if initial_state is None else aligned(initial_state)
    _run(tokens, k, v, None if q is None else out, start, final_state, slots_of(final_state), cu_seqlens)


def kda_update(call: UpdateCall, results: UpdateResults) -> None:
    k, v, cu_seqlens, out = call.tokens.k, call.tokens.v, call.tokens.cu_seqlens, results.out
    (states, slots, fresh, save_slots), tokens = call.pool, tokens_of(call.tokens)
    pool = aligned(states)
    _run(tokens, k, v, out, pool, pool, slots_of(pool, slots, fresh, save_slots), cu_seqlens)
    if pool is not states:
        states.copy_(pool)


def _run(
    tokens: Tokens,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    first_states: Tensor | None,
    last_states: Tensor,
    slots: Slots,
    cu_seqlens: Tensor | None,
) -> None:
    plan, v, longest = plan_for(k, v), aligned(v), v.shape[1]
    tensors = (tokens.g.pointer, tokens.beta.pointer, out, first_states, cu_seqlens, *slots[:3])
    first_call = is_first_call(v, plan, tokens.l2norm, tokens.per_head, tensors=tensors)
    arguments = (v, out, first_states, last_states, slots, cu_seqlens, plan)
    if first_call or cu_seqlens is not None or longest < SHORTEST_CHUNKED:
        step_short_sequences(tokens, *arguments)
    if first_call or longest >= SHORTEST_CHUNKED:
        chunks = prepare_chunks(tokens, v, cu_seqlens, plan, SHORTEST_CHUNKED)
        scan(
            chunks,
            v,
            *arguments,
            shortest=SHORTEST_CHUNKED,
            may_split=first_call or longest >= plan.shortest_split,
        )
        if slots.saved is not None:
            replay_saved_chunks(tokens, v, last_states, slots, cu_seqlens, plan)
