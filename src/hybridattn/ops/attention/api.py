"""Softmax attention. `attention`, `mla` and `sparse_mla` differ only in where key rows come from."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.attention.operator import ATTEND
from hybridattn.ops.attention.records import Attention, over_recent
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, choose_backend, planned
from hybridattn.ops.rows.layout import expect_layout
from hybridattn.ops.rows.operands import Rows, headed_operands, latent_operands, rows_like
from hybridattn.ops.rows.records import Layout, Recent, Selection, Visibility
from hybridattn.ops.rows.visibility import checked_every, checked_selection, checked_window

_EVERY_KEY = Selection()
_SHORT_FLOATS = (torch.bfloat16, torch.float16)
_LARGEST_SCALE = 1e38  # Kernels hold it in float32.


class RecentRows(NamedTuple):
    """A second source of rows for `mla` and `sparse_mla`, with one row for each token.

    The queries are its last tokens, and each sees the `window` rows up to its own. `kv` has the dtype and the
    widths of the call's `kv`. The other fields are `mla`'s keywords, for these rows alone.
    """

    kv: Rows
    window: int
    seq_lens: Tensor | None = None
    page_table: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seq_starts: Tensor | None = None


def attention(
    q: Rows,
    k: Rows,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    window: int | None = None,
    every: int = 1,
    indices: Tensor | None = None,
    block_size: int = 1,
    unit_starts: Tensor | None = None,
    unfinished: bool = False,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Multi-head and grouped-query attention, and so the expanded form of MLA.

    Args:
        q: [B,T,H,K].
        k: [N,S,G,K], or [pages,page_size,G,K] with a page table. G divides H, and query head `h` uses key
            head `h // (H / G)`. Or a pair of [N,S,G,K-P] and a rotary key [N,S,P] that all heads share.
        v: [N,S,G,V], or paged like `k`.
        scale: defaults to `K ** -0.5`.
        cu_seqlens_k: [N+1] boundaries of keys and values packed in a batch of 1. Defaults to
            `cu_seqlens` where as many keys are packed as queries.
        indices, block_size: a selection as in `sparse_mla`. [B,T,topk] serves all heads, and [B,T,G,topk]
            gives each key head its own.
        unit_starts: [N] the row at which unit 0 starts, where units count from behind left padding.
        unfinished: each query also attends to the keys behind the last unit that it sees whole.

    The other keywords and the results are those of `mla`.
    """
    queries, keys = headed_operands(q, k, v)
    if scale is None:
        scale = (keys.main.shape[3] + (0 if keys.rope is None else keys.rope.shape[2])) ** -0.5
    if cu_seqlens is not None and cu_seqlens_k is None and page_table is None:
        cu_seqlens_k = _packed_like_queries(queries.main, keys.main, cu_seqlens)
    layout = Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k)
    scale, visibility = _options(scale, causal, window, positions, seq_starts, every)
    call = Attention(queries, keys, layout, visibility, _EVERY_KEY, sinks, scale, v.shape[3])
    if indices is not None:
        call = call._replace(
            selection=_by_key_head(call, Selection(indices, block_size, None, unit_starts, unfinished))
        )
    elif unfinished or unit_starts is not None or block_size != 1:
        raise ValueError("block_size, unit_starts and unfinished describe a selection, so they need indices")
    return _attend(backend, call, "k", return_lse)


def _by_key_head(call: Attention, selection: Selection) -> Selection:
    """Checks a selection that key heads may share, or not."""
    q, (indices, block_size, _, unit_starts, unfinished) = call.queries.main, selection
    if isinstance(indices, Tensor) and indices.ndim == 4:
        shape = (*q.shape[:2], call.keys.main.shape[2], indices.shape[3])
        checks.expect("indices", indices, shape, checks.INDICES, q.device)
        checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    else:
        assert indices is not None
        checked_selection(q, indices, block_size)
    if unit_starts is not None:
        sequences = checks.count_sequences(q.shape[0], call.layout.cu_seqlens, q.device)
        checks.expect("unit_starts", unit_starts, (sequences,), checks.INDICES, q.device)
    return Selection(indices, block_size, None, unit_starts, bool(unfinished))


def _with_recent(call: Attention, recent: RecentRows) -> Attention:
    if not isinstance(recent, RecentRows):
        raise TypeError(f"recent must be a RecentRows, not {type(recent).__name__}")
    q, cu_seqlens, (kv, window, seq_lens, page_table, cu_seqlens_k, starts) = (
        call.queries.main,
        call.layout.cu_seqlens,
        recent,
    )
    main, rope, _ = rows_like("recent.kv", kv, call.keys)
    checks.positive("recent.window", window)
    try:
        if cu_seqlens is not None and cu_seqlens_k is None and page_table is None:
            cu_seqlens_k = _packed_like_queries(q, main, cu_seqlens)
        checked = Recent(main, rope, checked_window(window), page_table, seq_lens, cu_seqlens_k, starts)
        alone = over_recent(call, checked)
        expect_layout(q, "kv", main, alone.layout, alone.visibility)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in recent, {error}") from None
    return call._replace(recent=checked)


def _packed_like_queries(q: Tensor, k: Tensor, cu_seqlens: Tensor) -> Tensor | None:
    """The default of `cu_seqlens_k`."""
    if k.shape[0] != 1 or checks.count_sequences(q.shape[0], cu_seqlens, q.device) == 1:
        return None
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"cu_seqlens_k is required: k packs {k.shape[1]} tokens, but q packs {q.shape[1]}")
    return cu_seqlens


