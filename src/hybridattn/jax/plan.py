"""Turns selections and page tables into a list of physical reads for each query.

Flat, paged and ragged calls all end here, and so does every bound on an index value: the kernel sees only
reads that lie inside the cache. Page tables therefore never have to fit in a core's scalar memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hybridattn.jax.tiling import rows_per_read


class Sequences(NamedTuple):
    """Whose queries these are, and where their keys lie."""

    of_query: jax.Array  # [T]
    lengths: jax.Array  # [N]
    table_starts: jax.Array  # [N+1], each sequence's range in `pages`
    pages: jax.Array  # physical pages, sequence after sequence

    @classmethod
    def from_page_table(cls, page_table: jax.Array, lengths: jax.Array, tokens: int) -> "Sequences":
        """One sequence for each row of `page_table [B,pages]`, each with `tokens` queries."""
        batch, pages = page_table.shape
        ids = jnp.arange(batch + 1, dtype=jnp.int32)
        return cls(jnp.repeat(ids[:-1], tokens), lengths, ids * pages, page_table.reshape(-1))


class ReadPlan(NamedTuple):
    """Each query's reads that hold a visible key, in the order of its selection."""

    counts: jax.Array  # [T]; entries past a query's count mean nothing
    addresses: jax.Array  # [T,reads], where each read starts; see `split_address`
    visible_rows: jax.Array  # [T,reads], how many rows count, from the first


def offset_bits(pool_shape: tuple[int, ...]) -> int:
    return (pool_shape[1] * pool_shape[2] - 1).bit_length()


def split_address(address: jax.Array, pool_shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The page, the group and the row in that group. They are bit fields, so that a DMA costs no division."""
    bits, row_bits = offset_bits(pool_shape), pool_shape[2].bit_length() - 1
    offset = address & ((1 << bits) - 1)
    return address >> bits, offset >> row_bits, offset & ((1 << row_bits) - 1)


def look_up(table: jax.Array, index: jax.Array, missing: int) -> jax.Array:
    return table.at[index].get(mode="fill", fill_value=missing, wrap_negative_indices=False)


def plan_reads(
    units: jax.Array,
    positions: jax.Array,
    sequences: Sequences,
    pool: jax.Array,
    *,
    page_size: int,
    read_block: int,
) -> ReadPlan:
    """Plans `units [T,U]` for queries at `positions [T]`. The pool's pages may be padded past `page_size`."""
    read_rows = rows_per_read(read_block)
    length = jnp.maximum(look_up(sequences.lengths, sequences.of_query, 0), 0)
    table_start = look_up(sequences.table_starts[:-1], sequences.of_query, 0)[:, None]
    table_end = look_up(sequences.table_starts[1:], sequences.of_query, 0)[:, None]
    last_key = jnp.minimum(positions, length - 1)[:, None]

    # Units are bounded before they are multiplied, because a huge one would wrap around to a real key.
    selected = (units >= 0) & (units <= last_key // read_block)
    parts = jnp.arange(0, read_block, read_rows, dtype=jnp.int32)
    first_key = jnp.where(selected[..., None], units[..., None] * read_block + parts, -1)
    first_key = first_key.reshape(len(units), -1)

    logical_page = first_key // page_size
    page = look_up(sequences.pages, table_start + logical_page, -1)
    visible = (first_key >= 0) & (first_key <= last_key)
    # A length that outruns its table must not reach the next sequence's pages.
    owned = (table_start >= 0) & (logical_page < table_end - table_start)
    wanted = visible & owned & (page >= 0) & (page < len(pool))

    addresses = (page << offset_bits(pool.shape)) + first_key % page_size
    visible_rows = jnp.minimum(last_key - first_key, read_rows - 1) + 1
    # Moving the wanted reads to the front keeps branches out of the kernel's DMA loops.
    _, addresses, visible_rows = lax.sort((~wanted, addresses, visible_rows), num_keys=1, is_stable=True)
    return ReadPlan(wanted.sum(axis=1, dtype=jnp.int32), addresses, visible_rows)
