"""KDA and Gated DeltaNet layers: the layer's own projections, with the fused kernels between them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.hf.layer import PatchedLayer, family_of, is_bypassable, names_in, weight_obstacle
from hybridattn.hf.step import STEP, Step, step_of
from hybridattn.ops.conv.api import causal_conv1d, causal_conv1d_update
from hybridattn.ops.gate.api import kda_gate
from hybridattn.ops.kda.api import kda, kda_update
from hybridattn.ops.norm.api import gated_rms_norm


class _Projected(NamedTuple):
    streams: list[Tensor]  # [B,T,C] inputs of the convolution: q, k and v, apart or already joined
    g: Tensor
    beta: Tensor  # before its sigmoid
    gate: Tensor  # of the output norm


def _project_kda(layer: Any, hidden: Tensor) -> _Projected:
    gate = layer.g_proj(hidden) if "g_proj" in layer._modules else layer.g_b_proj(layer.g_a_proj(hidden))
    streams = [layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)]
    return _Projected(streams, _channel_decay(layer, hidden), layer.b_proj(hidden), gate)


def _project_apart(layer: Any, hidden: Tensor) -> _Projected:
    streams = [layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)]
    g = kda_gate(layer.a_proj(hidden), layer.A_log, layer.dt_bias)
    return _Projected(streams, g, layer.b_proj(hidden), layer.g_proj(hidden))


def _project_joined(layer: Any, hidden: Tensor) -> _Projected:
    g = kda_gate(layer.in_proj_a(hidden), layer.A_log, layer.dt_bias)
    return _Projected([layer.in_proj_qkv(hidden)], g, layer.in_proj_b(hidden), layer.in_proj_z(hidden))


def _project_interleaved(layer: Any, hidden: Tensor) -> _Projected:
    *streams, gate, beta, raw = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    )
    return _Projected([x.flatten(2) for x in streams], kda_gate(raw, layer.A_log, layer.dt_bias), beta, gate)


class _Wiring(NamedTuple):
    project: Callable[[Any, Tensor], _Projected]
    norm: str
    output: str


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KDA_PARTS = "conv1d q_proj k_proj v_proj forget_gate b_proj o_norm o_proj"
_GDN_PARTS = "conv1d A_log dt_bias"
# A layer is recognised by the exact set of its children and parameters.
_WIRINGS = {
    _names(f"{_KDA_PARTS} g_a_proj g_b_proj"): _Wiring(_project_kda, "o_norm", "o_proj"),
    _names(f"{_KDA_PARTS} g_proj"): _Wiring(_project_kda, "o_norm", "o_proj"),
    _names(f"{_GDN_PARTS} q_proj k_proj v_proj a_proj b_proj g_proj o_norm o_proj"): _Wiring(
        _project_apart, "o_norm", "o_proj"
    ),
    _names(f"{_GDN_PARTS} in_proj_qkv in_proj_z in_proj_a in_proj_b norm out_proj"): _Wiring(
        _project_joined, "norm", "out_proj"
    ),
    _names(f"{_GDN_PARTS} in_proj_qkvz in_proj_ba norm out_proj"): _Wiring(
        _project_interleaved, "norm", "out_proj"
    ),
}
# What the stock layer, its forget gate and its norm may read. Any other setting means an unknown variant.
_SETTINGS = _names(
    "activation allow_neg_eigval head_dim head_k_dim head_v_dim key_dim layer_idx lower_bound num_heads "
    "qkv_dim safe_gate safe_gate_lower_bound value_dim variance_epsilon"
)
_FORGET_GATES = (_names("A_log dt_bias f_a_proj f_b_proj"), _names("A_log dt_bias f_proj"))


def _parts(module: nn.Module) -> frozenset[str]:
    return frozenset([*module._modules, *module._parameters, *module._buffers])


def _is_known_code(module: nn.Module) -> bool:
    forward = type(module).forward
    return family_of(forward) is not None and names_in(forward) & vars(module).keys() <= _SETTINGS


class DeltaLayer(PatchedLayer):
    @staticmethod
    def kind_of(module: Any) -> str | None:
        if hasattr(module, "forget_gate") and hasattr(module, "conv1d"):
            return "KDA"
        named = "DeltaNet" in type(module).__name__ or "DeltaAttention" in type(module).__name__
        return "Gated DeltaNet" if named and hasattr(module, "A_log") else None

    @staticmethod
    def unrecognised(module: Any) -> str | None:
        if _parts(module) not in _WIRINGS or not _is_known_code(module):
            return "it is an unknown variant of the delta-rule layer"
        return (
            None if module.activation in ("silu", "swish") else f"its convolution ends in {module.activation}"
        )

    def obstacle(self: Any) -> str | None:
        return weight_obstacle("conv1d", self.conv1d, nn.Conv1d)

    def on_patch(self: Any) -> None:
        self.wiring = _WIRINGS[_parts(self)]
        # Kernels replace children of these classes. Any other, such as an adapter's wrapper, is called.
        norm, forget_gate = getattr(self, self.wiring.norm), getattr(self, "forget_gate", None)
        known = [norm] if _parts(norm) == {"weight"} and hasattr(norm, "activation") else []
        known += [forget_gate] if forget_gate is not None and _parts(forget_gate) in _FORGET_GATES else []
        self.fusable = tuple(type(child) for child in known if _is_known_code(child))

    def on_unpatch(self: Any) -> None:
        del self.wiring, self.fusable

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        cache = kwargs.pop("cache_params", None) if cache is None else cache
        batch, tokens, _ = hidden_states.shape
        step = step_of(kwargs, batch, tokens)
        if step.mask_skipped and step.real is not None and tokens > 1:
            attention_mask = step.real[:, -tokens:].to(hidden_states.device)
        if step.bounds is not None and cache is not None:
            raise ValueError("packed sequences (cu_seq_lens_q) cannot share a cache; pass no cache")
        if not hidden_states.numel() or self.obstacle():
            return _run_as_stock(self, hidden_states, cache, attention_mask, step, kwargs)

        hidden = hidden_states
        if attention_mask is not None:
            hidden = hidden * attention_mask[:, :, None].to(hidden.dtype)
        if step.bounds is not None:
            hidden = hidden.flatten(0, 1)[None]
        streams, g, beta, gate = self.wiring.project(self, hidden)
        beta = beta.sigmoid() * 2 if self.__dict__.get("allow_neg_eigval") else beta.sigmoid()
        if tokens == 1 and _can_update_in_place(cache, self.layer_idx):
            out = _decode(self, streams, g, beta, cache.layers[self.layer_idx])
        else:
            bounds = None if step.bounds is None else step.cu_seqlens(hidden.device)
            out = _prefill(self, streams, g, beta, cache, bounds)
        del streams, g
        out = _normalise(self, out, gate.view(out.shape))
        return self._modules[self.wiring.output](out.view(batch, tokens, -1))


def _run_as_stock(
    layer: Any, hidden: Tensor, cache: Any, mask: Any, step: Step, kwargs: dict[str, Any]
) -> Tensor:
    forward = layer.stock_class.forward
    if step.bounds is None:
        kwargs.pop(STEP, None)
        return forward(layer, hidden, cache=cache, attention_mask=mask, **kwargs)
    # The stock layer would carry its state from one packed sequence into the next.
    outputs = [forward(layer, hidden[row : row + 1, start:end]) for row, start, end in step.spans()]
    return torch.cat(outputs, 1).view(step.batch, step.tokens, -1)


def _channel_decay(layer: Any, hidden: Tensor) -> Tensor:
    gate = layer.forget_gate
    if type(gate) not in layer.fusable or not is_bypassable(gate, gate.A_log):
        return gate(hidden)
    raw = gate.f_proj(hidden) if "f_proj" in gate._modules else gate.f_b_proj(gate.f_a_proj(hidden))
    settings, shape = gate.__dict__, (gate.num_heads, gate.head_dim)
    bound = settings["lower_bound"] if settings.get("safe_gate") else settings.get("safe_gate_lower_bound")
    return kda_gate(raw.unflatten(2, shape), gate.A_log.view(-1), gate.dt_bias.view(shape), lower_bound=bound)


def _normalise(layer: Any, out: Tensor, gate: Tensor) -> Tensor:
    norm = layer._modules[layer.wiring.norm]
    if (
        type(norm) in layer.fusable
        and norm.activation in ("sigmoid", "silu")
        and is_bypassable(norm, norm.weight)
    ):
        return gated_rms_norm(out, gate, norm.weight, eps=norm.variance_epsilon, activation=norm.activation)
    return norm(out, gate)


def _heads(layer: Any, streams: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution's outputs as views q, k [B,T,H,K] and v [B,T,HV,V]."""
    settings = layer.__dict__
    if "qkv_dim" in settings:
        keys = values = settings["qkv_dim"]
        key_dim = value_dim = settings["head_dim"]
    else:
        keys, values, key_dim, value_dim = layer.key_dim, layer.value_dim, layer.head_k_dim, layer.head_v_dim
    q, k, v = streams if len(streams) == 3 else streams[0].split_with_sizes([keys, keys, values], 2)
    batch, tokens, _ = q.shape
    return (
        q.view(batch, tokens, -1, key_dim),
        k.view(batch, tokens, -1, key_dim),
        v.view(batch, tokens, -1, value_dim),
    )


