"""Fields of a DeepSeek config that transformers honours and vLLM drops, which would change the tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.utils import set_weight_attrs


class _FlatHeads(nn.Module):
    """vLLM's LongRoPE takes [T,H*P], where its other rotations take [T,H,P]."""

    def __init__(self, rotation: nn.Module) -> None:
        super().__init__()
        self.rotation = rotation

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotation(positions, q.flatten(1), k.flatten(1))


def rotation_of(model: Any, stock: Any, rope_dim: int) -> Any:
    """vLLM always pairs neighbouring channels, and reads every kind of scaling as YaRN."""
    if stock is None:
        return None
    parameters = model.rope_parameters
    pairs_halves = model.model_type == "deepseek_v3" and not getattr(model, "rope_interleave", True)
    build = partial(get_rope, rope_dim, model.max_position_embeddings, is_neox_style=pairs_halves)
    if "short_factor" in parameters:  # vLLM has overwritten the type by now.
        return _FlatHeads(build(rope_parameters={**parameters, "rope_type": "longrope"}))
    return build(rope_parameters=parameters) if pairs_halves else stock


def add_biases(model: Any, parts: Any) -> None:
    """Gives vLLM's projections the biases of `attention_bias`. Its loader then finds them by name."""
    if not getattr(model, "attention_bias", False):
        return
    down = parts.kv_a_proj_with_mqa if parts.fused_qkv_a_proj is None else parts.fused_qkv_a_proj
    for projection in (down, parts.o_proj):
        zeros = torch.zeros(projection.output_size, dtype=projection.params_dtype)
        projection.bias = nn.Parameter(zeros, requires_grad=False)
        set_weight_attrs(projection.bias, {"output_dim": 0, "weight_loader": projection.weight_loader})
