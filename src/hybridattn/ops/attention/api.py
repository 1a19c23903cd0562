"""Softmax attention. `attention`, `mla` and `sparse_mla` differ only in where key rows come from."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.attention.operator import ATTEND
from hybridattn.ops.attention.records import Attention
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, choose_backend, planned
from hybridattn.ops.rows.layout import expect_layout
from hybridattn.ops.rows.operands import Rows, headed_operands, latent_operands
from hybridattn.ops.rows.records import Layout, Selection, Visibility
from hybridattn.ops.rows.visibility import checked_selection, checked_window

_EVERY_KEY = Selection()
_SHORT_FLOATS = (torch.bfloat16, torch.float16)
_LARGEST_SCALE = 1e38  # Kernels hold it in float32.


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

    The other keywords and the results are those of `mla`.
    """
    queries, keys = headed_operands(q, k, v)
    if scale is None:
        scale = (keys.main.shape[3] + (0 if keys.rope is None else keys.rope.shape[2])) ** -0.5
    if cu_seqlens is not None and cu_seqlens_k is None and page_table is None:
        cu_seqlens_k = _packed_like_queries(queries.main, keys.main, cu_seqlens)
    layout = Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k)
    scale, visibility = _options(scale, causal, window, positions, seq_starts)
    call = Attention(queries, keys, layout, visibility, _EVERY_KEY, sinks, scale, v.shape[3])
    return _attend(backend, call, "k", return_lse)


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
        sinks: [H] one more logit, with a zero value.

    Returns:
        The output [B,T,H,value_dim], which is zero for a query with no key. With `return_lse`, also the
        float32 natural log-sum-exp [B,T,H] of the scaled scores, which leaves the sink out.
    """
    queries, keys, value_dim = latent_operands(q, kv, value_dim)
    layout = Layout(page_table, seq_lens, cu_seqlens, cu_seqlens_k)
    scale, visibility = _options(scale, causal, window, positions, seq_starts)
    call = Attention(queries, keys, layout, visibility, _EVERY_KEY, sinks, scale, value_dim)
    return _attend(backend, call, "kv", return_lse)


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
    scale, visibility = _options(scale, causal, window, positions, seq_starts)
    call = Attention(queries, keys, layout, visibility, selection, sinks, scale, value_dim)
    return _attend(backend, call, "kv", return_lse)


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
    scale: float, causal: bool, window: int | None, positions: Tensor | None, seq_starts: Tensor | None
) -> tuple[float, Visibility]:
    scale, visibility = _plan_options(scale, causal, window)
    if positions is None and seq_starts is None:
        return scale, visibility
    return scale, Visibility(visibility.causal, visibility.window, positions, seq_starts)


@planned
def _plan_options(scale: float, causal: bool, window: int | None) -> tuple[float, Visibility]:
    scale = checks.finite("scale", scale)
    if abs(scale) > _LARGEST_SCALE:
        raise ValueError(f"scale must be at most {_LARGEST_SCALE} in size, not {scale}")
    return scale, Visibility(bool(causal), checked_window(window))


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
    return any(x is not None and x.requires_grad for x in (*call.queries, *call.keys, call.sinks))
