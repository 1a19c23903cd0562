"""KDA and Gated DeltaNet layers: the layer's own projections, with the fused kernels between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from hybridattn.cache import DeltaSpec
from hybridattn.cache.states import state_pools
from hybridattn.hf import allowed
from hybridattn.hf.allowed import PLAIN_TENSORS, STEP, words
from hybridattn.hf.batch.step import Step, step_of
from hybridattn.hf.blocks.projection import project_together
from hybridattn.hf.decoding import Decoding, served_states, stored_states
from hybridattn.hf.patches import Patch, is_bypassable
from hybridattn.hf.served import ServedCache
from hybridattn.hf.source import family_of, names_in
from hybridattn.hf.states import delta_state
from hybridattn.mixers import (
    DeltaHeads,
    DeltaProjections,
    DeltaWeights,
    Filter,
    OutputNorm,
    delta_mixer,
)
from hybridattn.ops.gate.api import RawGate
from hybridattn.ops.kda.api import BetaLogits


class _Projected(NamedTuple):
    streams: list[Tensor]  # [B,T,C] inputs of the convolution: q, k and v, apart or already joined
    decay: Tensor | None  # before its gate. None leaves it to the layer's `forget_gate`.
    beta: Tensor  # before its sigmoid
    gate: Tensor  # of the output norm


def _project_kda(layer: Any, parts: Any, hidden: Tensor, decay: list[Any]) -> _Projected:
    """`decay` holds the forget gate's projections, unless that module must be called."""
    gate = [parts["g_proj"]] if "g_proj" in parts else [parts["g_a_proj"], parts["g_b_proj"]]
    modules = [parts["q_proj"], parts["k_proj"], parts["v_proj"], parts["b_proj"], gate[0], *decay[:1]]
    streams = project_together(modules, hidden, joined=3)
    raw = _through(decay[1:], streams.pop()) if decay else None
    opening, beta = _through(gate[1:], streams.pop()), streams.pop()
    return _Projected(streams, raw, beta, opening)


def _through(second_factor: list[Any], x: Tensor) -> Tensor:
    return second_factor[0](x) if second_factor else x


def _project_apart(layer: Any, parts: Any, hidden: Tensor, _: list[Any]) -> _Projected:
    modules = [parts[name] for name in ("q_proj", "k_proj", "v_proj", "a_proj", "b_proj", "g_proj")]
    *streams, decay, beta, gate = project_together(modules, hidden, joined=3)
    return _Projected(streams, decay, beta, gate)


def _project_joined(layer: Any, parts: Any, hidden: Tensor, _: list[Any]) -> _Projected:
    modules = [parts["in_proj_qkv"], parts["in_proj_z"], parts["in_proj_b"], parts["in_proj_a"]]
    *streams, gate, beta, decay = project_together(modules, hidden, joined=1)
    return _Projected(streams, decay, beta, gate)


def _project_interleaved(layer: Any, parts: Any, hidden: Tensor, _: list[Any]) -> _Projected:
    projected = project_together([parts["in_proj_qkvz"], parts["in_proj_ba"]], hidden, joined=1)
    *streams, gate, beta, decay = layer.fix_query_key_value_ordering(*projected)
    return _Projected([x.flatten(2) for x in streams], decay, beta, gate)


class _Wiring(NamedTuple):
    project: Callable[[Any, Any, Tensor, list[Any]], _Projected]
    norm: str
    output: str


_KDA_PARTS = "conv1d q_proj k_proj v_proj forget_gate b_proj o_norm o_proj"
_GDN_PARTS = "conv1d A_log dt_bias"
# A layer is recognised by the exact set of its children and parameters.
_WIRINGS = {
    words(f"{_KDA_PARTS} g_a_proj g_b_proj"): _Wiring(_project_kda, "o_norm", "o_proj"),
    words(f"{_KDA_PARTS} g_proj"): _Wiring(_project_kda, "o_norm", "o_proj"),
    words(f"{_GDN_PARTS} q_proj k_proj v_proj a_proj b_proj g_proj o_norm o_proj"): _Wiring(
        _project_apart, "o_norm", "o_proj"
    ),
    words(f"{_GDN_PARTS} in_proj_qkv in_proj_z in_proj_a in_proj_b norm out_proj"): _Wiring(
        _project_joined, "norm", "out_proj"
    ),
    words(f"{_GDN_PARTS} in_proj_qkvz in_proj_ba norm out_proj"): _Wiring(
        _project_interleaved, "norm", "out_proj"
    ),
}
# What the stock layer, its forget gate and its norm may read. Any other setting means an unknown variant.
_SETTINGS = words(
    "activation allow_neg_eigval head_dim head_k_dim head_v_dim key_dim layer_idx lower_bound num_heads "
    "qkv_dim safe_gate safe_gate_lower_bound value_dim variance_epsilon"
)
_SILU = ("silu", "swish")
_PACK_MARKS = words("cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx position_ids")
_FORGET_GATES = (words("A_log dt_bias f_a_proj f_b_proj"), words("A_log dt_bias f_proj"))


