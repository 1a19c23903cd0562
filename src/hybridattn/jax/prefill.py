"""The compiled bodies of the public functions. Their arguments have been checked."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from hybridattn.jax.kernel import Interpret, pad_to, run_kernel
from hybridattn.jax.plan import Sequences, plan_reads
from hybridattn.jax.tiling import LANES, choose_tiling, round_up, rows_per_read


@jax.tree_util.register_static
@dataclass(frozen=True)
class Options:
    value_width: int
    read_block: int
    block_units: int | None
    interpret: Interpret


class Queries(NamedTuple):
    q: jax.Array  # [...,H,D]
    units: jax.Array  # [...,U]
    positions: jax.Array  # [...]
    scale: jax.Array


class NewTokens(NamedTuple):
    """The arguments that the two write-and-attend calls share."""

    ql: jax.Array
    qpe: jax.Array
    kvc: jax.Array
    kpe: jax.Array
    units: jax.Array
    positions: jax.Array
    slots: jax.Array
    scale: jax.Array

    def queries(self) -> Queries:
        return Queries(jnp.concatenate([self.ql, self.qpe], axis=-1), self.units, self.positions, self.scale)


def page_size_of(cache: jax.Array) -> int:
    return cache.shape[1] * cache.shape[2]


def as_pool(cache: jax.Array, read_block: int) -> jax.Array:
    """The cache in whole memory tiles and whole reads. One that is already so is not copied."""
    pages, _, packing, width = cache.shape
    # Two bf16 rows share each 32-bit word, and a DMA cannot part them.
    pool_packing = max(packing, 4 // cache.dtype.itemsize)
    rows = round_up(round_up(page_size_of(cache), rows_per_read(read_block)), pool_packing)
    shape = (pages, rows // pool_packing, pool_packing, round_up(width, LANES))
    if shape == cache.shape:
        return cache
    return pad_to(cache.reshape(pages, -1, width), pages, rows, shape[-1]).reshape(shape)


def attend(queries: Queries, cache: jax.Array, sequences: Sequences, options: Options) -> jax.Array:
    q, units, positions, scale = queries
    out_shape = (*q.shape[:-1], options.value_width)
    if any(array.size == 0 for array in (q, units, cache, sequences.lengths, sequences.pages)):
        return jnp.zeros(out_shape, jnp.float32)

    q = q.reshape(-1, *q.shape[-2:]).astype(jnp.promote_types(q.dtype, cache.dtype))
    units, read_block = units.reshape(len(q), -1), options.read_block
    pool = as_pool(cache, read_block)
    plan = plan_reads(
        units, positions.reshape(-1), sequences, pool, page_size=page_size_of(cache), read_block=read_block
    )
    tiling = choose_tiling(
        q, pool, units=units.shape[1], read_block=read_block, block_units=options.block_units
    )
    out = run_kernel(
        q, pool, plan, scale, tiling=tiling, value_width=options.value_width, interpret=options.interpret
    )
    return out.reshape(out_shape)


@jax.jit
def attend_batch(
    queries: Queries, kv: jax.Array, page_table: jax.Array | None, lengths: jax.Array, options: Options
) -> jax.Array:
    batch, tokens = queries.positions.shape
    if page_table is None:
        # A flat cache is a paged cache with one page a sequence.
        lengths = jnp.minimum(lengths, kv.shape[1])
        kv, page_table = kv[:, :, None], jnp.arange(batch, dtype=jnp.int32)[:, None]
    sequences = Sequences.from_page_table(page_table, jnp.broadcast_to(lengths, batch), tokens)
    return attend(queries, kv, sequences, options)


@jax.jit
def attend_ragged(
    queries: Queries,
    cache: jax.Array,
    q_seq_id: jax.Array,
    seq_lens: jax.Array,
    cu_kv_lens: jax.Array,
    page_indices: jax.Array,
    options: Options,
) -> jax.Array:
    sequences = Sequences(q_seq_id, seq_lens, cu_kv_lens // page_size_of(cache), page_indices)
    return attend(queries, cache, sequences, options)


def write_rows(cache: jax.Array, new: NewTokens) -> jax.Array:
    """Scatters in the cache's own four axes: flattening it would change its tiling, which copies it."""
    if cache.size == 0:
        return cache
    packing, width = cache.shape[2:]
    rows = pad_to(jnp.concatenate([new.kvc, new.kpe], axis=-1).astype(cache.dtype), len(new.slots), width)
    page, offset = jnp.divmod(new.slots, page_size_of(cache))
    target = cache.at[page, offset // packing, offset % packing]
    return target.set(rows, mode="drop", wrap_negative_indices=False)


@jax.jit
def write_and_attend(new: NewTokens, cache: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    cache = write_rows(cache, new)
    tokens, page_size = len(new.slots), page_size_of(cache)
    # Padding at the end was not written, so the rest of the last page is not this sequence's.
    written = (new.slots >= 0) & (new.slots // page_size < len(cache))
    length = jnp.where(written, jnp.arange(1, tokens + 1, dtype=jnp.int32), 0).max(initial=0)
    sequences = Sequences.from_page_table(new.slots[None, ::page_size] // page_size, length[None], tokens)
    return attend(new.queries(), cache, sequences, options), cache


@jax.jit
def write_and_attend_ragged(
    new: NewTokens,
    cache: jax.Array,
    seq_lens: jax.Array,
    cu_q_lens: jax.Array,
    cu_kv_lens: jax.Array,
    page_indices: jax.Array,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    cache = write_rows(cache, new)
    tokens = jnp.arange(len(new.slots), dtype=jnp.int32)
    q_seq_id = jnp.searchsorted(cu_q_lens, tokens, side="right") - 1
    return attend_ragged(new.queries(), cache, q_seq_id, seq_lens, cu_kv_lens, page_indices, options), cache


@partial(jax.jit, static_argnums=(1, 2))
def paginate(kv: jax.Array, page_size: int, packing: int) -> tuple[jax.Array, jax.Array]:
    batch, length, width = kv.shape
    pages = pl.cdiv(length, page_size)
    padded = pad_to(kv, batch, pages * page_size, width)
    page_table = jnp.arange(batch * pages, dtype=jnp.int32).reshape(batch, pages)
    return padded.reshape(batch * pages, page_size // packing, packing, width), page_table
