"""fla's four delta rules. Each is `hybridattn.kda`, which picks chunks or recurrence for each sequence.

`safe_gate`, `chunk_size`, `disable_recompute`, `cu_seqlens_cpu` and `chunk_indices` choose how fla gets its
result, not what the result is, so any value that fla takes gives the same result here.
"""

from typing import Any

import torch
from torch import Tensor

from hybridattn.compat.fla.gate import fused_gdn_gate, raw_gate
from hybridattn.compat.options import refuse, refuse_unknown
from hybridattn.ops.gate.api import RawGate
from hybridattn.ops.kda.api import BetaLogits, kda

Results = tuple[Tensor, Tensor | None]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention, with `g` [B,T,HV,K]. `kwargs` takes `A_log`, `dt_bias` and `chunk_size`."""
    _check_chunk_options(return_intermediate_states, cp_context, use_graph, max_num_seqs, kwargs)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True needs a lower_bound when use_gate_in_kernel=True")
    gate = _gate(g, use_gate_in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None), lower_bound)
    tokens = q, k, v, gate, _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _is_v_first(state_v_first, kwargs)
    return _run(
        tokens, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first, cu_seqlens
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`chunk_kda` with the arguments of fla's decoding call. `initial_state` is not written."""
    gate = _gate(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    tokens = q, k, v, gate, _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _is_v_first(state_v_first, kwargs)
    return _run(
        tokens, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first, cu_seqlens
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet, with `g` [B,T,HV].

    `kwargs` takes `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size`.
    """
    _check_chunk_options(return_intermediate_states, cp_context, use_graph, max_num_seqs, kwargs)
    is_raw = kwargs.pop("use_gate_in_kernel", False)
    gate = _head_gate(g, is_raw, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None))
    tokens = q, k, v, gate, _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _is_v_first(state_v_first, kwargs)
    return _run(
        tokens, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first, cu_seqlens
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet with the arguments of fla's decoding call. `g` [B,T,HV] and `gk` [B,T,HV,K] add up."""
    if gv is not None:
        refuse("gv", "a state decays along its key channels only")
    if g is None:
        if use_gate_in_kernel:
            raise ValueError("use_gate_in_kernel=True needs g")
        g = v.new_zeros(v.shape[:3])
    gate = _head_gate(g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        per_head = fused_gdn_gate(*gate[:3]) if isinstance(gate, RawGate) else gate
        gate = gk.float() + per_head[..., None]
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    tokens = q, k, v, gate, _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = _is_v_first(state_v_first, kwargs)
    return _run(
        tokens, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first, cu_seqlens
    )


def refuse_context_parallel() -> None:
    refuse("cp_context", "use hybridattn.distributed, as docs/context-parallel.md shows")


def _check_chunk_options(
    intermediate: bool, cp_context: Any, use_graph: bool, max_num_seqs: int | None, kwargs: dict[str, Any]
) -> None:
    if intermediate:
        refuse("return_intermediate_states", "hybridattn.kda_update saves any token's state with save_slots")
    if cp_context is not None:
        refuse_context_parallel()
    if use_graph or max_num_seqs is not None:
        refuse("use_graph and max_num_seqs", "every call can be captured, if cu_seqlens covers all tokens")
    if (chunk_size := kwargs.pop("chunk_size", 64)) not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, not {chunk_size!r}")


def _gate(
    g: Tensor, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor | RawGate:
    if is_raw:
        return raw_gate(g, A_log, dt_bias, lower_bound)
    if A_log is not None or dt_bias is not None:
        raise ValueError("A_log and dt_bias have no effect without use_gate_in_kernel=True")
    return g


def _head_gate(g: Tensor, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor | RawGate:
    if is_raw and A_log is None:
        raise ValueError("use_gate_in_kernel=True needs A_log")
    return _gate(g, is_raw, A_log, dt_bias, None)


def _beta(beta: Tensor, is_logits: bool, allow_neg_eigval: bool) -> Tensor | BetaLogits:
    if is_logits:
        return BetaLogits(beta, 2.0 if allow_neg_eigval else 1.0)
    if allow_neg_eigval:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    return beta


def _is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """Takes the option's older name from `kwargs`, which must then be empty."""
    if "transpose_state_layout" in kwargs:
        if state_v_first:
            raise ValueError("state_v_first and transpose_state_layout are one option: pass only the first")
        state_v_first = kwargs.pop("transpose_state_layout")
    if kwargs:
        refuse_unknown(kwargs)
    return state_v_first


def _run(
    tokens: tuple[Tensor, Tensor, Tensor, Tensor | RawGate, Tensor | BetaLogits],
    scale: float | None,
    state: Tensor | None,
    output_final_state: bool,
    qk_l2norm: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
) -> Results:
    if state is not None:
        if state.dtype in (torch.bfloat16, torch.float16):
            state = state.float()
        if v_first:
            state = state.mT
    out, state = kda(*tokens, scale=scale, initial_state=state, cu_seqlens=cu_seqlens, qk_l2norm=qk_l2norm)
    if not output_final_state:
        return out, None
    return out, state.mT if v_first else state
