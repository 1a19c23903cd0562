"""`latent_attention`: MLA from its up-projection, in the absorbed or the expanded form, by cost."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend
from hybridattn.ops.latent_attention import cost
from hybridattn.ops.latent_attention.absorbed import absorb, absorbed_tiles
from hybridattn.ops.latent_attention.call import Call, Tile, assemble
from hybridattn.ops.latent_attention.cost import Form
from hybridattn.ops.latent_attention.expanded import expanded_tiles, masked_tiles
from hybridattn.ops.latent_attention.projection import Expand, read_projection
from hybridattn.ops.rows.fp8 import SCALE_GROUP, fp8_row_bytes
from hybridattn.ops.rows.layout import check_layout_values, expect_layout
from hybridattn.ops.rows.operands import Rows, halves, split_queries
from hybridattn.ops.rows.packed import longest_packed, may_look_into
from hybridattn.ops.rows.records import Layout, Visibility
from hybridattn.ops.rows.visibility import checked_selection, checked_window, selection_mask

_ROW_DTYPES = (*checks.FLOATS, torch.uint8)


def latent_attention(
    q_nope: Tensor,
    q_rope: Tensor | None,
    kv: Rows,
    key_up: Tensor | None = None,
    value_up: Tensor | None = None,
    *,
    scale: float,
    up_weight: Tensor | None = None,
    expand: Expand | None = None,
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
        kv: rows of R + P numbers, as `mla` takes them.
        key_up, value_up: [H,Kn,R] and [H,V,R]. With `key_up` alone the result is each head's weighted
            latent, for a value projection that is folded into the next matrix.
        up_weight: [H*(Kn+V),R], the weight of `kv_b_proj`, in place of those two.
        expand: maps latents [N,S,R] to [N,S,H*(Kn+V)], as `kv_b_proj` does, whatever wraps it. The expanded
            form calls it in place of the matrices. Without matrices, that form is always taken.
        form: overrides the choice.
        indices: [B,T,topk] units of `block_size` tokens, as in `sparse_mla`.
        dense_below: promises that no unit is listed twice, and that a query whose position is below it
            selects all that it sees. For `index_topk` that is `topk * block_size`. Such queries take dense
            attention. On a CPU so do later ones, under a mask, for as long as that costs less.
        max_seq_len: promises that no sequence is longer. Defaults to the room in `kv`. Choices rest on this
            number and on shapes alone, so that a GPU is never synchronised.
        cu_seqlens_k: [N+1] boundaries of rows packed in a batch of 1.

    The other keywords and the results are those of `mla`, with values V wide.
    """
    batch, tokens, heads, _ = shape = checks.leading("q_nope", q_nope, "B,T,H,Kn")
    checks.has_channels("q_nope", shape)
    up = read_projection(q_nope, key_up, value_up, up_weight, expand)
    if form is not None or up.value_up is None:
        form = _forced_form(form, up.key_up, up.value_up)
    keywords = {
        "seq_lens": seq_lens,
        "page_table": page_table,
        "cu_seqlens": cu_seqlens,
        "cu_seqlens_k": cu_seqlens_k,
        "positions": positions,
        "seq_starts": seq_starts,
        "scale": scale,
        "causal": causal,
        "window": window,
        "return_lse": True,
        "backend": backend,
    }
    call = Call(q_nope, q_rope, kv, up, sinks, indices, block_size, keywords)
    if indices is not None and dense_below and _longest(call, max_seq_len) <= dense_below:
        call = call._replace(indices=None)
    if (
        (call.indices is None or tokens == 1 or cu_seqlens is not None)
        and (form == "absorbed" or (form is None and tokens == 1))
        and (torch.compiler.is_compiling() or batch * tokens <= cost.FEWEST_TOKENS)
    ):
        # A decode step needs no choice of form and no tiles, and `mla` does the remaining checks.
        out, lse = absorb(call)
    else:
        out, lse = assemble(_tiles(call, form, dense_below, max_seq_len), tokens, heads, return_lse)
    return (out, lse) if return_lse else out


def _forced_form(form: Form | None, key_up: Tensor | None, value_up: Tensor | None) -> Form | None:
    if form not in (None, "absorbed", "expanded"):
        raise ValueError(f"form must be 'absorbed', 'expanded' or None, not {form!r}")
    if value_up is not None:
        return form
    if key_up is None and form == "absorbed":
        raise ValueError("form 'absorbed' needs up_weight or key_up")
    if key_up is not None and form == "expanded":
        raise ValueError("form 'expanded' needs value_up")
    return "expanded" if key_up is None else "absorbed"


def _tiles(call: Call, form: Form | None, dense_below: int, max_seq_len: int | None) -> Iterator[Tile]:
    """Splits the queries into early ones, which can do without the sparse kernel, and the rest."""
    latent_dim, keys = _check_rows(call), _longest(call, max_seq_len)
    if (
        max_seq_len is not None
        and may_look_into(call.q_nope)
        and (needed := _keys_in_use(call)) > max_seq_len
    ):
        raise ValueError(f"max_seq_len is {max_seq_len}, but a sequence has {needed} keys")
    tokens, splits = call.q_nope.shape[1], _can_split(call, dense_below)
    if form == "expanded" or not splits or tokens == 1:
        masks = form == "expanded" and splits and _can_mask(call)
        yield from (
            masked_tiles(call, keys, latent_dim) if masks else _in_one_form(call, form, 0, keys, latent_dim)
        )
        return
    cached = keys - tokens
    # `dense` queries select every key. `early` ones skip the sparse kernel.
    dense = early = max(dense_below - cached, 0)
    if form is None and _can_mask(call):
        rope_dim = 0 if call.q_rope is None else call.q_rope.shape[3]
        early = max(
            cost.worth_masking(tokens, cached, dense_below, rope_dim=rope_dim, **call.up.sizes()), dense
        )
    if early:
        first, seen = call.with_earlier_queries(0, early), cached + early
        if first.indices is None or early == dense:
            yield from _in_one_form(first._replace(indices=None), form, 0, seen, latent_dim)
        else:
            chosen = selection_mask(first.indices, call.block_size, seen, dense)
            yield from expanded_tiles(first, 0, seen, latent_dim, chosen)
        call = call.with_queries(slice(early, None))
    if early < tokens:
        yield from _in_one_form(call, form, early, keys, latent_dim)


