"""One call of `latent_attention`, and the parts that it is cut into."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.latent_attention.projection import UpProjection
from hybridattn.ops.rows.operands import Rows, halves


class Call(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor | None
    kv: Rows
    up: UpProjection
    sinks: Tensor | None
    indices: Tensor | None
    block_size: int
    keywords: dict[str, Any]  # the layout and the options, as `mla` takes them

    def changed(self, **keywords: Any) -> "Call":
        return self._replace(keywords={**self.keywords, **keywords})

    def with_queries(self, span: slice) -> "Call":
        """Keeps only these tokens of the queries. The layout is left as it is."""
        q_rope, indices = (None if x is None else x[:, span] for x in (self.q_rope, self.indices))
        return self._replace(q_nope=self.q_nope[:, span], q_rope=q_rope, indices=indices)

    def with_earlier_queries(self, start: int, end: int) -> "Call":
        """The call that tokens `start` to `end` would have made before the later ones existed."""
        lengths = (self.lengths() - (self.q_nope.shape[1] - end)).clamp(min=0)
        return self.with_queries(slice(start, end)).changed(seq_lens=lengths)

    def lengths(self) -> Tensor:
        """[N] keys of each sequence."""
        lengths, bounds = self.keywords["seq_lens"], self.keywords["cu_seqlens_k"]
        if lengths is not None:
            return lengths
        rows = halves("kv", self.kv)[0]
        return (
            torch.full(rows.shape[:1], rows.shape[1], device=rows.device) if bounds is None else bounds.diff()
        )

    def inputs(self) -> tuple[Tensor | None, ...]:
        """The tensors that may want a gradient."""
        return self.q_nope, self.q_rope, *halves("kv", self.kv), self.up.key_up, self.up.value_up, self.sinks


class Tile(NamedTuple):
    """The results for some tokens and heads."""

    first_token: int
    first_head: int
    out: Tensor
    lse: Tensor


def assemble(tiles: Iterable[Tile], tokens: int, heads: int, with_lse: bool) -> tuple[Any, Any]:
    """Copies each tile into place as it is made, so that only one is alive at a time."""
    out = lse = None
    for tile in tiles:
        if tile.out.shape[1:3] == (tokens, heads):
            return tile.out, tile.lse
        if out is None or lse is None:
            out = tile.out.new_empty(tile.out.shape[0], tokens, heads, tile.out.shape[3])
            lse = tile.lse.new_empty(out.shape[:3] if with_lse else 0)
        own_tokens = slice(tile.first_token, tile.first_token + tile.out.shape[1])
        own_heads = slice(tile.first_head, tile.first_head + tile.out.shape[2])
        out[:, own_tokens, own_heads] = tile.out
        if with_lse:
            lse[:, own_tokens, own_heads] = tile.lse
    return out, lse
