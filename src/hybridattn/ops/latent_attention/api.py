"""MLA from its up-projections: chooses the absorbed or the expanded form by cost, and applies it."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.attention.api import Rows, attention, halves, masked_attention, mla, sparse_mla
from hybridattn.ops.attention.operator import selection_mask
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend
from hybridattn.ops.linear.api import linear, linear_per_head
from hybridattn.ops.rows.fp8 import decode_rows

Form = Literal["absorbed", "expanded"]

# The most numbers that one temporary holds: a tile of absorbed queries, or the keys and values of some heads.
CPU_TILE = 2**22
GPU_TILE = 2**27
# Fewer tokens or heads than this in a tile would cost more in matmul speed than they save in memory.
_FEWEST_TOKENS = 128
_FEWEST_HEADS = 4


class _Layout(NamedTuple):
    """The layout keywords of `mla`."""

    seq_lens: Tensor | None
    page_table: Tensor | None
    cu_seqlens: Tensor | None
    positions: Tensor | None
    seq_starts: Tensor | None


def choose_form(
    queries: int,
    keys: int,
    *,
    latent_dim: int,
    nope_dim: int,
    value_dim: int,
    window: int | None = None,
    selected: int | None = None,
) -> Form:
    """The form with fewer multiply-adds for one sequence, whose `keys` count its `queries` too.

    Absorbed queries visit only the keys that they have `selected`, and expanded ones mask the others.
    """
    if queries <= 1:
        return "absorbed"
    visible = max(keys - queries // 2, 1)
    pairs = queries * (visible if window is None else min(visible, window))
    # The rotary half costs the same in both.
    expanded = (keys * latent_dim + pairs) * (nope_dim + value_dim)
    pairs = pairs if selected is None else min(pairs, queries * selected)
    absorbed = (queries * (nope_dim + value_dim) + 2 * pairs) * latent_dim
    return "expanded" if expanded < absorbed else "absorbed"


def latent_attention(
    q_nope: Tensor,
    q_rope: Tensor | None,
    kv: Rows,
    key_up: Tensor,
    value_up: Tensor | None,
    *,
    scale: float,
    form: Form | None = None,
    indices: Tensor | None = None,
    block_size: int = 1,
    dense_below: int = 0,
    max_seq_len: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Multi-head Latent Attention over cached rows, in whichever form costs less.

    Args:
        q_nope: [B,T,H,Kn].
        q_rope: [B,T,H,P], already rotated, or None.
        kv: rows as `mla` takes them.
        key_up: [H,Kn,R].
        value_up: [H,V,R]. With None the result is each head's weighted latent, for a folded projection.
        form: overrides the choice. "expanded" takes no selection, and gives no weighted latents.
        indices: [B,T,topk] makes it `sparse_mla`.
        dense_below: promises that no unit is listed twice, and that a query whose position is below it
            selects all that it sees. For `index_topk` that is `topk * block_size`. Such queries take dense
            attention. On a CPU so do later ones, under a mask, for as long as that costs less.
        max_seq_len: no sequence is longer. Defaults to the room in `kv`. Choices rest on this number and
            on shapes alone, so that a GPU is never synchronised.
        cu_seqlens_k: [N+1] boundaries of rows packed in a batch of 1.

    The other keywords and the results are those of `mla`, with values V wide.
    """
    _, tokens, heads, nope_dim = checks.leading("q_nope", q_nope, "B,T,H,Kn")
    latent_dim = checks.leading("key_up", key_up, "H,Kn,R")[2]
    checks.expect("key_up", key_up, (heads, nope_dim, latent_dim), checks.FLOATS, q_nope.device)
    if value_up is not None:
        value_dim = checks.leading("value_up", value_up, "H,V,R")[1]
        checks.expect("value_up", value_up, (heads, value_dim, latent_dim), (key_up.dtype,), q_nope.device)
    if form not in (None, "absorbed", "expanded"):
        raise ValueError(f"form must be 'absorbed', 'expanded' or None, not {form!r}")
    if form == "expanded" and (indices is not None or value_up is None):
        raise ValueError("form 'expanded' needs value_up and takes no indices")
    rows = halves("kv", kv)[0].shape[1]
    if max_seq_len is None:
        max_seq_len = rows * (1 if page_table is None else page_table.shape[1])
    layout = _Layout(seq_lens, page_table, cu_seqlens, positions, seq_starts)
    options = {"scale": scale, "causal": causal, "window": window, "return_lse": True, "backend": backend}
    every = _Queries(q_nope, q_rope, key_up, value_up, sinks, slice(0, tokens))

    def attend(queries: slice, layout: _Layout, keys: int, selection: Tensor | None) -> Iterator[Any]:
        """Yields (tokens, heads, output, lse) for each tile of `queries`, which see at most `keys` rows."""
        q = every._replace(span=queries)
        typical = keys if cu_seqlens_k is None else rows // max(len(cu_seqlens_k) - 1, 1)
        if selection is None and (form or q.cheaper_form(layout, typical, window)) == "expanded":
            return _expanded(q, kv, layout, cu_seqlens_k, keys, None, options)
        return _absorbed(q, kv, layout, cu_seqlens_k, keys, selection, block_size, options)

    if max_seq_len <= dense_below:
        indices = None
    dense = early = 0  # how many of the first queries select all, and how many skip the sparse kernel
    cached = max_seq_len - tokens
    last_tokens = causal and positions is None and cu_seqlens is None and cu_seqlens_k is None
    if indices is not None and dense_below and last_tokens and _may_cut() and tokens > 1:
        checks.expect(
            "indices", indices, (*q_nope.shape[:2], *indices.shape[-1:]), checks.INDICES, q_nope.device
        )
        dense = early = max(dense_below - cached, 0)
        inputs = [x for x in (q_nope, q_rope, *halves("kv", kv), key_up, value_up, sinks) if x is not None]
        if form is None and q_nope.is_cpu and backend != "triton" and _may_cut(*inputs):
            early = max(every.worth_masking(cached, dense_below), dense)
    parts = []
    if early:
        lengths = _lengths(layout, kv, q_nope.shape[0])
        first = layout._replace(seq_lens=(lengths - (tokens - early)).clamp(min=0))
        if indices is None or early == dense:
            parts.append(attend(slice(0, early), first, cached + early, None))
        else:
            chosen = selection_mask(indices[:, :early], block_size, cached + early, dense)
            q = every._replace(span=slice(0, early))
            parts.append(_expanded(q, kv, first, None, cached + early, chosen, options))
    if early < tokens or not parts:
        parts.append(attend(slice(early, tokens), layout, max_seq_len, indices))
    tiles = (tile for part in parts for tile in part)
    out, lse = _assemble(tiles, tokens, heads, return_lse)
    return (out, lse) if return_lse else out


