"""fla's gates, which turn a projection's raw output into log-decay."""

import torch
from torch import Tensor

from hybridattn.ops.gate.api import RawGate, kda_gate


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`hybridattn.kda_gate` for `g` [...,H,K], with `A_log` of H numbers and `dt_bias` of H * K."""
    return _log_decay(g, 2, A_log, dt_bias, lower_bound, output_dtype)


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """`hybridattn.kda_gate` for `g` [...,H], with `A_log` and `dt_bias` [H]."""
    return _log_decay(g, 1, A_log, dt_bias, None, output_dtype)


def raw_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> RawGate:
    """Shapes the parameters for `g` [B,T,H] or [B,T,H,K]. fla reads them flat, whatever their shape."""
    shape = g.shape
    if A_log is None:
        A_log = g.new_zeros(shape[2])
    elif A_log.ndim != 1:
        A_log = A_log.flatten()
    # A bias of the wrong size stays as it is, for the op to name it.
    if dt_bias is not None and dt_bias.ndim != len(shape) - 2 and dt_bias.numel() == shape[2:].numel():
        dt_bias = dt_bias.reshape(*shape[2:])
    return RawGate(g, A_log, dt_bias, lower_bound)


def _log_decay(
    g: Tensor,
    token_axes: int,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    dtype: torch.dtype,
) -> Tensor:
    if g.ndim < token_axes:
        raise ValueError(f"g must have at least {token_axes} axes, not shape {list(g.shape)}")
    if g.ndim != token_axes + 2:
        tokens = g.reshape(1, g.shape[:-token_axes].numel(), *g.shape[-token_axes:])
        return _log_decay(tokens, token_axes, A_log, dt_bias, lower_bound, dtype).view_as(g)
    _, A_log, dt_bias, _ = raw_gate(g, A_log, dt_bias, lower_bound)
    log_decay = kda_gate(g, A_log, dt_bias, lower_bound=lower_bound)
    return log_decay if log_decay.dtype is dtype else log_decay.to(dtype)