def _can_split(call: Call, dense_below: int) -> bool:
    """Whether a selection comes with `dense_below`, for queries whose positions follow from shapes."""
    keywords = call.keywords
    packed = keywords["cu_seqlens"] is not None or keywords["cu_seqlens_k"] is not None
    last_tokens = keywords["causal"] and keywords["positions"] is None and not packed
    selects = call.indices is not None and dense_below > 0
    return selects and last_tokens and cost.may_cut() and call.q_nope.shape[1] > 0


def _can_mask(call: Call) -> bool:
    """Whether a selection may run as a mask, which has only a CPU kernel and passes no gradient."""
    learns = call.up.expand is not None and torch.is_grad_enabled()
    has_kernel = call.q_nope.is_cpu and call.keywords["backend"] != "triton"
    return has_kernel and not learns and cost.may_cut(*call.inputs())


def _in_one_form(call: Call, form: Form | None, first: int, keys: int, latent_dim: int) -> Iterator[Tile]:
    if form is None and call.indices is None:
        queries = cost.per_sequence(call.q_nope.shape[1], call.keywords["cu_seqlens"])
        bounds = call.keywords["cu_seqlens_k"]
        typical_keys = cost.per_sequence(
            keys if bounds is None else halves("kv", call.kv)[0].shape[1], bounds
        )
        form = cost.choose_form(queries, typical_keys, window=call.keywords["window"], **call.up.sizes())
    if form == "expanded":
        return expanded_tiles(call, first, keys, latent_dim)
    return absorbed_tiles(call, first)


def _check_rows(call: Call) -> int:
    """Checks what is read or cut here before an attention op sees it. Returns R."""
    q, q_rope = split_queries(call.q_nope if call.q_rope is None else (call.q_nope, call.q_rope))
    rows, k_rope = halves("kv", call.kv)
    pages, page_size, width = checks.leading("kv", rows, "N,S,D", (q.dtype, torch.uint8))
    checks.expect("kv", rows, rows.shape, (rows.dtype,), q.device)
    rope_dim = 0 if q_rope is None else q_rope.shape[3]
    if k_rope is not None:
        checks.expect("kv's rope half", k_rope, (pages, page_size, rope_dim), (q.dtype,), q.device)
    latent_dim = width - rope_dim if k_rope is None else width
    if rows.dtype is torch.uint8:
        # Four bytes of scale follow for each group of latent bytes.
        latent_dim = (scaled := width - 2 * rope_dim) - 4 * -(-scaled // (SCALE_GROUP + 4))
        if fp8_row_bytes(latent_dim, rope_dim) != width:
            raise ValueError(
                f"kv has dtype uint8, but {width} bytes are no FP8 row with {rope_dim} rotary ones"
            )
    if call.up.key_up is not None and call.up.key_up.shape[2] != latent_dim:
        raise ValueError(
            f"kv has latents {latent_dim} wide, but the up-projection takes {call.up.key_up.shape[2]}"
        )
    if call.sinks is not None:
        checks.expect("sinks", call.sinks, q.shape[2:3], checks.FLOATS, q.device)
    if call.indices is not None:
        checked_selection(q, call.indices, call.block_size)
    _check_layout(call, rows)
    return latent_dim


def _check_layout(call: Call, rows: Tensor) -> None:
    keywords, q = call.keywords, call.q_nope
    layout = Layout(*(keywords[name] for name in Layout._fields))
    window = checked_window(keywords["window"])
    visibility = Visibility(keywords["causal"], window, keywords["positions"], keywords["seq_starts"])
    expect_layout(q, "kv", rows, layout, visibility)
    if may_look_into(q):
        check_layout_values(q, rows, layout, visibility)


def _longest(call: Call, max_seq_len: int | None) -> int:
    """The most keys that a sequence can have."""
    table, bounds = call.keywords["page_table"], call.keywords["cu_seqlens_k"]
    room = checks.leading("kv", halves("kv", call.kv)[0], "N,S,D", _ROW_DTYPES)[1]
    if table is not None:
        room *= checks.leading("page_table", table, "N,max_pages", checks.INDICES)[1]
    if max_seq_len is not None:
        if max_seq_len != 0:
            checks.positive("max_seq_len", max_seq_len)
        return min(max_seq_len, room)
    if bounds is None:
        return room
    checks.leading("cu_seqlens_k", bounds, "N+1", checks.INDICES)
    return longest_packed(bounds, room)


def _keys_in_use(call: Call) -> int:
    keywords = call.keywords
    stated = keywords["seq_lens"] is not None or keywords["cu_seqlens_k"] is not None
    # A static cache has unused rows behind the last position.
    by_position = not stated and keywords["causal"] and keywords["positions"] is not None
    lengths = keywords["positions"] + 1 if by_position else call.lengths()
    return int(lengths.max()) if lengths.numel() else 0