def _parts(module: nn.Module) -> frozenset[str]:
    return frozenset([*module._modules, *module._parameters, *module._buffers])


def _is_known_code(module: nn.Module) -> bool:
    forward = type(module).forward
    return family_of(forward) is not None and names_in(forward) & vars(module).keys() <= _SETTINGS


class DeltaLayer(Patch):
    tells = True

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
        return None

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wiring = _WIRINGS[_parts(module)]
        self.functions = allowed.StockFunctions(
            self.stock_forward, also=("causal_conv1d_fn", "causal_conv1d_update")
        )
        # Kernels replace children with these forwards. Any other, such as an adapter's wrapper, is called.
        norm, forget_gate = getattr(module, self.wiring.norm), getattr(module, "forget_gate", None)
        known = [norm] if _parts(norm) == {"weight"} and hasattr(norm, "activation") else []
        known += [forget_gate] if forget_gate is not None and _parts(forget_gate) in _FORGET_GATES else []
        self.fusable = tuple(type(child).forward for child in known if _is_known_code(child))

    def obstacle(self, module: Any) -> str | None:
        if module.activation not in _SILU:
            return f"its convolution ends in {module.activation}"
        return self.functions.obstacle()

    def forward(
        self,
        module: Any,
        /,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = kwargs.pop("cache_params", None) if cache is None else cache
        reason = allowed.tensor_obstacle(hidden_states) or allowed.keyword_obstacle(kwargs, softmax=False)
        if reason is None and hidden_states.numel():
            run = _mix_offloaded if "_hf_hook" in module._modules["conv1d"].__dict__ else _mix
            out = run(module, self, hidden_states, cache, attention_mask, kwargs)
            if out is not None:
                return out
            reason = "the weight of its conv1d is quantised or sharded"
        if reason is not None:
            if type(cache) is ServedCache:
                raise cache.refusal(module, reason)
            self.tell(reason)
        return self.stock(module, hidden_states, cache, attention_mask, **kwargs)

    def stock(
        self,
        module: Any,
        /,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        forward = type(module).forward
        cache = kwargs.pop("cache_params", None) if cache is None else cache
        step, mask = _step_and_padding(hidden_states, cache, attention_mask, kwargs)
        kwargs.pop(STEP, None)
        if step.bounds is None:
            return forward(module, hidden_states, cache=cache, attention_mask=mask, **kwargs)
        # The stock layer would carry its state from one packed sequence into the next.
        kwargs = {name: x for name, x in kwargs.items() if name not in _PACK_MARKS}
        samples = [hidden_states[row : row + 1, start:end] for row, start, end in step.spans()]
        return torch.cat([forward(module, x, **kwargs) for x in samples], 1).view(step.batch, step.tokens, -1)

    def may_replay(self, module: Any) -> bool:
        return self.why_stock(module) is None and module.conv1d._parameters.get("weight") is not None

    def decoding(self, module: Any, hidden: Tensor, step: Step, keywords: dict[str, Any]) -> Decoding | None:
        """The state of this call, if it would only run kernels on that."""
        if keywords.get("attention_mask") is not None:
            return None
        cache = keywords["cache"]
        if type(cache) is ServedCache:
            return served_states(cache, module, hidden)
        taps = module._modules["conv1d"]._parameters["weight"].shape[2]
        return stored_states(cache, module.layer_idx, hidden, taps)

    def _fuses(self, child: Any, weight: str, hidden: Tensor) -> bool:
        if type(child).forward not in self.fusable or not is_bypassable(child):
            return False
        tensor = getattr(child, weight)
        return type(tensor) in PLAIN_TENSORS and tensor.device == hidden.device

    def decay_projections(self, module: Any, hidden: Tensor) -> list[Any]:
        """Those of a forget gate whose formula the kernel applies."""
        gate = module._modules.get("forget_gate")
        if gate is None or not self._fuses(gate, "A_log", hidden):
            return []
        parts = gate._modules
        return [parts["f_proj"]] if "f_proj" in parts else [parts["f_a_proj"], parts["f_b_proj"]]

    def decay(self, module: Any, raw: Tensor | None, hidden: Tensor) -> RawGate | Tensor:
        gate = module._modules.get("forget_gate")
        if raw is None:
            return gate(hidden)
        if gate is None:
            return RawGate(raw, module.A_log, module.dt_bias)
        settings, shape = gate.__dict__, (gate.num_heads, gate.head_dim)
        bound = (
            settings["lower_bound"] if settings.get("safe_gate") else settings.get("safe_gate_lower_bound")
        )
        return RawGate(raw.unflatten(2, shape), gate.A_log.view(-1), gate.dt_bias.view(shape), bound)

    def norm(self, module: Any, hidden: Tensor) -> Any:
        norm = module._modules[self.wiring.norm]
        if self._fuses(norm, "weight", hidden) and norm.activation in ("sigmoid", "silu"):
            return OutputNorm(norm.weight, norm.variance_epsilon, norm.activation)
        return norm


def _step_and_padding(hidden: Tensor, cache: Any, mask: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    batch, tokens, _ = hidden.shape
    step = step_of(keywords, batch, tokens)
    if step.bounds is not None and cache is not None:
        raise ValueError("packed sequences cannot share a cache; pass no cache")
    if step.mask_skipped and step.real is not None and tokens > 1:
        mask = step.real[:, -tokens:].to(hidden.device)
    return step, mask


def _mix(
    module: Any, patch: DeltaLayer, hidden: Tensor, cache: Any, mask: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """Returns None, having done nothing, if the kernel cannot read the convolution's weight."""
    parts = module._modules
    # Stock reads this weight and never calls its module, so hooks and wrappers on that change nothing.
    weight, bias = parts["conv1d"].weight, parts["conv1d"].bias
    if allowed.tensor_obstacle(weight) is not None:
        return None
    batch, tokens, _ = hidden.shape
    step, mask = _step_and_padding(hidden, cache, mask, keywords)
    if mask is not None:
        hidden = hidden * mask[:, :, None].to(hidden.dtype)
    bounds = None
    if step.bounds is not None:
        hidden, bounds = hidden.flatten(0, 1)[None], step.cu_seqlens(hidden.device)
    streams, decay, beta, gate = patch.wiring.project(
        module, parts, hidden, patch.decay_projections(module, hidden)
    )
    limit = 2.0 if module.__dict__.get("allow_neg_eigval") else 1.0
    projections = DeltaProjections(streams, patch.decay(module, decay, hidden), BetaLogits(beta, limit), gate)
    weights = DeltaWeights(_heads(module), Filter(weight.squeeze(1), bias), patch.norm(module, hidden))
    state: Any
    if type(cache) is ServedCache:
        state = state_pools(cache.layer(module, lambda: _spec(module, weight.shape[2])), streams[0])
    else:
        state = delta_state(cache, module.layer_idx, streams[0], weight.shape[2], bounds)
    out = delta_mixer(projections, weights, state)
    return parts[patch.wiring.output](out if bounds is None else out.view(batch, tokens, -1))


_mix_offloaded = force_accelerate_hooks("conv1d")(_mix)


def _spec(module: Any, taps: int) -> DeltaSpec:
    key_heads, value_heads, key_dim, value_dim = _heads(module)
    return DeltaSpec(
        heads=value_heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_size=taps,
        gate_per_head="forget_gate" not in module._modules,
    )


def _heads(module: Any) -> DeltaHeads:
    settings = module.__dict__
    if "qkv_dim" in settings:
        heads, width = settings["qkv_dim"] // settings["head_dim"], settings["head_dim"]
        return DeltaHeads(heads, heads, width, width)
    key_dim, value_dim = settings["head_k_dim"], settings["head_v_dim"]
    return DeltaHeads(settings["key_dim"] // key_dim, settings["value_dim"] // value_dim, key_dim, value_dim)
