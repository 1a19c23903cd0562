"""What differs between the model families' indexers: how each makes its keys and its queries."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.hf.source import modeling_of
from hybridattn.mixers import pool_groups


class Tokens(NamedTuple):
    """An indexer's inputs, each [B or 1,T,...] or None."""

    hidden: Tensor
    projected: Tensor | None  # what the queries are made of, if not of `hidden`
    cos: Tensor | None
    sin: Tensor | None
    position_ids: Tensor | None

    def cut(self, span: slice, row: int | None = None) -> "Tokens":
        rows = slice(None) if row is None else slice(row, row + 1)
        return Tokens._make(x if x is None else x[rows if len(x) > 1 else slice(None), span] for x in self)


class Sizes(NamedTuple):
    budget: int  # units that a query keeps
    group: int = 1  # tokens in a unit
    keeps_tail: bool = True  # A query also keeps the tokens of its unfinished group.


@dataclass(frozen=True)
class Scorer:
    """DeepSeek-V3.2's indexer."""

    pooled: ClassVar[bool] = False  # Runs of keys are pooled, and selected together.
    interleaved: bool = False  # RoPE pairs neighbouring channels, not the two halves.
    rope_last: bool = False  # RoPE turns the last channels, not the first.

    def sizes(self, indexer: Any) -> Sizes:
        return Sizes(indexer.index_topk)

    def tokens(self, indexer: Any, keywords: dict[str, Any]) -> Tokens:
        rotary = getattr(indexer, "use_rope", not self.pooled)
        cos, sin = keywords["position_embeddings"] if rotary else (None, None)
        hidden, positions = keywords["hidden_states"], keywords.get("position_ids")
        return Tokens(hidden, keywords.get("q_resid"), cos, sin, positions)

    def rows(self, indexer: Any, tokens: Tokens) -> Tensor:
        """Each token's key [B,T,K], or where keys are pooled, all that `pool` needs of it."""
        keys = indexer.wk(tokens.hidden)
        keys = indexer.k_norm(keys.to(indexer.k_norm.weight.dtype)).to(keys.dtype)
        return self._rotated(indexer, keys[:, :, None], tokens)[:, :, 0]

    def key_width(self, indexer: Any) -> int:
        return indexer.head_dim

    def pool(self, indexer: Any, members: Tensor, starts: Tensor) -> Tensor:
        """The `rows` of whole groups [B,F,group,D] to their keys [B,F,K]."""
        raise NotImplementedError

    def queries(self, indexer: Any, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """[B,T,H,K], and the heads' weights. Stock also scales all scores alike, which changes no ranking."""
        hidden = tokens.hidden
        source = indexer.q_input_norm(hidden) if hasattr(indexer, "q_input_norm") else tokens.projected
        q = indexer.wq_b(source).unflatten(2, (indexer.n_heads, -1))
        if hasattr(indexer, "softmax_scaling"):
            q = indexer.softmax_scaling(q, tokens.position_ids, head_dim_first=False)
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        return self._rotated(indexer, q, tokens), weights

    def _rotated(self, indexer: Any, x: Tensor, tokens: Tokens) -> Tensor:
        """RoPE on some channels of [B,T,H,K]. As in stock, a pair's members end up half the width apart."""
        if tokens.cos is None or tokens.sin is None:
            return x
        width = indexer.qk_rope_head_dim
        cos, sin = (angles[:, :, None, : width // 2] for angles in (tokens.cos, tokens.sin))
        if self.rope_last:
            rest, rope = x.split_with_sizes([x.shape[3] - width, width], 3)
        else:
            rope, rest = x.split_with_sizes([width, x.shape[3] - width], 3)
        real, imaginary = rope.unflatten(3, (-1, 2)).unbind(4) if self.interleaved else rope.chunk(2, 3)
        turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
        return torch.cat([rest, *turned] if self.rope_last else [*turned, rest], 3)


class GatedScorer(Scorer):
    """GLM-5-Next's. A softmax of gates pools each channel of the keys, and there is no RoPE."""

    pooled = True

    def sizes(self, indexer: Any) -> Sizes:
        group = indexer.index_kpool
        return Sizes(indexer.index_topk // group, group, indexer.index_kpool_always_select_tail)

    def rows(self, indexer: Any, tokens: Tokens) -> Tensor:
        gates = F.linear(tokens.hidden, indexer.index_kpool_compress_gate)
        return torch.cat([super().rows(indexer, tokens), gates], -1)

    def pool(self, indexer: Any, members: Tensor, starts: Tensor) -> Tensor:
        keys, gates = members.chunk(2, -1)
        return pool_groups(keys, gates, indexer.index_kpool_compress_ape)


class AveragingScorer(Scorer):
    """Qwen4's. Keys are averaged, normed, and rotated like their group's first token."""

    pooled = True

    def sizes(self, indexer: Any) -> Sizes:
        return Sizes(indexer.token_budget // indexer.compress_ratio, indexer.compress_ratio)

    def tokens(self, indexer: Any, keywords: dict[str, Any]) -> Tokens:
        hidden, (cos, sin) = keywords["hidden_states"], keywords["position_embeddings"]
        # The last head is the key.
        heads = indexer.index_qk_proj(hidden).unflatten(2, (-1, indexer.index_head_dim))
        return Tokens(hidden, heads, cos, sin, None)

    def rows(self, indexer: Any, tokens: Tokens) -> Tensor:
        _, heads, cos, sin, _ = tokens
        assert heads is not None and cos is not None and sin is not None
        return torch.cat([heads[:, :, -1], *(x.expand(len(heads), -1, -1) for x in (cos, sin))], 2)

    def key_width(self, indexer: Any) -> int:
        return indexer.index_head_dim

    def pool(self, indexer: Any, members: Tensor, starts: Tensor) -> Tensor:
        width = indexer.index_head_dim
        keys = indexer.k_layernorm(pool_groups(members[..., :width]))
        return _stock_rotation(indexer, keys[:, :, None], *members[:, :, 0, width:].chunk(2, 2))[:, :, 0]

    def queries(self, indexer: Any, tokens: Tokens) -> tuple[Tensor, Tensor]:
        assert tokens.projected is not None
        q = _stock_rotation(indexer, indexer.q_layernorm(tokens.projected[:, :, :-1]), tokens.cos, tokens.sin)
        return q, q.new_ones(q.shape[:3])


def _stock_rotation(indexer: Any, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    return modeling_of(indexer).apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=2)


# Listed by model family, because an indexer's structure does not show these differences.
SCORERS = {
    "axk2": Scorer(),
    "deepseek_v32": Scorer(),
    "dots3_note": Scorer(interleaved=True),
    "glm5_next": GatedScorer(),
    "glm_moe_dsa": Scorer(interleaved=True),
    "hy_v4": Scorer(interleaved=True, rope_last=True),
    "hy_v4_vl": Scorer(interleaved=True, rope_last=True),
    "mistral_large4": Scorer(interleaved=True),
    "qwen4": AveragingScorer(),
    "qwen4_exp": AveragingScorer(),
    "qwen4_moe": AveragingScorer(),
}
