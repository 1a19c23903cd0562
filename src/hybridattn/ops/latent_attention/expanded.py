"""The expanded form: latents are projected to keys and values for each head."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybridattn.ops.attention.api import attention, masked_attention, sparse_mla
from hybridattn.ops.latent_attention import cost
from hybridattn.ops.latent_attention.call import Call, Tile
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.operands import halves
from hybridattn.ops.rows.visibility import selection_mask


def expanded_tiles(
    call: Call, first: int, keys: int, latent_dim: int, chosen: Tensor | None = None
) -> Iterator[Tile]:
    """Works through the heads a few at a time. The queries start at token `first` of the result.

    `chosen` is a `selection_mask`, which stands in for the call's indices.
    """
    _, _, heads, nope_dim = call.q_nope.shape
    call, latent, k_rope = _flat_rows(call, keys, latent_dim)
    step = heads
    if call.up.expand is None and cost.may_cut(*call.inputs()):
        head_size = latent.shape[0] * latent.shape[1] * (nope_dim + call.up.sizes()["value_dim"])
        step = max(cost.tile_size(latent) // max(head_size, 1), cost.FEWEST_HEADS)
    for start in range(0, heads, step):
        group = slice(start, min(start + step, heads))
        k, v = call.up.keys_and_values(latent, group, nope_dim)
        part = _with_heads(call, group)
        if chosen is None and call.indices is not None:
            out, lse = _attend_to_selection(part, k, k_rope, v)
        else:
            out, lse = _attend(part, k, k_rope, v, chosen)
        yield Tile(first, start, out, lse)


def masked_tiles(call: Call, keys: int, latent_dim: int) -> Iterator[Tile]:
    """Expands once, and works through a selection's queries a few at a time, to keep their mask small."""
    batch, tokens, heads, nope_dim = call.q_nope.shape
    call, latent, k_rope = _flat_rows(call, keys, latent_dim)
    k, v = call.up.keys_and_values(latent, slice(0, heads), nope_dim)
    step = max(cost.tile_size(latent) // max(batch * keys, 1), cost.FEWEST_TOKENS)
    for start in range(0, tokens, step):
        part = call.with_earlier_queries(start, min(start + step, tokens))
        assert part.indices is not None
        yield Tile(
            start, 0, *_attend(part, k, k_rope, v, selection_mask(part.indices, call.block_size, keys, 0))
        )


def _with_heads(call: Call, heads: slice) -> Call:
    return call._replace(
        q_nope=call.q_nope[:, :, heads],
        q_rope=None if call.q_rope is None else call.q_rope[:, :, heads],
        sinks=None if call.sinks is None else call.sinks[heads],
    )


def _attend(call: Call, k: Tensor, k_rope: Tensor | None, v: Tensor, chosen: Tensor | None) -> Any:
    q = call.q_nope if call.q_rope is None else (call.q_nope, call.q_rope)
    keys = k if k_rope is None else (k, k_rope)
    if chosen is None:
        return attention(q, keys, v, sinks=call.sinks, **call.keywords)
    return masked_attention(q, keys, v, chosen, sinks=call.sinks, **call.keywords)


def _attend_to_selection(call: Call, k: Tensor, k_rope: Tensor | None, v: Tensor) -> Any:
    """`sparse_mla` for one head at a time, over rows that hold its value and then its key."""
    assert call.indices is not None
    value_dim, results = v.shape[3], []
    for head, rows in enumerate(torch.cat([v, k], 3).unbind(2)):
        own, kv = _with_heads(call, slice(head, head + 1)), rows if k_rope is None else (rows, k_rope)
        nope = F.pad(own.q_nope, (value_dim, 0))
        q = nope if own.q_rope is None else (nope, own.q_rope)
        options = {"block_size": call.block_size, "value_dim": value_dim, "sinks": own.sinks, **own.keywords}
        results.append(sparse_mla(q, kv, call.indices, **options))
    return tuple(torch.cat(parts, 2) for parts in zip(*results))


def _flat_rows(call: Call, keys: int, latent_dim: int) -> tuple[Call, Tensor, Tensor | None]:
    """Each sequence's first `keys` latents [N,S,R] and rotary keys [N,S,P], after the call that reads them.

    Packed rows stay packed.
    """
    table, lengths, starts = (call.keywords[name] for name in ("page_table", "seq_lens", "seq_starts"))
    bounds = call.keywords["cu_seqlens_k"]

    def flatten(rows: Tensor) -> Tensor:
        if table is not None:
            # Entries past a sequence's length may hold anything.
            rows = rows[table[:, : -(-keys // rows.shape[1])].clamp(0, rows.shape[0] - 1)].flatten(1, 2)
        return rows[:, :keys] if bounds is None else rows

    latent, rope = halves("kv", call.kv)
    latent, rope = flatten(latent), None if rope is None else flatten(rope)
    if latent.dtype is torch.uint8:
        latent = decode_rows(latent, latent_dim).to(call.q_nope.dtype)
    if latent.shape[2] > latent_dim:
        latent, rope = latent[..., :latent_dim], latent[..., latent_dim:]
    # An unused row may hold NaN, which would reach the weights' gradient, or a quantiser's scale.
    if (torch.is_grad_enabled() or call.up.expand is not None) and not (lengths is None and starts is None):
        latent = torch.where(_used_rows(latent, lengths, starts, bounds)[..., None], latent, 0)
    if starts is not None:
        starts = starts.clamp(max=keys)  # Padding may outlast the rows that are kept.
    latent = latent.contiguous()
    return call._replace(kv=latent).changed(page_table=None, seq_starts=starts), latent, rope


def _used_rows(rows: Tensor, lengths: Tensor | None, starts: Tensor | None, bounds: Tensor | None) -> Tensor:
    """bool [N,S], or [1,S] for rows that are packed between `bounds`."""
    row = torch.arange(rows.shape[1], device=rows.device)[None]
    if bounds is None:
        sequence = torch.arange(rows.shape[0], device=rows.device)[:, None]
    else:
        sequence = torch.searchsorted(bounds[1:-1].long(), row, right=True)
        row = row - bounds[sequence]
    after_padding = row >= (0 if starts is None else starts[sequence])
    return after_padding if lengths is None else after_padding & (row < lengths[sequence])