def _may_cut(*inputs: Tensor) -> bool:
    """Cutting by size would compile anew for each length, and saves nothing if autograd keeps every piece."""
    return not (
        torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
    )


class _Queries(NamedTuple):
    """The per-head inputs, and the `span` of tokens to attend for, which are their sequences' last."""

    nope: Tensor
    rope: Tensor | None
    key_up: Tensor
    value_up: Tensor | None
    sinks: Tensor | None
    span: slice

    def sizes(self) -> dict[str, int]:
        _, nope_dim, latent_dim = self.key_up.shape
        assert self.value_up is not None
        return {"latent_dim": latent_dim, "nope_dim": nope_dim, "value_dim": self.value_up.shape[1]}

    def cheaper_form(self, layout: _Layout, keys: int, window: int | None) -> Form:
        if self.value_up is None:
            return "absorbed"
        queries = self.span.stop - self.span.start
        if layout.cu_seqlens is not None:
            queries //= max(len(layout.cu_seqlens) - 1, 1)
        return choose_form(queries, keys, window=window, **self.sizes())

    def worth_masking(self, cached: int, selected: int) -> int:
        """How many of the first queries cost less expanded over all keys than absorbed over `selected`."""
        if self.value_up is None:
            return 0
        sizes, rope_dim = self.sizes(), 0 if self.rope is None else self.rope.shape[3]
        absorbed, expanded = 2 * sizes["latent_dim"], sizes["nope_dim"] + sizes["value_dim"]
        reach = selected * (absorbed + rope_dim) // (expanded + rope_dim)
        queries = min(reach - cached, self.span.stop)
        form = choose_form(queries, cached + queries, selected=selected, **sizes)
        return queries if form == "expanded" else 0

    def tile_size(self) -> int:
        return CPU_TILE if self.nope.is_cpu else GPU_TILE


