"""The vocabulary's conversions and functions over their whole range, through the ops that expose them."""

import pytest
import torch

import hybridattn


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


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_softplus_and_sigmoid_keep_their_relative_precision_in_the_tails(lower_bound):
    raw, a_log = torch.linspace(-80, 80, 100_001).view(1, 1, 1, -1), torch.zeros(1)
    expected = hybridattn.kda_gate(raw.double(), a_log, lower_bound=lower_bound)
    got = hybridattn.kda_gate(raw, a_log, lower_bound=lower_bound, backend="cpu")
    torch.testing.assert_close(got.double(), expected, rtol=5e-7, atol=0)
