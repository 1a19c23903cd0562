"""fla's short convolution.

Its cache [N,C,W] holds a sequence's last W inputs. The oldest of them never reaches an output, and the others
are our history [N,W-1,C], transposed. The caches made here lie in memory as [N,W,C], which our kernels read
in place.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from hybridattn.compat.fla.delta import refuse_context_parallel
from hybridattn.compat.options import refuse_unknown
from hybridattn.ops.common import checks
from hybridattn.ops.conv import api


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolves `x` [B,T,C] with `weight` [C,W], and adds `residual` after the activation.

    `backend` names one of fla's implementations, which all have one result. Ours follows the device.
    """
    if kwargs:
        refuse_unknown(kwargs)
    if cp_context is not None:
        refuse_context_parallel()
    _checked_backend(backend)
    weight = _required(weight)
    history = None if initial_state is None else _history("initial_state", initial_state, weight)
    out, history = api.causal_conv1d(
        x, weight, bias, activation=_our_activation(activation), history=history, cu_seqlens=cu_seqlens
    )
    if residual is not None:
        out = (out + checks.side_input("residual", residual, x.shape, x)).to(x.dtype)
    if not output_final_state:
        return out, None
    return out, torch.cat([_oldest_inputs(x, weight.shape[1], initial_state, cu_seqlens), history], 1).mT


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes a token for each sequence, as [N,C], [N,1,C] or [1,N,C], and advances `cache` in place.

    Returns the output, which has no gradient, and `cache`.
    """
    if torch.is_grad_enabled():
        with torch.no_grad():
            return causal_conv1d_update(x, cache, residual, weight, bias, activation)
    weight = _required(weight)
    history = _history("cache", cache, weight)
    sequences, channels, taps = cache.shape
    tokens, as_tokens = x, (sequences, 1, channels)
    if x.shape != as_tokens:
        if x.numel() != sequences * channels:
            raise ValueError(f"x {list(x.shape)} is not one token for each of {sequences} cached sequences")
        tokens = x.reshape(as_tokens)
    if residual is not None:
        residual = checks.side_input("residual", residual, x.shape, x)
    oldest = cache.select(2, 1).clone() if taps > 1 else tokens.select(1, 0)
    slots = torch.arange(sequences, device=cache.device)
    out = api.causal_conv1d_update(
        tokens, weight, history, slots, bias=bias, activation=_our_activation(activation)
    )
    cache.select(2, 0).copy_(oldest)
    if tokens is not x:
        out = out.view_as(x)
    return out if residual is None else out.add_(residual), cache


class ShortConvolution(nn.Conv1d):
    """A depthwise causal convolution and its activation, with `weight` [C,1,W]."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("use_fast_conv1d", None)  # The older way to choose `backend`.
        if kwargs:
            refuse_unknown(kwargs)
        _our_activation(activation)
        shape: dict[str, Any] = {"padding": kernel_size - 1, "groups": hidden_size, "bias": bias}
        super().__init__(hidden_size, hidden_size, kernel_size, **shape, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, _checked_backend(backend)

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output [B,T,C], and the cache if `output_final_state` is set.

        As in fla, `mask` [B,T] multiplies `x` in place, and a call without autograd that has one token for
        each sequence advances `cache` in place.
        """
        kwargs.pop("cu_seqlens_cpu", None)
        if kwargs.pop("cp_context", None) is not None:
            refuse_context_parallel()
        if kwargs:
            refuse_unknown(kwargs)
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("mask and cu_seqlens cannot both be given")
            x = x.mul_(mask.unsqueeze(-1))
        if cache is not None and not torch.is_grad_enabled() and _is_one_token_each(x, cu_seqlens):
            return self.step(x, residual, cache, output_final_state)
        weight = self.weight.squeeze(1)
        return causal_conv1d(
            x, weight, self.bias, residual, cache, output_final_state, self.activation, cu_seqlens=cu_seqlens
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`causal_conv1d_update`, from an empty cache if there is none."""
        if cache is None:
            sequences = checks.count_sequences(x.shape[0], cu_seqlens, x.device)
            cache = x.new_zeros(sequences, self.kernel_size[0], self.hidden_size).mT
        out, _ = causal_conv1d_update(x, cache, residual, self.weight.squeeze(1), self.bias, self.activation)
        return out, cache if output_final_state else None


def _is_one_token_each(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    tokens = x.shape[1]
    if cu_seqlens is None:
        return tokens == 1
    return len(cu_seqlens) == tokens + 1 and cu_seqlens.tolist() == list(range(tokens + 1))


def _history(name: str, cache: Tensor, weight: Tensor) -> Tensor:
    if cache.shape[1:] != weight.shape or cache.ndim != 3:
        raise ValueError(f"{name} must be [N,C,W] for a weight {list(weight.shape)}, not {list(cache.shape)}")
    return cache.mT[:, 1:]


def _oldest_inputs(x: Tensor, taps: int, cache: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """[N,1,C]: each sequence's input `taps` tokens before its end. A shorter one has it in its old cache."""
    batch, tokens, channels = x.shape
    if cu_seqlens is None:
        if tokens >= taps:
            return x.narrow(1, tokens - taps, 1)
        return x.new_zeros(batch, 1, channels) if cache is None else cache[:, None, :, tokens].to(x.dtype)
    lengths = cu_seqlens.diff()
    if cache is None:
        oldest = x.new_zeros(len(lengths), channels)
    else:
        oldest = cache[torch.arange(len(lengths), device=x.device), :, lengths.clamp(max=taps - 1)].to(
            x.dtype
        )
    if tokens >= taps:
        oldest = torch.where(lengths[:, None] >= taps, x[0, (cu_seqlens[1:] - taps).clamp(min=0)], oldest)
    return oldest[:, None]


def _required(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise TypeError("weight must be a tensor, not None")
    return weight


def _our_activation(activation: str | None) -> Literal["silu"] | None:
    if activation not in ("silu", "swish", None):
        raise ValueError(f"activation must be 'silu', 'swish' or None, not {activation!r}")
    return None if activation is None else "silu"


def _checked_backend(backend: str | None) -> str | None:
    if backend not in ("triton", "cuda", "mix"):
        raise ValueError(f"backend must be 'triton', 'cuda' or 'mix', not {backend!r}")
    return backend
