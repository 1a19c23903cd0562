"""Latents over 256 channels, which on Hopper have a kernel of their own that no interpreter runs."""

import pytest
import torch
from support import (
    IN_INTERPRETER,
    VIEWS,
    as_views,
    assert_close,
    assert_same_bits,
    exact,
    fp8_rows,
    ints,
    lay_out,
    mla_inputs,
    sparse_inputs,
)

pytestmark = pytest.mark.skipif(IN_INTERPRETER, reason="needs a GPU, or the simulator")

# Decoded in one split and in several, prefilled, without queries, and with keys that end inside a tile.
QUERIES, KEYS = [1, 3, 70, 0, 16, 1, 17], [1, 4500, 200, 9, 2113, 64, 17]
WIDE = {"latent": 512, "rope": 64, "dtype": torch.bfloat16}


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 128, "page_size": 64},
        {"heads": 20, "page_size": 1, "dtype": torch.float16},
        {"heads": 1, "rope": 0},
        {"heads": 72, "latent": 300, "rope": 6, "page_size": 48},
    ],
    ids=str,
)
def test_dense(ops, options):
    ops.check("mla", mla_inputs(QUERIES, KEYS, **{**WIDE, **options}))


@pytest.mark.parametrize(("heads", "block_size", "topk"), [(64, 1, 2100), (4, 16, 37)])
def test_sparse(ops, heads, block_size, topk):
    inputs = sparse_inputs(QUERIES, KEYS, topk, block_size=block_size, heads=heads, page_size=16, **WIDE)
    inputs["indices"][0, [1, 9]] = -1
    ops.check("sparse_mla", inputs)


def test_sinks_positions_and_left_padding(ops):
    inputs = mla_inputs(QUERIES, KEYS, heads=16, **WIDE)
    inputs["positions"] = torch.cat([torch.randint(keys, (count,)) for count, keys in zip(QUERIES, KEYS)])[
        None
    ]
    inputs["sinks"], inputs["seq_starts"] = 3 * torch.randn(16), ints([0, 700, 65, 0, 1, 64, 3])
    for rows, start in zip(inputs["kv"], inputs["seq_starts"]):
        rows[:start] = torch.nan
    ops.check("mla", inputs)


@pytest.mark.parametrize(("dtype", "latent"), [(torch.bfloat16, 512), (torch.float16, 320)])
def test_fp8_rows(ops, dtype, latent):
    inputs = mla_inputs(QUERIES, KEYS, heads=64, latent=latent, rope=64, dtype=dtype)
    stored, numbers = zip(*(fp8_rows(length, latent, 64) for length in KEYS))
    kv, layout = lay_out(stored, 64)
    expected = exact("mla", {**inputs, "kv": lay_out(numbers)[0]})
    assert_close(ops.mla(**{**inputs, "kv": kv, **layout}), expected, 6e-3)


@pytest.mark.parametrize("style", VIEWS)
def test_views_change_no_bit(ops, style):
    inputs = mla_inputs(QUERIES, KEYS, heads=128, page_size=64, **WIDE)
    assert_same_bits(ops.mla(**as_views(inputs, style)), ops.mla(**inputs))


def test_a_sequence_has_the_same_bits_alone(ops):
    inputs = mla_inputs(QUERIES, KEYS, heads=128, page_size=64, **WIDE)
    together, bounds = ops.mla(**inputs), inputs["cu_seqlens"].tolist()
    for number, tokens in enumerate(map(slice, bounds, bounds[1:])):
        own = {name: inputs[name][number : number + 1] for name in ("seq_lens", "page_table")}
        alone = ops.mla(**{**inputs, **own, "q": inputs["q"][:, tokens], "cu_seqlens": None})
        assert_same_bits(alone, [result[:, tokens] for result in together])


@pytest.mark.parametrize(("queries", "keys"), [([1, 2, 1], [2100, 600, 0]), ([18], [2100])], ids=str)
def test_the_schedule_changes_no_bit(ops, in_each_schedule, queries, keys):
    inputs = {**mla_inputs(queries, keys, heads=3, page_size=64, **WIDE), "sinks": torch.randn(3)}
    large, *smaller = in_each_schedule(lambda: ops.check("mla", inputs))
    for found in smaller:
        assert_same_bits(found, large)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_code_is_widened_exactly(ops, dtype):
    """A sequence with one key returns that key's numbers. The last two hold a NaN of either sign."""
    scales = torch.tensor([1.0, -(2.0**-9), 2.0**7, 2.0**8, 2.0**-30, 2.0**-100, 0.0, 0.0123, 1.0, 1.0])
    codes = (torch.arange(512) * 37 % 256).to(torch.uint8).repeat(len(scales), 1)
    codes[codes & 0x7F == 0x7F] = 0
    codes[-2, 5], codes[-1, 510] = 0x7F, 0xFF
    kv = torch.cat([codes, scales[:, None].repeat(1, 4).view(torch.uint8)], 1)[:, None]
    out = ops.mla(torch.zeros(len(scales), 1, 1, 512, dtype=dtype), kv, scale=1.0)[:, 0, 0]
    numbers = (codes.view(torch.float8_e4m3fn).float() * scales[:, None]).to(dtype)
    fits = numbers.isfinite().all(1)
    assert fits.sum() >= 7
    assert torch.equal(out[fits], numbers[fits])
    assert out[-2:].isnan().all()
