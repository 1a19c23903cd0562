"""Softmax attention. `attention`, `mla` and `sparse_mla` differ only in where key rows come from."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.ops.attention.operator import ATTEND
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, choose_backend
from hybridattn.ops.rows.fp8 import infer_latent_dim
from hybridattn.ops.rows.layout import expect_layout

# One tensor, or its (latent, rope) halves.
Rows = Tensor | tuple[Tensor, Tensor]

_CACHE_DTYPES = (*checks.FLOATS, torch.uint8)
_WIDEST_WINDOW = 2**31 - 1  # Kernels count positions in 32 bits.


def attention(
    q: Rows,
    k: Rows,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    seq_lens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    positions: Tensor | None = None,
    seq_starts: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Attention with keys and values for each head: the expanded form of MLA.

    Args:
        q: [B,T,H,K].
        k: [N,S,H,K], or a pair of [N,S,H,K-P] and a rotary key [N,S,P] that all heads share.
        v: [N,S,H,V].
        scale: defaults to `K ** -0.5`.
        cu_seqlens_k: [N+1] boundaries of keys and values packed in a batch of 1. Defaults to
            `cu_seqlens` where as many keys are packed as queries.

    The other keywords and the results are those of `mla`.
    """
    q, q_rope = split_queries(q)
    k, k_rope = halves("k", k)
    sequences, keys, _, key_dim = checks.leading("k", k, "N,S,H,K")
    checks.expect("k", k, (sequences, keys, q.shape[2], key_dim), (q.dtype,), q.device)
    value_dim = checks.leading("v", v, "N,S,H,V")[3]
    checks.expect("v", v, (sequences, keys, q.shape[2], value_dim), (q.dtype,), q.device)
    checks.has_channels("k", k.shape)
    checks.has_channels("v", v.shape)
    if k_rope is not None and k_rope.ndim == 4:
        k_rope = k_rope.squeeze(2)
    if scale is None:
        scale = _width(q, q_rope) ** -0.5
    if q_rope is not None and k_rope is None:
        # These keys hold a rotary part for each head, so they have no shared half to match q's.
        q, q_rope = torch.cat([q, q_rope], -1), None
    q, q_rope, k, k_rope = _split_alike(q, q_rope, "k", k, k_rope)
    if (
        cu_seqlens_k is None
        and sequences == 1
        and checks.count_sequences(q.shape[0], cu_seqlens, q.device) != 1
    ):
        if cu_seqlens is not None and keys != q.shape[1]:
            raise ValueError(f"cu_seqlens_k is required: k packs {keys} tokens, but q packs {q.shape[1]}")
        cu_seqlens_k = cu_seqlens
    layout = (None, seq_lens, seq_starts, cu_seqlens, cu_seqlens_k, positions)
    expect_layout(q, "k", k, *layout)
    tensors = (q, q_rope, k, k_rope, v, None, *layout)
    return _attend(backend, tensors, sinks, scale, value_dim, 1, window, causal, return_lse)