def mla(
    q: Rows,
    kv: Rows,
    *,
    scale: float,
    value_dim: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    every: int = 1,
    recent: RecentRows | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Attention of all heads over one row per token: the absorbed form of MLA.

    Args:
        q: [B,T,H,D], or a (latent, rope) pair.
        kv: [N,S,D], or [pages,page_size,D] with a page table; a (latent, rope) pair; or uint8 FP8 rows.
        scale: comes from the expanded key width (and YaRN), never from D.
        value_dim: values are `kv[..., :value_dim]`. Inferred from a pair or an FP8 row, and 512 where
            D is 512 or 576.
        seq_lens: [N] cached and new tokens together. Defaults to S; required with a page table.
        page_table: [N,max_pages].
        cu_seqlens: [N+1] boundaries of the queries packed in a batch of 1.
        cu_seqlens_k: [N+1] boundaries of the rows, if they are packed in a batch of 1 too.
        positions: [B,T] each query's row in its sequence. By default queries are the last tokens.
        seq_starts: [N]. Rows before it are left padding and never count.
        window: a key counts if `position - key < window`.
        every: the tokens that a row stands for. Row `j` is seen from position `(j + 1) * every - 1` on.
            `positions` is then required, and counts tokens. All else still counts rows.
        recent: a window of further rows, in the same softmax.
        sinks: [H] one more logit, with a zero value.

    Returns:
        The output [B,T,H,value_dim], which is zero for a query with no key. With `return_lse`, also the
        float32 natural log-sum-exp [B,T,H] of the scaled scores, which leaves the sink out.
    """
    queries, keys, value_dim = latent_operands(q, kv, value_dim)
    layout = Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k)
    scale, visibility = _options(scale, causal, window, positions, seq_starts, every)
    call = Attention(queries, keys, layout, visibility, _EVERY_KEY, sinks, scale, value_dim)
    return _attend(backend, call if recent is None else _with_recent(call, recent), "kv", return_lse)


def sparse_mla(
    q: Rows,
    kv: Rows,
    indices: Tensor,
    *,
    scale: float,
    block_size: int = 1,
    value_dim: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    every: int = 1,
    recent: RecentRows | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`mla` over each query's selection of keys.

    Args:
        indices: [B,T,topk] units of `block_size` consecutive tokens, numbered within the sequence.
            Negative units and keys that the query cannot see are skipped. A unit listed twice counts twice.

    The other keywords and the results are those of `mla`.
    """
    queries, keys, value_dim = latent_operands(q, kv, value_dim)
    selection = checked_selection(queries.main, indices, block_size)
    layout = Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k)
    scale, visibility = _options(scale, causal, window, positions, seq_starts, every)
    call = Attention(queries, keys, layout, visibility, selection, sinks, scale, value_dim)
    return _attend(backend, call if recent is None else _with_recent(call, recent), "kv", return_lse)


def masked_attention(q: Rows, k: Rows, v: Tensor, chosen: Tensor, **keywords: Any) -> Any:
    """Causal `attention` over the keys of a `selection_mask`, for `latent_attention`'s expanded heads."""
    queries, keys = headed_operands(q, k, v)
    if keys.main.shape[2] != queries.main.shape[2]:
        raise ValueError("k must have a head for each query head under a selection mask")
    scale, visibility = _options(keywords["scale"], True, keywords["window"], None, keywords["seq_starts"])
    layout, selection = Layout(seq_lens=keywords["seq_lens"]), Selection(mask=chosen)
    call = Attention(queries, keys, layout, visibility, selection, keywords["sinks"], scale, v.shape[3])
    return _attend(keywords["backend"], call, "k", keywords["return_lse"])


def _options(
    scale: float,
    causal: bool,
    window: int | None,
    positions: Tensor | None,
    seq_starts: Tensor | None,
    every: int = 1,
) -> tuple[float, Visibility]:
    scale, visibility = _plan_options(scale, causal, window, every, positions is not None)
    if positions is None and seq_starts is None:
        return scale, visibility
    return scale, Visibility(visibility.causal, visibility.window, positions, seq_starts, every)


@planned
def _plan_options(
    scale: float, causal: bool, window: int | None, every: int, has_positions: bool
) -> tuple[float, Visibility]:
    scale = checks.finite("scale", scale)
    if abs(scale) > _LARGEST_SCALE:
        raise ValueError(f"scale must be at most {_LARGEST_SCALE} in size, not {scale}")
    return scale, Visibility(bool(causal), checked_window(window), every=checked_every(every, has_positions))


def _attend(backend: Backend | None, call: Attention, keys_name: str, return_lse: bool) -> Any:
    q = call.queries.main
    expect_layout(q, keys_name, call.keys.main, call.layout, call.visibility)
    if call.sinks is not None:
        sinks = checks.side_input("sinks", call.sinks, q.shape[2:3], q)
        call = call if sinks is call.sinks else call._replace(sinks=sinks)
    backend = choose_backend(backend, q)
    if torch.is_grad_enabled() and q.dtype in _SHORT_FLOATS and backend != "reference" and _trains(call):
        out, lse = ATTEND(backend, call._replace(float32_out=True))
        out = out.to(q.dtype)
    else:
        out, lse = ATTEND(backend, call)
    return (out, lse) if return_lse else out


def _trains(call: Attention) -> bool:
    recent = () if call.recent is None else (call.recent.main, call.recent.rope)
    return any(x is not None and x.requires_grad for x in (*call.queries, *call.keys, *recent, call.sinks))
