"""The indexer of sparse MLA: a few narrow heads that choose the keys for the main attention."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from hybridattn.mixers.modules import project
from hybridattn.nn.inputs import check_sizes
from hybridattn.nn.parameters import Factory
from hybridattn.nn.rotary import Pairing, Rope


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The defaults are DeepSeek-V3.2's.

    Attributes:
        topk: how many units of `block_size` consecutive tokens each query keeps.
        block_size: 1 to select tokens, or the page size to select pages.
        pairing: that of the indexer's own RoPE, which need not be the layer's.
    """

    heads: int = 64
    head_dim: int = 128
    topk: int = 2048
    block_size: int = 1
    pairing: Pairing = "halves"

    def __post_init__(self) -> None:
        check_sizes(heads=self.heads, head_dim=self.head_dim, topk=self.topk, block_size=self.block_size)


class Indexer(nn.Module):
    """Makes the inputs of `index_topk`. No gradient passes from them to the rest of the model."""

    def __init__(
        self,
        config: IndexerConfig,
        hidden_size: int,
        query_width: int,
        rope: Rope | None,
        rope_dim: int,
        factory: Factory,
    ) -> None:
        super().__init__()
        if rope is not None and rope_dim > config.head_dim:
            raise ValueError(
                f"the indexer's head_dim of {config.head_dim} is below the rope_dim of {rope_dim}"
            )
        self.config, self.rope_dim = config, rope_dim
        self.rope = rope and replace(rope, pairing=config.pairing)
        linear = partial(nn.Linear, bias=False, **factory)
        self.wq_b = linear(query_width, config.heads * config.head_dim)
        self.wk = linear(hidden_size, config.head_dim)
        self.k_norm = nn.LayerNorm(config.head_dim, eps=1e-6, **factory)
        self.weights_proj = linear(hidden_size, config.heads)

    def forward(
        self, x: Tensor, query_input: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q [B,T,H,K], k [B,T,K] and weights [B,T,H]."""
        x, heads, head_dim = x.detach(), self.config.heads, self.config.head_dim
        q = project(self.wq_b, query_input.detach()).unflatten(2, (heads, head_dim))
        k = self.k_norm(project(self.wk, x)).to(q.dtype).unsqueeze(2)
        if self.rope is not None and positions is not None:
            rotation = self.rope.at(positions, self.rope_dim, q.dtype)
            q, k = rotation.apply(q), rotation.apply(k)
        # Checkpoints keep this projection in float32 beside 16-bit weights.
        weights = project(self.weights_proj, x.to(self.weights_proj.weight.dtype))
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        return q, k.squeeze(2), weights * (heads * head_dim) ** -0.5

    def extra_repr(self) -> str:
        return str(self.config)