def _can_update_in_place(cache: Any, index: int) -> bool:
    return (
        cache is not None
        and not torch.is_grad_enabled()
        and cache.get_recurrent_state(index) is not None
        and not cache.is_recording_past(index)
    )


def _decode(layer: Any, streams: list[Tensor], g: Tensor, beta: Tensor, stored: Any) -> Tensor:
    conv = layer.conv1d
    weight = conv.weight.squeeze(1)
    x = streams[0] if len(streams) == 1 else torch.cat(streams, 2)
    states, slots = stored.recurrent_states[0], torch.arange(len(x), device=x.device)
    if len(states) != len(x):
        raise ValueError(f"the cache holds {len(states)} sequences, but the batch has {len(x)}")
    # transformers keeps one input more than the convolution reads.
    histories = stored.conv_states[0].mT[:, 1 - weight.shape[1] :]
    x = causal_conv1d_update(x, weight, histories, slots, bias=conv.bias)
    stored.increase_count(0)
    return kda_update(*_heads(layer, [x]), g, beta, states, slots, qk_l2norm=True)


def _prefill(
    layer: Any, streams: list[Tensor], g: Tensor, beta: Tensor, cache: Any, bounds: Tensor | None
) -> Tensor:
    index, tokens = layer.layer_idx, g.shape[1]
    state = None if cache is None else cache.get_recurrent_state(index)
    if state is not None and torch.is_grad_enabled():
        state = state.clone()  # The cache's own tensor is overwritten before the backward pass.
    _convolve(layer, streams, cache, bounds)
    inputs = (*_heads(layer, streams), g, beta)
    # A cache that may be cropped wants the state after each of the last tokens.
    stepped = 0 if cache is None else min(cache.get_recurrent_states_to_keep(index), tokens)
    if not stepped:
        out, state = kda(*inputs, initial_state=state, cu_seqlens=bounds, qk_l2norm=True)
        if cache is not None:
            cache.update_recurrent_state(state, index)
        return out
    outputs, states = [], []
    for start, end in pairwise(sorted({0, *range(tokens - stepped, tokens + 1)})):
        out, state = kda(*(x[:, start:end] for x in inputs), initial_state=state, qk_l2norm=True)
        outputs.append(out)
        states.append(state)
    cache.update_recurrent_state(states, index)
    return torch.cat(outputs, 1)


