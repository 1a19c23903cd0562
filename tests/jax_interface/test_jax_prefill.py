"""The write-and-attend calls at DeepSeek's widths, over shuffled pages of a cache that starts as NaN."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_batches import (
    KEYWORDS,
    MAX_UNITS,
    PADDED_WIDTH,
    PAGE_SIZE,
    POOL_PAGES,
    RANK,
    SCALE,
    WIDTH,
    Request,
    as_float64,
    assert_close,
    normal,
    pack,
    relative_error,
    run,
    serve,
    unused_cache,
    without_tables,
)
from numpy.testing import assert_array_equal

import hybridattn
from hybridattn.jax import prefill_write_and_attend, prefill_write_and_attend_ragged

SLOTS = POOL_PAGES * PAGE_SIZE


@pytest.fixture(scope="module")
def page_edges():
    requests = [Request.random(length, seed=length) for length in (1, 128, 129, 512, 127, 2, 300)]
    return requests, [request.expected() for request in requests]


@pytest.mark.parametrize("packing", [1, 2])
def test_ragged_batch_matches_the_reference(page_edges, packing):
    requests, expected = page_edges
    outputs, _ = serve(requests, unused_cache(packing), gap=3)
    for output, answer in zip(outputs, expected):
        assert_close(output, answer)


@pytest.mark.parametrize("packing", [1, 2])
def test_bfloat16_matches_the_reference(packing):
    requests = [Request.random(length, seed=length, dtype=jnp.bfloat16) for length in (1, 129)]
    outputs, cache = serve(requests, unused_cache(packing, jnp.bfloat16), bucket=1)
    assert cache.dtype == jnp.bfloat16
    for output, request in zip(outputs, requests):
        assert output.dtype == np.float32
        assert relative_error(output, request.expected()) < 6e-3


@pytest.mark.parametrize("bucket", [1, 160])
def test_batch_of_one_equals_the_plain_call(bucket):
    request = Request.random(129, seed=0)
    arguments = without_tables(pack([request], bucket=bucket))
    out, cache = prefill_write_and_attend(**arguments, cache=unused_cache(), **KEYWORDS)
    (ragged_out,), ragged_cache = serve([request])
    assert_close(out[:129], request.expected())
    assert_array_equal(out[:129], ragged_out)
    assert_array_equal(out[129:], 0)
    assert_array_equal(cache, ragged_cache)


def test_padding_of_the_plain_call_does_not_lengthen_the_sequence():
    arguments = without_tables(pack([Request.random(129, seed=0)], bucket=160))
    for name in ("ql", "qpe"):
        arguments[name][-1] = 0
    arguments["positions"][-1], arguments["topk_pages"][-1, 0] = 159, 1
    out, _ = prefill_write_and_attend(**arguments, cache=unused_cache(), **KEYWORDS)
    assert_array_equal(out[-1, 0], arguments["kvc"][128])


def test_neighbours_order_and_pages_change_no_bit():
    first, second = Request.random(257, seed=1), Request.random(33, seed=2)
    (alone,), _ = serve([first])
    assert np.isfinite(alone).all()
    (twin, beside, other_twin), _ = serve([first, second, first], page_seed=1, gap=5)
    (in_front, behind), _ = serve([second, first], page_seed=2)
    for output in (twin, other_twin, behind):
        assert_array_equal(output, alone)
    assert_array_equal(in_front, beside)


def test_selecting_every_page_equals_dense_causal_attention():
    request = replace(Request.random(400, seed=3), units=np.tile(np.arange(MAX_UNITS), (400, 1)))
    (output,), _ = serve([request])
    dense = hybridattn.mla(as_float64(request.q[None]), as_float64(request.rows[None]), scale=SCALE)
    assert_close(output, dense[0].numpy())


@pytest.mark.parametrize("cuts", [(128,), (1, 127, 129, 299)])
def test_any_chunking_equals_one_shot_prefill(cuts):
    request, decoding = Request.random(300, seed=4), Request.random(8, seed=5)
    (whole, decoded), _ = serve([request, decoding])
    cache = None
    for step, (start, stop) in enumerate(zip((0, *cuts), (*cuts, 300))):
        (chunk, token), cache = serve([request.chunk(start, stop), decoding.chunk(step, step + 1)], cache)
        assert_array_equal(chunk, whole[start:stop])
        assert_array_equal(token, decoded[step : step + 1])
    assert np.isfinite(whole).all()


def test_nan_in_a_later_token_leaves_earlier_outputs_alone():
    request = Request.random(200, seed=6)
    (clean,), _ = serve([request])
    request.rows[151] = np.nan
    request.units[151] = 1
    (output,), _ = serve([request])
    assert_array_equal(output[:151], clean[:151])
    assert np.isnan(output[151]).all()


def test_padding_tokens_give_zeros():
    arguments = pack([Request.random(5, seed=7), Request.random(3, seed=8)], gap=9)
    arguments["topk_pages"][arguments["cu_q_lens"][-1] :] = 0
    out, _ = run(arguments)
    assert_array_equal(out[arguments["loc"] == -1], 0)


@pytest.mark.parametrize("packing", [1, 2])
def test_rows_land_in_their_slots_and_nowhere_else(packing):
    arguments = pack([Request.random(length, seed=9) for length in (129, 1, 512)], gap=2)
    loc, real = arguments["loc"], arguments["loc"] >= 0
    assert SLOTS - 1 not in loc
    loc[-6:] = [-2, -SLOTS, SLOTS, 2**31 - 1, -(2**31), 2**32 + 5]
    before = normal(np.random.default_rng(0), SLOTS, PADDED_WIDTH)
    _, cache = run(arguments, before.reshape(unused_cache(packing).shape))

    expected = before.copy()
    expected[loc[real]] = 0
    expected[loc[real], :RANK], expected[loc[real], RANK:WIDTH] = (
        arguments["kvc"][real],
        arguments["kpe"][real],
    )
    assert_array_equal(cache.reshape(SLOTS, PADDED_WIDTH), expected)


@pytest.mark.parametrize("page", [-1, -POOL_PAGES, POOL_PAGES, 2**25, 2**31 - 1])
def test_a_page_outside_the_cache_holds_no_keys(page):
    request = Request.random(200, seed=10)
    (expected,), _ = serve([replace(request, units=np.where(request.units == 1, -1, request.units))])
    arguments = pack([request])
    arguments["page_indices"][1] = page
    assert_array_equal(run(arguments)[0][:200], expected)


def test_an_overlong_length_does_not_reach_the_next_request():
    arguments = pack([Request.random(128, seed=11), Request.random(128, seed=12)])
    arguments["seq_lens"][0], arguments["positions"][0], arguments["topk_pages"][0] = 256, 255, 1
    assert_array_equal(run(arguments)[0][0], 0)


@pytest.mark.parametrize(
    ("call", "packing"), [(prefill_write_and_attend, 2), (prefill_write_and_attend_ragged, 1)]
)
def test_a_donated_cache_is_updated_in_place(call, packing):
    request = Request.random(5, seed=13)
    arguments = pack([request], bucket=1)
    if call is prefill_write_and_attend:
        arguments = without_tables(arguments)
    cache = unused_cache(packing)
    step = (
        jax.jit(partial(call, **KEYWORDS), donate_argnames="cache").lower(**arguments, cache=cache).compile()
    )
    assert step.memory_analysis().temp_size_in_bytes < cache.nbytes
    address = cache.unsafe_buffer_pointer()
    out, updated = step(**arguments, cache=cache)
    assert cache.is_deleted()
    assert updated.unsafe_buffer_pointer() == address
    assert_close(out, request.expected())
    assert_array_equal(updated.reshape(SLOTS, -1)[arguments["loc"], :WIDTH], request.rows)
