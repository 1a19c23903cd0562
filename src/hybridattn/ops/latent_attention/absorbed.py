"""The absorbed form: queries are projected into the latents' space, and attend to the rows themselves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hybridattn.ops.attention.api import mla, sparse_mla
from hybridattn.ops.latent_attention import cost
from hybridattn.ops.latent_attention.call import Call, Tile
from hybridattn.ops.linear.api import linear_per_head


def absorb(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the LSE of all the queries at once."""
    key_up, value_up = call.up.key_up, call.up.value_up
    assert key_up is not None
    absorbed = linear_per_head(call.q_nope, key_up.mT)
    q = absorbed if call.q_rope is None else (absorbed, call.q_rope)
    options = {"value_dim": key_up.shape[2], "sinks": call.sinks, **call.keywords}
    if call.indices is None:
        out, lse = mla(q, call.kv, **options)
    else:
        out, lse = sparse_mla(q, call.kv, call.indices, block_size=call.block_size, **options)
    return out if value_up is None else linear_per_head(out, value_up), lse


def absorbed_tiles(call: Call, first: int) -> Iterator[Tile]:
    """Works through the queries, which start at token `first` of the result, a few at a time."""
    batch, tokens, heads, _ = call.q_nope.shape
    assert call.up.key_up is not None
    token_size = max(batch * heads * call.up.key_up.shape[2], 1)
    step = max(cost.tile_size(call.q_nope) // token_size, -(-cost.FEWEST_TOKENS // max(batch, 1)))
    if not (cost.may_cut(*call.inputs()) and tokens > step):
        yield Tile(first, 0, *absorb(call))
        return
    positions, bounds = call.keywords["positions"], call.keywords["cu_seqlens"]
    if positions is None:
        positions = _last_positions(call.lengths(), bounds, tokens)
    for start in range(0, tokens, step):
        end = min(start + step, tokens)
        own_bounds = None if bounds is None else (bounds - start).clamp(0, end - start)
        part = call.with_queries(slice(start, end))
        part = part.changed(cu_seqlens=own_bounds, positions=positions[:, start:end])
        yield Tile(first + start, 0, *absorb(part))


def _last_positions(lengths: Tensor, bounds: Tensor | None, tokens: int) -> Tensor:
    """[B,T] positions of queries that are their sequences' last tokens."""
    token = torch.arange(tokens, device=lengths.device)
    if bounds is None:
        return (lengths[:, None] - tokens + token).clamp(min=0)
    sequence = torch.searchsorted(bounds[1:].long(), token, right=True)
    return ((lengths - bounds[1:])[sequence] + token).clamp(min=0)[None]
