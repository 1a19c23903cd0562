"""`write_cache`, and attention over FP8 rows."""

import pytest
import torch
from support import (
    VIEWS,
    Ops,
    as_views,
    assert_close,
    assert_same_bits,
    exact,
    fp8_rows,
    ints,
    lay_out,
    poisoned,
    relative_error,
    sparse_inputs,
    without,
)

import hybridattn
from hybridattn.ops.rows.fp8 import decode_rows

FP8_WIDTHS = [(512, 64), (16, 0), (144, 2)]


def quantise(ops, rows, latent):
    cache = poisoned((1, len(rows), hybridattn.fp8_row_bytes(latent, rows.shape[1] - latent)), torch.uint8)
    ops.write_cache(cache, rows, torch.arange(len(rows)))
    return cache


@pytest.mark.parametrize("width", [1, 37, 576])
def test_rows_land_in_their_slots_and_no_other_slot_changes(ops, dtype, width):
    cache, rows = torch.randn(4, 3, width).to(dtype), torch.randn(5, width).to(dtype)
    rows[[1, 4]] = torch.nan
    expected = cache.clone()
    expected.view(12, width)[[7, 0, 3]] = rows[[0, 2, 3]]
    assert ops.write_cache(cache, rows, ints([7, -1, 0, 3, -1])) is None
    assert_same_bits(cache, expected)


@pytest.mark.parametrize("rows_dtype", [torch.float32, torch.float16])
def test_rows_are_rounded_to_the_nearest_value_of_the_cache(ops, dtype, rows_dtype):
    rows = torch.randn(4, 40).to(rows_dtype)
    rows[0, :5] = torch.tensor([torch.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 2**-20])
    cache = poisoned((2, 2, 40), dtype)
    ops.write_cache(cache, (rows[:, :33], rows[:, 33:]), torch.arange(4))
    assert_same_bits(cache.view(4, 40), rows.to(dtype))


@pytest.mark.parametrize("style", VIEWS)
@pytest.mark.parametrize("fp8", [False, True])
def test_views_are_written_in_place_and_their_gaps_survive(ops, dtype, style, fp8):
    cache = torch.zeros(3, 2, 44, dtype=torch.uint8) if fp8 else torch.zeros(3, 2, 36)
    inputs = {
        "cache": cache,
        "rows": torch.randn(3, 36).to(dtype).split([32, 4], 1),
        "slots": ints([5, -1, 2]),
    }
    views = as_views(inputs, style)
    ops.write_cache(**views)
    hybridattn.write_cache(**inputs, backend="reference")
    assert_same_bits(views["cache"]._base, as_views(cache, style)._base)


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.uint8], ids=str)
def test_writing_no_rows(ops, cache_dtype):
    cache = torch.ones(2, 2, 20, dtype=cache_dtype)
    ops.write_cache(cache, torch.empty(0, 16 if cache_dtype is torch.uint8 else 20), ints([]))
    assert (cache == 1).all()


def test_rows_may_be_a_view_of_the_slots_they_overwrite(ops):
    cache = torch.randn(1, 40, 8)
    expected = cache.roll(1, 1)
    ops.write_cache(cache, cache[0], torch.arange(40).roll(-1))
    assert_same_bits(cache, expected)


def test_fp8_row_is_656_bytes_at_deepseek_widths():
    assert hybridattn.fp8_row_bytes(512, 64) == 656


@pytest.mark.parametrize(("latent", "rope"), FP8_WIDTHS)
def test_fp8_writer_equals_the_reference_bit_for_bit(kernels, dtype, latent, rope):
    rows = torch.randn(12, latent + rope) * torch.logspace(-6, 4, 12)[:, None]
    rows[:, : latent // 2] *= torch.logspace(-7, 0, latent // 2)  # Reaches e4m3's subnormals.
    rows[0], rows[1, 0], rows[2, 0], rows[3, 0] = 0, 448, 450, -224
    rows = rows.to(dtype)
    assert_same_bits(quantise(kernels, rows, latent), quantise(Ops("reference"), rows, latent))


def test_fp8_values_round_to_nearest_even(ops):
    exactly = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    halfway = torch.cat([(exactly[:-1] + exactly[1:]) / 2, exactly[-2:]])
    rows = torch.stack(
        [halfway, -halfway, halfway.nextafter(torch.zeros(())), torch.cat([exactly, exactly[:1]])]
    )
    cache = quantise(ops, rows, 128)[0]
    assert_same_bits(cache[:, :128], rows.to(torch.float8_e4m3fn).view(torch.uint8))
    assert (cache[:, 128:].view(torch.float32) == 1).all()


def test_each_fp8_group_has_its_own_scale(ops):
    rows = torch.zeros(1, 576)
    rows[0, [5, 256, 500, 512]] = torch.tensor([640, 3 * 2.0**-100, 2.0**100, 1.5])
    assert_same_bits(decode_rows(quantise(ops, rows, 512)[0], 512), rows)


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_fp8_does_not_hide_a_value_that_is_not_finite(ops, spoiler):
    rows = torch.ones(2, 256)
    rows[0, 3] = spoiler
    numbers = decode_rows(quantise(ops, rows, 256)[0], 256)
    assert not numbers[0, 3].isfinite()
    assert (numbers.flatten()[128:] == 1).all()


def test_fp8_storage_error_is_as_documented(ops):
    rows = torch.randn(32, 512)
    assert 0.025 < relative_error(decode_rows(quantise(ops, rows, 512)[0], 512), rows) < 0.028


@pytest.mark.parametrize("name", ["mla", "sparse_mla"])
@pytest.mark.parametrize(("latent", "rope"), FP8_WIDTHS)
def test_attention_reads_fp8_rows_with_arbitrary_scales(ops, dtype, name, latent, rope):
    keys = [ops.size(1100, 40), 9, 0]
    rows, numbers = zip(*(fp8_rows(length, latent, rope) for length in keys))
    inputs = without(sparse_inputs([1, 2, 1], keys, 20, latent=latent, rope=rope, dtype=dtype), "value_dim")
    if name == "mla":
        inputs = without(inputs, "indices", "block_size")
    kv, layout = lay_out(rows, 16)
    result = getattr(ops, name)(**{**inputs, **layout, "kv": kv})
    expected = exact(name, {**inputs, "kv": lay_out(numbers)[0], "value_dim": latent})
    assert_close(result, expected, None if dtype is torch.float32 else 6e-3)


def test_fp8_scale_applies_once_to_keys_and_values(ops):
    row = torch.zeros(20, dtype=torch.uint8)
    row[:1].view(torch.float8_e4m3fn).fill_(8)
    row[16:].view(torch.float32).fill_(0.5)
    out, lse = ops.mla(torch.eye(1, 16).view(1, 1, 1, 16), row.view(1, 1, 20), scale=1, return_lse=True)
    assert_close((out[..., 0], lse), (4.0, 4.0))


@pytest.mark.parametrize("bad", [-2, 1000, 7])
def test_one_bad_slot_among_many_is_refused(bad):
    cache, slots = torch.zeros(10, 100, 4), torch.arange(1000)
    slots[500:600], slots[300] = -1, bad
    with pytest.raises(ValueError, match=f"slots .*{bad}"):
        hybridattn.write_cache(cache, torch.ones(1000, 4), slots)
    assert not cache.any()