def mla(
    q: Rows,
    kv: Rows,
    *,
    scale: float,
    value_dim: int | None = None,
    seq_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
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
        positions: [B,T] each query's row in its sequence. By default queries are the last tokens.
        seq_starts: [N]. Rows before it are left padding and never count.
        window: a key counts if `position - key < window`.
        sinks: [H] one more logit, with a zero value.

    Returns:
        The output [B,T,H,value_dim], which is zero for a query with no key. With `return_lse`, also the
        float32 natural log-sum-exp [B,T,H] of the scaled scores, which leaves the sink out.
    """
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    operands, value_dim = latent_operands(q, kv, value_dim)
    expect_layout(operands[0], "kv", operands[2], *layout)
    tensors = (*operands, None, None, *layout)
    return _attend(backend, tensors, sinks, scale, value_dim, 1, window, causal, return_lse)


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
    layout = (page_table, seq_lens, seq_starts, cu_seqlens, None, positions)
    operands, value_dim = latent_operands(q, kv, value_dim)
    q = operands[0]
    expect_layout(q, "kv", operands[2], *layout)
    topk = checks.leading("indices", indices, "B,T,topk", checks.INDICES)[2]
    checks.expect("indices", indices, (*q.shape[:2], topk), checks.INDICES, q.device)
    checks.positive("block_size", block_size, checks.LARGEST_BLOCK)
    tensors = (*operands, None, indices, *layout)
    return _attend(backend, tensors, sinks, scale, value_dim, block_size, window, causal, return_lse)


def masked_attention(q: Rows, k: Rows, v: Tensor, chosen: Tensor, **keywords: Any) -> Any:
    """`attention` over the keys of a `selection_mask`, for operands that `latent_attention` has made."""
    (q, q_rope), (k, k_rope) = split_queries(q), halves("k", k)
    layout = (None, keywords["seq_lens"], keywords["seq_starts"], None, None, None)
    expect_layout(q, "k", k, *layout)
    tensors = (*_split_alike(q, q_rope, "k", k, k_rope), v, chosen, *layout)
    sinks, scale, window = keywords["sinks"], keywords["scale"], keywords["window"]
    return _attend(keywords["backend"], tensors, sinks, scale, v.shape[3], 1, window, True, True)


def _attend(
    backend: Backend | None,
    tensors: tuple[Any, ...],
    sinks: Tensor | None,
    scale: float,
    value_dim: int,
    block_size: int,
    window: int | None,
    causal: bool,
    return_lse: bool,
) -> Any:
    q = tensors[0]
    if sinks is not None:
        sinks = checks.side_input("sinks", sinks, q.shape[2:3], q)
    if window is not None:
        checks.positive("window", window)
        window = min(window, _WIDEST_WINDOW)
    backend, scale = choose_backend(backend, q), checks.finite("scale", scale)
    results = ATTEND(backend, *tensors, sinks, scale, value_dim, block_size, window or 0, causal)
    return results if return_lse else results[0]


def latent_operands(
    q: Rows, kv: Rows, value_dim: int | None
) -> tuple[tuple[Tensor, Tensor | None, Tensor, Tensor | None], int]:
    """Checks the absorbed form's inputs. Returns (q, q_rope, kv, kv_rope), split alike, and value_dim."""
    paired = not (isinstance(q, Tensor) and isinstance(kv, Tensor))
    q, q_rope = split_queries(q)
    kv, kv_rope = halves("kv", kv)
    shape = checks.leading("kv", kv, "N,S,D", _CACHE_DTYPES)
    fp8 = kv.dtype is torch.uint8 and kv_rope is None
    checks.expect("kv", kv, shape, (torch.uint8 if fp8 else q.dtype,), q.device)
    if shape[2] == 0:
        raise ValueError(f"kv must have at least one channel, not shape {list(shape)}")
    if fp8:
        q, q_rope = _split_at(q, q_rope, infer_latent_dim("kv", kv, _width(q, q_rope)))
    else:
        q, q_rope, kv, kv_rope = _split_alike(q, q_rope, "kv", kv, kv_rope)
    latent_dim = q.shape[3]
    if value_dim is None:
        if not (paired or fp8 or latent_dim in (512, 576)):
            raise ValueError(f"value_dim must be given: it cannot be inferred from rows {latent_dim} wide")
        value_dim = latent_dim if paired or fp8 else 512
    checks.positive("value_dim", value_dim)
    if value_dim > latent_dim:
        raise ValueError(f"value_dim is {value_dim}, but the latent of kv is only {latent_dim} wide")
    return (q, q_rope, kv, kv_rope), value_dim


def split_queries(q: Rows) -> tuple[Tensor, Tensor | None]:
    q, q_rope = halves("q", q)
    shape = checks.leading("q", q, "B,T,H,D")
    checks.has_channels("q", shape)
    if q_rope is not None:
        rope_dim = checks.leading("q's rope half", q_rope, "B,T,H,P")[3]
        checks.expect("q's rope half", q_rope, (*shape[:3], rope_dim), (q.dtype,), q.device)
    return q, q_rope


def halves(name: str, rows: Rows) -> tuple[Tensor, Tensor | None]:
    if isinstance(rows, Tensor):
        return rows, None
    if not (isinstance(rows, tuple | list) and len(rows) == 2 and all(isinstance(x, Tensor) for x in rows)):
        raise TypeError(f"{name} must be a tensor or a pair of tensors, not {type(rows).__name__}")
    return rows[0], None if rows[1].shape[-1:] == (0,) else rows[1]


def _width(main: Tensor, rope: Tensor | None) -> int:
    return main.shape[-1] + (0 if rope is None else rope.shape[-1])


def _split_at(main: Tensor, rope: Tensor | None, width: int) -> tuple[Tensor, Tensor | None]:
    if main.shape[-1] == width:
        return main, rope
    if rope is not None:
        raise ValueError(f"q is split after {main.shape[-1]} channels, but the keys after {width}")
    return main[..., :width], main[..., width:]


def _split_alike(
    q: Tensor, q_rope: Tensor | None, name: str, k: Tensor, k_rope: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    if k_rope is not None:
        rope_dim = checks.leading(f"{name}'s rope half", k_rope, "N,S,P")[2]
        checks.expect(f"{name}'s rope half", k_rope, (*k.shape[:2], rope_dim), (q.dtype,), q.device)
    if _width(q, q_rope) != _width(k, k_rope):
        raise ValueError(f"{name} is {_width(k, k_rope)} wide, but q is {_width(q, q_rope)} wide")
    if k_rope is None:
        return q, q_rope, *_split_at(k, None, q.shape[3])
    return *_split_at(q, q_rope, k.shape[-1]), k, k_rope
