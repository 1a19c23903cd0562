"""Drop-ins for FlashMLA, which follow its `flash_mla_interface.py` at commit 48c6dc4. See docs/migrating.md.

Every LSE is a natural logarithm, and leaves the sink out.
"""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from hybridattn.compat.options import refuse
from hybridattn.ops.attention.api import attention, mla, sparse_mla
from hybridattn.ops.common import checks
from hybridattn.ops.merge.api import merge_attention

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# The LSE of logits times c, over c, is their maximum plus at most log(topk) / c.
_SHARPENING = 2.0**26
_BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)


class FlashMLASchedMeta:
    """Stands for FlashMLA's plan of a step. Our kernels need none, so one serves calls of any shape."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes the arguments of FlashMLA's older releases and, like its newer ones, needs none of them."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes `q` [B,T,H,D] against `k_cache` [pages,page_size,G,D].

    With `indices` [B,T,topk], which are `page * page_size + offset` or -1, attention is sparse, and takes no
    notice of `block_table` and `cache_seqlens`.

    Returns:
        The output [B,T,H,head_dim_v] and the LSE [B,H,T], which is `+inf` for a query without keys.
    """
    if num_splits is not None:
        refuse("num_splits", "pass what get_mla_metadata returns")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    k_cache = _checked_cache("k_cache", k_cache, q, is_fp8_kvcache)
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if extra_topk_length is not None and extra_k_cache is None:
        raise ValueError("extra_topk_length needs extra_k_cache")
    options: dict[str, Any] = {"scale": scale, "causal": causal, "return_lse": True}

    if indices is None:
        if extra_k_cache is not None or topk_length is not None:
            raise ValueError("extra_k_cache and topk_length need indices")
        if block_table is None or cache_seqlens is None:
            raise ValueError("block_table and cache_seqlens are required without indices")
        options.update(page_table=block_table, seq_lens=cache_seqlens, sinks=attn_sink)
        if k_cache.shape[2] == 1:
            out, lse = mla(q, k_cache.squeeze(2), value_dim=head_dim_v, **options)
        else:
            out, lse = attention(q, k_cache, k_cache.narrow(3, 0, head_dim_v), **options)
    elif causal:
        raise ValueError("causal must be False with indices")
    elif extra_k_cache is None or extra_indices_in_kvcache is None:
        out, lse = _sparse(q, k_cache, indices, topk_length, value_dim=head_dim_v, sinks=attn_sink, **options)
    else:
        extra_k_cache = _checked_cache("extra_k_cache", extra_k_cache, q, is_fp8_kvcache)
        main = _sparse(q, k_cache, indices, topk_length, value_dim=head_dim_v, **options)
        extra = _sparse(
            q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, value_dim=head_dim_v, **options
        )
        out, lse = merge_attention([main[0], extra[0]], [main[1], extra[1]], sinks=attn_sink)
    return out, _infinite_without_keys(lse).mT.contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill of `q` [T,H,D] over `kv` [S,1,D], with no causal mask.

    Args:
        indices: [T,1,topk]. Those below 0 or from S on are skipped.
        topk_length: [T]. How many of a query's indices count.

    Returns:
        The output [T,H,d_v], the largest scaled logit [T,H], which has no gradient, and the LSE [T,H].
        A query without keys has 0, `-inf` and `+inf`.
    """
    for name, tensor in (("kv", kv), ("indices", indices)):
        if tensor.ndim != 3 or tensor.shape[1] != 1:
            raise ValueError(f"{name} must have three axes and one key head, not shape {list(tensor.shape)}")
    if topk_length is not None:
        indices = _shortened(indices, topk_length)
    operands = q.unsqueeze(0), kv.transpose(0, 1), indices.transpose(0, 1)
    options: dict[str, Any] = {"causal": False, "return_lse": True}
    out, lse = sparse_mla(*operands, scale=sm_scale, value_dim=d_v, sinks=attn_sink, **options)
    with torch.no_grad():
        _, sharp_lse = sparse_mla(*operands, scale=sm_scale * _SHARPENING, value_dim=1, **options)
    return out.squeeze(0), sharp_lse.squeeze(0) / _SHARPENING, _infinite_without_keys(lse.squeeze(0))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense prefill of packed `q` [T,H,K], `k` [S,G,K] and `v` [S,G,V]: the output [T,H,V] and LSE [T,H].

    The longest lengths and `is_varlen` only repeat what the boundaries say.
    """
    if dropout_p != 0:
        refuse("dropout_p", "FlashMLA has no dropout either")
    if deterministic:
        refuse("deterministic", "FlashMLA refuses it too")
    out, lse = attention(
        q.unsqueeze(0),
        k.unsqueeze(0),
        v.unsqueeze(0),
        scale=softmax_scale,
        causal=causal,
        cu_seqlens=cu_seqlens_qo,
        cu_seqlens_k=cu_seqlens_kv,
        return_lse=True,
    )
    return out.squeeze(0), lse.squeeze(0)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for `qkv` [T,H,K+K+V]."""
    q, k, v = qkv.tensor_split((head_dim_qk, 2 * head_dim_qk), 2)
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` for `kv` [S,G,K+V]."""
    k, v = kv.tensor_split((head_dim_qk,), 2)
    options = dropout_p, softmax_scale, causal, deterministic, is_varlen
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, *options
    )


def _checked_cache(name: str, cache: Tensor, q: Tensor, is_fp8: bool) -> Tensor:
    """The cache as our ops take it, which is as uint8 for FP8 rows."""
    if cache.ndim != 4:
        raise ValueError(f"{name} must have shape [pages,page_size,heads,D], not {list(cache.shape)}")
    if (cache.dtype in _BYTES) != bool(is_fp8):
        raise TypeError(f"{name} has dtype {cache.dtype}, but is_fp8_kvcache is {is_fp8}")
    if not is_fp8:
        return cache
    if q.shape[-1] == 512:
        refuse("FlashMLA's FP8 layouts for heads 512 wide", "we read the 656-byte rows of heads 576 wide")
    return cache if cache.dtype is torch.uint8 else cache.view(torch.uint8)


def _sparse(q: Tensor, cache: Tensor, indices: Tensor, lengths: Tensor | None, **options: Any) -> Any:
    """`sparse_mla` with the whole cache as every sequence's keys."""
    (pages, page_size, heads, width), (page_stride, row_stride, _, stride) = cache.shape, cache.stride()
    if heads != 1:
        raise ValueError(f"a cache must have one key head with indices, not {heads}")
    if lengths is not None:
        indices = _shortened(indices, lengths)
    batch, rows = q.shape[0], pages * page_size
    if page_stride == page_size * row_stride and not cache.requires_grad:
        return sparse_mla(
            q, cache.as_strided((batch, rows, width), (0, row_stride, stride)), indices, **options
        )
    every_page = torch.arange(pages, device=q.device).expand(batch, pages)
    seq_lens = every_page.new_full((batch,), rows)
    return sparse_mla(q, cache.squeeze(2), indices, page_table=every_page, seq_lens=seq_lens, **options)


def _shortened(indices: Tensor, lengths: Tensor) -> Tensor:
    """`indices` [N,*,topk], with -1 behind the first `lengths` [N]."""
    checks.expect("topk_length", lengths, indices.shape[:1], checks.INDICES, indices.device)
    return indices.masked_fill(
        torch.arange(indices.shape[-1], device=indices.device) >= lengths[:, None, None], -1
    )


def _infinite_without_keys(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan, inf, inf)
