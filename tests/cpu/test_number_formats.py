"""The vocabulary's conversions and functions over their whole range, through the ops that expose them."""

import pytest
import torch

import hybridattn
from hybridattn.backends.cpu import target


def precision(with_fused_multiply_add):
    """Without that instruction an exponential's argument is rounded once more, and only the promise holds."""
    return 1e-5 if target.X86 and not target.has("fma") else with_fused_multiply_add


def written(rows, dtype):
    cache = torch.zeros(1, 1, len(rows), dtype=dtype)
    hybridattn.write_cache(cache, rows[None], torch.tensor([0]), backend="cpu")
    return cache[0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_widens_exactly_and_midpoints_round_to_even(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(written(every, torch.float32), every.float(), rtol=0, atol=0, equal_nan=True)
    midpoints = every[:-1].float() / 2 + every[1:].float() / 2
    near = torch.cat([midpoints, midpoints.nextafter(midpoints * 2), midpoints.nextafter(midpoints / 2)])
    torch.testing.assert_close(written(near, dtype), near.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_kind_of_nan_stays_nan(dtype):
    bits = torch.tensor([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0x7FFF8000], dtype=torch.int32)
    nans = torch.cat([bits, bits | -(2**31)]).view(torch.float32).repeat(7)
    assert written(nans, dtype).isnan().all()


@pytest.mark.parametrize("scale", [2.0**-100, 0.3, 2.0**119, 2.0**120, -(2.0**127)])
def test_every_e4m3_number_widens_exactly_under_any_scale(scale):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(torch.float8_e4m3fn).float() * scale
    codes[~expected.isfinite()], expected[~expected.isfinite()] = 0, 0
    row = torch.cat([codes, torch.full((2,), scale).view(torch.uint8)]).view(1, 1, -1)
    assert hybridattn.mla(torch.zeros(1, 1, 1, 256), row, scale=1.0, backend="cpu").flatten().equal(expected)


def test_silu_keeps_its_relative_precision_in_the_tails_and_saturates():
    x = torch.cat([torch.linspace(-80, 80, 100_000), torch.tensor([-3e38, -200, 200, 3e38])]).view(1, 1, -1)
    got = hybridattn.causal_conv1d(x, torch.ones(x.shape[2], 1), backend="cpu")[0]
    torch.testing.assert_close(
        got.double(), torch.nn.functional.silu(x.double()), rtol=precision(2e-6), atol=1e-38
    )


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_softplus_and_sigmoid_keep_their_relative_precision_in_the_tails(lower_bound):
    raw, a_log = torch.linspace(-80, 80, 100_001).view(1, 1, 1, -1), torch.zeros(1)
    expected = hybridattn.kda_gate(raw.double(), a_log, lower_bound=lower_bound)
    got = hybridattn.kda_gate(raw, a_log, lower_bound=lower_bound, backend="cpu")
    torch.testing.assert_close(got.double(), expected, rtol=precision(5e-7), atol=0)
