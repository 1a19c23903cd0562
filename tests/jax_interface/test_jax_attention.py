"""`sparse_mla_attention` over flat, paged and ragged caches, and the two layout helpers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from jax_batches import SCALE, assert_close, normal, reference, relative_error
from numpy.testing import assert_array_equal

from hybridattn.jax import flat_to_paged_cache, sparse_mla_attention, units_to_token_ids

attend = partial(sparse_mla_attention, sm_scale=SCALE, interpret=True)


def random_call(*, read_block, units, length, heads=8, width=576, dtype=np.float32, tokens=9):
    rng = np.random.default_rng(0)
    indices = rng.integers(-1, -(-length // read_block), (2, tokens, units))
    positions = rng.integers(0, length, (2, tokens))
    positions[:, :2] = 0, length - 1
    q, kv = normal(rng, 2, tokens, heads, width, dtype=dtype), normal(rng, 2, length, width, dtype=dtype)
    return q, kv, indices, positions


def shuffled_pages(kv, page_size, packing):
    """A paged cache whose unused rows and padding columns are NaN."""
    _, length, width = kv.shape
    padding = (0, 0), (0, -length % page_size), (0, -width % 128)
    cache, table = flat_to_paged_cache(np.pad(kv, padding, constant_values=np.nan), page_size, packing)
    order = np.random.default_rng(1).permutation(len(cache))
    return np.asarray(cache)[order], np.argsort(order)[np.asarray(table)]


@pytest.mark.parametrize(
    ("read_block", "units", "heads", "width", "rank"),
    [
        (1, 1100, 8, 576, 512),  # several steps of several tiles
        (7, 50, 3, 512, 512),  # no rotary part, and a last unit that is cut short
        (600, 3, 1, 72, 40),  # units longer than a tile
        (16, 5, 131, 96, 64),  # more heads than one block holds
    ],
)
def test_flat_cache_matches_the_reference(read_block, units, heads, width, rank):
    call = random_call(read_block=read_block, units=units, length=701, heads=heads, width=width)
    out = attend(*call, read_block=read_block, kv_lora_rank=rank)
    assert_close(out, reference(*call, read_block=read_block, rank=rank))


@pytest.mark.parametrize(
    ("page_size", "packing", "read_block", "dtype"),
    [
        (128, 2, 1, np.float32),
        (128, 1, 32, np.float32),
        (12, 2, 3, np.float32),  # reads that start in the middle of a packed pair
        (1, 1, 1, np.float32),
        (128, 2, 1, jnp.bfloat16),
        (15, 1, 5, jnp.bfloat16),  # an odd page, which is repacked in pairs
    ],
)
def test_paged_cache_matches_the_reference(page_size, packing, read_block, dtype):
    q, kv, indices, positions = random_call(read_block=read_block, units=300, length=301, dtype=dtype)
    expected = reference(q, kv, indices, positions, read_block=read_block)
    cache, table = shuffled_pages(kv, page_size, packing)
    positions[:, 1] += 50  # only `seq_len` now keeps these queries from the NaN rows
    paging = {"page_table": table, "page_size": page_size, "seq_len": 301}
    out = attend(q, cache, indices, positions, read_block=read_block, **paging)
    if dtype == np.float32:
        assert_close(out, expected)
    else:
        assert relative_error(out, expected) < 6e-3


def test_flat_paged_and_ragged_calls_give_the_same_bits():
    q, kv, indices, positions = random_call(read_block=16, units=40, length=200)
    lengths = np.array([200, 77])
    flat = attend(q, kv, indices, positions, read_block=16, seq_lens=lengths)
    assert_close(
        flat[1:], reference(q[1:], kv[1:, :77], indices[1:], positions[1:].clip(0, 76), read_block=16)
    )

    cache, table = flat_to_paged_cache(kv, 128)
    paged = attend(q, cache, indices, positions, read_block=16, page_table=table, seq_lens=lengths)
    assert_array_equal(paged, flat)

    q, indices, positions = (array.reshape(1, 18, *array.shape[2:]) for array in (q, indices, positions))
    tables = {"seq_lens": lengths, "cu_kv_lens": np.array([0, 256, 512]), "page_indices": table.reshape(-1)}
    requests = np.repeat([0, 1], 9)
    ragged = attend(q, cache, indices, positions, read_block=16, q_seq_id=requests, **tables)
    assert_array_equal(ragged.reshape(flat.shape), flat)
    strays = attend(q, cache, indices, positions, read_block=16, q_seq_id=requests * 3 - 1, **tables)
    assert_array_equal(strays, 0)


@pytest.mark.parametrize("block_units", [1, 10_000])
def test_block_units_changes_no_bit(block_units):
    call = random_call(read_block=1, units=1100, length=701)
    assert_array_equal(attend(*call, block_units=block_units), attend(*call))


def test_selection_rules():
    """Zero queries weigh their keys equally. Unit u is two rows of value u + 1, and unit 2 is cut short."""
    kv = np.repeat([1, 2, 3, np.nan], [2, 2, 1, 3]).astype(np.float32).reshape(1, 8, 1)
    cases = [
        # units, position, mean
        ([0, 1, 2], 7, 9 / 5),
        ([0, 1, 2], 2, 4 / 3),
        ([1, 0, 1], 4, 10 / 6),
        ([-1, 1, -1], 4, 2),
        ([-1, -1, -1], 4, 0),
        ([1, 2, 3], 1, 0),
        ([0, 1, 2], -1, 0),
        ([2, 3, 4], 2**31 - 1, 3),
        ([1, -2, -(2**31)], 4, 2),
        ([1, 2**30, 2**31 - 1], 4, 2),
        ([1, 2**32, -(2**32)], 4, 2),
    ]
    indices, positions, means = (np.array([column]) for column in zip(*cases))
    call = partial(attend, np.zeros((1, len(cases), 1, 1), np.float32), kv, kv_lora_rank=1, read_block=2)
    assert_close(call(indices, positions, seq_len=5)[..., 0, 0], means)
    for length in (0, -(2**31)):
        assert_array_equal(call(indices, positions, seq_len=length), 0)


def test_large_scores_stay_exact():
    q, kv, indices, positions = random_call(read_block=1, units=1100, length=701)
    q[...], kv[..., 512] = 0, np.arange(701) - 1000
    q[:, :, ::2, 512], q[:, :, 1::2, 512] = 1e4, -1e4
    assert_close(attend(q, kv, indices, positions), reference(q, kv, indices, positions, read_block=1))


def test_float32_queries_keep_their_precision_over_a_bfloat16_cache():
    q, kv, indices, positions = random_call(read_block=16, units=4, length=50)
    call = q, kv.astype(jnp.bfloat16), indices.astype(np.int8), positions.astype(np.uint32)
    assert_close(attend(*call, read_block=16), reference(*call, read_block=16))


def test_works_in_64_bit_mode_under_jit_with_a_traced_scale():
    call = random_call(read_block=16, units=4, length=50)
    expected = reference(*call, read_block=16)
    call[2][call[2] == -1] = 2**32
    with jax.enable_x64():
        out = jax.jit(partial(attend, read_block=16))(*call, sm_scale=SCALE, seq_len=50)
    assert_close(out, expected)


def test_works_inside_shard_map():
    call = random_call(read_block=16, units=4, length=50)
    heads, whole = PartitionSpec(None, None, "heads"), PartitionSpec()
    sharded = jax.shard_map(
        partial(attend, read_block=16),
        mesh=jax.sharding.Mesh(jax.devices()[:1], "heads"),
        in_specs=(heads, whole, whole, whole),
        out_specs=heads,
        check_vma=False,
    )
    assert_close(jax.jit(sharded)(*call), reference(*call, read_block=16))


@pytest.mark.parametrize(("tokens", "units", "length"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_empty_inputs_give_zeros(tokens, units, length):
    q, kv = np.ones((1, tokens, 2, 576), np.float32), np.ones((1, length, 576), np.float32)
    out = attend(q, kv, np.zeros((1, tokens, units), int), np.zeros((1, tokens), int))
    assert_array_equal(out, np.zeros((1, tokens, 2, 512), np.float32), strict=True)


def test_units_to_token_ids():
    ids = jax.jit(units_to_token_ids, static_argnums=1)(np.array([[2, 0], [-1, 2**30]]), 4)
    assert ids.shape == (2, 8)
    assert_array_equal(ids[0], [8, 9, 10, 11, 0, 1, 2, 3])
    assert (ids[1] < 0).all()


@pytest.mark.parametrize("packing", [1, 2])
def test_flat_to_paged_cache(packing):
    kv = normal(np.random.default_rng(0), 2, 5, 3)
    cache, table = jax.jit(flat_to_paged_cache, static_argnums=(1, 2))(kv, 4, packing)
    assert cache.shape == (4, 4 // packing, packing, 3)
    assert_array_equal(table, [[0, 1], [2, 3]])
    assert_array_equal(cache.reshape(2, 8, 3), np.pad(kv, [(0, 0), (0, 3), (0, 0)]))
