"""The five public functions.

Axes: `B` batch, `N` requests, `T` new tokens, `S` cached tokens, `H` heads, `U` selected units, `R` latent
width (`kv_lora_rank`), `P` rotary width, `D = R + P`. A paged cache is
`[pages, page_size // packing, packing, D_pad]`, where `D_pad` is `D` rounded up to a multiple of 128.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hybridattn.jax import checks, prefill
from hybridattn.jax.kernel import Interpret


def sparse_mla_attention(
    q: ArrayLike,
    kv: ArrayLike,
    indices: ArrayLike,
    positions: ArrayLike,
    *,
    kv_lora_rank: int = 512,
    read_block: int = 1,
    block_units: int | None = None,
    sm_scale: ArrayLike,
    interpret: Interpret = False,
    page_table: ArrayLike | None = None,
    page_size: int | None = None,
    seq_len: ArrayLike | None = None,
    q_seq_id: ArrayLike | None = None,
    seq_lens: ArrayLike | None = None,
    cu_kv_lens: ArrayLike | None = None,
    page_indices: ArrayLike | None = None,
) -> jax.Array:
    """Absorbed MLA over each query's selected units. Returns float32 `[B,T,H,R]`.

    A key counts if its unit is not negative, it is at or before the query's position, and it lies below
    the sequence's length. A unit listed twice counts twice, and a query with no key gives zeros.

    Args:
        q: `[B,T,H,D]`.
        kv: Flat `[B,S,D]`, or a paged cache with `page_table` or `q_seq_id`. Values are `kv[..., :R]`.
        indices: `[B,T,U]` units of `read_block` tokens, numbered within the sequence.
        positions: `[B,T]` rows of the queries within their sequences.
        block_units: How many units to fetch at a time. It never changes a bit of the result.
        interpret: True runs on the CPU, and a `pltpu.InterpretParams` on Pallas's model of a TPU.
        page_table: `[B,pages]` physical pages of each sequence.
        seq_len: The length of every sequence. By default, all that `kv` or `page_table` holds.
        q_seq_id: `[T]` request of each token in a ragged call, which has `B = 1`.
        seq_lens: `[N]` length of each request, or `[B]` in place of `seq_len`.
        cu_kv_lens: `[N+1]` page-aligned running lengths. Logical page `p` of request `r` is
            `page_indices[cu_kv_lens[r] // page_size + p]`.
    """
    options = checks.options(kv_lora_rank, read_block, block_units, interpret)
    ragged = {"q_seq_id": q_seq_id, "cu_kv_lens": cu_kv_lens, "page_indices": page_indices}
    is_ragged = any(value is not None for value in ragged.values())
    q = checks.floats("q", q, (1 if is_ragged else "B", "T", "H", "D"))
    batch, tokens, _, width = q.shape
    if options.value_width > width:
        raise ValueError(f"kv_lora_rank ({kv_lora_rank}) exceeds the width of q ({width})")
    queries = prefill.Queries(
        q,
        checks.selection("indices", indices, (batch, tokens), options.read_block),
        checks.integers("positions", positions, (batch, tokens)),
        checks.scale(sm_scale),
    )
    if is_ragged or page_table is not None:
        kv = checks.paged_cache("kv", kv, width=width, page_size=page_size, read_block=options.read_block)
    else:
        kv = checks.floats("kv without page_table or q_seq_id", kv, (batch, "S", "D"))
        checks.row_width("kv", kv, width)

    if seq_len is not None:
        seq_len = checks.integers("seq_len", seq_len, ())
    if is_ragged:
        if missing := [name for name, value in {**ragged, "seq_lens": seq_lens}.items() if value is None]:
            raise ValueError(f"a ragged call also needs {' and '.join(missing)}")
        if page_table is not None:
            raise ValueError("page_table cannot be given with q_seq_id, cu_kv_lens and page_indices")
        q_seq_id = checks.integers("q_seq_id", q_seq_id, (tokens,))
        seq_lens, cu_kv_lens, page_indices = checks.ragged_tables(seq_lens, cu_kv_lens, page_indices)
        lengths = _shorter(seq_lens, seq_len)
        return prefill.attend_ragged(queries, kv, q_seq_id, lengths, cu_kv_lens, page_indices, options)

    if page_table is not None:
        page_table = checks.integers("page_table", page_table, (batch, "pages"))
    if seq_lens is not None:
        seq_lens = checks.integers("seq_lens", seq_lens, (batch,))
    return prefill.attend_batch(queries, kv, page_table, _shorter(seq_lens, seq_len), options)


def prefill_write_and_attend(
    ql: ArrayLike,
    qpe: ArrayLike,
    kvc: ArrayLike,
    kpe: ArrayLike,
    cache: ArrayLike,
    topk_pages: ArrayLike,
    positions: ArrayLike,
    loc: ArrayLike,
    *,
    kv_lora_rank: int,
    page_size: int,
    sm_scale: ArrayLike,
    read_block: int | None = None,
    interpret: Interpret = False,
) -> tuple[jax.Array, jax.Array]:
    """Caches one sequence, from position 0, and attends over it. Returns float32 `[T,H,R]` and the new cache.

    The sequence's page table is `loc[::page_size] // page_size`. It may end in padding tokens, whose `loc`
    and units are -1. Donate `cache` to `jax.jit` to have it updated in place.

    Args:
        ql, qpe: `[T,H,R]` and `[T,H,P]`, the latent and rotary parts of the queries.
        kvc, kpe: `[T,R]` and `[T,P]`, written to the cache as `[kvc, kpe, zeros]`.
        topk_pages: `[T,U]` units of `read_block` tokens, which defaults to `page_size`.
        positions: `[T]` rows of the queries within their sequence.
        loc: `[T]` distinct slots, `page * page_size + offset`. One outside the cache writes nothing.
    """
    options = _write_options(kv_lora_rank, page_size, read_block, interpret)
    new = _new_tokens(ql, qpe, kvc, kpe, topk_pages, positions, loc, sm_scale, options)
    return prefill.write_and_attend(new, _cache_for(new, cache, page_size, options), options)


def prefill_write_and_attend_ragged(
    ql: ArrayLike,
    qpe: ArrayLike,
    kvc: ArrayLike,
    kpe: ArrayLike,
    cache: ArrayLike,
    topk_pages: ArrayLike,
    positions: ArrayLike,
    loc: ArrayLike,
    seq_lens: ArrayLike,
    cu_q_lens: ArrayLike,
    cu_kv_lens: ArrayLike,
    page_indices: ArrayLike,
    *,
    kv_lora_rank: int,
    page_size: int,
    sm_scale: ArrayLike,
    read_block: int | None = None,
    interpret: Interpret = False,
) -> tuple[jax.Array, jax.Array]:
    """`prefill_write_and_attend` for packed requests, each of which may continue a cached prefix.

    Args:
        seq_lens: `[N]` cached and new tokens of each request.
        cu_q_lens: `[N+1]` bounds of each request's tokens, padding included. Tokens outside give zeros.
        cu_kv_lens: `[N+1]` page-aligned running lengths. Logical page `p` of request `r` is
            `page_indices[cu_kv_lens[r] // page_size + p]`.
    """
    options = _write_options(kv_lora_rank, page_size, read_block, interpret)
    new = _new_tokens(ql, qpe, kvc, kpe, topk_pages, positions, loc, sm_scale, options)
    cache = _cache_for(new, cache, page_size, options)
    seq_lens, cu_kv_lens, page_indices = checks.ragged_tables(seq_lens, cu_kv_lens, page_indices)
    cu_q_lens = checks.integers("cu_q_lens", cu_q_lens, cu_kv_lens.shape)
    return prefill.write_and_attend_ragged(new, cache, seq_lens, cu_q_lens, cu_kv_lens, page_indices, options)


def units_to_token_ids(indices: ArrayLike, read_block: int) -> jax.Array:
    """Units `[...,U]` -> their tokens, int32 `[...,U * read_block]`. A negative unit gives negative ids."""
    read_block = checks.positive("read_block", read_block)
    units = checks.integers("indices", indices, None)
    if units.ndim == 0:
        raise ValueError("indices must have shape [..., U], not []")
    fits = (units >= 0) & (units < checks.INT32_MAX // read_block)
    tokens = jnp.where(fits, units, -1)[..., None] * read_block + jnp.arange(read_block, dtype=jnp.int32)
    return tokens.reshape(*units.shape[:-1], units.shape[-1] * read_block)


def flat_to_paged_cache(kv: ArrayLike, page_size: int, kv_packing: int = 2) -> tuple[jax.Array, jax.Array]:
    """Flat `[B,S,D]` -> a paged cache and its `page_table [B,pages]`.

    Each sequence gets consecutive pages, the last filled up with zeros. `D` is not padded.
    """
    kv = checks.floats("kv", kv, ("B", "S", "D"))
    page_size, kv_packing = checks.positive("page_size", page_size), checks.positive("kv_packing", kv_packing)
    if kv_packing > 2 or page_size % kv_packing:
        raise ValueError(f"kv_packing must be 1 or 2 and divide page_size ({page_size}), not {kv_packing}")
    return prefill.paginate(kv, page_size, kv_packing)


def _shorter(seq_lens: jax.Array | None, seq_len: jax.Array | None) -> jax.Array:
    """Both lengths bound the keys, where they are given."""
    if seq_lens is None:
        return jnp.asarray(checks.INT32_MAX, jnp.int32) if seq_len is None else seq_len
    return seq_lens if seq_len is None else jnp.minimum(seq_lens, seq_len)


def _write_options(
    kv_lora_rank: int, page_size: int, read_block: int | None, interpret: Interpret
) -> prefill.Options:
    page_size = checks.positive("page_size", page_size)
    return checks.options(kv_lora_rank, page_size if read_block is None else read_block, None, interpret)


def _new_tokens(
    ql: ArrayLike,
    qpe: ArrayLike,
    kvc: ArrayLike,
    kpe: ArrayLike,
    topk_pages: ArrayLike,
    positions: ArrayLike,
    loc: ArrayLike,
    sm_scale: ArrayLike,
    options: prefill.Options,
) -> prefill.NewTokens:
    ql = checks.floats("ql", ql, ("T", "H", "kv_lora_rank"))
    tokens, heads, rank = ql.shape
    if rank != options.value_width:
        raise ValueError(f"kv_lora_rank is {options.value_width}, but ql has width {rank}")
    qpe = checks.floats("qpe", qpe, (tokens, heads, "P"))
    return prefill.NewTokens(
        ql=ql,
        qpe=qpe,
        kvc=checks.floats("kvc", kvc, (tokens, rank)),
        kpe=checks.floats("kpe", kpe, (tokens, qpe.shape[-1])),
        units=checks.selection("topk_pages", topk_pages, (tokens,), options.read_block),
        positions=checks.integers("positions", positions, (tokens,)),
        slots=checks.integers("loc", loc, (tokens,)),
        scale=checks.scale(sm_scale),
    )


def _cache_for(
    new: prefill.NewTokens, cache: ArrayLike, page_size: int, options: prefill.Options
) -> jax.Array:
    width = new.kvc.shape[-1] + new.kpe.shape[-1]
    return checks.paged_cache("cache", cache, width=width, page_size=page_size, read_block=options.read_block)
