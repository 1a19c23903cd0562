"""The CPU kernels of hyper-connections against float64."""

import pytest
import torch
from support import assert_close, assert_same_bits

from hybridattn.ops.streams import reference
from hybridattn.ops.streams.api import Call, Connection, gated_mean, merge_streams, part_sizes
from hybridattn.testing import blocks as exact

SHAPES = [(1, 1, 4, 64), (3, 7, 2, 24), (1, 70, 3, 272), (1, 2, 1, 16), (2, 0, 4, 8)]


def connection_for(x, parts, dtype=torch.float32, rounds=20):
    count, width = x.shape[2], x.shape[2] * x.shape[3]
    logits = sum(part_sizes(count, parts))
    weight = (torch.randn(logits, width) / width**0.5).to(dtype)
    return Connection(weight, torch.randn(logits), torch.randn(parts), 0.1, 0.01, 1.5, 0.02, rounds)


def views(shape, dtype):
    wide = torch.randn(*shape[:3], 2 * shape[3]).to(dtype)
    return wide[..., : shape[3]].contiguous(), wide[..., ::2]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("parts", "rounds"), [(1, 1), (2, 1), (3, 0), (3, 20)])
def test_merge_streams(shape, parts, rounds, dtype):
    for x, weight_dtype in zip(views(shape, dtype), (torch.float32, dtype)):
        connection = connection_for(x, parts, weight_dtype, rounds)
        assert_close(merge_streams(x, connection), reference.merge_streams(Call(x, connection)))


def test_large_logits_do_not_overflow():
    x = torch.randn(1, 5, 4, 16)
    connection = connection_for(x, 3)._replace(bias=torch.tensor([-300.0, 300.0, 0.0]).repeat(8))
    assert_close(merge_streams(x, connection), reference.merge_streams(Call(x, connection)), 1e-4)


def test_a_token_is_merged_alike_in_any_batch(dtype):
    x = torch.randn(1, 21, 4, 48).to(dtype)
    x[0, 17], connection = torch.nan, connection_for(x, 3)
    together, alone = merge_streams(x, connection), merge_streams(x[:, 18:19], connection)
    assert_same_bits([result[:, 18:19] for result in together], list(alone))
    assert all(result[:, 17].isnan().all() for result in together)


@pytest.mark.parametrize("shape", SHAPES)
def test_gated_mean(shape, dtype):
    for x in views(shape, dtype):
        for gates in views(shape, dtype):
            assert_close(gated_mean(x, gates), exact.gated_mean(x, gates))