def _absorbed(
    q: _Queries,
    kv: Rows,
    layout: _Layout,
    cu_seqlens_k: Tensor | None,
    keys: int,
    indices: Tensor | None,
    block_size: int,
    options: dict[str, Any],
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    batch, tokens, heads, _ = q.nope.shape
    latent_dim = q.key_up.shape[2]
    if cu_seqlens_k is not None:
        kv, layout = _packed_as_pages(kv, layout, cu_seqlens_k, keys)
    first, end = q.span.start, q.span.stop
    step = max(q.tile_size() // max(batch * heads * latent_dim, 1), -(-_FEWEST_TOKENS // max(batch, 1)))
    tiled = _may_cut(q.nope, halves("kv", kv)[0]) and end - first > step
    if tiled and layout.positions is None:
        layout = layout._replace(positions=_last_positions(layout, kv, batch, end - first))
    for span in [slice(at, min(at + step, end)) for at in range(first, end, step)] if tiled else [q.span]:
        start = span.start
        nope, rope, units = q.nope, q.rope, indices
        if span.stop - start < tokens:
            nope, rope, units = (None if x is None else x[:, span] for x in (nope, rope, units))  # type: ignore[assignment]
        part = _cut(layout, start - first, span.stop - first) if tiled else layout
        absorbed = linear_per_head(nope, q.key_up.mT)
        queries = absorbed if rope is None else (absorbed, rope)
        keywords = {**part._asdict(), **options, "sinks": q.sinks, "value_dim": latent_dim}
        if units is None:
            out, lse = mla(queries, kv, **keywords)
        else:
            out, lse = sparse_mla(queries, kv, units, block_size=block_size, **keywords)
        yield span, slice(None), out if q.value_up is None else linear_per_head(out, q.value_up), lse


def _expanded(
    q: _Queries,
    kv: Rows,
    layout: _Layout,
    cu_seqlens_k: Tensor | None,
    keys: int,
    chosen: Tensor | None,
    options: dict[str, Any],
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    assert q.value_up is not None
    heads, nope_dim, latent_dim = q.key_up.shape
    latent, k_rope = _flat_rows(
        kv, layout, None if cu_seqlens_k is not None else keys, latent_dim, q.nope.dtype
    )
    latent, up = latent.contiguous(), _whole_weight(q.key_up, q.value_up)
    if up is None:
        up = torch.cat([q.key_up, q.value_up], 1)
    step = max(q.tile_size() // max(latent.shape[0] * latent.shape[1] * up.shape[1], 1), _FEWEST_HEADS)
    if not _may_cut(q.nope, latent, up):
        step = heads
    keywords = {**layout._asdict(), **options, "cu_seqlens_k": cu_seqlens_k}
    del keywords["page_table"]
    if layout.seq_starts is not None:
        keywords["seq_starts"] = layout.seq_starts.clamp(
            max=keys
        )  # Padding may outlast the rows that are kept.
    attend: Any = attention if chosen is None else partial(masked_attention, chosen=chosen)
    for start in range(0, heads, step):
        group = slice(start, start + step)
        expanded = linear(latent, up[group].flatten(0, 1)).unflatten(2, (-1, up.shape[1]))
        k, v = expanded.split([nope_dim, up.shape[1] - nope_dim], -1)
        nope = q.nope[:, q.span, group]
        out, lse = attend(
            nope if q.rope is None else (nope, q.rope[:, q.span, group]),
            k if k_rope is None else (k, k_rope),
            v,
            sinks=None if q.sinks is None else q.sinks[group],
            **keywords,
        )
        yield q.span, group, out, lse


def _whole_weight(key_up: Tensor, value_up: Tensor) -> Tensor | None:
    """[H,Kn+V,R] without a copy, if the two are the halves of one weight and nothing tracks them as views."""
    heads, nope_dim, latent_dim = key_up.shape
    width = nope_dim + value_up.shape[1]
    strides = (width * latent_dim, latent_dim, 1)
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (key_up.requires_grad or value_up.requires_grad))
        or not key_up.stride() == value_up.stride() == strides
        or value_up.data_ptr() - key_up.data_ptr() != nope_dim * latent_dim * key_up.itemsize
    ):
        return None
    return key_up.detach().as_strided((heads, width, latent_dim), strides)


def _flat_rows(
    kv: Rows, layout: _Layout, keys: int | None, latent_dim: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Each sequence's first `keys` latents [N,S,R] and rotary keys [N,S,P]."""

    def flatten(rows: Tensor) -> Tensor:
        if layout.page_table is not None and keys is not None:
            # Entries past a sequence's length may hold anything.
            table = layout.page_table[:, : -(-keys // rows.shape[1])].clamp(0, rows.shape[0] - 1)
            rows = rows[table].flatten(1, 2)
        return rows[:, :keys]

    latent, rope = halves("kv", kv)
    latent, rope = flatten(latent), None if rope is None else flatten(rope)
    if latent.dtype is torch.uint8:
        latent = decode_rows(latent, latent_dim).to(dtype)
    if latent.shape[2] > latent_dim:
        latent, rope = latent[..., :latent_dim], latent[..., latent_dim:]
    if torch.is_grad_enabled():
        # An unused row may hold NaN, which would reach the weights' gradient through the expansion.
        row = torch.arange(latent.shape[1], device=latent.device)[:, None]
        if keys is not None and layout.seq_lens is not None:
            latent = torch.where(row < layout.seq_lens[:, None, None], latent, 0)
        if keys is not None and layout.seq_starts is not None:
            latent = torch.where(row >= layout.seq_starts[:, None, None], latent, 0)
    return latent, rope


def _packed_as_pages(kv: Rows, layout: _Layout, bounds: Tensor, keys: int) -> tuple[Rows, _Layout]:
    """Packed rows as a paged cache with one row a page."""
    latent, rope = halves("kv", kv)
    pages = latent.transpose(0, 1) if rope is None else (latent.transpose(0, 1), rope.transpose(0, 1))
    table = bounds[:-1, None] + torch.arange(keys, dtype=bounds.dtype, device=bounds.device)
    return pages, layout._replace(
        page_table=table, seq_lens=bounds.diff() if layout.seq_lens is None else layout.seq_lens
    )


def _lengths(layout: _Layout, kv: Rows, sequences: int) -> Tensor:
    if layout.seq_lens is not None:
        return layout.seq_lens
    rows = halves("kv", kv)[0]
    return torch.full((sequences,), rows.shape[1], device=rows.device)


def _last_positions(layout: _Layout, kv: Rows, batch: int, tokens: int) -> Tensor:
    """[B,T] positions of queries that are their sequences' last tokens."""
    bounds = layout.cu_seqlens
    lengths = _lengths(layout, kv, batch if bounds is None else len(bounds) - 1)
    token = torch.arange(tokens, device=lengths.device)
    if bounds is None:
        return (lengths[:, None] - tokens + token).clamp(min=0)
    sequence = torch.searchsorted(bounds[1:].long(), token, right=True)
    return ((lengths - bounds[1:])[sequence] + token).clamp(min=0)[None]


def _cut(layout: _Layout, start: int, end: int) -> _Layout:
    """The layout of queries `start` to `end` alone."""
    assert layout.positions is not None
    bounds = None if layout.cu_seqlens is None else (layout.cu_seqlens - start).clamp(0, end - start)
    return layout._replace(cu_seqlens=bounds, positions=layout.positions[:, start:end])


def _assemble(tiles: Iterable[Any], tokens: int, heads: int, with_lse: bool) -> tuple[Any, Any]:
    out = lse = None
    for span, group, tile_out, tile_lse in tiles:
        if tile_out.shape[1:3] == (tokens, heads):
            return tile_out, tile_lse
        if out is None or lse is None:
            out = tile_out.new_empty(tile_out.shape[0], tokens, heads, tile_out.shape[3])
            lse = tile_lse.new_empty(out.shape[:3] if with_lse else 0)
        out[:, span, group] = tile_out
        if with_lse:
            lse[:, span, group] = tile_lse
    return out, lse