def _convolve(layer: Any, streams: list[Tensor], cache: Any, bounds: Tensor | None) -> None:
    """Replaces each stream in turn by its convolution, so that they are never joined or all held twice."""
    conv, history = layer.conv1d, None
    weight = conv.weight.squeeze(1)
    taps = weight.shape[1]
    if cache is not None:
        before = cache.get_conv_state(layer.layer_idx)
        if before is not None:
            # While it records, the cache may hold more inputs than the filter has taps, or fewer.
            history = F.pad(before[..., -taps:].mT, (0, 0, taps, 0))[:, 1 - taps :]
        _remember_inputs(streams, cache, layer.layer_idx, taps)
    start = 0
    for n in range(len(streams)):
        own = slice(start, start + streams[n].shape[2])
        bias = None if conv.bias is None else conv.bias[own]
        past = None if history is None else history[..., own]
        streams[n], _ = causal_conv1d(streams[n], weight[own], bias, history=past, cu_seqlens=bounds)
        start = own.stop


def _remember_inputs(streams: list[Tensor], cache: Any, index: int, taps: int) -> None:
    stored, tokens = cache.layers[index], streams[0].shape[1]
    kept = tokens if cache.is_recording_past(index) else min(tokens, taps)
    last = torch.cat([x[:, -kept:] for x in streams], 2).mT
    if not (stored.is_conv_states_initialized[0] or torch.compiler.is_compiling()):
        stored.lazy_initialization(conv_states=last, state_idx=0, conv_kernel_size=taps)
        # The shape stays [B,C,W], but channels lie side by side, as the kernel reads them.
        zeros = stored.conv_states[0]
        zeros.as_strided_(zeros.shape, (zeros.stride(0), 1, zeros.shape[1]))
    cache.update_conv_state(last, index, conv_kernel_size=taps)
    stored.cumulative_length_linear.add_(tokens - kept)
